"""Changes an attribute of a class that is written in C, which Python has no public way to do."""

from __future__ import annotations

import ctypes
import gc

from ..patches import Patches
from .probing import PYTHON, fail

_replaced: dict[int, object] = {}
"""Every value that has been taken out, since the interpreter's caches do not keep them alive."""


def set_attribute(patches: Patches, cls: type, name: str, value: object) -> None:
    """Set an attribute of a built-in class until the patches are undone."""
    attributes = next(iter(gc.get_referents(vars(cls))), None)
    if type(attributes) is not dict or attributes.get(name) is not vars(cls)[name]:
        fail(PYTHON, f"a dict behind `vars({cls.__name__})`", "skip the agent's waits")
    before = attributes[name]

    def swap(old: object, new: object) -> None:
        if attributes[name] is old:
            _replaced[id(old)] = old
            attributes[name] = new
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))

    swap(before, value)
    patches.on_undo(lambda: swap(value, before))
