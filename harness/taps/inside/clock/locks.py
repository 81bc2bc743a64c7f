"""Recognises waits that no hook can see: on a lock or a `SimpleQueue`, with no timeout.

The kernel says that the thread is blocked, and the bytecode says that the lock is Python's: an extension
that waits for the network on a thread of its own looks the same to the kernel.
"""

from __future__ import annotations

import dis
import functools
import sys
from contextlib import suppress
from types import CodeType, FrameType

from . import kernel
from .stacks import is_test_tool, locals_of, module_of


def is_blocked(frame: FrameType, task: int | None) -> bool:
    if is_test_tool(module_of(frame)) or not kernel.waits_for_a_lock(task):
        return False
    operation, names = _instruction(frame.f_code, frame.f_lasti)
    if operation in ("SETUP_WITH", "BEFORE_WITH") or "acquire" in names:
        return True
    return "get" in names and _names_a_simple_queue(frame, names)


@functools.lru_cache(maxsize=256)
def _instruction(code: CodeType, offset: int) -> tuple[str, tuple[str, ...]]:
    """The operation at an offset, and the names that its line has used up to there."""
    lines = {start for start, _ in dis.findlinestarts(code)}
    operation = ""
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset:
            break
        if instruction.offset in lines:
            names = []
        operation = instruction.opname
        if "LOAD_" in operation and "CONST" not in operation:
            used = instruction.argval
            names.extend(used if isinstance(used, tuple) else [used])
    return operation, tuple(name for name in names if isinstance(name, str))


def _names_a_simple_queue(frame: FrameType, names: tuple[str, ...]) -> bool:
    """Whether the names before the last `get` spell a variable, or a chain of attributes, that is one."""
    kind = getattr(sys.modules.get("_queue"), "SimpleQueue", None)
    chain = names[: len(names) - 1 - names[::-1].index("get")]
    variables = {**frame.f_globals, **locals_of(frame)}
    for start in range(len(chain)):
        with suppress(KeyError, TypeError):
            value = variables[chain[start]]
            for name in chain[start + 1 :]:
                value = vars(value)[name]
            if type(value) is kind:
                return True
    return False
