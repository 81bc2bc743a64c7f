"""Leaves some parts of a line out of a hash, in a way that a replay can repeat without knowing those parts.

A secret, a path or a volatile value may have another length in a replay. So a mask counts the characters
before the first such value and after the last. It finds the text between two values by a checksum.
"""

import re
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from harness.core import limits

_PROBE_LENGTH = 16
"""How many characters at the start of a gap its checksum covers."""
_MAX_PLAIN_LENGTH = 200
_COMPRESSED = "z"
_MASKS = re.compile(r"(\d{1,12}):(\d{1,12}):(\d{1,12})(\S*)").findall
_GAPS = re.compile(r":(\d{1,12})\.([0-9a-f]{6})").findall


class Mask(NamedTuple):
    """The parts of a line that count."""

    head: int
    tail: int
    gaps: tuple[tuple[int, str], ...] = ()
    """The length and the checksum of each text between two values."""

    def apply(self, line: str) -> str:
        """Return the parts of a line that count, with a NUL for each value."""
        at, stop = self.head, max(len(line) - self.tail, 0)
        parts = [line[:at]]
        for length, checksum in self.gaps:
            while at + length <= stop and _checksum(line, at, length) != checksum:
                at += 1
            if at + length > stop:
                break
            parts.append(line[at : at + length])
            at += length
        return "\0".join([*parts, line[stop:]])


def mask_for(line: str, values: Iterable[tuple[int, int]]) -> Mask:
    """Return the mask that leaves out these ranges of a line, which may overlap."""
    (head, at), *others = sorted(values)
    gaps = []
    for start, end in others:
        if start > at:
            gaps.append((start - at, _checksum(line, at, start - at)))
        at = max(at, end)
    return Mask(head, len(line) - at, tuple(gaps))


def to_text(masks: Mapping[int, Mask]) -> str:
    """Return the stored form of a file's masks, whose keys are line numbers counted from 0.

    Each is `LINES:HEAD:TAIL`, and then `:LENGTH.CHECKSUM` for each gap. LINES is counted from the previous
    mask, so that those of a table with a value in every row repeat. A long list is compressed.
    """
    words, previous = [], -1
    for number, mask in sorted(masks.items()):
        gaps = "".join(f":{length}.{checksum}" for length, checksum in mask.gaps)
        words.append(f"{number - previous}:{mask.head}:{mask.tail}{gaps}")
        previous = number
    text = " ".join(words)
    if len(text) > _MAX_PLAIN_LENGTH:
        return _COMPRESSED + zlib.compress(text.encode()).hex()
    return text


def from_text(text: str) -> dict[int, Mask]:
    """Reverse `to_text`. Damaged text gives other masks, so that the file does not fit."""
    if text.startswith(_COMPRESSED):
        try:
            text = zlib.decompressobj().decompress(bytes.fromhex(text[1:]), limits.BODY).decode()
        except (ValueError, zlib.error):
            return {}
    masks, number = {}, -1
    for lines, head, tail, gaps in _MASKS(text):
        number += int(lines)
        masks[number] = Mask(int(head), int(tail), tuple((int(size), crc) for size, crc in _GAPS(gaps)))
    return masks


def _checksum(line: str, start: int, length: int) -> str:
    probe = line[start : start + min(length, _PROBE_LENGTH)]
    return f"{zlib.crc32(probe.encode(errors='surrogateescape')) & 0xFFFFFF:06x}"
