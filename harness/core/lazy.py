"""Puts off work that would otherwise be done at import, since every command and test run pays for that."""

import re
from functools import partial
from typing import Any, AnyStr, cast

_METHODS = ("findall", "finditer", "fullmatch", "match", "search", "split", "sub", "subn")


class _LazyRegex:
    def __init__(self, pattern: str | bytes, flags: int) -> None:
        self.pattern = pattern
        self._flags = flags

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _METHODS:
            return getattr(re.compile(self.pattern, self._flags), name)

        def first_call(*args: Any, **kwargs: Any) -> Any:
            compiled = getattr(re.compile(self.pattern, self._flags), name)
            setattr(self, name, compiled)
            # A module may have kept `method` as a constant. From now on it runs no Python code either.
            method.__setstate__((compiled, (), None, None))
            return compiled(*args, **kwargs)

        method: Any = partial(first_call)
        return method


def lazy_regex(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """Return a stand-in for `re.compile(pattern, flags)` that compiles it when it is first used.

    Use it for a module's constants. Call its methods, since the functions of `re` do not accept it.
    """
    return cast(re.Pattern[AnyStr], _LazyRegex(pattern, flags))
