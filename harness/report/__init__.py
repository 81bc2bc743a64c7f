"""Turn journals, cassettes and test results into output for people and for CI.

Nothing in this package runs an agent.

- `traces` loads a journal or a cassette into one common form, and `steps` reads its calls in terms that
  do not depend on the provider.
- `listing` and `step_detail` format `harness show`. `changes` formats changes to watched state, and
  `file_changes` the diffs of the files that a step changed.
- `alignment` and `comparison` compare two runs, and `diff` formats the result.
- `effect_changes` finds the effects that differ between two recordings. `gates` checks a run against the
  cassette at a git ref, and checks a cassette's age.
- `review` compares every cassette of a pull request, and `review_text` formats the result.
- `spend`, `sweep`, `scores`, `causes` and `forks` build the summaries, with helpers from `numbers`.
- `results` models the results of a pytest session. `outputs` and `markdown` write them to files.
- `otlp` exports a run as OpenTelemetry spans, and `viewer` builds the HTML page.

Recorded text is untrusted, so every output escapes it. An unknown figure is never shown as zero.
"""
