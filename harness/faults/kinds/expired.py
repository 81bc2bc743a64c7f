"""The `expired` fault: a credential is refused until the agent sends another one."""

from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import parse_qsl

from harness.core.exchange import Delivery, Headers, HttpRequest, header
from harness.core.lazy import lazy_regex
from harness.core.mcp import McpRequest
from harness.core.placeholders import PLACEHOLDER
from harness.dialects.values import mapping
from harness.faults.kind import FaultKind, Scene
from harness.faults.kinds.status import tool_status

_NAMES_A_CREDENTIAL = lazy_regex(
    r"(?i)(?!proxy-|.*(?:[cx]srf|idempoten|page|next|sync|continuation))"
    r"(?:key|(?:.*[-_])?(?:authorization|auth|jwt|(?:api|access|subscription)[-_]?key|(?:access|auth)?token))"
).fullmatch
_SIGNER = lazy_regex(r"Credential=([^/,\s]+)")
_CHALLENGE = ("www-authenticate", 'Bearer error="invalid_token", error_description="The token has expired"')


def credential_in(url: str, headers: Headers) -> tuple[str, ...]:
    """Return the values with which a request says who sends it. Cookies count only if it has no other."""
    fields = [*headers, *parse_qsl(url.partition("?")[2])]
    values = [value for name, value in fields if _NAMES_A_CREDENTIAL(name)]
    # An AWS signature differs for each request, although the key is the same.
    values = [signer[1] if (signer := _SIGNER.search(value)) else value for value in values]
    return tuple(sorted(values or filter(None, [header(headers, "cookie")])))


class Expired(FaultKind):
    """Replies with a 401. `engine.recovery.credentials` repeats it for each call with that credential."""

    name = "expired"
    repeats = False

    def arrives(self, argument: str | None) -> bool:
        return False

    def swept(self, scene: Scene) -> Sequence[str | None]:
        request = scene.request
        if isinstance(request, McpRequest):
            lines = mapping(request.params.get("$server")).get("headers") or ()
            has_credential = any(_NAMES_A_CREDENTIAL(line.partition(":")[0]) for line in lines)
        elif isinstance(request, HttpRequest):
            has_credential = any(map(PLACEHOLDER.search, credential_in(request.url, request.headers)))
        else:
            has_credential = False
        return [None] if has_credential else []

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        if scene.kind == "function" or scene._is_stdio:
            return None
        if scene._dialect and isinstance(scene.request, HttpRequest):
            return Delivery(scene._dialect.error(401, request=scene.request))
        reply = tool_status(401, "the token has expired")
        return Delivery(replace(reply, headers=(*reply.headers, _CHALLENGE)))
