"""Keeps the stand-ins for secrets, which replayed replies hand to the agent, out of real calls.

Here a log-in is any call whose reply holds a secret. Its replay gives the agent a stand-in. When a real call
carries one, the harness makes that log-in again, and sends the real secret in its place. That works only for
HTTP, and only if the agent passes the secret on as it got it. Where the recording shows another use, the
log-in is not replayed at all. In any other case the call is refused, and the next attempt logs in for real.
"""

import base64
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from urllib.parse import quote

from harness.core.exchange import (
    Exchange,
    FunctionRequest,
    HttpReply,
    HttpRequest,
    Reply,
    WireRequest,
    header,
)
from harness.core.journal import took_effect
from harness.core.lazy import dataclass, lazy_regex
from harness.core.placeholders import PLACEHOLDER
from harness.dialects.wire import is_signed
from harness.engine.matching.matcher import Matcher, SentRequest
from harness.engine.matching.misses import describe_call
from harness.engine.rewrite import Span
from harness.engine.secrets.scrubber import Scrubber, rewrite_any_reply
from harness.engine.sources import Found, Live, Miss
from harness.engine.tool_registry import ToolRegistry

Send = Callable[[WireRequest], HttpReply]
"""Makes a real HTTP call, or raises OSError."""

MUST_LOG_IN = "its secret is needed for a real call"
"""In a draft, this marks a log-in that the next attempt must really make."""
_NAMES_A_LOGIN = lazy_regex(
    r"(?i)(?:^|[-_.:/])(?:log[-_]?[io]n|sign[-_]?in|auth|authenticate|(?:access|get)[-_]?token)/?$"
).search
_MAY_NAME_A_LOGIN = lazy_regex(r"(?i)/(?:tokens?|sessions?|refresh)/?$").search
_FROM_A_REPLY = lazy_regex(r"__SECRET_(?:[0-9]+|ID)_").match


@dataclass
class _Login:
    """A replayed call whose reply has handed out stand-ins."""

    step: int
    exchange: Exchange
    wire: WireRequest | FunctionRequest
    placeholders: list[str]
    is_renewed: bool = False


