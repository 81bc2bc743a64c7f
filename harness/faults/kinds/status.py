"""The `status` fault: the reply is an HTTP error, in the provider's own format."""

from collections.abc import Sequence
from http import HTTPStatus

from harness.core.exchange import Delivery, HttpReply, HttpRequest
from harness.core.lazy import lazy_regex
from harness.dialects.replies import json_reply, retry_headers
from harness.faults.kind import FaultKind, Scene

_RETRY_AFTER = 2.0
_CODE = lazy_regex(r"([45]\d\d)(?::(\d+(?:\.\d+)?))?")


def tool_status(code: int, message: str | None = None, retry_after: float | None = None) -> HttpReply:
    """Return a generic JSON error reply for an HTTP tool."""
    phrase = next((status.phrase for status in HTTPStatus if status == code), "Error")
    return json_reply(code, {"error": message or phrase}, retry_headers(retry_after))


class Status(FaultKind):
    """Replies with the given status (500 by default), or with the provider's context overflow error."""

    name = "status"
    arguments = ("CODE", "CODE:RETRY_AFTER", "context_overflow")

    def accepts(self, argument: str) -> bool:
        return argument == "context_overflow" or _CODE.fullmatch(argument) is not None

    def arrives(self, argument: str | None) -> bool:
        return False

    def swept(self, scene: Scene) -> Sequence[str | None]:
        codes = ["401", "403", "429", "500", "503"]
        if scene._dialect and scene._dialect.name.startswith("anthropic"):
            codes.append("529")  # Anthropic's status for "overloaded".
        return [*codes, "context_overflow"]

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        if scene.kind == "function" or scene._is_stdio:
            return None
        dialect = scene._dialect
        request = scene.request if isinstance(scene.request, HttpRequest) else None
        if argument == "context_overflow":
            return Delivery(dialect.error("context_overflow", request=request)) if dialect else None
        code, _, wait = (argument or "500").partition(":")
        retry_after = None
        if wait:
            retry_after = float(wait)
        elif code == "429":
            retry_after = dialect.usual_retry_after if dialect else _RETRY_AFTER
        if dialect is None:
            return Delivery(tool_status(int(code), retry_after=retry_after))
        return Delivery(dialect.error(int(code), retry_after, request))
