"""Which of today's values stands for which recorded one."""

from dataclasses import dataclass, field

from harness.core.text import clip
from harness.engine.matching.keys import Key, Link
from harness.engine.matching.volatile import Slot, is_time, moment

_DAY = 86_400
_CLOCK_SLACK = 300


class Conflict(Exception):
    """A volatile value cannot be renamed. The message says why."""


@dataclass
class Trial:
    """What one match would add to the bindings."""

    forward: dict[Slot, str] = field(default_factory=dict)
    backward: dict[Slot, str] = field(default_factory=dict)
    shifts: dict[str, float] = field(default_factory=dict)
    links: list[tuple[Link, Link]] = field(default_factory=list)
    fresh: list[Slot] = field(default_factory=list)
    anew: bool = False


class Bindings:
    def __init__(self, recorded_at: float, duration: float) -> None:
        self.from_replies: set[Slot] = set()
        """Values that the agent was told. It has to repeat them exactly."""
        self.renamed = False
        self._recorded_at = recorded_at
        self._duration = duration
        self._kept = Trial()
        self._changed: set[Slot] = set()
        self._agreed: set[tuple[Link, Link]] = set()
        self._inherited: set[Slot] = set()
        """Bound before the agent was last started, and not since."""

    def restart(self) -> None:
        self._inherited = set(self._kept.forward)
        self._agreed.clear()

    def today(self, slot: Slot) -> str:
        return self._kept.forward.get(slot, slot.value)

    def changed_ports(self) -> list[str] | None:
        """As they were recorded. None if anything else has changed too."""
        if any(slot.kind != "port" for slot in self._changed):
            return None
        return [slot.value for slot in self._changed]

    def recorded(self, slot: Slot) -> str:
        return self._kept.backward.get(slot, slot.value)

    def attempt(self, recorded: Key, sent: Key, elapsed: float, *, anew: bool = False) -> Trial:
        """Raises Conflict, and binds nothing until `keep`. `anew` lets an earlier attempt's values go."""
        trial = Trial(links=self._new_links(recorded, sent), anew=anew)
        for old, new in trial.links:
            if old.slots != new.slots and _kinds(old) != _kinds(new):
                raise Conflict("the requests hold different kinds of volatile value")
            for was, now in zip(old.slots, new.slots, strict=True):
                self._pair(was, now, trial, elapsed)
        for name, slots in recorded.loose.items():
            for was, now in zip(slots, sent.loose.get(name, ()), strict=False):
                free = (
                    self._bound(was, "forward", trial) is None and self._bound(now, "backward", trial) is None
                )
                if free and was.kind == now.kind and was not in self.from_replies:
                    trial.forward[was], trial.backward[now] = now.value, was.value
        return trial

    def forget(self, trial: Trial) -> Trial:
        """Free the values that one match was the first to bind. Keeping the result binds them again."""
        freed = Trial()
        for slot in trial.fresh:
            value = self._kept.forward.pop(slot, None)
            self._changed.discard(slot)
            if value is not None:
                self._kept.backward.pop(Slot(slot.kind, value), None)
                freed.forward[slot], freed.backward[Slot(slot.kind, value)] = value, slot.value
        self._agreed.clear()
        return freed

    def keep(self, trial: Trial) -> None:
        self._agreed.update(trial.links)
        self._kept.shifts.update(trial.shifts)
        if not trial.forward:
            return
        trial.fresh += [slot for slot in trial.forward if slot not in self._kept.forward]
        self._kept.forward.update(trial.forward)
        self._inherited.difference_update(trial.forward)
        self._kept.backward.update(trial.backward)
        for slot, value in trial.forward.items():
            (self._changed.discard if slot.value == value else self._changed.add)(slot)
        self.renamed = self.renamed or bool(self._changed)

    def _new_links(self, recorded: Key, sent: Key) -> list[tuple[Link, Link]]:
        links: list[tuple[Link, Link]] = []
        for old_tip, new_tip in zip(recorded.chains, sent.chains, strict=False):
            pairs: list[tuple[Link, Link]] = []
            old: Link | None = old_tip
            new: Link | None = new_tip
            while old and new and (old, new) not in self._agreed:
                pairs.append((old, new))
                old, new = old.before, new.before
            links += reversed(pairs)
        return links

    def _bound(self, slot: Slot, direction: str, trial: Trial) -> str | None:
        value: str | None = getattr(trial, direction).get(slot, getattr(self._kept, direction).get(slot))
        return value

    def _pair(self, was: Slot, now: Slot, trial: Trial, elapsed: float) -> None:
        if was.kind == "secret" and was == now:
            return  # A placeholder that a replayed reply handed to the agent.
        kept, is_new = self._kept, was not in trial.forward and now not in trial.backward
        is_settled = is_new and kept.forward.get(was) == now.value and kept.backward.get(now) == was.value
        if is_settled and was.kind in ("port", "secret"):  # As in every request of most runs.
            trial.forward[was], trial.backward[now] = now.value, was.value
            return
        changed = f"{clip(was.value, 60)} is now {clip(now.value, 60)}"
        if was in self.from_replies:
            if was != now:
                raise Conflict(f"{changed}, but a value that came from an earlier reply is never volatile")
            return
        if is_time(was):
            self._shift(was, now, trial, elapsed, changed)
        elif now in self.from_replies:
            raise Conflict(f"{changed}, which the recording holds as another value")
        elif (before := self._bound(was, "forward", trial)) not in (None, now.value) and not (
            trial.anew and self._may_change(was, now, trial)
        ):
            raise Conflict(
                f"{changed}, but elsewhere it is {clip(before or '', 60)}: equal values must stay equal"
            )
        elif (other := self._bound(now, "backward", trial)) not in (None, was.value):
            raise Conflict(
                f"{changed}, and so is {clip(other or '', 60)}: different values must stay different"
            )
        trial.forward[was], trial.backward[now] = now.value, was.value

    def _may_change(self, was: Slot, now: Slot, trial: Trial) -> bool:
        """Once in each attempt, or back: two deliveries of one task may take turns."""
        is_free = was in self._inherited or self._kept.backward.get(now) == was.value
        return is_free and was not in trial.forward

    def _shift(self, was: Slot, now: Slot, trial: Trial, elapsed: float, changed: str) -> None:
        old, new = moment(was) or 0, moment(now) or 0
        if was.kind == "epoch" and abs(old - self._recorded_at) > 366 * _DAY:
            if was != now:
                raise Conflict(f"{changed}, and is too far from the time of recording to be a timestamp")
            return
        is_date = was.kind.startswith("date")
        unit = "days" if is_date else "seconds"
        shift = trial.shifts.setdefault(was.kind[:4], self._kept.shifts.get(was.kind[:4], new - old))
        # A replay is quicker than its recording, so two readings of the clock are never the same way apart.
        slack = 0 if is_date else self._duration + elapsed + _CLOCK_SLACK
        if abs(new - old - shift) > slack:
            raise Conflict(
                f"{changed}, {new - old:,.0f} {unit} on, but the others moved by {shift:,.0f}: "
                "all must move together"
            )


def _kinds(link: Link) -> list[str]:
    return [slot.kind for slot in link.slots]