class Logins:
    """The stand-ins that one run's agent holds, and the real secrets that have been fetched for them."""

    def __init__(self, scrubber: Scrubber, tool_registry: ToolRegistry, send: Send) -> None:
        self.needed: set[int] = set()
        """The steps that the next attempt must really make."""
        self._scrubber = scrubber
        self._registry = tool_registry
        self._send = send
        self._issued: dict[str, _Login] = {}
        self._real: dict[str, str] = {}

    def note_replayed(self, step: int, wire: WireRequest | FunctionRequest, found: Found) -> None:
        """Remember the secrets in a reply that is being served."""
        placeholders = _placeholders(found.exchange.reply)
        login = _Login(step, found.exchange, wire, placeholders)
        own = set(PLACEHOLDER.findall(repr(found.exchange.request))) if placeholders else set()
        for placeholder in placeholders:
            is_echo = placeholder.removeprefix("__SECRET_")[:-2] in own
            if not is_echo and (_FROM_A_REPLY(placeholder) or self._value(placeholder) == placeholder):
                self._issued.setdefault(placeholder, login)

    @property
    def were_replayed(self) -> bool:
        """Whether the agent has been handed any stand-in that a real log-in could have replaced."""
        return any(self.may_repeat(login.exchange) for login in self._issued.values())

    def distrust(self) -> None:
        """Have the next attempt make every log-in for real, because a real call was turned away."""
        self.needed |= {login.step for login in self._issued.values() if self.may_repeat(login.exchange)}

    def may_repeat(self, exchange: Exchange) -> bool:
        """Return whether making this call again is harmless, because it is a read or plainly a log-in."""
        request = exchange.request
        change = self._registry.change(exchange.kind, request)
        if change is None:
            return exchange.kind != "model"
        if change.declared:
            return False
        if isinstance(request, FunctionRequest):
            return bool(_NAMES_A_LOGIN(request.name))
        path = request.url.partition("?")[0]
        has_password = bool(PLACEHOLDER.search(repr(request.body))) or _is_basic(request)
        return request.method == "POST" and bool(
            _NAMES_A_LOGIN(path) or (has_password and _MAY_NAME_A_LOGIN(path))
        )

    def cannot_be_replayed(self, matcher: Matcher, found: Found, *, is_model_live: bool) -> bool:
        """Return whether a recorded log-in must really be made, as its secret could not be replaced later."""
        exchange = found.exchange
        # A function that logs in may keep the secret in its client, and return nothing.
        inner_calls = found.children if _NAMES_A_LOGIN(getattr(exchange.request, "name", "")) else ()
        secrets = [
            placeholder
            for call in (exchange, *inner_calls)
            for placeholder in _placeholders(call.reply)
            if _FROM_A_REPLY(placeholder)
        ]
        if not secrets or not self.may_repeat(exchange):
            return False
        inner = {child.index for child in found.children}
        nested = (child for children in matcher.children.values() for child in children)
        for later in (*matcher.exchanges, *nested):
            if later.index <= exchange.index or later.index in inner:
                continue
            if exchange.kind == "http" and _can_be_edited(later):
                continue
            if later.kind == "model" and not is_model_live:
                continue
            if any(map(repr(later.request).__contains__, secrets)):
                return True
        return False

    def real_call(self, step: int, sent: SentRequest, wire: WireRequest | FunctionRequest) -> Live | Miss:
        """Return the answer to a call that must really be made, with real secrets in place of stand-ins."""
        if not self._issued:
            return Live()
        if isinstance(wire, FunctionRequest):
            if self._registry.reruns(wire.name):  # It only computes, or makes calls that come here in turn.
                return Live()
            if held := self._held_in(repr(sent.request)):
                return self._refuse(step, sent, held[0], "the harness cannot replace it there")
            return Live()
        written, outgoing = _as_text(wire), wire
        for placeholder in self._held_in(repr(sent.request) + written):
            stand_in, login = self._value(placeholder), self._issued[placeholder]
            is_edited = not is_signed(wire) and any(form in written for form in _forms(stand_in))
            if not is_edited and not _FROM_A_REPLY(placeholder):
                continue
            cause = self._renew(login) if is_edited else "the agent has encoded or signed it"
            if cause is None and placeholder in self._real:
                outgoing = _with_secret(outgoing, stand_in, self._real[placeholder])
            elif sent.kind != "model" or stand_in in repr((wire.url, wire.headers)):
                # In a model's history, a secret that an effect once returned is only text.
                return self._refuse(
                    step, sent, placeholder, cause or "a new log-in did not return that secret"
                )
        return Live(outgoing=None if outgoing is wire else outgoing)

    def _held_in(self, text: str) -> list[str]:
        def is_held(placeholder: str) -> bool:
            value = self._value(placeholder)
            return placeholder in text or (len(value) >= 12 and value in text)

        return list(filter(is_held, self._issued))

    def _value(self, placeholder: str) -> str:
        """Return what the agent gets for a placeholder: a real secret, a stand-in or the placeholder."""
        return next((value for _, _, value in self._scrubber.redactor.restore(placeholder)), placeholder)

    def _renew(self, login: _Login) -> str | None:
        """Make a log-in again, once. Return why that is not possible, or None if it was made."""
        if login.is_renewed:
            return None
        exchange, wire = login.exchange, login.wire
        if not isinstance(wire, WireRequest) or not self.may_repeat(exchange):
            return "the harness cannot make that call again by itself"
        login.is_renewed = True
        earlier = self._held_in(_as_text(wire))
        for placeholder in (held for held in earlier if self._issued[held].step < login.step):
            if (cause := self._renew(self._issued[placeholder])) or placeholder not in self._real:
                return cause or "it depends on another secret, which a new log-in did not return"
            wire = _with_secret(wire, self._value(placeholder), self._real[placeholder])
        try:
            reply = self._scrubber.reply(self._send(wire))
        except OSError as error:
            return f"a new log-in failed with {type(error).__name__}"
        assert isinstance(reply, HttpReply) and isinstance(exchange.reply, HttpReply)
        if not took_effect(reply, "complete"):
            return f"a new log-in got the status {reply.status}"
        recorded, renewed = _by_place(exchange.reply), _by_place(reply)
        self._real |= {recorded[place]: self._value(renewed[place]) for place in recorded.keys() & renewed}
        return None

    def _refuse(self, step: int, sent: SentRequest, placeholder: str, cause: str) -> Miss:
        login = self._issued[placeholder]
        source = describe_call(login.exchange.kind, login.exchange.request)
        if self.may_repeat(login.exchange):
            self.needed.add(login.step)
            remedy = f"Run the same command again, and step {login.step} will really be made."
        else:
            remedy = f"If step {login.step} is harmless, list it under `reads`. If not, record with `all`."
        return Miss(
            f"Step {step}, {describe_call(sent.kind, sent.request)}, was not sent. It holds a stand-in for a "
            f"secret from the replay of step {login.step}, {source}, and {cause}. {remedy}"
        )


