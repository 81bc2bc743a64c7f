"""Shares one audit hook among several listeners, since every hook slows every audited operation."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

Listener = Callable[[str, "tuple[Any, ...]"], None]

_listeners: dict[str, tuple[Listener, ...]] = {}


def listen(events: Iterable[str], listener: Listener) -> None:
    """Call `listener(event, arguments)` on these events from now on. Python cannot remove an audit hook."""
    if not _listeners:
        sys.addaudithook(_hook)
    for event in events:
        if listener not in _listeners.get(event, ()):
            _listeners[event] = (*_listeners.get(event, ()), listener)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _listeners:
        for listener in _listeners[event]:
            listener(event, arguments)
