"""Turn journals, cassettes and test results into output for people and for CI.

Nothing in this package runs an agent.

- `traces` loads a journal or a cassette into one common form, and `steps` reads its calls in terms that
  do not depend on the provider.
- `listing` and `step_detail` format `harness show`. `changes` formats changes to watched state.
- `alignment` and `comparison` compare two runs, and `diff` formats the result.
- `spend`, `sweep` and `forks` build the summary tables, with helpers from `numbers`.
- `results` models the results of a pytest session. `outputs` and `markdown` write them to files.
- `gates` checks a run against the cassette at a git ref, and checks a cassette's age.
- `viewer` builds the HTML page.
"""
