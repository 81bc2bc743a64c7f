"""Decides what counts as a secret, by its name, its shape or its position in a text.

Redacting too much is a bug, just as redacting too little is: a redacted value is not compared when requests
are matched, and is missing from the replies that are replayed.

The rules are our own because those of gitleaks and detect-secrets are made to report findings in a
repository, where a person dismisses a false one. These run on every exchange, with nobody to check them.
Besides, gitleaks' patterns are not all valid in Python, and most of detect-secrets' detectors are for formats
that `vendors` has.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias
from urllib.parse import unquote

from harness.core.exchange import HttpRequest
from harness.core.lazy import lazy_regex
from harness.engine.secrets.vendors import key_at, long_words

Role: TypeAlias = Literal["named", "secret", "header", "cookie", "token", "key", "query", "account"]
"""What a field's name says about its value.

- `named`: the user listed the name, so everything under it is secret.
- `secret`: the value is secret.
- `header`: the value is secret in a header or a variable. Elsewhere this is the same as `token`.
- `cookie`: the value holds cookies.
- `token`: the value is secret if it looks like a credential or is a UUID.
- `key`: the value is secret if it looks like a credential.
- `query`: the same as `key`, but only in a URL's query.
- `account`: the value names the user's account. It is redacted where it stands, but not in a request's
  headers, where it must be compared.
"""


class Found(NamedTuple):
    """A secret, and the range of the text in which it is written."""

    start: int
    end: int
    value: str
    track: bool = True
    """Whether to redact it everywhere else too, provided that it is distinctive."""
    replacement: str | None = None
    """What to write instead of a placeholder of its own, such as base64 with the secrets inside redacted."""


_SECRET = lazy_regex(
    r"(?:passwords?|passwd|pass_?phrase|(?:^|_)secret|(?:client|api|app)secret|api_?keys?"
    r"|passcode|password_(?:\d|confirm(?:ation)?)|secret_(?:string|binary|value|text|key_base)|client_key_data"
    r"|(?:db|smtp|user|admin|mysql|redis)_(?:pass|pwd)|(?:otp|mfa)_?(?:key|seed)|private_key_(?:data|pem)"
    r"|(?:^|_)(?:access|secret|private|subscription|license|encryption|signing|master|auth|functions)_?key"
    r"|(?:^|_)(?:access|refresh|id|auth|api|bearer|session|security|private|secret|bot|oauth)_?token)$"
).search
_NOT_SECRET = lazy_regex(
    r"(?:^|_)(?:is|has|use|show|require|requires|page|next|prev|previous|continuation|pagination|cursor|sync"
    r"|resume|resumption|progress|idempotency|cache|public|publishable|websocket|surrogate|partition|sort"
    r"|primary|foreign|routing|object|eos|bos|pad|stop|lock|gpg)_(?:token|key|secret|password|auth)$"
    r"|^client_(?:request_)?token$|^access_control_"
).search
_PROVIDERS = "openai|anthropic|claude|gemini|google|azure|aws|stripe|groq|mistral|cohere|app|account|service"
_IS_ACCOUNT_HEADER = lazy_regex(
    r"(?:(?:x-)?(?:openai|anthropic|groq|mistral|cohere|goog(?:-user)?|ms|amzn?)|x)-"
    r"(?:organi[sz]ation|org|project|workspace|account|tenant|subscription)(?:-id|-uuid)?",
    re.IGNORECASE,
).fullmatch
_IS_SECRET_HEADER = lazy_regex(
    r"(?:^|_)authorization$|^authentication$|^x_.*(?:token|auth)$|^x_honeycomb_team$"
    r"|^x_(?:.*_)?(?:(?:access|auth|t?otp|mfa)_code|t?otp)$"
).search
_MAY_BE_TOKEN = lazy_regex(
    r"token$|(?:^|_)(?:auth|credentials?|jwt|bearer|pwd?|pass|pat|access_key_id)$"
).search
# A tokeniser's words have this name too, so only the look of a value makes it a secret.
_IS_TOKEN_LIST = lazy_regex(
    r"^tokens$|(?:^|_)(?:access|refresh|auth|api|bearer|session|bot|oauth)_tokens$"
).search
_ROLES: tuple[tuple[Role, Callable[[str], object]], ...] = (
    ("secret", _SECRET),
    ("cookie", lazy_regex(r"^(?:set_)?cookies?$").search),
    ("header", _IS_SECRET_HEADER),
    ("token", _MAY_BE_TOKEN),
    ("key", _IS_TOKEN_LIST),
    ("key", lazy_regex(rf"^(?:key|sig|x_.*_key|(?:{_PROVIDERS}|(?:.*_)?application)_key)$").search),
    ("query", lazy_regex(r"(?:^|_)(?:signature|sig|key)$|^(?:code|appid)$").search),
)
_SECRET_WORDS = (
    "key",
    "token",
    "secret",
    "pass",
    "pw",
    "auth",
    "cookie",
    "credential",
    "sig",
    "jwt",
    "bearer",
)
STEMS = (*_SECRET_WORDS, "pat", "otp", "mfa", "honeycomb", "access-code", "access_code")
"""Every name above contains one of these, except for an account's and those that count only in a query."""
_HOLDS_SECRETS = lazy_regex(r"(?:^|_)(?:secrets|passwords|api_keys|credentials)$").search
_DESCRIBES_SECRET = lazy_regex(
    r"(?:^|_)(?:ids?|uid|name|arn|ref|type|version|prefix|hint|etag|hash|fingerprint|at|by|user|username|owner)$"
).search
_HASH_OR_PATH = lazy_regex(r"[0-9a-f]{32,}|[^+=]*/[^+=]*").fullmatch

