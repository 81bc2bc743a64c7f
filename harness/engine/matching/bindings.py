"""Pairs each recorded volatile value with its value in the current run, and keeps the pairs consistent."""

from dataclasses import dataclass, field

from harness.core.text import clip
from harness.engine.matching.keys import Key, Link
from harness.engine.matching.volatile import Slot, is_time, parse_time

_SECONDS_PER_DAY = 86_400
_CLOCK_SLACK_SECONDS = 300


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

    def __init__(self, recorded_at: float, duration: float) -> None:
        self.from_replies: set[Slot] = set()
        """The values that the agent got from replies. It has to repeat them exactly."""
        self.renamed = False
        """Whether any value has ever been bound to a different one."""
        self._recorded_at = recorded_at
        self._duration = duration
        self._committed = BindingSet()
        self._changed: set[Slot] = set()
        self._checked_links: set[tuple[Link, Link]] = set()
        self._inherited: set[Slot] = set()
        """The values that were bound before the agent's last restart, and have not been bound since."""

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
        # Values outside the matched parts never cause a conflict. They are bound only if both are free.
        for name, slots in recorded.unmatched_slots.items():
            for old, new in zip(slots, sent.unmatched_slots.get(name, ()), strict=False):
                free = self._forward(old, proposal) is None and self._backward(new, proposal) is None
                if free and old.kind == new.kind and old not in self.from_replies:
                    proposal.forward[old], proposal.backward[new] = new.value, old.value
        return proposal

    def commit(self, proposal: BindingSet) -> None:
        """Add a proposal to the run's bindings."""
        self._checked_links.update(proposal.links)
        self._committed.shifts.update(proposal.shifts)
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
        if old in self.from_replies:
            if old != new:
                raise Conflict(f"{change}, but it came from an earlier reply, so it must be repeated exactly")
            return
        if is_time(old):
            self._check_shift(old, new, proposal, elapsed, change)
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

    def _may_change(self, old: Slot, new: Slot, proposal: BindingSet) -> bool:
        """Return whether a value that is already bound may be bound to `new` instead.

        It may change once after each restart. It may also return to a value that it had before, because two
        deliveries of the same task may run interleaved.
        """
        is_free = old in self._inherited or self._committed.backward.get(new) == old.value
        return is_free and old not in proposal.forward

    def _check_shift(self, old: Slot, new: Slot, proposal: BindingSet, elapsed: float, change: str) -> None:
        """Raise `Conflict` unless a date or time has moved as far as the others of its kind."""
        old_time, new_time = parse_time(old) or 0, parse_time(new) or 0
        if old.kind == "epoch" and abs(old_time - self._recorded_at) > 366 * _SECONDS_PER_DAY:
            if old != new:
                raise Conflict(f"{change}, but it is too far from the time of recording to be a timestamp")
            return
        is_date = old.kind.startswith("date")
        family = old.kind[:4]  # All the date formats share one shift.
        moved = new_time - old_time
        expected = proposal.shifts.setdefault(family, self._committed.shifts.get(family, moved))
        # A replay is faster than its recording, so the gap between two clock readings is never the same.
        slack = 0 if is_date else self._duration + elapsed + _CLOCK_SLACK_SECONDS
        if abs(moved - expected) > slack:
            unit = "days" if is_date else "seconds"
            raise Conflict(
                f"{change}, a shift of {moved:,.0f} {unit}, but the others shifted by {expected:,.0f}: "
                "all must move together"
            )


def _kinds(link: Link) -> list[str]:
    return [slot.kind for slot in link.slots]
