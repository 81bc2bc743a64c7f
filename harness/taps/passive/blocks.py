"""Tells which `capture` block the executing code belongs to, and carries that into threads and pools.

This is apart from the scope of a run, which falls back on the newest run and brings the guard with it. Here,
code that belongs to no block is never recorded.
"""

import functools
import inspect
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple, cast

from harness.core.exchange import FunctionRequest, WireRequest
from harness.taps.inside.patches import Patches

from .tape import Tape, TapedCall

_REPEAT_AFTER = 60
"""Seconds for which a warning is not logged again."""
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_POOL_MODULES = ("concurrent.futures.", "multiprocessing.", "anyio.", "trio.")
_LATE_CALL = (
    "A call began after its harness.capture block had ended, and was not captured. If a response is "
    "streamed, put the block inside its generator, or in ASGI middleware."
)

logger = logging.getLogger("harness.capture")
_warned_at: dict[str, float] = {}


def warn(message: str) -> None:
    """Log a warning, unless the same one has just been logged."""
    now = time.monotonic()
    if now - _warned_at.get(message, -_REPEAT_AFTER) >= _REPEAT_AFTER:
        if len(_warned_at) > 100:
            _warned_at.clear()
        _warned_at[message] = now
        logger.warning("%s", message)


class Block:
    """One `with` block. It has no tape if its request was not sampled, and then hides any outer block."""

    def __init__(self, frame: FrameType, tape: Tape | None) -> None:
        self.frame: FrameType | None = frame
        self.tape = tape
        self.tools: dict[int, Any] = {}
        """The declaration and the function of each tool, by the id of its code."""
        self.task = _current_task() if tape else None
        self._pid = os.getpid() if tape else None
        self._outer = _place.get()
        _place.set(Place(self))
        if frame.f_code.co_flags & _GENERATOR:
            _generators[frame] = (*_generators.get(frame, ()), self)

    @property
    def is_recording(self) -> bool:
        """Whether a call that begins now is taped."""
        return self.tape is not None and self.tape.is_open and self._pid == os.getpid()

    @property
    def is_current(self) -> bool:
        """Whether this is the innermost block of the executing context."""
        return (place := _place.get()) is not None and place.block is self

    def end(self) -> None:
        """Take no more calls. A generator's block may end in another context than it began in."""
        if self.tape:
            self.tape.is_open = False
        if self.is_current:
            _place.set(self._outer)
        if self.frame is not None and (outer := _generators.pop(self.frame, ())[:-1]):
            _generators[self.frame] = outer
        self.frame = self.task = self._outer = None
        self.tools = {}


class Place(NamedTuple):
    """Where in a request some code runs."""

    block: Block
    parent: int | None = None
    """The call of the tool that it runs in."""
    has_ended: Callable[[], bool] | None = None
    """Tells whether the threads, jobs and tasks through which the request came here have all ended."""

    def open(self, request: WireRequest | FunctionRequest) -> TapedCall:
        """Begin a call that is made here."""
        assert self.block.tape is not None
        return self.block.tape.open(request, self.parent, self.in_current_task().has_ended)

    def in_current_task(self) -> "Place":
        """Return this place with the executing task, which is a shared worker if it outlives the block."""
        task = _current_task()
        return self if task is None or task is self.block.task else self.inside(task.done)

    def inside(self, has_ended: Callable[[], bool]) -> "Place":
        """Return this place within one more thread, job or task."""
        outer = self.has_ended
        return self._replace(has_ended=has_ended if outer is None else lambda: has_ended() and outer())


_place: ContextVar[Place | None] = ContextVar("harness_capture", default=None)
_generators: dict[FrameType, tuple[Block, ...]] = {}
"""The blocks that are open in generators. A server may resume one in any context, even another request's."""


def current() -> Place | None:
    """Return the place of the executing code, or None unless it belongs to a sampled request."""
    place = _place.get()
    frame: FrameType | None = sys._getframe(1) if _generators else None
    while frame is not None:
        if blocks := _generators.get(frame):
            if place is None or place.block is not blocks[-1]:
                place = Place(blocks[-1])
            break
        frame = frame.f_back
    return place if place is not None and place.block.tape is not None else None


def recording() -> Place | None:
    """Return the place of the executing code, if a call that it begins is to be taped."""
    place = current()
    if place is None or place.block.is_recording:
        return place
    if place.block.tape is not None and place.block.tape.problem is None:
        warn(_LATE_CALL)
    return None


class entered:
    """Sets the place for a `with` block."""

    def __init__(self, place: Place | None) -> None:
        self._place = place

    def __enter__(self) -> None:
        self._token = _place.set(self._place)

    def __exit__(self, *_: object) -> None:
        _place.reset(self._token)


def follow_threads(patches: Patches) -> None:
    """Make the threads and the pool tasks that a request starts a part of it."""
    real_start, real_submit = threading.Thread.start, ThreadPoolExecutor.submit

    @functools.wraps(real_start)
    def start(thread: threading.Thread) -> None:
        place = current()
        if place is None or not place.block.is_recording or thread.ident is not None:
            return real_start(thread)
        # A pool's worker goes on to serve other requests, so its tasks are followed instead.
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(_POOL_MODULES):
            real_run, starter = thread.run, place.in_current_task()

            def run() -> None:
                vars(thread).pop("run", None)
                _run_job(starter, real_run)

            vars(thread)["run"] = run
        with entered(None):  # From Python 3.14 on, a thread may inherit its starter's context.
            return real_start(thread)

    @functools.wraps(cast(Any, real_submit))
    def submit(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        place = current()
        if place is None or not place.block.is_recording or "Interpreter" in type(pool).__name__:
            return real_submit(pool, function, *args, **kwargs)

        with entered(None):
            return real_submit(pool, _run_job, place.in_current_task(), lambda: function(*args, **kwargs))

    patches.set(threading.Thread, "start", start)
    patches.set(ThreadPoolExecutor, "submit", submit)
    patches.when_imported("asyncio.base_events", lambda module: _follow_tasks(patches, module.BaseEventLoop))
    patches.when_imported("uvloop", lambda module: _follow_tasks(patches, module.Loop))


def _follow_tasks(patches: Patches, loop_class: Any) -> None:
    """Make a task remember the one that started it. A shared worker starts tasks for other requests too."""
    real = loop_class.create_task

    @functools.wraps(real)
    def create_task(loop: Any, /, *args: Any, **kwargs: Any) -> Any:
        place = current()
        if place is None or not place.block.is_recording:
            return real(loop, *args, **kwargs)
        with entered(place.in_current_task()):
            return real(loop, *args, **kwargs)

    patches.set(loop_class, "create_task", create_task)


def _run_job(place: Place, job: Callable[[], Any]) -> Any:
    ended = threading.Event()
    try:
        with entered(place.inside(ended.is_set)):
            return job()
    finally:
        ended.set()


def _current_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio and asyncio.current_task()
    except (RuntimeError, AttributeError):  # No loop is running, or the module is still being imported.
        return None
