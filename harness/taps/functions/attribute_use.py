"""Works out from a function's bytecode which attributes of one of its arguments it can use."""

import dis
import functools
import inspect
import itertools
from types import CodeType, FunctionType
from typing import Any

from . import heap
from .redirect import original_code

_ATTRIBUTE_OPERATIONS = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR")


def used_attributes(function: FunctionType, parameter: str, cls: type) -> set[str] | None:
    """Return the attributes that a function uses, itself or through the methods and properties of `cls`.

    Return None if it may use any of them, because it passes the whole object on.
    """
    used: set[str] = set()
    pending = [(original_code(function), parameter)]
    while pending:
        names = _used_by(*pending.pop())
        if names is None:
            return None
        for name in names - used:
            used.add(name)
            for base in heap.bases_of(cls):
                for method in _functions_in(heap.class_vars(base).get(name)):
                    code = original_code(method)
                    if not code.co_argcount:
                        return None
                    pending.append((code, code.co_varnames[0]))
    return used


def _functions_in(member: Any) -> list[FunctionType]:
    """Return the functions that run when a member of a class is used on an instance."""
    if type(member) is property:
        members = [member.fget, member.fset]
    elif type(member) is functools.cached_property:
        members = [member.func]
    else:
        members = [member]
    functions = (inspect.unwrap(found) for found in members if type(found) is FunctionType)
    return [function for function in functions if type(function) is FunctionType]


@functools.lru_cache(maxsize=1024)
def _used_by(code: CodeType, variable: str) -> frozenset[str] | None:
    """Return the attributes that one piece of code takes from a variable, or None if it uses it whole."""
    # Before Python 3.12, `super().name` does not show which object it is taken from.
    names = set(code.co_names) if "super" in code.co_names else set()
    is_cell = variable in code.co_cellvars + code.co_freevars
    instructions = [
        found for found in dis.get_instructions(code) if found.opname not in ("COPY", "EXTENDED_ARG")
    ]
    for load, following in itertools.pairwise(instructions):
        if ("LOAD_DEREF" if is_cell else "LOAD_FAST") not in load.opname or "CLEAR" in load.opname:
            continue
        # From Python 3.13 one instruction may handle two variables.
        *others, last = load.argval if isinstance(load.argval, tuple) else (load.argval,)
        if variable in others and load.opname.startswith("LOAD"):
            return None
        if last == variable:
            if following.opname not in _ATTRIBUTE_OPERATIONS:
                return None
            names.add(following.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and variable in inner.co_freevars:
            if (inner_names := _used_by(inner, variable)) is None:
                return None
            names |= inner_names
    return None if "__dict__" in names else frozenset(names)
