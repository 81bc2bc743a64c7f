"""Decides which request headers are compared, and in what form.

Every header is compared unless it is known to be noise. A credential is never stored, so it is compared by
its presence, and by its placeholder where that says which credential it is.

The user in Basic authentication and the values of most cookies are not compared. A replay in CI has other or
dummy credentials, some APIs take their key as the user, and any cookie may be a log-in. A credential still
misses if it holds a token that a reply gave for something else, or a key that the recording sent to the same
host in other calls.
"""

import re
from functools import lru_cache
from typing import Literal

from harness.core.exchange import Headers
from harness.core.lazy import lazy_regex
from harness.core.placeholders import PLACEHOLDER
from harness.engine.secrets.rules import is_choosing_cookie, role_of
from harness.engine.secrets.vcrpy_filters import without_credentials

PRESENT = "<present>"
"""Stands for a value that differs from run to run, in a header whose presence still matters."""

_NOISE = lazy_regex(
    r"""
    # The client and its platform.
      x-stainless-.* | x-fern-.* | (.*-)?user-?agent | x-goog-api-client | (.*-)?(sdk|telemetry)(-.*)?
    | (.*-)?(client|lib|library|package|runtime|platform|os|python|node)-(version|info|lang|language|os)
    | (.*-)?(runtime|platform|os|python|node)-name
    | x-(crewai|litellm|langchain|llamaindex|llama-stack-client)-version | x-client-(ver|sku|cpu)
    | sec-.* | x-amzn-query-mode | x-amz-api-version | x-goog-gcs-idempotency-token
    # The connection and the encoding of the body.
    | host | connection | keep-alive | proxy-.* | te | via | expect | accept-(encoding|charset)
    | (content|transfer)-(length|encoding) | x-amz-(decoded-content-length|trailer|te)
    # Retries and timeouts.
    | (.*-)?(retry|retries|attempts?)(-(count|number|num|attempt))? | x-(server|request|client)-timeout
    | (grpc-|connect-|request-)timeout(-ms)?
    # Tracing.
    | trace(parent|state) | baggage | b3 | x-b3-.* | x-datadog-.* | newrelic | x-newrelic-.* | sw8(-.*)?
    | (.*-)?(trace|traceparent|span)(-?id|-context|-bin)? | (ot|uberctx)-.* | request-context
    | (?!.*(approval|payment|refund|transfer|order|pull|merge|change)-req)  # These name a record.
      (.*-)?(request|req|correlation|invocation)-?id
    # Signatures, and the dates and checksums that go into them.
    | (x-|x-amz-|x-ms-|x-goog-)?date | (.*-)?(signature|sign|sig|hmac|nonce)(-(\d+|sha\d+|input))? | dpop
    | (content-|repr-)?digest | content-md5 | x-(amz|ms|goog)-content-(sha256|crc64) | x-goog-hash
    | x-amz-checksum-(crc\w+|sha\d+|mode) | x-amz-security-token
    """,
    re.VERBOSE,
).fullmatch
# The body of a model call says what is wanted. These only name the app, or keep a session on one server.
_NOISE_IN_MODEL_CALLS = frozenset(
    {"accept", "content-type", "cookie", "http-referer", "x-title", "idempotency-key", "x-session-affinity"}
)
_DEFAULTS = {("accept", "*/*"), ("accept-language", "*")}
_IDEMPOTENCY_KEY = lazy_regex(r"idempoten|repeatability").search
_NAMES_A_TIME = lazy_regex(
    r"(?!if-|.*(until|since|before|after|expir|start|end|from|as-of|effective|schedul|due|deliver|publish))"
    r".*(date|time|-ts$|-at$)"
).match
_CLOCK_READING = lazy_regex(r"[12]\d{9}(\d{3}|\d{6}|\d{9}|\.\d+)?|.*\d\d:\d\d:\d\d.*|\d{8}T\d{6}Z").fullmatch
_STREAM_PRIORITY = lazy_regex(r"u=\d(, ?i)?|i").fullmatch  # Any other value is the application's own.
_CONTENT_TYPE_NOISE = lazy_regex(r"""; ?(boundary=[^;]*|charset="?utf-?8"?)""")
_ROUTING_COOKIE = lazy_regex(r"__cf|_cf|cf_|AWSALB|AWSELB|ARRAffinity|GCLB|_ga|_gid|_dd_|ak_bmsc|bm_").match
_NAMES_AN_ACCOUNT = lazy_regex(r"organi[sz]ation|project|workspace").search
_SET_BY_SDKS = lazy_regex(
    r"accept|content-type|cache-control|http-referer|x-title|.*-(beta|version)|(anthropic|x-amzn-bedrock)-.*"
).fullmatch
_NAMES_A_CLIENT = lazy_regex(r"(.*-)?(client|lib|library|package)-name").fullmatch
_VERSION_ONWARDS = lazy_regex(r"[/@ -]v?\d+\.\d.*")
_VCRPY_FILLER = lazy_regex(r"(?i)^test[-_]").match

