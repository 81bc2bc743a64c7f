"""A run's virtual clock, which skips ahead whenever the agent is doing nothing but wait.

An agent may sleep between polls. A scenario may hold a reply back until the agent times out, and the agent
may then sleep before it retries. The clock makes all of these take almost no real time. It also notices when
the agent would wait for ever.

How it works

The agent's time is real time plus an offset. Hooks turn each wait that they know (a sleep, a condition, a
join, an idle event loop, a read from the run's proxy) into a `Wait` with a deadline. The clock's own thread
looks at those waits. If nothing can happen before the earliest deadline, it adds the difference to the offset
and wakes the waits that are now due. If there is no deadline and the run is holding a call, the run is hung.

Rules

1. When in doubt, do not skip. A missed skip costs real time, but a wrong one makes a healthy agent time out.
2. A skip needs all of these: every job of the run is waiting, no child process is running, the run has no
   request or reply in transit, and no other thread may be working for the agent.
3. The agent is not stopped while this is checked, so a skip is cancelled if any wait begins or ends.
4. The thread decides which clock applies. Threads that the run did not start keep real time, and so does
   the harness's own work. The exceptions are a shared worker's wait for a reply, and an event loop that
   runs the agent's code: the clock adopts it.
5. Time never goes back during a run. If the clock breaks, waits take their real time.
6. A clean replay holds no call, and usually has nothing to skip. Its clock starts no thread until the agent
   sleeps or sets a timeout, and puts off every costly patch until its first skip. What it may be waiting for
   outside this process is judged by the run, in `harness.runner.skipping`.

Parts

- `run_clock`: `Clock`, its thread, and the decision to skip or to declare a hang.
- `waits`: the kinds of `Wait`.
- `hooks`: `install`, and the hooks for `threading`, sockets and selectors.
- `time_functions`: replacements for `time.sleep`, `time.monotonic` and the like.
- `references`: finds the places that hold the original functions.
- `dates`: the replacement for `datetime.now`.
- `event_loops`: the wait of an idle asyncio loop, and the upkeep of its timers.
- `flag_polls`: lets a skip pass the turns of a loop that only polls a flag.
- `idle_detection`: checks rule 2 for jobs and child processes, and asks `foreign_threads` about the rest.
- `foreign_threads`: judges whether a thread that the run did not start is working for the agent.
- `thread_state`, `stacks` and `kernel`: the evidence about a thread, from its Python stack and from /proc.
- `real`: the unpatched time functions.
- `cpu_wait`: how much of a run's time was spent waiting for a processor.
"""

from .hooks import install
from .run_clock import Clock, PollResult, RemoteRunControl, RunControl

__all__ = ["Clock", "PollResult", "RemoteRunControl", "RunControl", "install"]
