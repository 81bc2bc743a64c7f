"""The taps: the places where the harness intercepts an agent's calls.

A tap only translates. It turns a call into a request, opens it on the run's `Port`, and gets a `Call` back.
The pipeline behind the port decides what happens, and the tap then does one of two things:

- If the call has a *delivery* (a recorded reply or an injected fault), the tap hands that to the agent, in
  the form that the agent's client would have produced, and reports how the delivery ended.
- Otherwise the tap makes the real call and reports what comes back. If the call is *buffered*, the tap keeps
  the real reply from the agent and performs the delivery that the pipeline returns for it.

The taps:
    functions         Calls of Python functions that are tools, and the search for those functions.
    httpx_transports  HTTP through httpx and httpx2 in this process, with no socket. Uses `httpx_bodies`.
    proxy             HTTP from every other client and from child processes, and MCP over stdio.
    mcp               MCP at the level of messages, on top of the two HTTP taps.
    passive           The taps of `harness.capture`, which copy calls in production and change nothing.

The guards outside `inside`:
    kernel            Keeps child processes from reaching past the proxy, on Linux.
    outside_runs      Refuses a test's model calls that no run would record.
    unseen_model      Notices a run that only calls the user's own web app. Uses `listeners`.

What the agent's threads and code are doing:
    turn_scheduler    Lets overlapping calls end in their recorded order. Uses `activity` and `turns`.
    racing_calls      Notes the calls of threads that run side by side.
    interrupts        Interrupts the agent's thread, as Ctrl-C does.
    renames           Finds the functions and classes that have been renamed since a recording.

A run whose journal is in another process:

    remote_port       The `Port` of a child process. Uses `remote_call`, `remote_requests` and `messages`.
    forked_copies     Switches a forked copy of the agent's process over to such a port.
    late_imports      Handles a tool whose module is imported only after the model has asked for it.

The shared parts:
    port, call        The interfaces between a tap and the run. `tool_port` is that for discovered tools.
    inside            Hooks in the agent's process. They send traffic to the proxy, block what would bypass
                      it, and run the virtual clock. They also run in children, on the standard library alone.
    owner             The run as those hooks see it, when the agent is in this process.
    real_requests     What the HTTP taps share for a real request: its wait in the queue, and its usage.
    dummy_keys        Sets dummy API keys for a replay.
    portable_paths    Removes from a path the part that depends on the machine or on the run.
    compat            Every use of another library's private names outside `inside`.
    platforms         The check for features that need a POSIX system.
"""