# In a query, a name is stronger evidence of a secret than it is elsewhere.
_ROLE_IN_QUERY: dict[Role, Role] = {"query": "key", "key": "token"}

_VARIABLE = lazy_regex(r"(?:^|_)(?:key|keys|token|pat|pass|auth|credentials?|secrets)$|_pwd?$").search
_SUFFIX = lazy_regex(r"(?:_(?:\d+|id|v_?\d|b64|base64|value|prod|dev|test|staging|old|new|backup|base))+$")
_WORD_BREAK = lazy_regex(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|[\W_]+")
_FILLER = lazy_regex(
    r"(?>(?:test|dummy|fake|mock|example|placeholder|changeme|password|your|api|key|token|here|none|not?"
    r"|needed|required|used|unused|set|empty|default|local|lm|studio|sk|x|[-_. ])+)",
    re.IGNORECASE,
).fullmatch
_BLANK = lazy_regex(
    r"|string|str|null|None|true|false|\*+|\.{3}|<[\w -]+>|\$?\{+[\w .]+\}+|\$[A-Z_]+|\[?REDACTED\]?"
).fullmatch
_UUID = lazy_regex(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_OPAQUE = lazy_regex(r"(?!0x[0-9a-fA-F]{40}$|\w+://|[./~]\w*/)[\w+/=.~:%|!*$-]{12,}", re.ASCII).fullmatch
_FILE = lazy_regex(r"\.[a-z]{2,4}\d?$").search
_LETTER_DIGIT_SWITCH = lazy_regex(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])")
_SCHEME = lazy_regex(r"(?:Bearer|Basic|Token|Digest|Bot|Key|Api-?Key|OAuth|JWT|AWS4-[\w-]+) +(?=\S)", re.I)
_ANY_SCHEME = lazy_regex(r"[A-Za-z][\w-]{1,24} +(?=\S)")
_COOKIE = lazy_regex(r'(?:^|;)\s*+([^=;\s]++)\s*+=\s*+"?([^;"]*[^;"\s])?')
_LOGIN_COOKIE = lazy_regex("sess|sid|auth|token|secret|key|jwt|login|csrf|xsrf", re.IGNORECASE).search
_CHOOSING_COOKIE = lazy_regex(
    r"(?:^|_)(?:tenant|org|organi[sz]ation|workspace|project|team|account|company|shop|store|site|brand|region"
    r"|country|market|locale|lang|language|currency|env|environment|role|mode|plan|variant|dry_run)"
    r"(?:_(?:id|name|slug|code))?$"
).search

_PEM = lazy_regex(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:"
    r"(?>(?:[^-\"]++|-(?!----))+)-----END [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"|(?>(?:(?>(?:\s|\\++[nr])*)[A-Za-z0-9+/=]{16,}+)+))"
)
_USER_INFO = lazy_regex(r"""://([^\s/?#@:"'<>\\]*+)(?::(?!\d+[,;)])([^\s/?#"<>\\]*))?@""")
_PARAMETER_VALUE = lazy_regex(r"""[^\s&#"'<>\\`]*+""")
_PARAMETER_START = lazy_regex(r"[?&#](?=(?:amp;)?[\w.%\[\]-]{1,80}+=)")
_IS_FORM = lazy_regex(r"(?>(?:[\w.%\[\]-]++=[^\s&\"]*+(?:&|\Z))+)").fullmatch
_NAME_END = lazy_regex(r"""[\w-]{0,40}+(\\*+["'])?(?:(?<=["'])\])?[ \t]*+(?:=>|[:=](?!=))\s*+""")
_NAME_START = lazy_regex(r"[\w-]{0,60}")
_QUOTE = lazy_regex(r"""b?(\\*+)(["'])""")
_BARE = lazy_regex(r"[\w+/=.~%!*$-]++", re.ASCII)
_WHOLE_NUMBER = lazy_regex(r"-?\d++(?:\.\d+)?(?=\s*+[,\]}])")
_REST_OF_LINE = lazy_regex(r"""[^\r\n"'\\]{0,8192}""")
_BETWEEN = lazy_regex(r"(?>(?:[\s,]|\\++[nrt]|true|false|null|None|True|False)*)")
_COLON = lazy_regex(r"\s*+:")
_TAG = lazy_regex(r"(?:\$|__)(?:|type|class|kind|tag|ref|schema|id|comment)_*").fullmatch


