"""Pairs each recorded volatile value with its value in the current run, and keeps the pairs consistent.

Timestamps must move by the same amount, within five minutes plus the length of the recording and of the
replay so far. One date may move while another stays only if the clock explains it, so that a fixed date can
stand beside today's.
"""

import math
from dataclasses import field
from datetime import UTC, datetime

from harness.core.lazy import dataclass, lazy_regex
from harness.core.text import clip
from harness.engine.matching.headers import is_credential
from harness.engine.matching.keys import Key, Link
from harness.engine.matching.machine import MachineChanges, is_path
from harness.engine.matching.volatile import Slot, is_machine_fact, is_time, parse_time
from harness.engine.secrets.ids import came_from_reply, is_id_placeholder

_SECONDS_PER_DAY = 86_400
_CLOCK_SLACK_SECONDS = 300
_NUMBERED_SECRET = lazy_regex(r"__SECRET_(\d+)_").match


class Conflict(Exception):
    """A volatile value cannot be bound. The message says why, and is shown as part of a miss."""


@dataclass
class BindingSet:
    """A set of bindings: either all those of a run, or those that one match would add."""

    forward: dict[Slot, str] = field(default_factory=dict)
    """Maps a recorded value to today's."""
    backward: dict[Slot, str] = field(default_factory=dict)
    """Maps today's value to the recorded one."""
    shifts: dict[str, float] = field(default_factory=dict)
    """How far each kind of date or time has moved since the recording."""
    fixed: set[str] = field(default_factory=set)
    """The kinds of date or time of which some value has stayed as it was."""
    clock_driven: set[str] = field(default_factory=set)
    """The kinds of date or time whose shift is known to come from the passing of time."""
    links: list[tuple[Link, Link]] = field(default_factory=list)
    """The pairs of recorded and sent links that the match compared."""
    first_bound: list[Slot] = field(default_factory=list)
    """The recorded values that this match was the first to bind."""
    may_rebind: bool = False
    """Whether values that were bound before a restart may change."""


