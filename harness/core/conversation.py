"""What a model request holds, in terms that are the same for every provider."""

from dataclasses import dataclass
from typing import TypeAlias

from harness.core.exchange import Json


@dataclass(frozen=True, slots=True)
class Said:
    """One piece of a message that is neither a tool call nor its result."""

    role: str
    content: Json
    """A str for text. Anything else, such as an image, is in the provider's own form."""


@dataclass(frozen=True, slots=True)
class Called:
    id: str
    name: str
    arguments: Json
    """Parsed, or the text as it was sent if that is not valid JSON."""


@dataclass(frozen=True, slots=True)
class Returned:
    id: str
    content: Json
    """A str if it is all text."""
    is_error: bool = False
    """Whether the agent marked it as a failure. Not every format has such a mark."""


Entry: TypeAlias = Said | Called | Returned


@dataclass(frozen=True, slots=True)
class Conversation:
    settings: Json
    """The body less its history."""
    tools: dict[str, Json]
    """The JSON Schema of each tool's arguments, by the tool's name."""
    entries: tuple[Entry, ...]
    after: str | None = None
    """The id of the stored reply that it goes on from. The provider holds all that came before."""
    thread: str | None = None
    """The id of a conversation that the provider holds, and to which this call adds."""
