"""Hooks that live inside the agent's interpreter, which is the test's own or a child's.

The base:
- `scope` tracks which run the executing code belongs to, and `threads` carries that into new threads.
  `handovers` carries it along with the work that is given to a shared thread.
- `patches` changes other modules for as long as a run needs it, and `swap` replaces a function's code.
- `audit` shares one audit hook, and `file_events` reads the paths in its events.
- `compat` holds every use of another project's private names.

Taps, which send traffic to the run:
- `reroute` tunnels HTTP clients to the run's proxy, and `control` opens the tunnels.
- `raw_sockets` and `raw_tunnels` do so for clients with sockets of their own, and `model_caches` keeps a
  framework's cache from hiding a request.
- `mcp_sdk` and `mcp_pipes` send on the messages of stdio MCP servers.
- `processes` gives child processes the environment that makes them join the run. They do so through
  boot/sitecustomize.py and `child` in Python, and through node/preload.cjs in Node.
- `child_tools` decides when a child looks for tools, with the help of `listener`, `user_imports` and
  `script_watch`. `private_import` loads the function tap there.
- `process_marks` marks a process with the tool call that it works for.

Guards, which fail the run when the agent does something that no tap would see:
- `guard` covers sockets, and `hosts` matches the host patterns that exempt them.
- `native_clients` covers gRPC and litellm, `mcp_guard` MCP sessions, and `pools` the workers that do not
  belong to the run.
- `drivers` covers database drivers with a C core, and `native_sockets` any other native code's sockets.
- `touches` covers discovered tools that reach outside their process, which `touch_detection` notices.

`clock` skips the agent's waits, and `write_hooks` logs its writes to watched files and databases.

A child may run in another environment, so this package uses only the standard library of Python 3.9, and
only relative imports within itself. Every child pays for what this package and the search for tools import,
so they leave `dataclasses`, `inspect` and the like until they need them. tests/cli/test_imports.py checks it.
"""
