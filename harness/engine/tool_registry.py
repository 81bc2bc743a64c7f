"""What the user declared about a call: whether it is an effect, and whether it really runs."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from urllib.parse import urlsplit

from harness.core.events import Change
from harness.core.exchange import FunctionRequest, HttpRequest, Json, Kind, Request, header
from harness.core.mcp import PREFIX, TOOL_CALL, McpRequest
from harness.core.tools import Tool, selects, short_name, target_of
from harness.dialects.counting import only_inspects

_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
_IDEMPOTENT_METHODS = frozenset({"PUT", "DELETE"})


class Toolbox:
    def __init__(
        self,
        tools: Sequence[Tool] = (),
        live: Sequence[str] = (),
        is_live_host: Callable[[str, int], bool] = lambda host, port: False,
    ) -> None:
        self._tools = tools
        self._live = live
        self._is_live_host = is_live_host
        self._namesakes: set[str] = set()
        self.tell_apart(tool.target for tool in tools if ":" in tool.target and " " not in tool.target)

    def tell_apart(self, function_names: Iterable[str]) -> None:
        counts = Counter(short_name(name) for name in set(function_names) if not name.startswith(PREFIX))
        self._namesakes |= {name for name, times in counts.items() if times > 1}

    def matched_name(self, name: str) -> str:
        """A function may move to another module without a new recording, unless it has a namesake."""
        short = short_name(name)
        return name if short in self._namesakes or name.startswith(PREFIX) else short

    def behind(self, alias: str) -> str | None:
        """The function of the tool object that goes by this name."""
        return next((self.matched_name(one.target) for one in self._tools if one.alias == alias), None)

    def declared(self, kind: Kind, request: Request) -> Tool | None:
        """The last declaration wins, so a run's own options beat the project's."""
        for tool in reversed(self._tools):
            if self.covers(tool.target, kind, request):
                return tool
        return None

    def is_live(self, kind: Kind, request: Request) -> bool:
        if self._live and any(self.covers(target, kind, request) for target in self._live):
            return True
        if isinstance(request, McpRequest):
            is_remote = "://" in request.server
            return request.must_arrive or (is_remote and self._is_live_host(*address(request.server)))
        return isinstance(request, HttpRequest) and self._is_live_host(*address(request.url))

    def is_skipped(self, kind: Kind, request: Request) -> bool:
        """Whether this is a function whose body, and so whose children, a replay does not run."""
        return (
            kind == "function"
            and self.declared(kind, request) is not None
            and not self.is_live(kind, request)
        )

    def key_of(self, kind: Kind, request: Request) -> str | None:
        tool = self.declared(kind, request)
        name = tool.key if tool and tool.key else "idempotency-key"
        fields = arguments_of(request)
        if tool and tool.key and isinstance(fields, dict) and fields.get(name) not in (None, ""):
            return str(fields[name])
        return (header(request.headers, name.lower()) or None) if isinstance(request, HttpRequest) else None

    def without_key(self, kind: Kind, request: Request) -> Json:
        tool = self.declared(kind, request)
        fields = arguments_of(request)
        if tool and tool.key and isinstance(fields, dict):
            return {name: value for name, value in fields.items() if name != tool.key}
        return fields

    def change(self, kind: Kind, request: Request) -> Change | None:
        """None for a call that is not an effect."""
        tool = self.declared(kind, request)
        method = request.method if isinstance(request, HttpRequest) else None
        if tool.role == "read" if tool else _seems_a_read(kind, request):
            return None
        arguments = identity = self.without_key(kind, request)
        if tool and tool.identity is not None and isinstance(arguments, dict):
            # A name that the call lacks must not make all calls look alike.
            named = all(name in arguments for name in tool.identity)
            identity = {name: arguments[name] for name in tool.identity} if named else arguments
        return Change(
            target_of(kind, request),
            tool.role if tool else "effect",
            arguments,
            identity,
            self.key_of(kind, request),
            bool(tool and tool.idempotent)
            or method in _IDEMPOTENT_METHODS
            or _hinted(request, "idempotentHint"),
            declared=tool is not None,
            undoes=next((one.target for one in self._tools if tool and one.undo == tool.target), None),
            target=tool.target if tool else None,
        )

    def covers(self, target: str, kind: Kind, request: Request) -> bool:
        if isinstance(request, FunctionRequest) and " " not in target:
            return self.matched_name(target) == self.matched_name(request.name)
        return selects(target, kind, request)


def _seems_a_read(kind: Kind, request: Request) -> bool:
    if isinstance(request, McpRequest):
        return request.method != TOOL_CALL or _hinted(request, "readOnlyHint")
    if kind != "http" or not isinstance(request, HttpRequest):
        return True
    return request.method in _SAFE_METHODS or (request.method == "POST" and only_inspects(request))


def _hinted(request: Request, hint: str) -> bool:
    return isinstance(request, McpRequest) and request.hints.get(hint) is True


def arguments_of(request: Request) -> Json:
    return request.arguments if isinstance(request, FunctionRequest) else request.body


@lru_cache(maxsize=64)
def address(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