@lru_cache(maxsize=4096)
def words(name: str) -> str:
    """Return a name in snake_case, so that `X-Api-Key`, `xApiKey` and `X_API_KEY` compare equal."""
    return _WORD_BREAK.sub("_", name).strip("_").lower()


@lru_cache(maxsize=4096)
def role_of(name: str) -> Role | None:
    """Return the role of a field, header or parameter name, or None if it does not suggest a secret."""
    if _IS_ACCOUNT_HEADER(name):
        return "account"
    if len(name) > 100 or _NOT_SECRET(name := words(name)):
        return None
    return next((role for role, matches in _ROLES if matches(name)), None)


@lru_cache(maxsize=1024)
def is_secret_name(variable: str) -> bool:
    """Return whether an environment variable's name says that it holds a secret, not a secret's location."""
    name = words(variable)
    if re.search(r"(?<!access_key)_id$", name):
        return False
    name = _SUFFIX.sub("", name)
    return not _NOT_SECRET(name) and bool(_SECRET(name) or _VARIABLE(name) or name.endswith("authtoken"))


def is_setting(variable: str, value: str) -> bool:
    """Return whether a variable with a secret-looking name actually holds a flag, a path or a plain name."""
    if value.lower() in ("true", "false", "yes", "no", "on", "off", "0", "1"):
        return True
    if value.startswith(("/", "~/", "./")):
        return not looks_random(value.replace("/", "", 1))
    is_vague_name = role_of(variable) in (None, "query") and words(variable).endswith("_key")
    is_words = re.fullmatch(r"[a-z]+(?:[-_./: ][a-z]+)*", value)
    return bool(is_vague_name and is_words) and not any(word in value for word in _SECRET_WORDS)


