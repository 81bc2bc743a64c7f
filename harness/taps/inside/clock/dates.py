"""Makes `datetime.now` follow the run's clock, so that a deadline which is a `datetime` still passes."""

from __future__ import annotations

import datetime
from collections.abc import Callable
from typing import Any

from ..compat import builtin_types
from ..patches import Patches

# freezegun may have put a subclass in the place of `datetime`.
_ORIGINALS = dict(vars(next(cls for cls in datetime.datetime.__mro__ if cls.__module__ == "datetime")))
_real_now, _real_utcnow = _ORIGINALS["now"], _ORIGINALS["utcnow"]


class Dates:
    """The replacements for the methods of `datetime`. `skipped` returns the seconds that they must add."""

    def __init__(self, skipped: Callable[[], float]) -> None:
        def now(cls: Any, tz: datetime.tzinfo | None = None) -> Any:
            reading = _real_now.__get__(None, cls)(tz)
            seconds = skipped()
            return cls.fromtimestamp(reading.timestamp() + seconds, tz) if seconds else reading

        def utcnow(cls: Any) -> Any:
            return _real_utcnow.__get__(None, cls)() + datetime.timedelta(seconds=skipped())

        self._methods = {"now": classmethod(now), "utcnow": classmethod(utcnow)}

    def install(self, patches: Patches) -> None:
        """Replace the methods until the patches are undone."""
        for name, method in self._methods.items():
            builtin_types.set_attribute(patches, _real_now.__objclass__, name, method)
