"""Bypasses the caches of model replies that a framework switches on by default.

A reply from such a cache is no request, so a replay would neither match its cassette nor learn which tools
the model is offered. Nothing is stored during a run either, which keeps injected faults out of the cache.
"""

from __future__ import annotations

import functools
from typing import Any

from .compat import libraries
from .patches import Patches
from .scope import current

CACHES = (("dspy.clients.cache", "Cache", ("get", "put")),)
"""Each cache's module, its class, and the methods that do nothing and return None during a run."""


def install(patches: Patches) -> None:
    """Bypass each cache, now or when the agent imports it."""
    for module, class_name, methods in CACHES:
        patches.when_imported(module, functools.partial(_patch, patches, class_name, methods))


def _patch(patches: Patches, class_name: str, methods: tuple[str, ...], module: Any) -> None:
    cls = libraries.cache_part(module, module, class_name)
    for name in methods:
        patches.set(cls, name, _only_outside_runs(libraries.cache_part(module, cls, name)))


def _only_outside_runs(real: Any) -> Any:
    @functools.wraps(real)
    def method(*args: Any, **kwargs: Any) -> Any:
        return real(*args, **kwargs) if current().owner is None else None

    return method
