"""Sends every call of a code object to a hook, whichever function holds that code.

Closures from one factory share a code object. Those that exist are changed one by one. For those that are
made later, the factory gets a copy of its own code in which the inner code is already replaced.

While it is intercepted, a local function or one in `__main__` cannot be sent with cloudpickle.
"""

import sys
from types import CodeType, FunctionType
from typing import Any

from harness.taps.inside.patches import Patches
from harness.taps.inside.swap import Hook, hooked_code, is_copy

from . import heap
from .locks import ForkSafeLock

# Code objects compare by value, so these tables use ids. Each keeps its code alive, and so its id valid.
_lock = ForkSafeLock()
_redirects: dict[int, "Redirect"] = {}
_active: set[int] = set()
_originals: dict[int, CodeType] = {}
"""The code that each hooked or rebuilt code object stands for."""
_rebuilt: dict[tuple[int, ...], CodeType] = {}


def original_code(function: FunctionType) -> CodeType:
    """Return the code that a function has when nothing is redirected."""
    code = function.__code__
    return _originals.get(id(code), code)


def runnable(function: FunctionType) -> FunctionType:
    """Prepare the copy of a function that a hook receives, so that the closures it makes are redirected."""
    function.__code__ = _with_inner_redirects(original_code(function))
    return function


class Redirect:
    """The redirection of one code object.

    It outlives the run that needed it, because a closure that was made meanwhile keeps the hooked code.
    """

    def __init__(self, code: CodeType, hook: Hook) -> None:
        self.code = code
        self.hooked = hooked_code(code, hook)
        self._changed: list[FunctionType] = []
        self._searched: list[FunctionType] | None = None
        """The latest list of the module's functions whose siblings and factories have been changed."""
        self._references = 0
        _originals[id(self.hooked)] = code

    @classmethod
    def of(cls, function: FunctionType, hook: Hook) -> "Redirect":
        """Return the redirection of a function's code."""
        code = original_code(function)
        with _lock:
            if id(code) not in _redirects:
                _redirects[id(code)] = cls(code, hook)
            return _redirects[id(code)]

    def install(self, patches: Patches) -> None:
        """Turn the redirection on until `patches` are undone. `apply` then changes the functions."""
        with _lock:
            _active.add(id(self.code))
        patches.on_undo(self._undo)

    def apply(self, function: FunctionType, module_functions: list[FunctionType] | None = None) -> None:
        """Change a function that has this code, its siblings and their factories.

        A caller that has listed the functions of the module can pass them, which saves a search of the heap.
        """
        related = [function]
        is_searched = module_functions is not None and module_functions is self._searched
        if "<locals>" in self.code.co_qualname and not is_searched:
            if module_functions is None:
                module_functions = heap.functions_of_modules(function.__globals__)
            related += [
                other
                for other in module_functions
                if _contains(original_code(other), self.code) and not is_copy(other)
            ]
        with _lock:
            self._changed += related
            self._searched = module_functions
            _refresh(related)
            self._references = sys.getrefcount(self.code)

    def catch_up(self) -> None:
        """Change the closures that a factory has made because it was already running when it was changed."""
        if self._changed and "<locals>" in self.code.co_qualname:
            if sys.getrefcount(self.code) > self._references:
                self.apply(self._changed[0])
            self._references = sys.getrefcount(self.code)

    def _undo(self) -> None:
        with _lock:
            _active.discard(id(self.code))
            changed, self._changed, self._searched = self._changed, [], None
            _refresh(changed)


def _refresh(functions: list[FunctionType]) -> None:
    for function in functions:
        code = _current(original_code(function))
        if function.__code__ is not code:
            function.__code__ = code


def _current(code: CodeType) -> CodeType:
    if id(code) in _active:
        return _redirects[id(code)].hooked
    return _with_inner_redirects(code)


def _with_inner_redirects(code: CodeType) -> CodeType:
    inner = [item for item in code.co_consts if type(item) is CodeType]
    replacements: dict[int, Any] = {id(item): new for item in inner if (new := _current(item)) is not item}
    if not replacements:
        return code
    key = (id(code), *map(id, replacements.values()))
    with _lock:
        if key not in _rebuilt:
            constants = tuple(replacements.get(id(item), item) for item in code.co_consts)
            _rebuilt[key] = code.replace(co_consts=constants)
            _originals[id(_rebuilt[key])] = code
        return _rebuilt[key]


def _contains(outer: CodeType, code: CodeType) -> bool:
    return outer is code or any(type(item) is CodeType and _contains(item, code) for item in outer.co_consts)
