"""The token usage and the content of a model reply, in a form that is the same for every provider."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Literal, TypeAlias

from harness.core.lazy import dataclass

Finish: TypeAlias = Literal["stop", "tool_calls", "length", "refusal", "other"]


@dataclass(frozen=True, slots=True)
class Usage:
    """The token counts of one call. None means that the provider did not report a count, which is not 0."""

    model: str | None = None
    input_tokens: int | None = None
    """All input tokens, including cache reads and writes."""
    output_tokens: int | None = None
    """All output tokens, including reasoning."""
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_write_1h_tokens: int | None = None
    """The part of the cache writes that is kept for an hour, at a higher price."""
    input_audio_tokens: int | None = None
    output_audio_tokens: int | None = None
    reasoning_tokens: int | None = None
    web_searches: int | None = None
    service_tier: str | None = None
    """The service tier, or None for the provider's standard tier."""
    cache_write_12h_tokens: int | None = None
    """The part of the cache writes that is kept for 12 hours, at a higher price."""
    cache_read_audio_tokens: int | None = None
    """The audio among the cache reads. It is also part of `input_audio_tokens`."""
    region: str | None = None
    """The region to which the reply says that inference was confined, or None if it could run anywhere."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call that the model asks the agent to make."""

    id: str
    name: str
    arguments: str
    """The JSON text as the model wrote it, which may be invalid."""


@dataclass(frozen=True, slots=True)
class Stored:
    """A reply that the provider keeps, so that later calls can fetch it or continue from it."""

    id: str
    pending: bool = False
    """Whether the model is still working, in which case only a later fetch can report the usage."""
    fetched: bool = False
    """Whether this call only fetched a reply that another call started."""


@dataclass(frozen=True, slots=True)
class Reading:
    """The parsed form of one model reply.

    It is derived whenever a cassette is read, so an improved dialect needs no new recording.
    """

    usage: Usage = Usage()
    sub_calls: tuple[Usage, ...] = ()
    """Work that is billed in addition to `usage`."""
    reported_cost: Decimal | None = None
    """The cost in USD as the provider reported it. It takes precedence over any price table."""
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls that the agent should make. Tools that the provider runs itself are not included."""
    finish: Finish | None = None
    terminated: bool = False
    """Whether the reply reached the end marker of its format."""
    error: str | None = None
    """An error that the reply reports, whatever its HTTP status."""
    stored: Stored | None = None


def usages(reading: Reading) -> list[Usage]:
    """Return every usage that a call is billed for. A sub-call without a model uses the main call's model."""
    model = reading.usage.model
    return [
        reading.usage,
        *(usage if usage.model else replace(usage, model=model) for usage in reading.sub_calls),
    ]


def counted_elsewhere(readings: Sequence[Reading | None]) -> set[int]:
    """Return the indexes of the calls whose usage another call reports. A stored reply is billed once.

    Fetching a reply that was started before these calls costs nothing either.
    """
    indexes: set[int] = set()
    waiting: dict[str, list[int]] = {}
    reported: set[str] = set()
    for index, reading in enumerate(readings):
        if reading is None or (stored := reading.stored) is None:
            continue
        if not stored.fetched:  # Making the call again, unlike fetching it, is billed again.
            waiting[stored.id] = []
            reported.discard(stored.id)
        if stored.id in reported or stored.id not in waiting:
            indexes.add(index)
        elif stored.pending or reading.usage.output_tokens is None:
            waiting.setdefault(stored.id, []).append(index)
        else:
            indexes.update(waiting.pop(stored.id, ()))
            reported.add(stored.id)
    return indexes
