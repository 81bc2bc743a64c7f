"""Replaces secrets with placeholders, before anything is matched or written.

Once a secret is found in one place it is tracked, which means that it is also redacted wherever else it
appears. That applies only if it is distinctive (`rules.is_distinctive`). Any other secret is redacted only
where it is used as a credential.
"""

import base64
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, TypeAlias, TypeVar
from urllib.parse import unquote, unquote_plus

from harness.core.cassette import Cassette
from harness.core.exchange import Headers, HttpReply, Json, Reply, header
from harness.core.fast_json import dumps
from harness.core.lazy import lazy_regex
from harness.core.placeholders import PLACEHOLDER
from harness.core.text import as_typed
from harness.dialects import sse
from harness.dialects.values import parse
from harness.engine.archives import edit_packed, is_packed
from harness.engine.checksums import changed_etag, refit
from harness.engine.rewrite import (
    Path,
    Span,
    body_text,
    find_in_json,
    rewrite_body,
    rewrite_fields,
    rewrite_text,
)
from harness.engine.secrets import file_forms, ids, rules, screening, stand_ins, vendors
from harness.engine.secrets.base64_text import encoded_texts
from harness.engine.secrets.known import KnownSecrets, written_forms
from harness.engine.secrets.logprobs import json_without_spelled_secrets, without_spelled_secrets
from harness.engine.secrets.recorded_text import RecordedText
from harness.engine.secrets.redact_option import RedactOption
from harness.engine.secrets.rules import Found, Role, is_secret_name

_PREFIX = "__SECRET_"
_NUMBERED = lazy_regex(r"__SECRET_([0-9]{1,18})_")
_ANY_SECRET = "__SECRET_0__"
"""Stands for every secret in a request's base64 or archive, where the matcher cannot pair placeholders."""
_MAX_DEPTH = 3
_OBJECT_LISTS = frozenset({"contents", "objects", "files", "blobs", "versions"})
_MAX_CACHED_LENGTH, _CACHE_SIZE = 256, 8192

T = TypeVar("T")
_Place: TypeAlias = Literal["request", "reply", "file"]
"""What is being redacted. A `file` is a reply whose offsets matter, so its stand-ins keep their lengths."""


def highest_number(text: str) -> int:
    """Return the highest number of any placeholder in the text, or 0."""
    return max(map(int, _NUMBERED.findall(text)), default=0)


