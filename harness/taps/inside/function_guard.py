"""Refuses the run's declared functions in a child process, where they would really run in a replay."""

from __future__ import annotations

import functools
import gc
from collections.abc import Collection
from types import FunctionType
from typing import Any, NoReturn

from .guard import refuse
from .patches import Patches
from .scope import Owner


def install(owner: Owner, names: Collection[str], patches: Patches) -> None:
    """`names` are `module:qualified.name`."""

    def guard(module: str, name_here: str, *_: Any) -> None:
        from .swap import swap

        # By search, since a decorator may have put a framework's object in the function's place.
        for function in gc.get_objects():
            if type(function) is FunctionType and function.__module__ == name_here:
                name = f"{module}:{function.__qualname__}"
                if name in names and not name.endswith("<lambda>"):  # All of a module's have one name.
                    patches.on_undo(swap(function, functools.partial(_refuse, owner, name)))

    def guard_main(spawn: Any) -> None:
        """A worker of `multiprocessing` runs its parent's script again, under another name."""
        real_prepare = spawn.prepare

        def prepare(data: Any) -> None:
            real_prepare(data)
            guard("__main__", "__mp_main__")

        patches.set(spawn, "prepare", prepare)

    for module in {name.partition(":")[0] for name in names}:
        if module == "__main__":
            patches.when_imported("multiprocessing.spawn", guard_main)
        else:
            patches.when_imported(module, functools.partial(guard, module, module))


def _refuse(owner: Owner, name: str, *_: Any) -> NoReturn:
    refuse(
        owner,
        f"{name} was called in a child process, where the harness can neither record nor replay it. "
        "Call it in the agent's own process (a thread will do), declare the function that starts the "
        "process in its place, or list it under `live`.",
    )
