"""An exchange: one request, its reply, and how it ended.

JSON values in these types are shared between exchanges, which is how a long history is held
once. Never change one in place.
"""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from concurrent.futures import Future

Json: TypeAlias = Any
Headers: TypeAlias = tuple[tuple[str, str], ...]
"""In wire order, with lower-case names."""

Kind: TypeAlias = Literal["model", "http", "function", "mcp"]
BodyForm: TypeAlias = Literal["none", "json", "text", "base64", "form", "multipart"]

Ending: TypeAlias = Literal["complete", "dropped", "unreachable", "stalled", "abandoned"]
"""
complete     the whole reply arrived; an error status or an exception is a whole reply too
dropped      the connection broke, before the reply or in the middle of it
unreachable  no connection was made, so the request never arrived
stalled      the other side went silent while the agent was waiting for more
abandoned    the agent stopped reading while there was more to come
"""


def set_only(**fields: Json) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if value is not None}


def header(headers: Headers, name: str) -> str | None:
    for key, value in headers:
        if key == name:
            return value
    return None


@dataclass(frozen=True, slots=True)
class WireRequest:
    """An HTTP request as the agent sent it, secrets and all. It never reaches a file."""

    method: str
    url: str
    headers: Headers
    content: bytes


@dataclass(frozen=True, slots=True)
class HttpRequest:
    """An HTTP request, redacted, with its body read for its meaning."""

    method: str
    url: str
    headers: Headers = ()
    form: BodyForm = "none"
    body: Json = None


@dataclass(frozen=True, slots=True)
class FunctionRequest:
    name: str
    """`module:qualified.name`."""
    arguments: dict[str, Json]
    """By parameter name, with defaults applied."""


class Chunk(NamedTuple):
    at: float
    """Seconds since the request was made."""
    data: bytes


@dataclass(frozen=True, slots=True)
class HttpReply:
    """A reply with its Content-Encoding undone, and without the headers that frame its body."""

    status: int
    headers: Headers = ()
    chunks: tuple[Chunk, ...] = ()
    streamed: bool = False
    """Whether its length was unknown at the start. If not, a whole body is one chunk."""

    @property
    def body(self) -> bytes:
        chunks = self.chunks
        return chunks[0].data if len(chunks) == 1 else b"".join([chunk.data for chunk in chunks])


@dataclass(frozen=True, slots=True)
class Raised:
    """An exception, as data."""

    type: str
    """`module:qualified.name`."""
    message: str
    state: Json = None
    """What else is needed to build it again. None means that the message is its only argument."""


@dataclass(frozen=True, slots=True)
class FunctionReply:
    value: Json = None
    error: Raised | None = None
    items: tuple[Json, ...] | None = None
    """What a generator yielded before it returned or raised."""


Request: TypeAlias = HttpRequest | FunctionRequest
Reply: TypeAlias = HttpReply | FunctionReply


@dataclass(frozen=True, slots=True)
class Exchange:
    index: int
    """Its place among the cassette's exchanges, from 0, in the order in which they began."""
    kind: Kind
    request: Request
    reply: Reply | None
    ending: Ending = "complete"
    started: float = 0.0
    """Seconds since the run began."""
    duration: float = 0.0
    parent: int | None = None
    """The index of the declared function inside which it was made."""
    detail: str | None = None
    """Why it did not complete, in the client's or the system's words. In a draft, why it is of no use."""
    overlaps: int = 0
    """How many of the later exchanges began before it had ended."""


@dataclass(frozen=True, slots=True)
class Delivery:
    """What a tap is to hand the agent: wait, send what there is of the reply, then end that way."""

    reply: Reply | None
    ending: Ending = "complete"
    detail: str | None = None
    _: KW_ONLY
    delay: float = 0.0
    """Seconds on the run's clock before anything is sent."""
    stop_at: int | None = None
    """Stop the agent once this many chunks or items are sent. 0 is after the delay, before the status."""
    gates: "tuple[tuple[int, Future[None]], ...]" = ()
    """Once that many chunks are sent, wait for that: an MCP server goes on when its client has answered."""
