"""From a vcrpy file to plain data, without running anything that it names."""

import json
import re
import shlex
from contextlib import suppress
from pathlib import Path

from harness.core import limits
from harness.core.errors import FileError
from harness.core.exchange import Json
from harness.core.text import clip
from harness.engine.encodings import Undecodable, decode
from harness.store.lines import bad_line, parse_json, shown

GZIP = b"\x1f\x8b"
SUFFIXES = (".yaml", ".yml", ".json", ".gz")
RESTORE = "Restore it from git, or record it again with vcrpy."

_START = re.compile(
    rb"""^(?:interactions|requests|responses):|^-\ request:
    | \A\W*(?:"version":\s*\d+,\s*)?"(?:interactions|requests?|responses)"\s*:""",
    re.MULTILINE | re.VERBOSE,
)
_OURS = re.compile(rb'\A\W*"type":\s*"(?:cassette|journal)"')
_MERGE_MARKER = re.compile(r"^(?:<{7}|>{7}) ", re.MULTILINE)
_TAG_PREFIX = "tag:yaml.org,2002:"
_DATA_TAGS = {"str", "int", "float", "bool", "null", "binary", "timestamp", "map", "seq"} | {
    "python/str",
    "python/unicode",
    "python/tuple",
    # How vcrpy writes a body that was a file or an iterator. Its loader reads only their bytes.
    "python/object/new:_io.BytesIO",
    "python/object/apply:builtins.iter",
}
_NODE_SIZE = 16


def is_vcrpy(path: Path) -> bool:
    """By its content, since vcrpy takes any name. A damaged file is known by its suffix."""
    start = _start(path)
    if start is None or _OURS.match(start):
        return False
    return bool(_START.search(start)) or path.suffix in SUFFIXES


def begins_like_vcrpy(path: Path) -> bool:
    start = _start(path)
    return bool(start and not _OURS.match(start) and _START.search(start))


def import_command(path: Path) -> str:
    return f"harness import {shlex.quote(shown(path))} -o NAME"


def refuse_writing(path: Path) -> None:
    if begins_like_vcrpy(path):
        raise FileError(
            f"{shown(path)} is a vcrpy file, which the harness never writes to. Make a cassette of it, and "
            f"use that: {import_command(path)}"
        )


def _start(path: Path) -> bytes | None:
    with suppress(OSError, ValueError):
        if path.is_file():  # Opening a pipe could wait for ever.
            with path.open("rb") as file:
                start = file.read(4096)
            with suppress(Undecodable):
                start = decode(start, "gzip")[:4096] if start.startswith(GZIP) else start
            return start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    return None


def read_document(path: Path) -> Json:
    text = _text(path)
    if not text.strip():
        raise bad_line(path, 1, "the file is empty", RESTORE)
    if text.startswith("version https://git-lfs"):
        raise bad_line(path, 1, "this is a Git LFS pointer, not the file itself", "Run `git lfs pull`.")
    if marker := _MERGE_MARKER.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        raise bad_line(path, line, "it holds a merge conflict marker", "Take one side whole.")
    return _json(path, text) if re.match(r'[\s\[]*\{\s*"', text) else _yaml(path, text)


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        data = decode(data, "gzip", limits.UNPACKED) if data.startswith(GZIP) else data
    except OSError as error:
        raise FileError(f"Cannot read {shown(path)}: {error.strerror}. Check the path.") from None
    except Undecodable:
        raise FileError(f"{shown(path)} is damaged gzip. {RESTORE}") from None
    except limits.PastLimit as error:
        raise FileError(f"{shown(path)}: {error}. Unpack it yourself, and name that file.") from None
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise bad_line(path, line, "this is not UTF-8 text", RESTORE) from None


def _json(path: Path, text: str) -> Json:
    try:
        return parse_json(text)
    except limits.PastLimit as error:
        raise bad_line(path, 1, str(error), RESTORE) from None
    except ValueError as error:
        cause = f"this is not valid JSON ({getattr(error, 'msg', 'a number is too long')})"
        raise bad_line(path, getattr(error, "lineno", 1), cause, RESTORE) from None


def _yaml(path: Path, text: str) -> Json:
    import yaml
    from vcr.serializers import yamlserializer

    try:
        _inspect(path, text)
        return yamlserializer.deserialize(text)
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        # Never the error's own text, which quotes the line, and the line may hold a key.
        problem = getattr(error, "problem", None) or getattr(error, "reason", "a value does not fit its tag")
        mark = getattr(error, "problem_mark", None)
        cause = f"this is not valid YAML ({clip(str(problem), 100)})"
        raise bad_line(path, mark.line + 1 if mark else 1, cause, RESTORE) from None


def _inspect(path: Path, text: str) -> None:
    """Goes through the parser's events, which build nothing, and refuses what must not be built."""
    import yaml

    size, limit = 0, limits.ALIAS_ALLOWANCE + limits.ALIAS_GROWTH * len(text)
    anchors: dict[str | None, float] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        line = event.start_mark.line + 1 if event.start_mark else 1
        if tag := getattr(event, "tag", None):
            _check_tag(path, line, tag)
        if isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = own = _NODE_SIZE + len(event.value)
            size += own
        elif isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = float("inf")  # Until it closes: an alias inside it would never end.
            unclosed.append((event.anchor, size))
            size += _NODE_SIZE
            if len(unclosed) > limits.FILE_NESTING:
                raise bad_line(path, line, str(limits.too_deep("it", limits.FILE_NESTING)), RESTORE)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            anchors[anchor] = size - before
        elif isinstance(event, yaml.AliasEvent):
            if size + anchors.get(event.anchor, 0) > limit:
                cause = (
                    f"its YAML aliases expand to more than {limits.ALIAS_GROWTH} times the size of the file"
                )
                raise bad_line(path, line, cause, RESTORE)
            size += int(anchors.get(event.anchor, 0))


def _check_tag(path: Path, line: int, tag: str) -> None:
    name = tag.removeprefix(_TAG_PREFIX)
    if tag == "!" or (name != tag and name in _DATA_TAGS):
        return
    remedy = "Nothing in a cassette is ever executed: put plain data in its place, or record it again."
    if name == "python/object:vcr.request.Request":
        remedy = "vcrpy wrote this before its version 1.0: convert it with `python -m vcr.migration`."
    what = "Python object tag !!" if name.startswith("python/") else "unknown YAML tag "
    raise bad_line(path, line, f"the {what}{clip(name, 80)} is refused", remedy)