class Redactor:
    """Redacts one run's secrets, and remembers the placeholder of each.

    `extra` is the user's `redact` option, and `replayed` the cassette if the run only replays it. An
    instance is not thread-safe.
    """

    def __init__(
        self,
        environment: Mapping[str, str],
        extra: Sequence[str | re.Pattern[str]] = (),
        first_number: int = 1,
        replayed: Cassette | None = None,
    ) -> None:
        self.learned = 0
        """A counter that increases whenever a secret is learned."""
        self.variables: set[str] = set()
        """The environment variables whose values have appeared in the run."""
        self._next_number = first_number
        # Only the cassettes of format 1 list no tools.
        self._recorded = RecordedText(replayed) if replayed and replayed.header.tools is None else None
        self._place: _Place = "request"
        self._depth = 0
        self._is_in_binary = False
        self._marked: set[str] = set()
        self._placeholders: dict[str, str] = {}
        self._values: dict[str, str] = {}
        self._variables_by_value: dict[str, list[str]] = {}
        self._tracked = KnownSecrets()
        option = RedactOption(extra, environment)
        self._names, self._patterns, self._words = option.names, option.patterns, option.words
        self._stems = (*rules.STEMS, *option.stems)
        self._spans: dict[tuple[Path | None, str, bool, _Place], list[Span]] = {}
        self._headers: dict[tuple[str, str, _Place], str] = {}
        self._roles: dict[Path, tuple[Role | None, str]] = {}
        for secret in option.secrets:
            self._track(secret, written_forms(secret))
        for variable, value in sorted(environment.items()):
            # The scratch folder is not a secret, and it is new on every run, so it would only fill the cache.
            if variable != "HARNESS_SCRATCH" and (self._names or _may_be_secret(variable, value)):
                for spelling in dict.fromkeys((value, as_typed(value))):
                    self._read_variable(variable, spelling.strip())

    def text(self, text: str) -> str:
        """Return the text with its secrets replaced."""
        return self._with_second_pass(lambda: rewrite_text(text, self.find))

    def find(self, text: str) -> list[Span]:
        """Return spans that redact the secrets in a text, known or new."""
        return self._find((), text, False)

    @contextmanager
    def in_reply(self, *, is_file: bool = False) -> Iterator[None]:
        """Redact as part of a reply: the agent will get these secrets back, so their shapes are kept."""
        before, self._place = self._place, "file" if is_file else "reply"
        try:
            yield
        finally:
            self._place = before

    def json(self, value: Json) -> Json:
        """Return the JSON value with its secrets replaced. Unchanged parts keep their identity."""
        written = dumps(value).decode()
        if self._recorded is None:
            value = json_without_spelled_secrets(value, written, self.find)
        with self._marking(value if file_forms.may_apply(written.lower()) or self._names else None):
            return self._with_second_pass(lambda: rewrite_fields(value, self._find))

    def headers(self, headers: Headers) -> Headers:
        """Return the headers with their secrets replaced."""
        return self._with_second_pass(lambda: self._redact_headers(headers))

    def binary(self, content: bytes) -> bytes:
        """Return the bytes with any secrets that they contain as text replaced."""
        is_archive = is_packed(content) and self._recorded is None

        def redact(data: bytes) -> bytes:
            text, codec = body_text(data)
            redacted = self._without_any(text) if is_archive else self.text(text)
            return data if redacted is text else redacted.encode(codec, "surrogateescape")

        self._is_in_binary = True
        try:
            return edit_packed(content, redact) if is_archive else redact(content)
        finally:
            self._is_in_binary = False

    def reply(self, reply: HttpReply) -> HttpReply:
        """Return the reply with the secrets in its headers and body replaced."""

        def redact() -> HttpReply:
            headers = self._redact_headers(reply.headers)
            new = reply if headers is reply.headers else replace(reply, headers=headers)
            if self._is_reply_plainly_clean(reply):
                return new
            with self._marking(parse(reply.body) if reply.body.lstrip()[:1] in (b"{", b"[") else None):
                new = rewrite_body(refit(new, without_spelled_secrets(new, self.find)), self._find)
            if etags := changed_etag(reply, new):
                self.alias(*etags)
            return new

        with self.in_reply(is_file=_is_file(reply)):
            return self._with_second_pass(redact)

    def alias(self, value: str, stored: str) -> None:
        """Replace a value with `stored` from now on, wherever it appears."""
        if value not in self._placeholders:
            self._placeholders[value] = stored
            self._track(value, written_forms(value))

    def inherit(self, other: "Redactor") -> None:
        """Take over the secrets that an earlier run has learned, each with the placeholder that it had."""
        self._next_number = max(self._next_number, other._next_number)
        for value, placeholder in other._placeholders.items():
            if value not in self._placeholders:
                self._assign(value, placeholder)
        for form, value in other._tracked.forms.items():
            self._track(value, [form])

    def is_plainly_clean(self, written: str) -> bool:
        """Return True if a JSON text certainly has no secret, so that the full search can be skipped."""
        if self._patterns or self._words or self._escapes_may_hide_secret(written):
            return False
        return not (
            self._tracked.may_be_in(written)
            or screening.may_hold_secret(written, self._stems, own_names=bool(self._names))
        )

    def learn(self, value: str) -> str:
        """Treat a value as a secret from now on, and return its placeholder."""
        if not value or PLACEHOLDER.search(value):
            return value
        return self._learn(value, track=True)

    def add_variables(self, variables: Mapping[str, str]) -> None:
        """Track the secrets in another process's environment. A replay does not need to set them."""
        for name, value in variables.items():
            named = self._role(name) == "named" or (
                is_secret_name(name) and not rules.is_setting(name, value)
            )
            if named and _PREFIX not in value and rules.is_distinctive(value):
                self._track(value, written_forms(value))

    def restore(self, text: str) -> Iterable[Span]:
        """Return spans that replace this run's placeholders with their real values, or with stand-ins."""
        values = ((match, self._value_for(match[0])) for match in PLACEHOLDER.finditer(text))
        return [(*match.span(), value) for match, value in values if value is not None]

    @property
    def known_count(self) -> int:
        """The number of written forms of secrets that are tracked so far."""
        return len(self._tracked.forms)

    def may_hold_newer(self, value: Json, since: int) -> bool:
        """Return whether a value may contain a secret that was added after `known_count` was `since`."""
        written = dumps(value).decode()
        newer = self.forms_since(since)
        return self._escapes_may_hide_secret(written) or any(map(written.__contains__, newer))

    def forms_since(self, since: int) -> list[str]:
        """Return the forms of secrets that were added after `known_count` was `since`."""
        return list(islice(reversed(self._tracked.forms), self.known_count - since))

    def may_hold_known(self, reply: Reply) -> bool:
        """Return whether a known secret is written in a reply. This is much faster than redacting it."""
        if not self._tracked.forms:
            return False
        return self._tracked.may_be_in(
            reply.body.decode("latin-1") if isinstance(reply, HttpReply) else repr(reply)
        )

    def known(self, text: str) -> Iterable[Span]:
        """Return spans that redact the secrets tracked so far, without looking for new ones."""
        return find_in_json(text, self._known_spans)

    def _known_spans(self, text: str) -> list[Span]:
        found = self._find_known(text)
        found += self._in_base64(text, found, self._without_known)
        spans = self._to_placeholders(text, found)
        for match in PLACEHOLDER.finditer(text) if _PREFIX in text else ():
            if (new := self._with_known_contents_redacted(match[0])) != match[0]:
                spans.append((*match.span(), new))
        return sorted(spans)

    def _without_known(self, text: str) -> str:
        return rewrite_text(
            text, lambda text: [(start, end, _ANY_SECRET) for start, end, _ in self.known(text)]
        )

    def _with_known_contents_redacted(self, placeholder: str) -> str:
        if self._depth >= _MAX_DEPTH:
            return placeholder
        with self._deeper():
            return stand_ins.with_contents(placeholder, lambda text: rewrite_text(text, self.known))

    @contextmanager
    def _deeper(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _value_for(self, placeholder: str) -> str | None:
        """Return what the agent gets for a placeholder, or None if it gets the placeholder itself."""
        if placeholder not in self._values and (
            made := stand_ins.stand_in(placeholder, self._inner_value_for)
        ):
            self._values[placeholder] = made[0]
            self.alias(*made)
        return self._values.get(placeholder)

    def _inner_value_for(self, placeholder: str) -> str:
        """Return the value for a placeholder inside a stand-in, which must not contain a placeholder."""
        if (value := self._value_for(placeholder)) is None:
            value = self._values[placeholder] = stand_ins.filler(placeholder.removeprefix(_PREFIX)[:-2], 40)
            self.alias(value, placeholder)
        return value

    @contextmanager
    def _marking(self, data: Json) -> Iterator[None]:
        """Redact the credentials in `data` that no field's name points to, such as those in rows."""
        before = self._marked
        marked = {value for value in file_forms.in_data(data, self._role) if _PREFIX not in value}
        if marked:
            self._marked = before | marked
            self._spans.clear()
        try:
            yield
        finally:
            if marked:
                self._marked = before
                self._spans.clear()

    def _in_base64(self, text: str, found: list[Found], redact: Callable[[str], str]) -> list[Found]:
        """Return the ranges of base64 that have secrets inside, apart from those that are in `found`."""
        if len(text) < 16 or self._depth >= _MAX_DEPTH:
            return []
        ranges = []
        with self._deeper():
            for encoded in encoded_texts(text):
                start, end = encoded.start, encoded.end
                if any(item.start <= start and end <= item.end for item in found):
                    continue
                if self._recorded and self._recorded.holds(text[start:end]):
                    continue
                if (redacted := redact(encoded.text)) != encoded.text:
                    ranges.append(Found(start, end, text[start:end], False, encoded.written(redacted)))
        return ranges

    def _is_recorded_in_clear(self, text: str, item: Found, name: str) -> bool:
        """Return whether the cassette was made before any rule found this secret, and so holds it."""
        written = text[item.start : item.end]
        if self._recorded is None or item.value in self._tracked.forms:
            return False
        if item.track and rules.is_distinctive(item.value):
            return self._recorded.holds(written)
        if written == text:
            return self._recorded.holds_field(name, text)
        return self._recorded.holds(text[max(item.start - 12, 0) : item.end + 1])

    def _escapes_may_hide_secret(self, written: str) -> bool:
        return "\\" in written and ("\\u" in written or "\\/" in written or self._tracked.needs_escapes)

    def _with_second_pass(self, redact: Callable[[], T]) -> T:
        """Run `redact`, and run it again if it found a new secret, which may also appear earlier on."""
        before = len(self._tracked.forms)
        result = redact()
        return result if len(self._tracked.forms) == before else redact()

    def _is_reply_plainly_clean(self, reply: HttpReply) -> bool:
        """Return True if the body is JSON, or a stream of JSON events, that certainly has no secret."""
        body = reply.body
        text = body_text(body)[0].rstrip()
        if text.startswith("{"):
            return ("\n" not in text or text.startswith("{\n")) and self.is_plainly_clean(text)
        if not sse.starts_with_event(body) or not self.is_plainly_clean(text):
            return False
        whole = screening.joined_deltas(text)
        return whole is not None and self.is_plainly_clean(whole)

    def _redact_headers(self, headers: Headers) -> Headers:
        redacted = tuple((name, self._redact_header(name, value)) for name, value in headers)
        return headers if redacted == headers else redacted

    def _redact_header(self, name: str, value: str) -> str:
        new = self._headers.get((name, value, self._place))
        if new is None:
            before, role = self.learned, self._role(name)
            if role == "header" or (role == "token" and rules.is_distinctive(value)):
                role = "secret"
            elif role == "account" and self._place == "request":
                role = None
            found = rules.in_value(role, value, name)
            if role == "cookie":
                kept = {
                    start for start, cookie in rules.choosing_cookies(value) if not self._was_hidden(cookie)
                }
                found = [item for item in found if item.start not in kept]
            found += self._search(value, found=found)
            new = rewrite_text(value, lambda text: self._to_placeholders(text, found))
            self._cache_result(self._headers, (name, value, self._place), new, before)
        return new

    def _was_hidden(self, cookie: str) -> bool:
        """Return whether the cassette was made when every cookie was redacted, and has sent this one."""
        return self._recorded is not None and self._recorded.holds(f"{cookie}={_PREFIX}")

    def _find(self, path: Path | None, text: str, is_number: bool) -> list[Span]:
        if len(text) > _MAX_CACHED_LENGTH:
            return self._find_uncached(path, text, is_number)
        spans = self._spans.get(key := (path, text, is_number, self._place))
        if spans is None:
            before = self.learned
            spans = self._find_uncached(path, text, is_number)
            self._cache_result(self._spans, key, spans, before)
        return spans

    def _cache_result(self, cache: dict[Any, T], key: object, result: T, learned_before: int) -> None:
        if len(cache) >= _CACHE_SIZE:
            cache.clear()
        if self.learned == learned_before:  # Otherwise the result may miss another copy of the new secret.
            cache[key] = result

    def _find_uncached(self, path: Path | None, text: str, is_number: bool) -> list[Span]:
        role, name = self._field(path) if path else (None, "")
        if is_number:
            secret = role == "named" or (role == "secret" and "passw" in name.lower())
            if secret or text in self._tracked.forms:
                return self._to_placeholders(text, [Found(0, len(text), text)], keeps_shape=False)
            return []
        if path is not None and text in self._marked:
            return self._to_placeholders(text, [Found(0, len(text), text)], name)
        if role is None and "\\" not in text:  # The common case, and nearly always clean.
            found = self._search(text, path is None)
            return find_in_json(text, lambda text: self._to_placeholders(text, found)) if found else []
        found = rules.in_value(role, text, name)
        if found and (role == "cookie" or _PREFIX not in text):
            # A function's bytes have a dummy of their own, which is not text either.
            is_bytes = path is not None and path[-1:] == ("base64",)
            is_private = role == "named" and text.startswith("{")  # Its shape would show some of it.
            found += self._search(text, found=found)
            return self._to_placeholders(text, found, name, keeps_shape=not (is_bytes or is_private))
        return find_in_json(text, lambda text: self._to_placeholders(text, self._search(text, path is None)))

    def _role(self, name: str) -> Role | None:
        return "named" if self._names and rules.words(name) in self._names else rules.role_of(name)

    def _field(self, path: Path) -> tuple[Role | None, str]:
        """Return the role and the name of the field that the value at `path` belongs to."""
        if (known := self._roles.get(path)) is None:
            name = next((key for key in reversed(path) if not rules.is_wrapper(key)), "")
            role = self._role(name) or ("token" if path[-2:-1] == ("cookies",) else None)
            is_in_object_list = len(path) > 1 and path[-2].lower() in _OBJECT_LISTS
            if is_in_object_list and role == "key" and name.lower() == "key":
                role = None  # It is the name of a stored object, as in a listing of S3.
            if role is None and rules.is_in_secrets(path):
                role = "key"
            for depth, key in enumerate(path if self._names and not rules.is_tag(path[-1]) else ()):
                in_schema = path[depth - 1 : depth] == ("properties",) and depth < len(path) - 1
                if self._role(key) == "named" and not in_schema:
                    role = "named"
            known = self._roles[path] = role, name
        return known

    def _search(self, text: str, is_key: bool = False, found: Sequence[Found] = ()) -> list[Found]:
        """Return the known secrets, the new secrets and the user's pattern matches in a text.

        `found` has the secrets that the caller has found in it already.
        """
        earlier = list(found)
        found = self._find_known(text, is_key) + rules.in_text(text, self._role, self._stems)
        if not is_key and len(text) > 8 and (self._names or file_forms.may_apply(text.lower())):
            found += file_forms.in_text(text, self._role)
        for pattern in self._patterns:
            for match in pattern.finditer(text):
                group = 1 if pattern.groups and match[1] is not None else 0
                if match[group]:
                    found.append(Found(*match.span(group), match[group]))
        return found + self._in_base64(text, earlier + found, self._without_any)

    def _without_any(self, text: str) -> str:
        """Redact the text inside some base64 or an archive."""
        redacted = self.text(text)
        return PLACEHOLDER.sub(_ANY_SECRET, redacted) if self._place == "request" else redacted

    def _find_known(self, text: str, is_key: bool = False) -> list[Found]:
        found = self._tracked.find(text)
        for word in () if is_key else self._words:
            found += (Found(*match.span(), match[0], track=False) for match in word.finditer(text))
        return found

    def _to_placeholders(
        self, text: str, found: list[Found], name: str = "", *, keeps_shape: bool = True
    ) -> list[Span]:
        """Learn the secrets that were found, and return sorted spans that put placeholders in their place.

        Anything that overlaps an existing placeholder is skipped.
        """
        if not found:
            return []
        edges = [edge for match in PLACEHOLDER.finditer(text) for edge in match.span()]
        spans: list[Span] = []
        done = 0
        if self._recorded is not None:
            found = [item for item in found if not self._is_recorded_in_clear(text, item, name)]
        for start, end, value, track, replacement in sorted(found, key=lambda item: (item.start, -item.end)):
            edge = bisect_right(edges, start)
            if edge % 2 or (edge < len(edges) and edges[edge] < end) or _is_cut_placeholder(value):
                continue
            if end <= done:
                self.variables.update(self._variables_by_value.get(value, ()))
                continue
            if replacement is not None:
                if start >= done:
                    spans.append((start, done := end, replacement))
                continue
            written = text[start:end]
            if written != value and unquote(written) == value and unquote_plus(written) in self._placeholders:
                value = unquote_plus(written)
            placeholder = self._learn(
                value, track, keeps_shape, ids.name_before(text, start) if start else name
            )
            if written != value and value in self._tracked.forms:
                self._track(value, [written])
            if text[max(start - 6, 0) : start].lower() == "basic ":
                self._learn_basic(value)
            spans.append((max(start, done), end, placeholder))
            done = end
        return spans

    def _learn(self, value: str, track: bool, keeps_shape: bool = True, field: str = "") -> str:
        self.variables.update(self._variables_by_value.get(value, ()))
        if track and value not in self._tracked.forms and rules.is_distinctive(value):
            self._track(value, written_forms(value))
        if value not in self._placeholders:
            shape = ""
            if keeps_shape and self._place != "request" and value in self._tracked.forms:
                # This comes first, so that the secrets inside this one have lower numbers.
                shape = stand_ins.shape_of(value, self, keep_length=self._place == "file")
            # A name in capitals is a variable's, and binary data is matched byte for byte.
            is_field = self._role(field) != "named" and not field.isupper() and not self._is_in_binary
            if not shape and is_field and ids.may_be_id(field, value):
                self._assign(value, ids.id_placeholder(value))
            else:
                self._assign(value, f"{_PREFIX}{self._next_number}{shape}__")
                self._next_number += 1
        old = self._placeholders[value]
        if (placeholder := self._with_known_contents_redacted(old)) != old:
            self._assign(value, placeholder)
        return placeholder

    def _learn_basic(self, credentials: str) -> None:
        """Track the password inside the base64 credentials of HTTP Basic authentication."""
        try:
            user, colon, password = base64.b64decode(credentials, validate=True).decode().partition(":")
        except ValueError:
            return
        # Some APIs take their key as the user's name.
        for value in (password, user) if not password or rules.looks_random(user) else (password,):
            self.variables.update(self._variables_by_value.get(value, ()))
            if colon and rules.is_distinctive(value) and _PREFIX not in value:
                self._track(value, written_forms(value))

    def _assign(self, value: str, placeholder: str) -> None:
        self._placeholders[value] = placeholder
        self._values[placeholder] = value
        self.learned += 1

    def _track(self, value: str, forms: Iterable[str]) -> None:
        """Search for these forms of a secret from now on.

        The secret gets its number only when it first appears, so that numbers do not depend on what else is
        in the environment.
        """
        for form in forms:
            if form not in self._tracked.forms:
                self._tracked.add(form, value)
                self.learned += 1
                self._spans.clear()
                self._headers.clear()

    def _read_variable(self, variable: str, value: str) -> None:
        if not value or _PREFIX in value:
            return
        named = self._role(variable) == "named"
        secret = is_secret_name(variable) and not rules.is_setting(variable, value)
        if named or secret or vendors.has_key_shape(value):
            self._variables_by_value.setdefault(value, []).append(variable)
            placeholder = _PREFIX + "_".join(re.findall("[A-Za-z0-9]+", variable)) + "__"
            usable = PLACEHOLDER.fullmatch(placeholder) and not _NUMBERED.match(placeholder)
            if usable and value not in self._placeholders and placeholder not in self._values:
                self._assign(value, placeholder)
            if rules.is_distinctive(value) or (named and len(value) >= 4):
                self._track(value, written_forms(value))
        if "@" in value:
            for item in rules.in_user_info(value):
                if rules.is_distinctive(item.value):
                    self._track(item.value, written_forms(item.value))


@lru_cache(maxsize=1024)
def _may_be_secret(variable: str, value: str) -> bool:
    return is_secret_name(variable) or "@" in value or vendors.has_key_shape(value.strip())


def _is_file(reply: HttpReply) -> bool:
    """Return whether a reply is a stored file, whose size a client may check or whose parts it may join."""
    is_object = any(name in ("accept-ranges", "content-range", "etag") for name, _ in reply.headers)
    is_json = "json" in (header(reply.headers, "content-type") or "") and reply.status != 206
    return (is_object and not is_json) or is_packed(reply.body) or b"\0" in reply.body[:512]


def _is_cut_placeholder(value: str) -> bool:
    return value.startswith(_PREFIX) or (value.startswith("_") and _PREFIX.startswith(value))
