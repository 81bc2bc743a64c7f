"""Finds a tool's *touches*: its attempts to reach outside its process. `touches.Monitor` acts on them.

No one source sees them all, so there are five:

- `events`: audit events, for whatever is opened, listed, removed, started or signalled.
- `calls`: a profile function, for C functions that raise no audit event, such as a write to an open file.
  It also sees the clock and random numbers. It is set only until a discovered tool first touches.
- `builtin_calls`: patches for those C functions, in place of the profile function, while a tool is observed.
- `wrappers`: patches, for the few calls that neither of those shows in enough detail.
- `io_counters`: on Linux, the thread's count of reads and writes, for C libraries that do their own I/O.
  It is the only source that reports a touch afterwards, and so cannot prevent it.

`origins` decides which of them do not count, such as imports, logging and the harness's own work. When in
doubt, it counts: a false touch means that a replay answers the tool from the cassette, whereas a missed one
is a real side effect.

While a tool really runs, `observation` also turns these into an `access_log` of the files and hosts that it
reached, leaving out the `system_files`. It has these helpers:

- `sql_files` follows the files that SQLite opens from C.
- `native_calls` sees other C libraries call the `native_functions`, on any thread, and `native_activity`
  judges those calls. The `linker` module redirects them to the stubs of a `call_log`.
- `housekeeping` recognises finalizers and log rotation, which only happen to run on the tool's thread.
- `listings` tells the kernel's observer which folders are listed on purpose, and not by an import.
"""
