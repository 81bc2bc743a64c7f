"""Make many runs in one process. No resource may keep growing, and every hook must be removed afterwards."""

import gc
import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import psutil

from ci.stresses import agents
from ci.stresses.support import Model, StressFailure, agent, require, wait_until
from harness import CheckFailed, Mismatch, Replay

_URL = ""
_tool_calls: list[str] = []
# Allowed growth, for caches that are still filling. A run that leaks holds thousands of blocks.
_BLOCKS_PER_RUN, _BLOCKS = 2, 1500
_BYTES_PER_RUN, _BYTES = 2048, 4 << 20


def look_up(order: str) -> str:
    _tool_calls.append(order)
    return f"{order} is damaged"


def _task(client: str = "httpx2") -> str:
    for _ in range(3):
        with suppress(OSError):
            return agents.ask(client, _URL, look_up("A3"), streamed=True)
        time.sleep(1)
    raise TimeoutError


async def _async_task() -> str:
    import asyncio

    return await asyncio.to_thread(_task)


def _run(task: Any, cassette: str = "tool", **options: Any) -> None:
    with Replay(cassette, reads=[look_up] if callable(task) else []) as replay:
        replay.run(task, **options).expect.completed()


def _mismatch() -> None:
    with suppress(Mismatch):
        _run(lambda: look_up("B7"))
        raise StressFailure("A miss passed.")


def _recording() -> None:
    _run(lambda: _task("urllib"), "again", record="all")


def _command(**options: Any) -> None:
    _run(agent("sequential", "urllib", _URL, 1, as_command=True), "command", **options)


_KINDS: list[Callable[[], None]] = [
    lambda: _run(_task),
    lambda: _run(_task, faults=["timeout@look_up"]),
    lambda: _run(lambda: _task("urllib")),
    lambda: _run(lambda: _task("urllib"), faults=["status:500@model"]),
    lambda: _run(_async_task),
    _mismatch,
    _recording,
]


def stress(size: int, seed: int) -> Iterator[str]:
    global _URL
    with Model() as model:
        _URL = model.url
        agents.ask("httpx2", _URL, "so that the client is imported", False)
        agents.ask("urllib", _URL, "and this one", False)
        importlib.import_module("genai_prices")  # It imports pydantic, which sets attributes in `typing`.
        untouched = _hooks()
        _run(_task, record="all")
        _command(record="all")
        _runs(max(len(_KINDS), size // 10), model)
        warm, before = _hooks(), _gauges()
        _runs(size, model)
        # The model's own threads end a moment after their connections.
        with suppress(StressFailure):
            wait_until(lambda: all(n <= before[name] for name, n in _counts().items()), "", 5)
        after = _gauges()
        allowed = {
            "memory blocks": _BLOCKS + _BLOCKS_PER_RUN * size,
            "resident bytes": _BYTES + _BYTES_PER_RUN * size,
        }
        for name, count in after.items():
            grown = f"{name}: {before[name]:,} before {size:,} runs, {count:,} after"
            require(count - before[name] <= allowed.get(name, 0), grown)
            yield grown
        _require_unchanged(untouched)
        _require_unchanged(warm)
        yield f"hooks: {len(warm):,} functions, attributes, variables and handlers are as they were"
        _check_late_thread(model)
        _require_unchanged(warm)
        yield "a daemon thread that outlives its run is refused, nothing else is, and the hooks go with it"


def _runs(size: int, model: Model) -> None:
    for number in range(size):
        if number % 50 == 0:
            _command()
        else:
            _KINDS[number % len(_KINDS)]()
        for seen in (model.seen, model.answers, _tool_calls):
            seen.clear()


def _check_late_thread(model: Model) -> None:
    """Check that a thread that outlives its run cannot make real calls, and that it fails the run."""
    go, threads = threading.Event(), []

    def later() -> None:
        go.wait()
        for call in (lambda: look_up("late"), lambda: agents.ask("httpx2", _URL, "late", False)):
            with suppress(BaseException):
                call()

    def task() -> str:
        threads.append(threading.Thread(target=later, daemon=True))
        threads[0].start()
        return _task()

    replay = Replay("tool", reads=[look_up])
    replay.run(task)
    _run(_task)
    require(_task() in model.answers and _tool_calls == ["A3"], "Code outside any run was hooked.")
    go.set()
    threads[0].join()
    require(
        len(model.seen) == 1 and _tool_calls == ["A3"], "A finished run's thread reached a tool or the model."
    )
    with suppress(CheckFailed):
        replay.close()
        raise StressFailure("A finished run's thread made calls, and the run still passed.")


def _counts() -> dict[str, int]:
    process = psutil.Process()
    return {
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "sockets": len(process.net_connections("all")),
        "child processes": len(process.children(recursive=True)),
        "temporary files": len(list(Path(os.environ["TMPDIR"]).rglob("*"))),
    }


def _gauges() -> dict[str, int]:
    counts = _counts()  # Count first: a descriptor that only the garbage collector closes is a leak too.
    gc.collect()
    resident = psutil.Process().memory_info().rss
    # Python 3.12 never frees an interned string, and pathlib interns the name of each journal and folder.
    immortal = sys.getunicodeinternedsize() if sys.version_info[:2] == (3, 12) else 0
    return {**counts, "memory blocks": sys.getallocatedblocks() - immortal, "resident bytes": resident}


def _hooks() -> dict[str, object]:
    """Snapshot the interpreter's settings, and every callable in the modules and classes outside harness."""
    found: dict[str, object] = {
        "sys.meta_path": tuple(sys.meta_path),
        "sys.path": tuple(sys.path),
        "os.environ": dict(os.environ),
        "tracing": (sys.gettrace(), sys.getprofile(), threading.gettrace(), threading.getprofile()),
        **{f"the handler of signal {number}": signal.getsignal(number) for number in signal.valid_signals()},
    }

    def collect(prefix: str, owner: object) -> None:
        for name, value in list(vars(owner).items()):
            if callable(value) or isinstance(value, staticmethod | classmethod | property):
                found[f"{prefix}.{name}"] = id(value)
            if type(value) is FunctionType:
                found[f"{prefix}.{name}'s code"] = id(value.__code__), tuple(vars(value))
            elif isinstance(value, type) and type(owner) is ModuleType:
                collect(f"{prefix}.{name}", value)

    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name.partition(".")[0] != "harness":
            collect(name, module)
    return found


def _require_unchanged(before: dict[str, object]) -> None:
    now = _hooks()
    changed = [name for name, value in before.items() if now.get(name) != value]
    require(not changed, f"{len(changed)} hooks are left, such as {', '.join(changed[:5])}.")
