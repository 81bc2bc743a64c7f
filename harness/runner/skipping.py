"""Decides when the clock of a clean replay may skip the agent's waits.

The clock sees the threads and children of one process. This module adds what only the run knows: a wait may
be for something outside that process, which takes real time however far the clock has skipped.

Time stays real around `live` calls and while the run has other processes. In two more cases the cause of a
wait is only suspected, so time stays real for about as long as the recording took, and is then skipped:

- A thread or process that the test started before the run may be at work.
- The agent keeps sleeping although the recording had made its next call by now. It may be polling for
  something that the harness cannot see at all, such as a file that a container writes.
"""

import threading
from collections.abc import Sequence

from harness.core.exchange import Exchange
from harness.core.journal import Entry
from harness.runner.drivers import leak_detection
from harness.runner.drivers.base_session import PipelineSession
from harness.runner.older_work import OlderWork, find_older_work
from harness.taps.inside.clock import kernel, real
from harness.taps.inside.clock.stacks import is_test_tool, module_of, stack_from, top_frames

_MAX_SKIPS_WITHOUT_A_CALL = 100_000
"""Beyond this, the agent is taken to be waiting for something unseen, beside a heartbeat that never ends."""
_SKIPS_OF_A_POLL = 4
"""This many skips with no call between them are taken for a polling loop."""

# Suspected work gets this many times the recording's time, plus some seconds. A cassette does not say how
# long the agent went on after its last call, so more seconds are added there.
_SLOWDOWN = 2
_EXTRA_SECONDS = {"unseen": 1.0, "older": 10.0}
_EXTRA_SECONDS_AFTER_LAST_CALL = {"unseen": 5.0, "older": 60.0}

_SEARCH_INTERVAL = 0.05
"""Real seconds for which the result of a search for older work is used."""


def is_reading_a_reply(thread: threading.Thread | None) -> bool:
    """Return whether a thread is blocked in a synchronous HTTP client, with nothing to read yet."""
    if thread is None:
        return False
    modules = map(module_of, stack_from(top_frames().get(thread.ident or 0)))
    innermost = next((module for module in modules if not is_test_tool(module)), "")
    is_in_client = innermost == "socket" or innermost.endswith("._backends.sync")
    return is_in_client and kernel.waits_for_input(thread.native_id)


class SkipPolicy:
    """Follows one clean replay. It does nothing until the agent waits, so other replays do not pay for it."""

    def __init__(self, session: PipelineSession, trunk: Sequence[Exchange], *, verifies_reads: bool) -> None:
        self._session = session
        self._trunk = trunk
        # A connection to a live host may predate the run, or belong to a native library, and so go unseen.
        self._is_always_real = verifies_reads or bool(session.declared.live_hosts)
        self._steps_seen = 0
        self._live_calls: list[Entry] = []
        self._recorded_live_calls: int | None = None
        self._recorded_calls = [exchange for exchange in trunk if exchange.parent is None]
        self._calls = 0
        """How many calls the agent has made, without those inside its tools."""
        self._skips = 0
        """How often the clock has skipped since the agent's latest call."""
        self._skipped_at_call = session.skipped
        self._waiting_since = real.monotonic()
        """The real time of the first wait since that call."""
        self._older_work = OlderWork.NONE
        self._next_search = 0.0
        self._children_when_alone = -1
        """How many children the run had started when none of its processes was last found running."""

    def may_skip(self) -> bool:
        """Return whether nothing outside the agent's process can be what it waits for."""
        if self._is_always_real:
            return False
        self._read_new_steps()
        if self._skips >= _MAX_SKIPS_WITHOUT_A_CALL or self._is_among_live_calls():
            return False
        return not (self._has_outrun_recording() or self._awaits_older_work() or self._has_other_processes())

    def count_skip(self) -> None:
        """Note that the clock has skipped."""
        self._skips += 1

    def _read_new_steps(self) -> None:
        for entry in self._session.pipeline.journal.entries[self._steps_seen :]:
            self._steps_seen += 1
            self._calls += entry.parent is None
            self._skips, self._skipped_at_call = 0, self._session.skipped
            self._waiting_since = real.monotonic()
            if self._is_live(entry):
                self._live_calls.append(entry)

    def _has_outrun_recording(self) -> bool:
        """Return whether the agent is still polling, past the point at which the recording went on."""
        if self._skips < _SKIPS_OF_A_POLL or not self._has_time_left_for("unseen"):
            return False
        if self._calls >= len(self._recorded_calls):
            return True
        pause = self._recorded_calls[self._calls].started - self._end_of_recorded_call(self._calls - 1)
        return self._session.skipped - self._skipped_at_call > pause

    def _awaits_older_work(self) -> bool:
        if not self._has_time_left_for("older"):
            return False
        owner = self._session.owner
        if real.monotonic() >= self._next_search:
            self._older_work = find_older_work(owner)
            self._next_search = real.monotonic() + _SEARCH_INTERVAL
        if self._older_work is OlderWork.POSSIBLE:  # A single sleep between two calls is still skipped.
            return self._skips > 0 or (owner.clock is not None and owner.clock.is_next_a_timeout())
        return self._older_work is OlderWork.UNDER_WAY

    def _has_time_left_for(self, work: str) -> bool:
        if self._calls < len(self._recorded_calls):
            recorded, extra = self._recorded_calls[self._calls].started, _EXTRA_SECONDS[work]
        else:
            recorded = self._end_of_recorded_call(len(self._recorded_calls) - 1)
            extra = _EXTRA_SECONDS_AFTER_LAST_CALL[work]
        return real.monotonic() - self._waiting_since < _SLOWDOWN * recorded + extra

    def _end_of_recorded_call(self, number: int) -> float:
        if number < 0:
            return 0.0
        call = self._recorded_calls[number]
        return call.started + call.duration

    def _is_live(self, call: Entry | Exchange) -> bool:
        covers = self._session.pipeline.parts.tool_registry.covers
        return any(covers(target, call.kind, call.request) for target in self._session.declared.live)

    def _is_among_live_calls(self) -> bool:
        """Return whether a `live` tool is running, or may have started work that a later call will check."""
        if not self._live_calls:
            return False
        if self._recorded_live_calls is None:
            self._recorded_live_calls = sum(map(self._is_live, self._trunk))
        if len(self._live_calls) < self._recorded_live_calls:
            return True
        if any(entry.answer is None for entry in self._live_calls):
            return True
        # An agent that polls a live tool may need more polls than it did in the recording.
        later = self._session.pipeline.journal.entries[self._live_calls[-1].index + 1 :]
        return not any(entry.parent is None for entry in later)

    def _has_other_processes(self) -> bool:
        """Return whether the run has a process other than the agent's and those that launched it."""
        owner = self._session.owner
        children = len(owner.children)
        if not children or children == self._children_when_alone:
            return False
        parents = leak_detection.parents_of_working_processes(self._session)
        if not parents:
            self._children_when_alone = children
            return False
        if self._session.stopper.process is None:  # The agent is in this process.
            return True
        # Launchers such as a shell form a chain. The clock at its end checks that it has no child itself.
        return len(parents.keys() - parents.values()) > 1
