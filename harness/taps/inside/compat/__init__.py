"""Every use of another project's private names, with the probes that check for them.

- `cpython` covers the interpreter and its standard library.
- `builtin_types` changes the classes that are written in C, and `sockets` uses the C core of `socket`.
- `libraries` covers aiohttp, anyio, gRPC, httpcore, litellm, the MCP SDK, urllib3 and the database drivers.
- `probing` reports a name that is missing.

A missing name never switches a guard off. If the feature that needs the name can be refused when it is
used, it is refused then, and a run that only imports the library passes. Otherwise the run fails before the
agent starts, or when the agent imports the library. Either way the failure is reported to the run, so it
makes no difference if the agent swallows the exception.

Node's private names are in node/compat.cjs.
"""

from .cpython import is_pool_worker, running_loop, thread_target

__all__ = ["is_pool_worker", "running_loop", "thread_target"]
