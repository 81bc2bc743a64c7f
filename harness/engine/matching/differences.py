"""Where two requests differ, leaving out what is volatile."""

import difflib
import re
from collections.abc import Iterator
from os.path import commonprefix
from typing import NamedTuple

from harness.core.exchange import Json
from harness.core.text import brief, clip, inert
from harness.engine.matching.keys import Document, Keyer, Shape, is_call_id, is_data
from harness.engine.matching.volatile import Path
from harness.engine.rewrite import as_searched, rewrite_text

ABSENT = object()
_WORD = re.compile(r"\w+|\W")
_CONTEXT = 40
_COMPARED = 2000


class Difference(NamedTuple):
    part: str
    """A field of Document."""
    path: Path
    recorded: Json
    sent: Json
    masked: tuple[str, str] | None = None
    """Two texts without their volatile values, which would hide the real change."""

    @property
    def place(self) -> str:
        if self.part == "route":
            return "the URL"
        steps = "".join(f"[{step}]" if isinstance(step, int) else f".{clip(step, 40)}" for step in self.path)
        return f"${steps}" if self.part == "body" else f"the query's {steps[1:]}"

    def show(self) -> str:
        """A word diff on one line: [-recorded-]{+sent+}."""
        if isinstance(self.recorded, str) and isinstance(self.sent, str):
            return word_diff(*self.masked or (self.recorded, self.sent))
        was = "" if self.recorded is ABSENT else f"[-{brief(self.recorded)}-]"
        return was + ("" if self.sent is ABSENT else f"{{+{brief(self.sent)}+}}")


class Differ:
    def __init__(self, recorded: Keyer, sent: Keyer, is_model: bool) -> None:
        self._keyers = recorded, sent
        self._is_model = is_model

    def between(self, recorded: Document, sent: Document) -> Iterator[Difference]:
        for part, old, new in zip(Document._fields, recorded, sent, strict=True):
            yield from self._walk(part, (), old, new)

    def _walk(self, part: str, path: Path, old: Json, new: Json) -> Iterator[Difference]:
        if old is ABSENT or new is ABSENT:
            yield Difference(part, path, old, new)
        elif part == "body" and path and self._keyers[0].is_volatile(path, self._is_model):
            return
        elif isinstance(old, dict) and isinstance(new, dict):
            for name in {**old, **new}:
                both = name in old and name in new
                if not (self._is_model and both and is_call_id(old, name) and is_call_id(new, name)):
                    inner = Differ(*self._keyers, is_model=False) if is_data(old, name) else self
                    yield from inner._walk(part, (*path, name), old.get(name, ABSENT), new.get(name, ABSENT))
        elif isinstance(old, list) and isinstance(new, list):
            yield from self._walk_lists(part, path, old, new)
        elif (type(old), old) != (type(new), new) and not self._same_shape(old, new):
            yield Difference(part, path, old, new, self._masked(old, new))

    def _masked(self, old: Json, new: Json) -> tuple[str, str] | None:
        if not isinstance(old, str) or not isinstance(new, str):
            return None
        was, now = (_mask(keyer, text) for keyer, text in zip(self._keyers, (old, new), strict=True))
        return None if was == now else (was, now)

    def _walk_lists(self, part: str, path: Path, old: list[Json], new: list[Json]) -> Iterator[Difference]:
        # Setting the common end aside makes one inserted message one difference.
        while len(old) != len(new) and old and new and old[-1] == new[-1]:
            old, new = old[:-1], new[:-1]
        for index in range(max(len(old), len(new))):
            pair = (side[index] if index < len(side) else ABSENT for side in (old, new))
            yield from self._walk(part, (*path, index), *pair)

    def _same_shape(self, old: Json, new: Json) -> bool:
        shapes = [
            keyer.shape(value, None, Shape(self._is_model))
            for keyer, value in zip(self._keyers, (old, new), strict=True)
        ]
        return repr(shapes[0]) == repr(shapes[1])


def _mask(keyer: Keyer, text: str) -> str:
    searched = as_searched(text)
    spans = [(start, end, f"<{slot.kind}>") for start, end, slot in keyer.finder.find(searched)]
    return rewrite_text(searched, lambda _: spans) if spans else searched


def word_diff(old: str, new: str) -> str:
    """The first few changes, with a little of the text around them."""
    start = _whole_words(commonprefix([old, new]))
    end = _whole_words(commonprefix([old[start:][::-1], new[start:][::-1]]))
    before, after = (_WORD.findall(text[start : len(text) - end][:_COMPARED]) for text in (old, new))
    pieces = ["..." * (start > _CONTEXT) + inert(old[max(start - _CONTEXT, 0) : start])]
    changes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    for tag, old_start, old_end, new_start, new_end in changes:
        was, now = "".join(before[old_start:old_end]), "".join(after[new_start:new_end])
        if sum(map(len, pieces)) > 200:
            return "".join(pieces) + "..."
        if tag != "equal":
            pieces.append((f"[-{clip(was, 70)}-]" if was else "") + (f"{{+{clip(now, 70)}+}}" if now else ""))
        else:
            pieces.append(inert(was if len(was) <= _CONTEXT else f"{was[:20]}...{was[-20:]}"))
    is_whole = max(len(old), len(new)) - start - end <= _COMPARED
    return "".join(pieces) + (clip(old[len(old) - end :], _CONTEXT) if is_whole else "...")


def _whole_words(common: str) -> int:
    """How much of the common text is left without the word in which the difference begins."""
    part = re.search(r"\w*\Z", common[-_CONTEXT:])
    return len(common) - (len(part[0]) if part else 0)
