"""Shares the result of a search of the heap among runs of one agent, such as the scenarios of a sweep.

A later run may rebuild its tools. They are still intercepted, because interception is keyed on their code.
Only code that has been loaded since is new, so the cache checks for that.
"""

import sys
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import ClassVar

from harness.core.tool_search import WantedTool

from . import heap
from .search import Match

_Key = tuple[WantedTool, ...]


class SearchCache:
    """The matches that one series of runs has found."""

    _latest: ClassVar[dict[Hashable, "SearchCache"]] = {}
    """At most one series is kept, since a cache keeps its tools alive."""

    def __init__(self, *, is_shared: bool) -> None:
        self._is_shared = is_shared
        self._entries: dict[_Key, tuple[list[Match], int, list[object]]] = {}

    @classmethod
    def of(cls, series: Hashable) -> "SearchCache":
        """Return the cache of a series. For None, return one that keeps nothing."""
        cache = cls._latest.get(series) or cls(is_shared=series is not None)
        cls._latest = {} if series is None else {series: cache}
        return cache

    def get(self, wanted: _Key) -> list[Match] | None:
        """Return what an earlier run found for these tools, unless code has been loaded since."""
        if wanted not in self._entries:
            return None
        matches, modules, before = self._entries[wanted]
        is_unchanged = all(old is new for old, new in zip(before, _definitions(matches), strict=True))
        return matches if is_unchanged and modules == len(sys.modules) else None

    def put(self, wanted: _Key, matches: list[Match]) -> None:
        """Keep the result of a search."""
        if self._is_shared:
            self._entries[wanted] = matches, len(sys.modules), _definitions(matches)


def _definitions(matches: Sequence[Match]) -> list[object]:
    return [_definition(body.function) for match in matches for body in (*match.bodies, *match.lookalikes)]


def _definition(function: FunctionType) -> object:
    """Return the top-level object of the module whose source holds this function.

    If there is none, return a new object, which never counts as unchanged.
    """
    namespace = function.__globals__
    if heap.namespace_of(namespace.get("__name__", "")) is not namespace:
        return object()
    name = function.__code__.co_qualname.partition(".")[0]
    # A lambda has no name, but reloading a module also replaces its spec.
    return namespace.get("__spec__" if name.startswith("<") else name, object())
