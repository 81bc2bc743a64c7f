"""Changes an attribute of a class that is written in C, which Python has no public way to do."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable

from ..patches import Patches
from .probing import PYTHON, fail, require

_replaced: dict[int, object] = {}
"""Every value that has been taken out, since the interpreter's caches do not keep them alive."""
_class_listeners: list[Callable[[type], None]] = []


def set_attribute(patches: Patches, cls: type, name: str, value: object) -> None:
    """Set an attribute of a built-in class, which may have inherited it, until the patches are undone."""
    attributes = next(iter(gc.get_referents(vars(cls))), None)
    if type(attributes) is not dict or attributes.keys() != vars(cls).keys():
        fail(PYTHON, f"a dict behind `vars({cls.__name__})`", f"follow the calls of its method `{name}`")
    before = attributes.get(name)

    def swap(old: object, new: object) -> None:
        if attributes.get(name) is not old:
            return
        _replaced[id(old)] = old
        if new is None:
            del attributes[name]
        else:
            attributes[name] = new
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))

    swap(before, value)
    patches.on_undo(lambda: swap(value, before))


def on_new_foreign_function_class(patches: Patches, listener: Callable[[type], None]) -> None:
    """Call `listener` with each class of C functions that ctypes makes, until the patches are undone."""
    base = require(PYTHON, ctypes, "_CFuncPtr", "follow a tool's calls of C functions")
    _class_listeners.append(listener)
    patches.on_undo(lambda: _class_listeners.remove(listener))
    set_attribute(patches, base, "__init_subclass__", _INIT_SUBCLASS)


def _announce_class(cls: type) -> None:
    for listener in list(_class_listeners):
        listener(cls)


_INIT_SUBCLASS: object = classmethod(_announce_class)