def is_in_secrets(path: Sequence[str]) -> bool:
    """Return whether a field may be an entry of a table of secrets, as in {"api_keys": {"prod": ...}}."""
    return len(path) > 1 and bool(_HOLDS_SECRETS(words(path[-2]))) and not _DESCRIBES_SECRET(words(path[-1]))


def is_wrapper(key: str) -> bool:
    """Return whether a key only wraps the value of its parent field, as in `{"$bytes": ...}`."""
    return key in ("value", "values", "data", "base64") or (key.startswith(("$", "__")) and not _TAG(key))


def is_tag(key: str) -> bool:
    """Return whether a key is metadata, such as `$type` or `__class__`."""
    return bool(_TAG(key))


def is_distinctive(value: str) -> bool:
    """Return whether a secret can be replaced everywhere without damaging unrelated text.

    It needs 12 characters, or 8 that are not all letters, and must not be filler such as `your-api-key`.
    """
    if len(value) < 8 or (len(value) < 12 and value.isalpha()):
        return False
    return len(value) > 24 or not _FILLER(value)


def is_filler(value: str) -> bool:
    """Return whether a value only marks the place of a secret, as `changeme` and `<token>` do."""
    return bool(_BLANK(value) or (len(value) <= 40 and _FILLER(value)))


def looks_random(value: str) -> bool:
    """Return whether a value looks like a credential, rather than a word, a path, a slug or a UUID."""
    if not _OPAQUE(value) or _FILE(value[-6:]):
        return False
    sample = _UUID.sub("-", value[:256])
    for run in re.findall(r"[A-Za-z0-9]{8,}", sample):
        switches, capitals = len(_LETTER_DIGIT_SWITCH.findall(run)), sum(map(str.isupper, run))
        if switches >= 3 or (
            len(run) >= 20 and (switches or run.isdigit() or 0.35 < capitals / len(run) < 0.7)
        ):
            return True
    return False


def in_value(role: Role | None, value: str, name: str = "") -> list[Found]:
    """Return the secrets in the value of a field that has this role."""
    if role is None or role == "query":
        return []
    if role == "account":
        return [] if _BLANK(value) else [Found(0, len(value), value, False, "__SECRET_ACCOUNT__")]
    if name == "Key" and role == "key" and _HASH_OR_PATH(value):
        return []  # The name of an object in S3.
    if role == "cookie":
        return list(_cookies(value, first_only=name.lower().startswith("set")))
    scheme = _SCHEME.match(value)
    if not scheme and role == "secret" and name.lower().endswith("authorization"):
        scheme = _ANY_SCHEME.match(value)
    start = scheme.end() if scheme else 0
    secret = value[start:]
    if role == "named":
        is_secret = bool(secret)
    elif role == "secret" or (scheme and role == "header"):
        is_secret = not _BLANK(secret) and bool(secret.strip()) and value.strip() != "Bearer"
    else:
        is_secret = looks_random(secret) or (role != "key" and _is_token_like(secret))
    return [Found(start, len(value), secret)] if is_secret else []


def _is_token_like(value: str) -> bool:
    return bool(_UUID.fullmatch(value) or (_OPAQUE(value) and "secret" in value.lower()))


def is_choosing_cookie(name: str, value: str) -> bool:
    """Return whether a cookie plainly holds a choice, such as a tenant or a language, and no credential."""
    is_plain = bool(re.fullmatch(r"[\w.-]{1,40}", value)) and not looks_random(value)
    return is_plain and bool(_CHOOSING_COOKIE(words(name))) and not _LOGIN_COOKIE(name)


def choosing_cookies(header: str) -> list[tuple[int, str]]:
    """Return where the value of each cookie that holds a choice begins, and the cookie's name."""
    cookies = _COOKIE.finditer(header)
    return [(found.start(2), found[1]) for found in cookies if is_choosing_cookie(found[1], found[2] or "")]