class Bindings:
    """The pairs of recorded and current values that a run has established so far.

    Matching takes two steps: `propose` checks a candidate without changing anything, and `commit` keeps it.
    """

    def __init__(
        self, recorded_at: datetime, duration: float, started_at: datetime, highest_secret: int
    ) -> None:
        self.from_replies: set[Slot] = set()
        """The values that the agent got from replies. It has to repeat them exactly."""
        self.renamed = False
        """Whether any value has ever been bound to a different one."""
        self._credentials: dict[str, set[Slot]] = {}
        """The credentials that the recording sent to each host."""
        self._highest_secret = highest_secret
        self._recorded_at = recorded_at.timestamp()
        self._age = started_at.timestamp() - self._recorded_at
        self._recording_days = {recorded_at.astimezone(zone).toordinal() for zone in (UTC, None)}
        self._days_passed = {
            started_at.astimezone(zone).toordinal() - recorded_at.astimezone(zone).toordinal()
            for zone in (UTC, None)
        }
        if self._age > _SECONDS_PER_DAY / 2:  # The agent may count days in yet another time zone.
            days = self._age / _SECONDS_PER_DAY
            self._days_passed |= {math.floor(days), math.ceil(days)}
        self._duration = duration
        self._committed = BindingSet()
        self._machine_names: set[tuple[str, str]] = set()
        """The recorded name and today's, of the user and of the host."""
        self._changed: set[Slot] = set()
        self._checked_links: set[tuple[Link, Link]] = set()
        self._inherited: set[Slot] = set()
        """The values that were bound before the agent's last restart, and have not been bound since."""

    def note_credentials(self, recorded: Key) -> None:
        """Remember the credentials in the headers of a recorded request."""
        for name, compared in recorded.headers.by_name.items():
            if is_credential(name):
                self._credentials.setdefault(recorded.headers.host, set()).update(compared.slots)

    def note_moved_folders(self, machine: MachineChanges) -> None:
        """Bind the recording's folders to today's, whether or not a request ever names them."""
        self._machine_names = machine.renamed
        proposal = BindingSet()
        for old, new in machine.moved.items():
            self._pair(Slot(machine.kinds[old], old), Slot(machine.kinds[new], new), proposal, 0)
        self.commit(proposal)

    def restart(self) -> None:
        """Note that the agent has been restarted, and so may generate its values again."""
        self._inherited = set(self._committed.forward)
        self._checked_links.clear()

    def today(self, slot: Slot) -> str:
        """Return the current run's value for a recorded one."""
        return self._committed.forward.get(slot, slot.value)

    def recorded(self, slot: Slot) -> str:
        """Return the recorded value for one from the current run."""
        return self._committed.backward.get(slot, slot.value)

    def changed_ports(self) -> list[str] | None:
        """Return the recorded ports that have changed, or None if any other value has changed too."""
        if any(slot.kind != "port" for slot in self._changed):
            return None
        return [slot.value for slot in self._changed]

    def propose(self, recorded: Key, sent: Key, elapsed: float, *, may_rebind: bool = False) -> BindingSet:
        """Return the bindings that matching these two keys would add, or raise `Conflict`.

        `elapsed` is how long the current run has taken so far. With `may_rebind`, values that were bound
        before a restart may change.
        """
        proposal = BindingSet(links=self._new_links(recorded, sent), may_rebind=may_rebind)
        for old_link, new_link in proposal.links:
            if old_link.slots != new_link.slots and _kinds(old_link) != _kinds(new_link):
                raise Conflict("the two requests contain different kinds of volatile value")
            for old, new in zip(old_link.slots, new_link.slots, strict=True):
                self._pair(old, new, proposal, elapsed)
        for name, old_header in recorded.headers.by_name.items():
            new_header = sent.headers.by_name.get(name)
            if new_header is None or new_header.text != old_header.text:
                continue
            for old, new in zip(old_header.slots, new_header.slots, strict=False):
                if old.kind == "secret":
                    self._check_secret_in_header(recorded.headers.host, name, old, new)
                elif old.kind == new.kind:
                    self._pair(old, new, proposal, elapsed)
        if proposal.shifts or proposal.fixed:
            self._check_fixed_times(proposal)
        # Values outside the matched parts never cause a conflict. They are bound only if both are free.
        for name, slots in recorded.unmatched_slots.items():
            for old, new in zip(slots, sent.unmatched_slots.get(name, ()), strict=False):
                free = self._forward(old, proposal) is None and self._backward(new, proposal) is None
                if (
                    free
                    and old.kind == new.kind
                    and old not in self.from_replies
                    and not is_machine_fact(old)
                ):
                    proposal.forward[old], proposal.backward[new] = new.value, old.value
        return proposal

    def commit(self, proposal: BindingSet) -> None:
        """Add a proposal to the run's bindings."""
        self._checked_links.update(proposal.links)
        self._committed.shifts.update(proposal.shifts)
        self._committed.fixed |= proposal.fixed
        self._committed.clock_driven |= proposal.clock_driven
        if not proposal.forward:
            return
        proposal.first_bound += [slot for slot in proposal.forward if slot not in self._committed.forward]
        self._committed.forward.update(proposal.forward)
        self._inherited.difference_update(proposal.forward)
        self._committed.backward.update(proposal.backward)
        for slot, value in proposal.forward.items():
            if slot.value == value:
                self._changed.discard(slot)
            else:
                self._changed.add(slot)
        self.renamed = self.renamed or bool(self._changed)

    def release(self, proposal: BindingSet) -> BindingSet:
        """Unbind the values that a match was the first to bind. Committing the result binds them again."""
        released = BindingSet()
        for slot in proposal.first_bound:
            value = self._committed.forward.pop(slot, None)
            self._changed.discard(slot)
            if value is not None:
                self._committed.backward.pop(Slot(slot.kind, value), None)
                released.forward[slot], released.backward[Slot(slot.kind, value)] = value, slot.value
        self._checked_links.clear()
        return released

    def _new_links(self, recorded: Key, sent: Key) -> list[tuple[Link, Link]]:
        """Return the pairs of links that no earlier match has checked, oldest first."""
        links: list[tuple[Link, Link]] = []
        for old_tip, new_tip in zip(recorded.chains, sent.chains, strict=False):
            pairs: list[tuple[Link, Link]] = []
            old: Link | None = old_tip
            new: Link | None = new_tip
            while old and new and (old, new) not in self._checked_links:
                pairs.append((old, new))
                old, new = old.previous, new.previous
            links += reversed(pairs)
        return links

    def _forward(self, old: Slot, proposal: BindingSet) -> str | None:
        return proposal.forward.get(old, self._committed.forward.get(old))

    def _backward(self, new: Slot, proposal: BindingSet) -> str | None:
        return proposal.backward.get(new, self._committed.backward.get(new))

    def _pair(self, old: Slot, new: Slot, proposal: BindingSet, elapsed: float) -> None:
        """Add the binding of a recorded value to today's value to the proposal, or raise `Conflict`."""
        if old.kind == "secret" and old == new:
            return  # A replayed reply handed this placeholder to the agent.
        if is_machine_fact(old):
            # These names may be ordinary words, so only the change that the machine explains is excused.
            names = self._machine_names
            if (new.value, old.value) in names and (old.value, new.value) not in names:
                raise Conflict(f"{clip(old.value, 60)} is now {clip(new.value, 60)}")
            if old != new and is_path(old.value) and is_path(new.value) and not self._forward(old, proposal):
                proposal.forward[old], proposal.backward[new] = new.value, old.value
            return
        committed = self._committed
        is_settled = (
            old not in proposal.forward
            and new not in proposal.backward
            and committed.forward.get(old) == new.value
            and committed.backward.get(new) == old.value
        )
        if is_settled and old.kind in ("port", "secret"):  # A fast path that most requests take.
            proposal.forward[old], proposal.backward[new] = new.value, old.value
            return
        change = f"{clip(old.value, 60)} is now {clip(new.value, 60)}"
        if old.kind == "secret":
            self._check_secret(old, new)
        if old in self.from_replies and not self._is_next_day(old, new):
            if old != new:
                raise Conflict(f"{change}, but it came from an earlier reply, so it must be repeated exactly")
            return
        if is_time(old):
            self._check_shift(old, new, proposal, elapsed, change)
            if old == new and self._forward(old, proposal) is not None:
                return  # A fixed date may equal the day of the recording, whose new value replies must get.
        elif new in self.from_replies:
            raise Conflict(f"{change}, but a recorded reply already uses the new value for something else")
        elif (bound := self._forward(old, proposal)) not in (None, new.value) and not (
            proposal.may_rebind and self._may_change(old, new, proposal)
        ):
            raise Conflict(
                f"{change}, but elsewhere it became {clip(bound or '', 60)}: equal values must stay equal"
            )
        elif (other := self._backward(new, proposal)) not in (None, old.value):
            raise Conflict(
                f"{change}, but {clip(other or '', 60)} also became that value: "
                "different values must stay different"
            )
        proposal.forward[old], proposal.backward[new] = new.value, old.value

    def _check_secret(self, old: Slot, new: Slot) -> None:
        """Raise `Conflict` if two placeholders are known to stand for different values."""
        if old == new:
            return
        if is_id_placeholder(new.value) and came_from_reply(old.value):
            raise Conflict(
                f"the redacted value {clip(old.value, 60)} came from a reply, but is now another one"
            )
        if is_id_placeholder(old.value) and is_id_placeholder(new.value):
            raise Conflict(
                f"the redacted value {old.value} is now another one, {new.value}. If it is a credential and "
                "not an id, read it from an environment variable, or list its field under `redact`"
            )
        was, number = _NUMBERED_SECRET(old.value), _NUMBERED_SECRET(new.value)
        # A run numbers its own secrets after the recording's, so a lower number came from a served reply.
        if number and int(number[1]) <= self._highest_secret and not (was and was[1] == number[1]):
            raise Conflict(
                f"the redacted value {clip(old.value, 60)} is now {clip(new.value, 60)}, "
                "which a reply gave for something else"
            )

    def _check_secret_in_header(self, host: str, name: str, old: Slot, new: Slot) -> None:
        """Raise `Conflict` if a header holds another credential than it did.

        These are not paired like other values, since a replay may well use one dummy key for every service.
        """
        self._check_secret(old, new)
        if old != new and {old, new} <= self._credentials.get(host, set()):
            raise Conflict(
                f"its {name} header held {old.value}, and now holds {new.value}, which the recording used "
                "for other calls. If both are dummies, give them different values"
            )

    def _is_next_day(self, old: Slot, new: Slot) -> bool:
        """Return whether a value is the day of the recording, and has become the day of this run."""
        if old == new or not old.kind.startswith("date") or parse_time(old) not in self._recording_days:
            return False
        return (parse_time(new) or 0) - (parse_time(old) or 0) in self._days_passed

    def _may_change(self, old: Slot, new: Slot, proposal: BindingSet) -> bool:
        """Return whether a value that is already bound may be bound to `new` instead.

        It may change once after each restart. It may also return to a value that it had before, because two
        deliveries of the same task may run interleaved.
        """
        is_free = old in self._inherited or self._committed.backward.get(new) == old.value
        return is_free and old not in proposal.forward

    def _check_shift(self, old: Slot, new: Slot, proposal: BindingSet, elapsed: float, change: str) -> None:
        """Raise `Conflict` if a date or time has moved, but not as far as the others of its kind."""
        old_time, new_time = parse_time(old) or 0, parse_time(new) or 0
        if old.kind == "epoch" and abs(old_time - self._recorded_at) > 366 * _SECONDS_PER_DAY:
            if old != new:
                raise Conflict(f"{change}, but it is too far from the time of recording to be a timestamp")
            return
        is_date = old.kind.startswith("date")
        family = old.kind[:4]  # All the date formats share one shift.
        moved = new_time - old_time
        # A replay is faster than its recording, so the gap between two clock readings is never the same.
        slack = 0 if is_date else self._duration + elapsed + _CLOCK_SLACK_SECONDS
        may_be_fresh = not is_date and max(abs(old_time - self._recorded_at), self._age) <= slack
        if not moved and not may_be_fresh:
            proposal.fixed.add(family)
            return
        expected = proposal.shifts.setdefault(family, self._committed.shifts.get(family, moved))
        if abs(moved - expected) > slack:
            unit = "days" if is_date else "seconds"
            raise Conflict(
                f"{change}, a shift of {moved:,.0f} {unit}, but the others shifted by {expected:,.0f}: "
                "all must move together"
            )
        if is_date:
            follows_clock = old_time in self._recording_days or moved in self._days_passed
        else:
            follows_clock = min(abs(old_time - self._recorded_at), abs(moved - self._age)) <= slack
        if follows_clock:
            proposal.clock_driven.add(family)

    def _check_fixed_times(self, proposal: BindingSet) -> None:
        """Raise `Conflict` if some dates moved while others stayed, unless the clock explains the move."""
        committed = self._committed
        shifts = committed.shifts | proposal.shifts
        for family in (committed.fixed | proposal.fixed) - committed.clock_driven - proposal.clock_driven:
            if family in shifts:
                what, unit = ("date", "days") if family == "date" else ("time", "seconds")
                raise Conflict(
                    f"a {what} shifted by {shifts[family]:,.0f} {unit} while another stayed as it was, and "
                    "that is not the time since the recording: all must move together"
                )


def _kinds(link: Link) -> list[str]:
    return [slot.kind for slot in link.slots]
