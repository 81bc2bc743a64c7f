"""Finds where two requests differ, apart from their volatile values, and formats the differences."""

import difflib
from collections.abc import Callable, Iterator
from os.path import commonprefix
from typing import NamedTuple

from harness.core.exchange import Json
from harness.core.lazy import lazy_regex
from harness.core.placeholders import PLACEHOLDER
from harness.core.text import brief, clip, inert
from harness.engine.matching.headers import choices_differ, is_set_by_sdks, may_be_filtered, may_come_or_go
from harness.engine.matching.keys import Document, Extracted, HeaderKey, KeyBuilder, is_call_id, is_data
from harness.engine.matching.volatile import Path
from harness.engine.rewrite import as_searched, rewrite_text
from harness.engine.secrets.ids import came_from_reply, id_placeholder, is_id_placeholder
from harness.engine.tool_registry import SERVER_SETUP

ABSENT = object()
"""Stands for a field or an item that only the other request has."""
_WORD = lazy_regex(r"(?:\w|(?<=\d)[.,:-](?=\d))+|\W")
"""A number such as 1,025.50, a date and a time are each one word."""
_LAST_WORD = lazy_regex(r"(?:\w|(?<=\d)[.,:-](?=\d|\Z))*\Z")
_DUMMY = lazy_regex(
    r"(?i)dummy|fake|placeholder|unused|not.?(needed|set)|^(test|none|x+)(.?(key|token))?$"
).search
_CONTEXT_CHARS = 40
_MAX_COMPARED_CHARS = 2000
_MAX_DIFF_CHARS = 200


class Difference(NamedTuple):
    """A place at which the recorded request and the sent one differ."""

    part: str
    """The name of a field of `Document`: "route", "query" or "body". For a header it is "headers"."""
    path: Path
    recorded: Json
    sent: Json
    masked: tuple[str, str] | None = None
    """The two texts with their volatile values masked, because those would distract from the real change."""

    @property
    def place(self) -> str:
        """The location as it is shown to the user, such as `$.messages[0].content`."""
        if self.part == "route":
            return "the URL"
        if self.part == "headers":
            return f"the header {clip(str(self.path[0]), 40)}"
        if self.part == "query" and self.path[:1] == (SERVER_SETUP,):
            return f"the server's {self.path[1] if self.path[1:] else 'setup'}"
        steps = "".join(f"[{step}]" if isinstance(step, int) else f".{clip(step, 40)}" for step in self.path)
        return f"${steps}" if self.part == "body" else f"the query's {steps[1:]}"

    def show(self) -> str:
        """Return the difference on one line, in the form [-recorded-]{+sent+}."""
        if isinstance(self.recorded, str) and isinstance(self.sent, str):
            return word_diff(*self.masked or (self.recorded, self.sent))
        shown = ""
        if self.recorded is not ABSENT:
            shown += f"[-{brief(self.recorded)}-]"
        if self.sent is not ABSENT:
            shown += f"{{+{brief(self.sent)}+}}"
        return shown


class Differ:
    """Compares two requests by the same rules as their keys. For model calls it ignores tool-call ids."""

    def __init__(self, recorded: KeyBuilder, sent: KeyBuilder, is_model: bool) -> None:
        self._key_builders = recorded, sent
        self._is_model = is_model

    def between(self, recorded: Document, sent: Document) -> Iterator[Difference]:
        """Yield each difference between two requests."""
        for part, old, new in zip(Document._fields, recorded, sent, strict=True):
            yield from self._walk(part, (), old, new)

    def merged(self, path: Path, kept: Json, other: Json, convert: Callable[[Json], Json]) -> Json:
        """Return the body `other`, but with the volatile values of `kept` wherever the two agree.

        `convert` is applied to each part that is taken from `other`.
        """
        if not any(self._walk("body", path, kept, other)):
            return kept
        if isinstance(kept, dict) and isinstance(other, dict):
            return {
                name: self.merged((*path, name), kept.get(name, ABSENT), value, convert)
                for name, value in other.items()
            }
        if isinstance(kept, list) and isinstance(other, list):
            return [
                self.merged((*path, index), kept[index] if index < len(kept) else ABSENT, value, convert)
                for index, value in enumerate(other)
            ]
        return convert(other)

    def _walk(self, part: str, path: Path, old: Json, new: Json) -> Iterator[Difference]:
        if old is ABSENT or new is ABSENT:
            yield Difference(part, path, old, new)
        elif part == "body" and path and self._key_builders[0].is_volatile(path, self._is_model):
            return
        elif isinstance(old, dict) and isinstance(new, dict):
            for name in {**old, **new}:
                both = name in old and name in new
                if not (self._is_model and both and is_call_id(old, name) and is_call_id(new, name)):
                    inner = Differ(*self._key_builders, is_model=False) if is_data(old, name) else self
                    yield from inner._walk(part, (*path, name), old.get(name, ABSENT), new.get(name, ABSENT))
        elif isinstance(old, list) and isinstance(new, list):
            yield from self._walk_lists(part, path, old, new)
        elif (type(old), old) != (type(new), new) and not self._equal_when_normalised(old, new):
            yield Difference(part, path, old, new, self._masked_pair(old, new))

    def _masked_pair(self, old: Json, new: Json) -> tuple[str, str] | None:
        if not isinstance(old, str) or not isinstance(new, str):
            return None
        old, new = _mask(self._key_builders[0], old), _mask(self._key_builders[1], new)
        return None if old == new else (old, new)

    def _walk_lists(self, part: str, path: Path, old: list[Json], new: list[Json]) -> Iterator[Difference]:
        # Dropping the common tail makes an inserted message show up as a single difference.
        while len(old) != len(new) and old and new and old[-1] == new[-1]:
            old, new = old[:-1], new[:-1]
        for index in range(max(len(old), len(new))):
            pair = (side[index] if index < len(side) else ABSENT for side in (old, new))
            yield from self._walk(part, (*path, index), *pair)

    def _equal_when_normalised(self, old: Json, new: Json) -> bool:
        normalised = [
            key_builder.normalise(value, None, Extracted(self._is_model))
            for key_builder, value in zip(self._key_builders, (old, new), strict=True)
        ]
        return repr(normalised[0]) == repr(normalised[1])