def _placeholders(reply: Reply | None) -> list[str]:
    if reply is None:
        return []
    text = repr((reply.headers, reply.body) if isinstance(reply, HttpReply) else reply)
    if "__SECRET_" not in text:
        return []
    found: list[str] = []

    def collect(text: str) -> list[Span]:
        found.extend(match[0] for match in PLACEHOLDER.finditer(text))
        return []

    rewrite_any_reply(reply, collect)
    return list(dict.fromkeys(found))


def _by_place(reply: HttpReply) -> dict[tuple[str, int], str]:
    """Return a reply's placeholders by the name that stands before each, and its number among those."""
    places: dict[tuple[str, int], str] = {}
    for text in (*(f"{name}: {value}" for name, value in reply.headers), reply.body.decode("latin-1")):
        for found in PLACEHOLDER.finditer(text):
            name = "".join(re.findall(r"[\w-]+", text[max(found.start() - 60, 0) : found.start()])[-1:])
            places[name, sum(name == other for other, _ in places)] = found[0]
    return places


def _can_be_edited(exchange: Exchange) -> bool:
    request = exchange.request
    return isinstance(request, HttpRequest) and not is_signed(WireRequest("", "", request.headers, b""))


def _is_basic(request: HttpRequest | WireRequest) -> bool:
    return (header(request.headers, "authorization") or "").lower().startswith("basic ")


def _basic_credentials(wire: WireRequest) -> str:
    with suppress(ValueError):
        if _is_basic(wire):
            return base64.b64decode((header(wire.headers, "authorization") or "")[6:]).decode()
    return ""


def _as_text(wire: WireRequest) -> str:
    values = (value for _, value in wire.headers)
    return "\n".join([wire.url, *values, _basic_credentials(wire), wire.content.decode("latin-1")])


def _forms(value: str) -> Iterator[str]:
    yield value
    yield quote(value, safe="")


def _replaced(text: str, pairs: Iterable[tuple[str, str]]) -> str:
    for old, new in pairs:
        text = text.replace(old, new)
    return text


def _with_secret(wire: WireRequest, stand_in: str, secret: str) -> WireRequest:
    plain, quoted = zip(_forms(stand_in), _forms(secret), strict=True)
    is_form = "urlencoded" in (header(wire.headers, "content-type") or "")
    in_body = (quoted, plain) if is_form else (plain, quoted)
    content = _replaced(wire.content.decode(errors="surrogateescape"), in_body).encode(
        errors="surrogateescape"
    )
    headers = []
    for name, value in wire.headers:
        if name == "content-length":
            value = str(len(content))
        elif name == "authorization" and stand_in in (credentials := _basic_credentials(wire)):
            value = f"Basic {base64.b64encode(credentials.replace(stand_in, secret).encode()).decode()}"
        headers.append((name, _replaced(value, (plain, quoted))))
    return replace(wire, url=_replaced(wire.url, (quoted, plain)), headers=tuple(headers), content=content)
