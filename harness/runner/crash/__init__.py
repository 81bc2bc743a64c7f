"""Runs the scenarios in which the agent is killed and restarted, or is given the same task twice.

A crash is a real SIGKILL, so each *attempt* of such a run needs a process of its own. A command is simply
started again. A callable is pickled and run in a *child*, which is forked from a *fork server*: a process
that has imported the agent's modules but has never run the agent.

    test process                     fork server              child
    session, journal, proxy  ----->  imports, then forks ---> the agent, its taps and its clock
          ^                                                     |
          +------------------ every model and tool call --------+

In the test process:
- `launcher` pickles the agent once, and starts each attempt.
- `attempts` follows the journal, kills the agent when a fault fires, and decides what runs next.
- `workers` represents one attempt's process, and answers a child's requests.
- `fork_server_pool` starts fork servers and reuses them.
- `hash_seeds` gives each attempt its own seed for `hash()`.
- `process_tree` freezes and kills a process together with its descendants.
- `mutation_tracking` notices when an ordinary run changes the objects that its callable holds.

In the other processes:
- `fork_server` is the fork server's main program, and `import_monitor` checks that its imports can be shared.
- `child` is a child's main program.

Shared:
- `protocol` declares every request between the processes, and `rpc` carries them.
- `pickling` sends the agent to a child and brings its result back.
- `user_modules` tells the user's modules from libraries.
- `compat` holds what depends on the interpreter's internals.

The rules:
1. The journal stays in the test process, so it survives the kill. A child only sends requests.
2. The kill happens under the pipeline's lock, before the agent can see the reply. Every process is frozen
   before any is killed, so no clean-up code runs.
3. Nothing in memory survives a crash. A child must behave like a new interpreter: whatever it cannot safely
   inherit it imports for itself, and a callable that holds state from an earlier run is refused.
4. A declared tool never runs for real because it was copied. The child taps its own module's function.
5. No process outlives the test process. A fork server kills its children when its connection closes.

An ordinary run imports only `mutation_tracking`, so this file must import nothing.
"""
