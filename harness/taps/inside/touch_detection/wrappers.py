"""Wraps the calls that reach outside without an audit event, and that a profile function cannot judge."""

from __future__ import annotations

import builtins
import functools
import sys
from collections.abc import Callable
from typing import Any

from ..compat import cpython
from ..patches import Patches
from .calls import judge_file
from .events import CALLED_C
from .origins import active_monitor, report

POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")
"""The methods that give a `multiprocessing` pool work. `apply` calls `apply_async`."""
_TO_PROCESS = "handed work to another process"


def install_while_monitoring(patches: Patches) -> None:
    """Wrap the functions of the modules that are loaded. A pool or a library that is newer was a touch."""
    _check_before(patches, builtins, "print", _on_print)
    for name in ("pickle", "marshal"):
        if name in sys.modules:
            _check_before(patches, sys.modules[name], "dump", _on_dump)
    for function_class in cpython.foreign_function_classes():
        _check_before(patches, function_class, "__call__", _on_foreign_call)
    if module := sys.modules.get("concurrent.futures.process"):
        _check_before(patches, getattr(module, "ProcessPoolExecutor", None), "submit", _on_other_process)
    if module := sys.modules.get("multiprocessing.queues"):
        for name in ("Queue", "JoinableQueue"):
            _check_before(patches, getattr(module, name, None), "put", _on_other_process)
    if module := sys.modules.get("multiprocessing.pool"):
        for name in POOL_METHODS:
            _check_before(patches, getattr(module, "Pool", None), name, _on_pool)


def follow_new_prototypes(patches: Patches) -> None:
    """Also wrap the classes of C functions that ctypes makes from now on, as `CFUNCTYPE` does."""
    from ..compat import builtin_types

    builtin_types.on_new_foreign_function_class(
        patches, lambda function_class: _check_before(patches, function_class, "__call__", _on_foreign_call)
    )


def _check_before(patches: Patches, holder: Any, name: str, check: Callable[..., None]) -> None:
    real = getattr(holder, name, None)
    if holder is None or real is None:
        return  # Another thread is half-way through importing the module.

    @functools.wraps(real)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if (monitor := active_monitor()) is not None:
            check(monitor, args, kwargs)
        return real(*args, **kwargs)

    patches.set(holder, name, checked)


def _on_print(monitor: Any, _: object, kwargs: dict[str, Any]) -> None:
    if kwargs.get("file") is not None:
        judge_file(monitor, kwargs["file"], "write")


def _on_dump(monitor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    judge_file(monitor, args[1] if len(args) > 1 else kwargs.get("file"), "write")


def _on_foreign_call(monitor: Any, *_: object) -> None:
    report(monitor, CALLED_C, "read")  # As a read, it is exempt when it checks a certificate.


def _on_other_process(monitor: Any, *_: object) -> None:
    report(monitor, _TO_PROCESS, "write")


def _on_pool(monitor: Any, args: tuple[Any, ...], _: object) -> None:
    if not isinstance(args[0], sys.modules["multiprocessing.pool"].ThreadPool):
        _on_other_process(monitor)
