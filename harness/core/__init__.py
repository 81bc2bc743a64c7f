"""The data types and errors that every other package shares.

This package uses no files, sockets, clocks or global state.

- `exchange`, `mcp` and `cassette` define requests, replies and recordings.
- `long_histories` lets the requests of a long conversation share one list of messages.
- `events` and `journal` record what happened in one run. `effects` works out which side effects remain.
- `conversation`, `usage` and `prices` describe model calls in the same way for every provider.
- `tools`, `watch` and `fault` hold what users declare: tools, watched state and faults.
- `tool_search` holds the question and the answer of a search for the functions behind tools.
- `errors`, `limits`, `text`, `plain` and `fast_json` hold the exceptions, the size limits and small helpers.
"""
