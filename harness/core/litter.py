"""Recognises litter: what file browsers, editors and linters leave in a folder, whoever works there.

Litter differs between machines, so it does not count for a folder's start. It is watched all the same.
"""

from fnmatch import translate

from harness.core.lazy import lazy_regex

_FILE_BROWSERS = (
    *(".DS_Store", "._*", ".AppleDouble", ".Spotlight-V100", ".Trashes", ".fseventsd"),
    *("Thumbs.db", "ehthumbs.db", "[Dd]esktop.ini", "*:Zone.Identifier", ".directory", ".nfs0*"),
)
_EDITORS = (
    "*.sw[op]",
    ".*.sw[a-n]",
    "*~",
    ".#*",
    "#*#",
    "*.kate-swp",
    ".~lock.*#",
    "~$*",
    ".ipynb_checkpoints",
)
_LINTERS = (
    ".ruff_cache",
    ".mypy_cache",
    ".pytype",
    ".pyre",
    ".hypothesis",
    ".eslintcache",
    ".stylelintcache",
)
_LITTER = lazy_regex("|".join(map(translate, (*_FILE_BROWSERS, *_EDITORS, *_LINTERS))))


def is_litter(path: str) -> bool:
    """Return whether a path within a watched folder is litter, or is in a folder that is."""
    return any(map(_LITTER.match, path.split("/")))
