"""Observes the files and hosts that the processes of a really running tool reach, in any language.

Such processes run under a wider form of the guard's filter, which also pauses every call that names a file.
The observer notes the call and lets it go on. It is a process of its own, for two reasons. A thread would
deadlock whenever a call is paused while the interpreter's lock is held, as in `posix_spawn`. And a daemon
that a tool has started must go on working after the test's process has ended.

The parts:
    client      `Observer`: starts the process, gives it listeners, and asks for its logs.
    server      The process's loop. It passes the network calls of guarded processes on to the supervisor.
    recorder    Works out which tool call a paused call belongs to, and what it reaches.
    paths       Resolves a path as the caller sees it, and names the file as the harness sees it.
    refusals    Works out whether the kernel is about to refuse an access.
    landlock    Follows the Landlock rules that a process gives itself.
    programs    Recognises what a program reads merely to start, such as Python's imports.
    python_listings
                Tells the folders that Python's imports list from those that other code does.

The rules:

- The filter does not show a call's result, so the observer works it out from files and permissions.
- An access counts as refused only if that is certain, and whatever cannot be understood is a gap in the log.
"""
