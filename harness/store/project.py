"""The user's project: where it is, what its pyproject.toml says, and where its cassettes live."""

import copy
import difflib
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from harness.core.errors import FileError, UsageError
from harness.core.lazy import lazy_regex
from harness.core.text import clip
from harness.store.text_files import decode

_OUR_SUFFIX = lazy_regex(r"\.jsonl(\.draft\d*)?$")
_IMPORTED_SUFFIX = lazy_regex(r"\.((ya?ml|json|ndjson|pb|binpb)(\.gz)?|jsonl\.gz)$")
_MAY_NAME_US = lazy_regex(rb"(?i)h[arnes]{5}|\.arness|harn|rness").search
_LONGEST_NAME = 240  # Bytes. File systems allow 255, and a draft adds its suffix.


def find_root(start: Path) -> Path:
    """Return the nearest folder with a pyproject.toml, from `start` upwards, or else `start`."""
    return next(
        (folder for folder in (start, *start.parents) if (folder / "pyproject.toml").is_file()), start
    )


def settings(root: Path) -> dict[str, Any] | None:
    """Return the [tool.harness] table, if there is one."""
    path = find_root(root) / "pyproject.toml"
    try:
        data = path.read_bytes()
    except OSError:
        return None
    return copy.deepcopy(_table_in(data, path))


@lru_cache(maxsize=8)  # Every test of a suite asks, and the file is slow to parse.
def _table_in(data: bytes, path: Path) -> dict[str, Any] | None:
    if not _MAY_NAME_US(data.replace(b"\0", b"")):  # Also finds UTF-16, which must be refused, not ignored.
        return None
    import tomllib

    try:
        document = tomllib.loads(decode(data, str(path)))
    except FileError as error:
        raise UsageError(str(error)) from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to read. Flatten its values.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Fix that line.") from None
    if wrong := next(_misspelt_tables(document), None):
        raise UsageError(f"{path} has a table [{wrong}]. Rename it to [tool.harness].")
    tools = document.get("tool")
    table = tools.get("harness") if isinstance(tools, dict) else None
    if table is not None and not isinstance(table, dict):
        raise UsageError(f"tool.harness in {path} must be a table: put the options under [tool.harness].")
    return table


def _misspelt_tables(document: dict[str, Any]) -> Iterator[str]:
    """Yield the names of the tables that were probably meant to be [tool.harness]."""
    for outer, tables in document.items():
        if not isinstance(tables, dict):
            continue
        if _resembles(outer, "harness", "replayharness", "toolharness"):
            yield outer
        elif _resembles(outer, "tool"):
            for name, table in tables.items():
                is_right = (outer, name) == ("tool", "harness")
                if not is_right and isinstance(table, dict) and _resembles(name, "harness", "replayharness"):
                    yield f"{outer}.{name}"
                elif name == "pytest" and isinstance(table, dict) and isinstance(table.get("harness"), dict):
                    yield f"{outer}.pytest.harness"


def _resembles(name: str, *spellings: str) -> bool:
    letters = re.sub(r"[-_. ]", "", name.lower())
    return letters in spellings or bool(difflib.get_close_matches(letters, spellings, cutoff=0.85))


def cassette_path(cassette: str | os.PathLike[str], folder: Path, base: Path) -> Path:
    """Return a cassette's file. A name is looked up in `folder`, and a relative path starts from `base`.

    It counts as a path if it is a `Path`, is absolute, or has the suffix of a file that can be replayed.
    """
    if not isinstance(cassette, str | os.PathLike) or not os.fspath(cassette):
        raise UsageError(f"A cassette is a name or a path, not {cassette!r}.")
    path = Path(cassette)
    if any("\0" in part or len(part.encode(errors="replace")) > _LONGEST_NAME for part in path.parts):
        raise UsageError(f"No file can be called {clip(str(path), 60)}. Give the cassette a short name.")
    if isinstance(cassette, os.PathLike) or path.is_absolute() or _OUR_SUFFIX.search(path.name):
        return base / path
    if _IMPORTED_SUFFIX.search(path.name) and not (folder / f"{cassette}.jsonl").exists():
        found = next((file for file in (base / path, folder / path) if file.is_file()), None)
        if found or path.suffix != ".json":
            return found or base / path
    return _path_on_disk(folder, f"{cassette}.jsonl")


def _path_on_disk(folder: Path, name: str) -> Path:
    """Return the file's path. Git checks names out in UTF-8, even where the locale has another encoding."""
    try:
        in_utf8 = folder / os.fsdecode(name.encode(errors="surrogateescape"))
    except UnicodeError:
        raise UsageError(f"No file can be called {clip(name, 60)}. Give the cassette another name.") from None
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return in_utf8
    return in_utf8 if not name.isascii() and os.path.exists(in_utf8) else folder / name