def header_differences(
    recorded: HeaderKey, sent: HeaderKey, *, filtered: bool, has_hosts: bool = True
) -> list[Difference]:
    """Return the headers that were changed, added or dropped.

    `filtered` says that vcrpy recorded them, and `has_hosts` that the recording kept its Host headers.
    """
    if recorded.by_name == sent.by_name:
        return []
    differences = []
    for name in recorded.by_name | sent.by_name:
        old, new = recorded.by_name.get(name), sent.by_name.get(name)
        is_same = old and new and old.text == new.text
        if is_same and not (name == "cookie" and old and new and choices_differ(old.value, new.value)):
            continue
        if not (old and new) and may_come_or_go(name):
            continue
        # A vcrpy filter may have removed the header, or rewritten the URL and left the header.
        if name == "host" and not (old and new) and (filtered or not (old or has_hosts)):
            continue
        if filtered and _is_unknown_in_vcrpy(name, recorded, sent):
            continue
        if old and new and _may_be_same_secret(old.value, new.value):
            continue
        differences.append(
            Difference("headers", (name,), old.value if old else ABSENT, new.value if new else ABSENT)
        )
    return differences


def _is_unknown_in_vcrpy(name: str, recorded: HeaderKey, sent: HeaderKey) -> bool:
    """Return whether a filter, or the other client that made a vcrpy file, explains a header's difference."""
    old = recorded.by_name.get(name)
    if name == "content-type" or may_be_filtered(name, old.value if old else None):
        return True
    if old and name in sent.by_name:
        return False
    return is_set_by_sdks(name) or not (old or recorded.is_complete)


def may_be_dummy(placeholder: str, value: str) -> bool:
    """Return whether a plain value may stand where the recording has this placeholder.

    Anything may stand for the agent's own credential. For what may be an id, or was given by a reply, the
    value has to say that it is a dummy.
    """
    return not (is_id_placeholder(placeholder) or came_from_reply(placeholder)) or bool(_DUMMY(value))


def _is_redacted_whole(value: str) -> bool:
    return bool(PLACEHOLDER.fullmatch(value))


def _may_be_same_secret(recorded: str, sent: str) -> bool:
    """Compare a placeholder with a plain value. An older cassette may hold what is redacted today."""
    if _is_redacted_whole(recorded) == _is_redacted_whole(sent):
        return False
    if _is_redacted_whole(recorded):
        return may_be_dummy(recorded, sent) or recorded == id_placeholder(sent)
    return not is_id_placeholder(sent) or sent == id_placeholder(recorded)


def _mask(key_builder: KeyBuilder, text: str) -> str:
    searched = as_searched(text)
    spans = [(start, end, f"<{slot.kind}>") for start, end, slot in key_builder.finder.find(searched)]
    return rewrite_text(searched, lambda _: spans) if spans else searched


def word_diff(old: str, new: str) -> str:
    """Return the first few changed words as [-old-]{+new+}, with a little of the text around them."""
    start = _length_in_whole_words(commonprefix([old, new]))
    end = _length_in_whole_words(commonprefix([old[start:][::-1], new[start:][::-1]]))
    before, after = (
        _WORD.findall(text[start : len(text) - end][:_MAX_COMPARED_CHARS]) for text in (old, new)
    )
    pieces = ["..."] if start > _CONTEXT_CHARS else []
    pieces.append(inert(old[max(start - _CONTEXT_CHARS, 0) : start]))
    changes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    for tag, old_start, old_end, new_start, new_end in changes:
        old_text, new_text = "".join(before[old_start:old_end]), "".join(after[new_start:new_end])
        if sum(map(len, pieces)) > _MAX_DIFF_CHARS:
            return "".join(pieces) + "..."
        if tag == "equal":
            pieces.append(inert(_shorten_middle(old_text)))
            continue
        if old_text:
            pieces.append(f"[-{clip(old_text, 70)}-]")
        if new_text:
            pieces.append(f"{{+{clip(new_text, 70)}+}}")
    is_whole = max(len(old), len(new)) - start - end <= _MAX_COMPARED_CHARS
    return "".join(pieces) + (clip(old[len(old) - end :], _CONTEXT_CHARS) if is_whole else "...")


def _shorten_middle(text: str) -> str:
    return text if len(text) <= _CONTEXT_CHARS else f"{text[:20]}...{text[-20:]}"


def _length_in_whole_words(common: str) -> int:
    """Return the length of the common text, not counting the word in which the difference begins."""
    part = _LAST_WORD.search(common[-_CONTEXT_CHARS:])
    return len(common) - (len(part[0]) if part else 0)
