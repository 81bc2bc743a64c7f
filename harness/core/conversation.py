"""The contents of a model request, in a form that is the same for every provider."""

from typing import TypeAlias

from harness.core.exchange import Json
from harness.core.lazy import dataclass


@dataclass(frozen=True, slots=True)
class Said:
    """A part of a message that is neither a tool call nor a tool result."""

    role: str
    content: Json
    """A str for text. Anything else, such as an image, stays in the provider's own format."""


@dataclass(frozen=True, slots=True)
class Called:
    """A tool call that the model made earlier in the conversation."""

    id: str
    name: str
    arguments: Json
    """The parsed arguments, or the text as it was sent if that is not valid JSON."""


@dataclass(frozen=True, slots=True)
class Returned:
    """The result of a tool call, as the agent passed it to the model."""

    id: str
    content: Json
    """The result, which is a str if it consists only of text."""
    is_error: bool = False
    """Whether the agent marked the result as a failure. Not every format has such a flag."""


Entry: TypeAlias = Said | Called | Returned


@dataclass(frozen=True, slots=True)
class Conversation:
    """A model request, split into its settings, its tools and its message history."""

    settings: Json
    """The request body without the message history."""
    tools: dict[str, Json]
    """The JSON Schema of each tool's arguments, by the tool's name."""
    entries: tuple[Entry, ...]
    after: str | None = None
    """The id of the stored reply that this request continues. The provider holds the earlier history."""
    thread: str | None = None
    """The id of a conversation that the provider holds, and that this request adds to."""