def _cookies(value: str, first_only: bool) -> Iterator[Found]:
    for cookie in _COOKIE.finditer(value.partition(";")[0] if first_only else value):
        if cookie[2]:
            # Most cookies hold settings, such as a time zone, that may also appear in unrelated text.
            yield Found(*cookie.span(2), cookie[2], bool(_LOGIN_COOKIE(cookie[1])) or looks_random(cookie[2]))


def in_text(text: str, role: Callable[[str], Role | None], stems: Sequence[str]) -> list[Found]:
    """Return the secrets that can be recognised from the text alone. They are unsorted and may overlap."""
    ascii_text = text.encode("ascii", "replace")  # One byte for each character, so the offsets are the same.
    keys = (key_at(text, start) for start in long_words(text, ascii_text))
    found = [Found(*key.span(1), key[1]) for key in keys if key]
    if "@" in text:
        found += in_user_info(text)
    if "=" in text:
        found += _parameters(text, role)
    lowered = ascii_text.lower().decode()
    if "bearer " in lowered:
        found += _bearers(text, lowered)
    if (last := max(text.rfind(":"), text.rfind("="))) >= 0:
        named = lowered[:last]  # A field name must come before a ":" or "=".
        for stem in stems:
            if stem in named:
                found += _fields(text, lowered, stem, role)
    if "-" in text and "-----BEGIN " in text:
        found += (Found(*key.span(), key[0]) for key in _PEM.finditer(text) if len(key[0]) > 80)
    return found


def _occurrences(text: str, needle: str) -> Iterator[int]:
    position = text.find(needle)
    while position >= 0:
        yield position
        position = text.find(needle, position + len(needle))


def in_user_info(text: str) -> Iterator[Found]:
    """Yield the credentials in URLs of the form `scheme://user:password@host`."""
    for info in _USER_INFO.finditer(text):
        if looks_random(info[1]):
            yield Found(*info.span(1), unquote(info[1]))
        if info[2] and not _BLANK(info[2]):
            yield Found(*info.span(2), unquote(info[2]))


def _parameters(text: str, role: Callable[[str], Role | None]) -> Iterator[Found]:
    """Yield the secrets in URL query parameters and form bodies."""
    starts = [mark.end() for mark in _PARAMETER_START.finditer(text)]
    form = bool(_IS_FORM(text))
    done = 0
    for start in [0, *starts] if form else starts:
        name, equals, _ = text[start : start + 86].partition("=")
        kind = role(unquote(name.removeprefix("amp;"))) if equals and start >= done else None
        if kind and (parameter := _PARAMETER_VALUE.match(text, start + len(name) + 1)):
            # In prose, the punctuation that follows a URL is not a part of it.
            raw = parameter[0] if form else parameter[0].rstrip(".,;:)]")
            value, done = unquote(raw), parameter.end()
            if in_value(_ROLE_IN_QUERY.get(kind, kind), value):
                yield Found(parameter.start(), parameter.start() + len(raw), value)


def _bearers(text: str, lowered: str) -> Iterator[Found]:
    """Yield the tokens that follow the word "Bearer"."""
    for position in _occurrences(lowered, "bearer "):
        if bare := _BARE.match(text, position + 7):
            value = bare[0].rstrip(".!*")
            is_words = re.fullmatch(r"[A-Za-z]?[a-z]*(?:[-/][a-z]+)?|[A-Z_$]+|[\d.-]{0,11}", value)
            if is_distinctive(value) and not is_words:
                yield Found(bare.start(), bare.start() + len(value), value)


