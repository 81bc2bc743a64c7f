"""The viewer: a self-contained HTML page that shows how tests went, and what their runs did.

`page` combines the data with the script and styles in `assets/`. The data comes from two sources:

- Journals and cassettes say what each run did. `runs` converts them, with `requests` to store each message
  once, `step_ids` to make steps comparable, and `run_findings` for what went wrong.
- The results of pytest sessions and of `harness sweep` say what passed. `standing` works out which of them
  still hold, and `overview` turns those into the overall result, `findings`, `grids` and scores.

`review` writes the page of a pull request, which has cassettes and no test results.

Only the second source can make anything green. A run that completed may belong to a test that failed.
"""
