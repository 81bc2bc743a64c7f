"""Drivers run an agent once, and make sure that it ends.

- `callables` runs a Python callable in this process.
- `commands` runs a command as a subprocess, behind the run's proxy.
- `base_session` holds what both need from a session: the agent's result, stop delivery and the watchdog.
- `leak_detection` finds the threads and processes that the agent left running.
- `reaper` kills a command's processes if the harness itself is killed.

A driver returns an `AgentResult`. It never decides whether the run passes.
"""
