"""Recognises litter: what file browsers, editors and linters leave in a folder, whoever works there.

Litter differs between machines, so it does not count for a folder's start. It is watched all the same.
A swap or backup file does count if a call names it, since a real file may have such a name.
"""

from fnmatch import translate

from harness.core.lazy import lazy_regex

_FILE_BROWSERS = (
    *(".DS_Store", "._*", ".AppleDouble", ".Spotlight-V100", ".Trashes", ".fseventsd"),
    *("Thumbs.db", "ehthumbs.db", "[Dd]esktop.ini", "*:Zone.Identifier", ".directory", ".nfs0*"),
)
_BACKUPS = ("*.sw[op]", ".*.sw[a-n]", "*~", "#*#", "*.kate-swp", "~$*")
_EDITORS = (*_BACKUPS, ".#*", ".~lock.*#", ".ipynb_checkpoints")
_LINTERS = (
    *(".ruff_cache", ".mypy_cache", ".pytype", ".pyre"),
    *(".hypothesis", ".eslintcache", ".stylelintcache"),
)
_LITTER = lazy_regex("|".join(map(translate, (*_FILE_BROWSERS, *_EDITORS, *_LINTERS))))
_BACKUP = lazy_regex("|".join(map(translate, _BACKUPS)))


def is_litter(path: str) -> bool:
    """Return whether a path within a watched folder is litter, or is in a folder that is."""
    return any(map(_LITTER.match, path.split("/")))


def backup_name(path: str) -> str | None:
    """Return the part of a path that has the name of an editor's swap or backup file, if one has."""
    return next(filter(_BACKUP.match, path.split("/")), None)
