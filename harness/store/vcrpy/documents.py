"""Recognises a vcrpy file and parses it into plain data, without running any code that it names."""

import re
import shlex
from pathlib import Path

from harness.core import limits
from harness.core.errors import FileError
from harness.core.exchange import Json
from harness.core.lazy import lazy_regex
from harness.core.text import clip
from harness.engine.encodings import Undecodable, decode
from harness.store import text_files
from harness.store.file_starts import GZIP, as_ascii, is_ours, read_start
from harness.store.lines import display_path, line_error, parse_json

SUFFIXES = (".yaml", ".yml", ".json", ".gz")
RESTORE = "Restore it from git, or record it again with vcrpy."

_VCRPY_START = lazy_regex(
    rb"""^(?:interactions|requests|responses):|^-\ request:
    | \A\W*(?:"version":\s*\d+,\s*)?"(?:interactions|requests?|responses)"\s*:""",
    re.MULTILINE | re.VERBOSE,
)
_MERGE_MARKER = lazy_regex(r"^(?:<{7}|>{7}) ", re.MULTILINE)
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
    """Return whether to read a file as vcrpy's.

    vcrpy accepts any file name, so the content decides. A damaged file is recognised by its suffix.
    """
    if path.suffix in SUFFIXES:
        return read_start(path) is not None and not is_ours(path)
    return begins_like_vcrpy(path)


def begins_like_vcrpy(path: Path) -> bool:
    """Return whether a file's content looks like vcrpy's, whatever its suffix is."""
    return _VCRPY_START.search(as_ascii(read_start(path) or b"")) is not None and not is_ours(path)


def import_command(path: Path) -> str:
    """Return the command that converts this vcrpy file to a cassette."""
    return f"harness import {shlex.quote(display_path(path))} -o NAME"


def refuse_writing(path: Path) -> None:
    """Raise a FileError if `path` is a vcrpy file, since the harness never overwrites one."""
    if begins_like_vcrpy(path):
        raise FileError(
            f"{display_path(path)} is a vcrpy file, which the harness never writes to. "
            f"Convert it to a cassette and use that: {import_command(path)}"
        )


def read_document(path: Path) -> Json:
    """Parse a vcrpy file, which is YAML or JSON and may be gzipped."""
    text = _read_text(path)
    if not text.strip():
        raise line_error(path, 1, "the file is empty", RESTORE)
    if text.startswith("version https://git-lfs"):
        raise line_error(path, 1, "this is a Git LFS pointer, not the file itself", "Run `git lfs pull`.")
    if marker := _MERGE_MARKER.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        raise line_error(path, line, "it holds a merge conflict marker", "Take one side whole.")
    if re.match(r'[\s\[]*\{\s*"', text):
        return _parse_json(path, text)
    return _parse_yaml(path, text)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(GZIP):
            data = decode(data, "gzip", limits.UNPACKED)
    except OSError as error:
        raise FileError(f"Cannot read {display_path(path)}: {error.strerror}. Check the path.") from None
    except Undecodable:
        raise FileError(f"{display_path(path)} is damaged gzip. {RESTORE}") from None
    except limits.PastLimit as error:
        raise FileError(f"{display_path(path)}: {error}. Unpack it yourself, and name that file.") from None
    return text_files.decode(data, display_path(path), allow_utf16=True)


def _parse_json(path: Path, text: str) -> Json:
    try:
        return parse_json(text)
    except limits.PastLimit as error:
        raise line_error(path, 1, str(error), RESTORE) from None
    except ValueError as error:
        cause = f"this is not valid JSON ({getattr(error, 'msg', 'a number is too long')})"
        raise line_error(path, getattr(error, "lineno", 1), cause, RESTORE) from None


def _parse_yaml(path: Path, text: str) -> Json:
    import yaml
    from vcr.serializers import yamlserializer

    try:
        _check_yaml(path, text)
        return yamlserializer.deserialize(text)
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        # Do not show str(error): it quotes the line, which may contain an API key.
        problem = getattr(error, "problem", None) or getattr(error, "reason", "a value does not fit its tag")
        mark = getattr(error, "problem_mark", None)
        cause = f"this is not valid YAML ({clip(str(problem), 100)})"
        raise line_error(path, mark.line + 1 if mark else 1, cause, RESTORE) from None


def _check_yaml(path: Path, text: str) -> None:
    """Reject unsafe tags, deep nesting and alias bombs. It reads parser events, so it builds no objects."""
    import yaml

    size, limit = 0, limits.ALIAS_ALLOWANCE + limits.ALIAS_GROWTH * len(text)
    anchor_sizes: dict[str | None, float] = {}
    anchor_depths: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    deepest = [0]  # The deepest level reached in the file, and in each unclosed collection.
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        line = event.start_mark.line + 1 if event.start_mark else 1
        if tag := getattr(event, "tag", None):
            _check_tag(path, line, tag)
        if isinstance(event, yaml.ScalarEvent):
            scalar_size = _NODE_SIZE + len(event.value)
            anchor_sizes[event.anchor], anchor_depths[event.anchor] = scalar_size, 0
            size += scalar_size
        elif isinstance(event, yaml.CollectionStartEvent):
            # An alias to a collection from inside that collection would expand forever.
            anchor_sizes[event.anchor] = float("inf")
            unclosed.append((event.anchor, size))
            size += _NODE_SIZE
            deepest.append(len(unclosed))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size_before = unclosed.pop()
            level = deepest.pop()
            anchor_sizes[anchor], anchor_depths[anchor] = size - size_before, level - len(unclosed)
            deepest[-1] = max(deepest[-1], level)
        elif isinstance(event, yaml.AliasEvent):
            if size + anchor_sizes.get(event.anchor, 0) > limit:
                cause = (
                    f"its YAML aliases expand to more than {limits.ALIAS_GROWTH} times the size of the file"
                )
                raise line_error(path, line, cause, RESTORE)
            size += int(anchor_sizes.get(event.anchor, 0))
            deepest[-1] = max(deepest[-1], len(unclosed) + anchor_depths.get(event.anchor, 0))
        if deepest[-1] > limits.FILE_NESTING:
            raise line_error(path, line, str(limits.too_deep("it", limits.FILE_NESTING)), RESTORE)


def _check_tag(path: Path, line: int, tag: str) -> None:
    name = tag.removeprefix(_TAG_PREFIX)
    if tag == "!" or (name != tag and name in _DATA_TAGS):
        return
    remedy = "Nothing in a cassette is ever executed: put plain data in its place, or record it again."
    if name == "python/object:vcr.request.Request":
        remedy = "vcrpy wrote this before its version 1.0: convert it with `python -m vcr.migration`."
    what = "Python object tag !!" if name.startswith("python/") else "unknown YAML tag "
    raise line_error(path, line, f"the {what}{clip(name, 80)} is refused", remedy)