def _fields(text: str, lowered: str, stem: str, role: Callable[[str], Role | None]) -> Iterator[Found]:
    """Yield the secrets in fields whose names contain `stem`.

    A field is `"name": value` in JSON or Python at any depth of escaping, `name=value` or `Name: value`.
    """
    done = 0
    for position in _occurrences(lowered, stem):
        if position < done or not (after := _NAME_END.match(text, position)):
            continue
        before = _NAME_START.findall(text[max(position - 60, 0) : position][::-1])[0][::-1]
        if text.endswith("\\", 0, position - len(before)):
            before = before[1:]
        name = before + _NAME_START.findall(after[0])[0]
        kind, start = role(name), after.end()
        if kind is None or kind in ("query", "account"):
            continue
        if after[1]:
            found, done = _values(text, start, kind, name)
            yield from found
            continue
        # An unquoted name may be prose or code, so the value itself must look like a secret.
        quote = _QUOTE.match(text, start)
        start = quote.end() if quote else start
        whole_line = kind == "cookie" or _SCHEME.match(text, start)
        if value := (_REST_OF_LINE if whole_line else _BARE).match(text, start):
            done = value.end()
            for item in in_value(kind, value[0], name):
                secret = item.value if kind == "cookie" else item.value.partition(" ")[0].rstrip(".")
                if looks_random(secret) or (kind != "cookie" and _is_password(secret)):
                    yield Found(start + item.start, start + item.start + len(secret), secret)


def _is_password(value: str) -> bool:
    name_in_code = re.fullmatch(r"[A-Za-z_]\w*[._][\w.]*|\$.*", value)
    return is_distinctive(value) and not name_in_code and any(map(str.isdigit, value))


def _values(text: str, position: int, role: Role, name: str) -> tuple[list[Found], int]:
    """Read a field's value (a string, a list or a wrapper), and return its secrets and its end offset."""
    found: list[Found] = []
    depth, wanted, start = 0, True, position
    while position < len(text):
        if text[position] in "[{]}":
            depth += 1 if text[position] in "[{" else -1
            position += 1
        elif number := _WHOLE_NUMBER.match(text, position):
            if wanted and (role == "named" or (role == "secret" and "passw" in name.lower())):
                found.append(Found(*number.span(), number[0]))
            position = number.end()
        elif quote := _QUOTE.match(text, position):
            end, position = _string_end(text, quote)
            raw = text[quote.end() : end]
            if depth and (colon := _COLON.match(text, position)):
                schema = raw in ("type", "description", "title", "anyOf")
                wanted = is_wrapper(raw) or (role == "named" and not schema and not is_tag(raw))
                if not (wanted or schema or is_tag(raw)):
                    return found, start
                position = colon.end()
            elif wanted:
                for item in in_value(role, raw, name):
                    value = _decoded(item.value, len(quote[1]).bit_length() + 1)
                    found.append(Found(quote.end() + item.start, quote.end() + item.end, value, item.track))
        else:
            break
        if depth <= 0:
            break
        position = gap.end() if (gap := _BETWEEN.match(text, position)) else position
    return found, position


def _string_end(text: str, quote: re.Match[str]) -> tuple[int, int]:
    """Return the end offsets of a string's content and of its closing quote. The string may be cut off."""
    level = len(quote[1])
    position = text.find(quote[2], quote.end())
    while position >= 0:
        slashes = 0
        while text[position - slashes - 1] == "\\":
            slashes += 1
        if slashes < level or slashes % (2 * level + 2) == level:
            return position - min(level, slashes), position + 1
        position = text.find(quote[2], position + 1)
    end = text.find("\n", quote.end())
    return (end, end) if end >= 0 else (len(text), len(text))


def _decoded(raw: str, times: int) -> str:
    for _ in range(times if "\\" in raw else 0):
        try:
            raw = json.loads(f'"{raw}"', strict=False)
        except ValueError:
            break
    return raw


_SIGNED_HEADERS = ("x-amz-date", "amz-sdk-request")


def signing_variables(requests: Iterable[HttpRequest]) -> tuple[str, ...]:
    """Return the AWS variables that need dummy values to replay these requests, if any is signed.

    An AWS client signs with a key that is never sent, so redaction cannot learn that a replay needs one.
    Without the dummies, boto3 would look for credentials on the network.
    """
    for request in requests:
        is_bedrock = request.url.startswith("https://bedrock")  # A vcrpy filter may have left no headers.
        if is_bedrock or any(name in _SIGNED_HEADERS for name, _ in request.headers):
            return "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
    return ()
