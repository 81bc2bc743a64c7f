"""The data types and errors that every other package shares.

This package uses no files, sockets, clocks or global state.

- `exchange`, `mcp`, `mcp_tasks` and `cassette` define requests, replies and recordings. `trace` defines a run
  that another tool traced.
- `long_histories` lets the requests of a long conversation share one list of messages.
- `events` and `journal` record what happened in one run. `effects` works out which side effects remain.
- `reach` and `workspace` describe the files and hosts that a tool reached, and the files that it changed.
- `changes` describes how a run differs from its recording.
- `conversation`, `usage` and `prices` describe model calls in the same way for every provider.
- `tools`, `tool_decorator`, `watch` and `fault` hold what users declare: tools, watched state and faults.
- `tool_search` holds the question and the answer of a search for the functions behind tools.
- `errors`, `limits`, `placeholders`, `text`, `plain`, `fast_json` and `lazy` hold the exceptions, the size
  limits and small helpers.
"""
