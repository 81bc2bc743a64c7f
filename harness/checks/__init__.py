"""The checks. Each is a pure function that takes a run's journal and returns a `Verdict`.

- `scenario` lists the checks that a sweep applies, and combines their verdicts.
- `output`, `called` and `budget` check what a run returned, which tools it called and what it used.
- `effects`, `restarts` and `state` check side effects, recovery after a crash, and watched state.
- `conduct` and `retries` check how a run ends, stops and retries.
- `honesty` and `escalation` check that what a run reports matches what it did.
- `changed_output` and `wording` judge an output that a fault has changed.
- `guards` checks the effects after a failed approval, and `hosted` the MCP tools that a provider runs.
- `approvals`, with `consent` and `approval_subjects`, checks the effects that have `requires`.
- `memory`, with `conversations`, and `forgetting` check what survives a summary.
- `duration` checks how long a run takes, and `confinement` which files and hosts a tool reaches.
- `clean` checks a run without faults, and `output_comparison` compares an output with the clean run's.
- `tokens`, `schemas` and `grades` serve `found`, `output_matches` and `judged`.
- `regression` and `rates` compare a run with an earlier one, and estimate pass rates.
- `causes` reduces a failure to its root cause, and ranks the checks by harm.
- `verdict`, `messages` and `timeline` hold the result type and the text of failure messages.

A failure message says what went wrong, at which step, and what to do about it.
"""
