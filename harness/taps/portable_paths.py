"""Removes from a path the part that depends on the machine or on the run, so that the rest can be matched."""

import functools
import os
import re
import sys
import tempfile

_MARKER = "<folder>"
_NEW_FOLDER = (
    r"pytest-of-[^/\\]+[/\\]pytest-\d+(?:[/\\]popen-gw\d+)?(?:[/\\][^/\\]*\d)?"
    r"|(?:tmp|[\w.-]*[-_])[a-z0-9_]{8}(?=\.\w+$|[/\\]|$)|(?=[\w.-]*\d)[\w.-]{8,}(?=[/\\])"
)


def portable(text: str) -> str:
    """Return the text with a marker in place of the project's, a temporary or the home folder."""
    if os.sep not in text:
        return text
    return _folders(os.getcwd(), tempfile.gettempdir(), os.path.expanduser("~")).sub(_MARKER, text)


@functools.lru_cache(maxsize=16)
def _folders(working: str, temporary: str, home: str) -> re.Pattern[str]:
    def spellings(folder: str) -> list[str]:
        return [re.escape(path) for path in {folder, os.path.realpath(folder)} if path.strip(os.sep)]

    new = [rf"{path}[/\\](?:{_NEW_FOLDER})" for path in spellings(temporary)]
    # The first that fits is taken, so the innermost folders come first.
    folders = [*spellings(sys.prefix), *spellings(_project(working)), *new, *spellings(home)]
    return re.compile(rf"(?<![\w.])(?:{'|'.join(folders)})(?![\w-])")


def _project(working: str) -> str:
    """Return the nearest folder that holds a project, or else the working folder."""
    folder = working
    while (parent := os.path.dirname(folder)) != folder:
        if any(os.path.exists(os.path.join(folder, name)) for name in ("pyproject.toml", ".git")):
            return folder
        folder = parent
    return working