Role = Literal["noise", "credential", "plain"]


@lru_cache(maxsize=1024)
def role_of_header(name: str) -> Role:
    """Return how a header is compared, going by its name."""
    if _NOISE(name):
        return "noise"
    return "credential" if role_of(name) in ("secret", "header") else "plain"


def compared_headers(headers: Headers, *, is_model: bool = False, has_body: bool = True) -> dict[str, str]:
    """Return the headers that are compared, each in a form that does not depend on the client."""
    compared: dict[str, str] = {}
    for name, given in headers:
        role = role_of_header(name)
        if role == "noise" or (is_model and name in _NOISE_IN_MODEL_CALLS):
            continue
        if is_model and role == "credential":
            # A provider takes several kinds of credential, and the SDK picks one from its environment.
            compared["authorization"] = PRESENT
        elif (value := _comparable_value(name, given.strip(), has_body)) is not None:
            compared[name] = f"{compared[name]}, {value}" if name in compared else value
    return compared


def _comparable_value(name: str, value: str, has_body: bool) -> str | None:
    if (name, value) in _DEFAULTS or (_NAMES_A_TIME(name) and _CLOCK_READING(value)):
        return None
    if name == "priority" and _STREAM_PRIORITY(value):
        return None
    if name == "content-type":
        return _CONTENT_TYPE_NOISE.sub("", value.lower()) if has_body else None
    if name == "cookie":
        cookies = (cookie.strip() for cookie in value.split(";"))
        return "; ".join(sorted(cookie for cookie in cookies if not _ROUTING_COOKIE(cookie))) or None
    if _IDEMPOTENCY_KEY(name):
        return PRESENT
    if _NAMES_A_CLIENT(name):
        return _VERSION_ONWARDS.sub("", value)
    if name == "accept" or name.endswith("-beta"):  # These are sets, which SDKs write in any order.
        return ", ".join(sorted(item.strip() for item in value.split(",")))
    return value


def is_credential(name: str) -> bool:
    """Return whether a header holds credentials, so that its value is not compared as text."""
    return name == "cookie" or role_of_header(name) == "credential"


def cookie_names(value: str) -> str:
    """Return the names in a Cookie header, without their values."""
    return "; ".join(cookie.partition("=")[0].strip() for cookie in value.split(";"))


def choices_differ(recorded: str, sent: str) -> bool:
    """Return whether two Cookie headers give one cookie different values, neither of which is redacted."""
    old, new = _choices(recorded), _choices(sent)
    return any(old[name] != new[name] for name in old.keys() & new.keys())


def _choices(value: str) -> dict[str, str]:
    cookies = (cookie.strip().partition("=") for cookie in value.split(";"))
    given = {name: text.strip('"') for name, _, text in cookies if not PLACEHOLDER.search(text)}
    return {name: text for name, text in given.items() if is_choosing_cookie(name, text)}


def may_come_or_go(name: str) -> bool:
    """Return whether a header may choose something, but may also be one that a new release of an SDK adds."""
    return bool(_NAMES_A_CLIENT(name))


def is_set_by_sdks(name: str) -> bool:
    """Return whether SDKs add this header by themselves, so that its presence depends on the client."""
    return bool(_SET_BY_SDKS(name))


def may_be_filtered(name: str, recorded: str | None) -> bool:
    """Return whether a vcrpy filter may have removed or overwritten this header."""
    if is_credential(name) or role_of(name) or _NAMES_AN_ACCOUNT(name) or _IDEMPOTENCY_KEY(name):
        return True
    if recorded is None:
        return False
    is_overwritten = not without_credentials({"token": recorded}) or _VCRPY_FILLER(recorded)
    return bool(is_overwritten or PLACEHOLDER.search(recorded))
