"""Puts off work that would otherwise be done at import, since every command and test run pays for that."""

import re
from typing import Any, AnyStr, cast


class _LazyRegex:
    def __init__(self, pattern: str | bytes, flags: int) -> None:
        self.pattern = pattern
        self._flags = flags

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(re.compile(self.pattern, self._flags), name)
        setattr(self, name, value)  # Later uses go straight to the compiled pattern's method.
        return value


def lazy_regex(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """Return a stand-in for `re.compile(pattern, flags)` that compiles it when it is first used.

    Use it for a module's constants. Call its methods, since the functions of `re` do not accept it.
    """
    return cast(re.Pattern[AnyStr], _LazyRegex(pattern, flags))
