"""What a model call used and said, in terms that are the same for every provider."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Literal, TypeAlias

Finish: TypeAlias = Literal["stop", "tool_calls", "length", "refusal", "other"]


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. None is "not reported", which is never the same as 0."""

    model: str | None = None
    input_tokens: int | None = None
    """Includes cache reads and writes."""
    output_tokens: int | None = None
    """Includes reasoning."""
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_write_1h_tokens: int | None = None
    """The part of the cache writes that is kept for an hour, at a higher price."""
    input_audio_tokens: int | None = None
    output_audio_tokens: int | None = None
    reasoning_tokens: int | None = None
    web_searches: int | None = None
    service_tier: str | None = None
    """Set only when it is not the provider's standard one."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON text as the model wrote it, which need not be valid."""


@dataclass(frozen=True, slots=True)
class Stored:
    """A reply that the provider keeps, so that later calls can fetch it or go on from it."""

    id: str
    pending: bool = False
    """Whether the model is still at work, so that only a later fetch can report the usage."""
    fetched: bool = False
    """Whether this call only asked after a reply that another call began."""


@dataclass(frozen=True, slots=True)
class Reading:
    """The meaning of one model reply. It is derived on read, so a better dialect needs no new recording."""

    usage: Usage = Usage()
    sub_calls: tuple[Usage, ...] = ()
    """Work that is billed on top of `usage`."""
    reported_cost: Decimal | None = None
    """The host's own figure in USD, which beats any price table."""
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """Calls for the agent to make; the provider's own tools are not among them."""
    finish: Finish | None = None
    terminated: bool = False
    """Whether the reply reached its format's own end mark."""
    error: str | None = None
    """An error that the reply reports, under any status."""
    stored: Stored | None = None


def usages(reading: Reading) -> list[Usage]:
    """All that a call is billed for. A sub-call that names no model ran on the call's own."""
    model = reading.usage.model
    return [reading.usage, *(one if one.model else replace(one, model=model) for one in reading.sub_calls)]


def counted_elsewhere(readings: Sequence[Reading | None]) -> set[int]:
    """The places of the calls whose usage another of them reports: a stored reply is billed only once."""
    found: set[int] = set()
    waiting: dict[str, list[int]] = {}
    reported: set[str] = set()
    for place, reading in enumerate(readings):
        if reading is None or (stored := reading.stored) is None:
            continue
        if not stored.fetched:  # The same call made again is billed again.
            waiting[stored.id] = []
            reported.discard(stored.id)
        if stored.id in reported:
            found.add(place)
        elif stored.pending or reading.usage.output_tokens is None:
            waiting.setdefault(stored.id, []).append(place)
        else:
            found.update(waiting.pop(stored.id, ()))
            reported.add(stored.id)
    return found
