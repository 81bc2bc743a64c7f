"""Recognises the process's own work that happens to run on a tool's thread.

The garbage collector runs the finalizers of any dropped object, however old. And a log handler that the
application has set up opens or rotates its file when the next record comes, whoever logs that.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any
from weakref import WeakSet

from ..patches import Patches
from . import native_calls, origins, profiling

FINALIZER = "the garbage collector ran a finalizer, which may be that of an older object"

_LOGGING = ("logging", "logging.handlers")
_tools_handlers: WeakSet[Any] = WeakSet()


def install(patches: Patches) -> None:
    """Follow collections and new log handlers, until the patches are undone."""
    gc.callbacks.append(_on_collection)
    patches.on_undo(_stop_following_collections)
    patches.when_imported("logging", functools.partial(_follow_handlers, patches))


def is_collecting() -> bool:
    """Return whether the garbage collector is at work on this thread."""
    profiler = profiling.current_profiler()
    return profiler is not None and profiler.collection is not None


def is_library_finalizer(package: str | None = None) -> bool:
    """Return whether a collection is running none of the user's code, and some of `package` if given."""
    profiler = profiling.current_profiler()
    if profiler is None or profiler.collection is None:
        return False
    is_found = package is None
    for frame in _frames():
        if frame is profiler.collection[0]:
            return is_found
        if origins.is_users_frame(frame):
            return False
        is_found |= frame.f_globals.get("__name__") == package
    return False


def is_applications_log() -> bool:
    """Return whether a `logging.FileHandler` that no tool has made is looking after its file."""
    for frame in _frames():
        if origins.is_users_frame(frame):
            break
        if frame.f_code.co_name == "emit" and frame.f_globals.get("__name__") in _LOGGING:
            handler = frame.f_locals.get("self")
            return isinstance(handler, sys.modules["logging"].FileHandler) and handler not in _tools_handlers
    return False


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _on_collection(phase: str, _details: object) -> None:
    """Leave out what finalizers read and write in C. A file that they open by its name still counts."""
    if (profiler := profiling.current_profiler()) is None:
        return
    if phase == "start":
        profiler.counters.pause()
        profiler.collection = sys._getframe().f_back, native_calls.Reader()
    elif profiler.collection is not None:
        profiler.collection[1].of_this_thread("descriptor")
        profiler.collection = None
        profiler.counters.resume()


def _stop_following_collections() -> None:
    if _on_collection in gc.callbacks:
        gc.callbacks.remove(_on_collection)


def _follow_handlers(patches: Patches, logging: Any) -> None:
    real_init = logging.FileHandler.__init__

    @functools.wraps(real_init)
    def init(handler: Any, *args: Any, **kwargs: Any) -> None:
        if origins.active_monitor() is not None:
            _tools_handlers.add(handler)
        real_init(handler, *args, **kwargs)

    patches.set(logging.FileHandler, "__init__", init)
