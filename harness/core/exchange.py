"""The types that describe an exchange: one request, its reply, and how it ended.

JSON values in these types are shared between exchanges, so that a long message history is held in memory only
once. Never modify them in place. A body with a long history is built when it is read (see `long_histories`),
so do not keep the body of every request, or rely on its id.
"""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from harness.core.lazy import dataclass
from harness.core.reach import Reach
from harness.core.workspace import FolderChanges

if TYPE_CHECKING:
    from concurrent.futures import Future

Json: TypeAlias = Any
Headers: TypeAlias = tuple[tuple[str, str], ...]
"""HTTP headers as (name, value) pairs, in wire order and with lower-case names."""

Kind: TypeAlias = Literal["model", "http", "function", "mcp"]
BodyForm: TypeAlias = Literal["none", "json", "text", "base64", "form", "multipart"]

Ending: TypeAlias = Literal["complete", "dropped", "unreachable", "stalled", "abandoned"]
"""How a call ended.

complete     the whole reply arrived; an error status or an exception is a whole reply too
dropped      the connection broke, before the reply or in the middle of it
unreachable  no connection was made, so the request never arrived
stalled      the other side went silent while the agent was waiting for more
abandoned    the agent stopped reading while there was more to come
"""

JSON_HEADERS: Headers = (("content-type", "application/json"),)
DEFAULT_PORTS = {"http": 80, "https": 443}


def set_only(**fields: Json) -> dict[str, Json]:
    """Return the keyword arguments that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def header(headers: Headers, name: str) -> str | None:
    """Return the first value of a header, or None if it is absent. `name` must be in lower case."""
    for key, value in headers:
        if key == name:
            return value
    return None


def decode_headers(raw: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Return headers that are given as bytes as text, with their names in lower case."""
    return tuple([(name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in raw])


@dataclass(frozen=True, slots=True)
class WireRequest:
    """An HTTP request exactly as the agent sent it. It may hold secrets, so it is never written to a file."""

    method: str
    url: str
    headers: Headers
    content: bytes


class _MayDeferBody:
    """Builds `body` on each access, once `defer_body` has emptied that slot."""

    __slots__ = ("_build_body",)

    if not TYPE_CHECKING:  # A type checker would otherwise accept any attribute.

        def __getattr__(self, name):
            return self._build_body() if name == "body" else object.__getattribute__(self, name)


@dataclass(frozen=True, slots=True)
class HttpRequest(_MayDeferBody):
    """An HTTP request with its secrets redacted and its body parsed."""

    method: str
    url: str
    headers: Headers = ()
    form: BodyForm = "none"
    body: Json = None


def defer_body(request: HttpRequest, build: Callable[[], Json]) -> None:
    """Make a request drop its body, and call `build` for an equal one whenever it is read."""
    object.__setattr__(request, "_build_body", build)
    object.__delattr__(request, "body")


@dataclass(frozen=True, slots=True)
class FunctionRequest:
    """A call of a declared Python function."""

    name: str
    """The name of the function, as `module:qualified.name`."""
    arguments: dict[str, Json]
    """The arguments by parameter name, with defaults applied."""
    defaults: tuple[str, ...] = field(default=(), compare=False, repr=False, kw_only=True)
    """The arguments that have their default value."""


class Chunk(NamedTuple):
    """One piece of the body of an HTTP reply."""

    at: float
    """When the piece arrived, in seconds since the request was made."""
    data: bytes
    """The bytes of the piece."""


_LAYOUT_SLOT = "_layout"


class _MayKnowLayout:
    """A slot that is not a field, so that a changed copy of a reply does not inherit it."""

    __slots__ = (_LAYOUT_SLOT,)


@dataclass(frozen=True, slots=True)
class HttpReply(_MayKnowLayout):
    """An HTTP reply, with its Content-Encoding decoded and without the headers that frame its body."""

    status: int
    """The HTTP status code."""
    headers: Headers = ()
    """The headers as (name, value) pairs, in wire order and with lower-case names."""
    chunks: tuple[Chunk, ...] = ()
    """The pieces of the body, in the order in which they arrived."""
    streamed: bool = False
    """Whether the length of the body was unknown at the start. If it was known, the body is one chunk."""

    @property
    def body(self) -> bytes:
        """The whole body, with its chunks joined."""
        chunks = self.chunks
        return chunks[0].data if len(chunks) == 1 else b"".join([chunk.data for chunk in chunks])


def note_layout(reply: HttpReply, layout: str) -> None:
    """Note that a reply's body is JSON that was written in this layout, so that nobody need find that out."""
    object.__setattr__(reply, _LAYOUT_SLOT, layout)


def known_layout(reply: HttpReply) -> str | None:
    """Return what `note_layout` was told of this very object, or None."""
    return getattr(reply, _LAYOUT_SLOT, None)


@dataclass(frozen=True, slots=True)
class Raised:
    """An exception, stored as data."""

    type: str
    """The class of the exception, as `module:qualified.name`."""
    message: str
    state: Json = None
    """Any other data needed to rebuild the exception. None means that the message is its only argument."""


@dataclass(frozen=True, slots=True)
class FunctionReply:
    """The result of a call of a declared Python function."""

    value: Json = None
    """The return value, encoded as JSON."""
    error: Raised | None = None
    """The exception that the function raised, or None if it returned."""
    items: tuple[Json, ...] | None = None
    """The items that a generator yielded before it returned or raised. None for an ordinary function."""


Request: TypeAlias = HttpRequest | FunctionRequest
Reply: TypeAlias = HttpReply | FunctionReply


@dataclass(frozen=True, slots=True)
class Exchange:
    """One recorded call: its request, its reply and its timing."""

    index: int
    """The position in the cassette, counted from 0 in the order in which the exchanges began."""
    kind: Kind
    request: Request
    reply: Reply | None
    ending: Ending = "complete"
    started: float = 0.0
    """When the call began, in seconds since the start of the run."""
    duration: float = 0.0
    parent: int | None = None
    """The index of the declared function call inside which this call was made."""
    detail: str | None = None
    """The client's or the system's reason why the call did not complete. In a draft, why it is unusable."""
    overlaps: int = 0
    """How many later exchanges began before this one ended."""
    ended: float | None = None
    """When the agent had the end of it, in seconds since the start of the run. Format 1 does not say."""
    stale: str | None = None
    """How the request was changed after the reply was recorded, if the reply may no longer fit it."""
    reach: Reach | None = field(default=None, kw_only=True)
    """The files and hosts that a function reached while it was recorded, if that was observed."""
    files: tuple[FolderChanges, ...] = field(default=(), kw_only=True)
    """What the call changed in watched folders."""


@dataclass(frozen=True, slots=True)
class Delivery:
    """What the agent receives for a call.

    The harness waits for `delay`, sends as much of `reply` as there is, and then ends the call as `ending`
    says.
    """

    reply: Reply | None
    """The reply to send, or None to send nothing."""
    ending: Ending = "complete"
    """How the call ends: "complete", "dropped", "unreachable", "stalled" or "abandoned"."""
    detail: str | None = None
    """The reason why the call did not complete, if there is one."""
    _: KW_ONLY
    delay: float = 0.0
    """How many seconds pass on the run's clock before anything is sent."""
    stop_at: int | None = None
    """Stop the agent after this many chunks or items. 0 means after the delay but before the status."""
    gates: "tuple[tuple[int, Future[None]], ...]" = ()
    """Pairs of a chunk count and a future. After that many chunks, sending pauses until the future is done.

    An MCP server pauses like this until its client has answered a request.
    """
