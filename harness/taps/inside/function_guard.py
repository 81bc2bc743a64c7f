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
    """Make these functions fail the run when they are called. `names` are `module:qualified.name`."""

    def guard(module: str, loaded_as: str, *_: Any) -> None:
        from .swap import swap

        # Search all objects, since a decorator may have replaced the function with a framework's object.
        for function in gc.get_objects():
            if type(function) is FunctionType and function.__module__ == loaded_as:
                name = f"{module}:{function.__qualname__}"
                # All the lambdas of a module have the same name, so they cannot be told apart.
                if name in names and not name.endswith("<lambda>"):
                    patches.on_undo(swap(function, functools.partial(_refuse, owner, name)))

    def guard_main(spawn: Any) -> None:
        """Guard the parent's script, which a `multiprocessing` worker runs again as `__mp_main__`."""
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
