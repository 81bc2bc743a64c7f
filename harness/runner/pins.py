"""Reads the `pin` option, and checks after a run that each pin still names the step that it was meant for."""

from collections.abc import Iterator, Sequence

from harness.core.errors import UsageError
from harness.core.exchange import Exchange
from harness.core.lazy import lazy_regex
from harness.core.text import clip, count
from harness.engine.matching.matcher import Matcher
from harness.engine.refresh.pins import Pin
from harness.engine.tool_registry import ToolRegistry
from harness.runner.scenarios.targets import Targets

_NUMBERED = lazy_regex(r"(.+)#([1-9][0-9]{0,8})")


def read_pins(
    given: Sequence[int | str], trunk: Sequence[Exchange], matcher: Matcher, tool_registry: ToolRegistry
) -> list[Pin]:
    """Return the pinned exchanges of a cassette. Raise UsageError if a pin names none that is replayed."""
    targets, pins = Targets(trunk, tool_registry), {}
    for name in given:
        index = _index_of(name, trunk, targets)
        if index is None:
            raise UsageError(
                f"`pin` holds {clip(repr(name))}, which names none of the {count(len(trunk), 'step')} of the "
                f"cassette. Give an index from `harness show`, or a name such as model#2.\n"
                f"{targets.describe()}"
            )
        exchange = trunk[index]
        if not matcher.is_replayed(exchange):
            raise UsageError(
                f"`pin` holds {clip(repr(name))}, but {clip(targets.name(exchange))} really runs in every "
                "replay. Pin a call that it makes, or pass its function in `reads` or `effects`."
            )
        if not any(other is exchange for other in matcher.exchanges):
            raise UsageError(
                f"`pin` holds {clip(repr(name))}, but that call is made inside step {exchange.parent}, which "
                "a replay skips. Pin that step instead."
            )
        pins[index] = Pin(name, exchange)
    return list(pins.values())


def lost_pins(pins: Sequence[Pin], trunk: Sequence[Exchange], tool_registry: ToolRegistry) -> Iterator[str]:
    """Yield a message for each pin whose reply the next refresh of this new trunk would not keep."""
    targets = Targets(trunk, tool_registry)
    for pin in pins:
        name = clip(repr(pin.given))
        if pin.step is None:
            yield (
                f"The recording is not stored, because the agent never reached the pinned step {name}, and "
                "its reply would be lost. If the test no longer needs it, remove it from `pin`."
            )
        elif _index_of(pin.given, trunk, targets) != pin.step:
            target = targets.name(pin.exchange)
            number = targets.selected(target).index(pin.step) + 1
            yield (
                f"The recording is not stored, because the pinned step {name} has moved, and the next "
                f'refresh would keep another reply. Write pin="{clip(target)}#{number}" instead.'
            )


def _index_of(name: int | str, trunk: Sequence[Exchange], targets: Targets) -> int | None:
    if isinstance(name, int):
        return name if name < len(trunk) else None
    numbered = _NUMBERED.fullmatch(name)
    target, number = (numbered[1], int(numbered[2])) if numbered else (name, 1)
    selected = targets.selected(targets.resolve(target))
    return selected[number - 1] if number <= len(selected) else None
