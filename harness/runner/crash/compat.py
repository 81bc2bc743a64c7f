"""The parts of the crash code that depend on CPython's internals or on its version.

If one of them silently stopped working, a restarted agent could inherit a value that a new process would not
have, and a broken agent could pass. `check_interpreter` therefore tries them once, and raises if they fail.
"""

import dis
import platform
import random
import sys
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, TypeAlias

from harness.core.errors import UsageError
from harness.taps.inside.patches import Patches

Wrapper: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

_CALL_OPCODES = ("PRECALL", "CALL", "PUSH_NULL")
"""Depending on the version, one of these follows the load of a function that is called without arguments."""
_SAMPLE_CALLS = ("sample()", "value.sample()", "import module; module.sample()")


@cache
def check_interpreter() -> None:
    """Raise `UsageError` unless this interpreter's internals work as this module expects."""
    if not _can_wrap_system_random():
        raise _unsupported("`random.SystemRandom` does not get its bytes from `random._urandom`")
    if not _can_find_calls():
        raise _unsupported("function calls in its bytecode are not recognised")


def wrap_system_random(patches: Patches, wrap: Wrapper) -> None:
    """Wrap the source of the bytes for `random.SystemRandom` and `secrets`.

    `random` holds `os.urandom` under a private name. Wrapping the public methods would not be enough, because
    `secrets.randbits` and others are bound to them at import.
    """
    patches.set(random, "_urandom", wrap(vars(random)["_urandom"]))


def loaded_names(code: CodeType) -> list[tuple[object, bool]]:
    """Return each variable or attribute name that the code loads, and whether a call follows immediately."""
    return [
        (instruction.argval, following.opname in _CALL_OPCODES)
        for instruction, following in pairwise(dis.get_instructions(code))
        if instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST"
    ]


def annotations_as_text(function: FunctionType) -> dict[str, str] | None:
    """Return the function's annotations as strings if they cannot be evaluated, and otherwise None.

    Python 3.14 evaluates annotations when they are first read. That raises if one of them uses a name that is
    imported only for type checking.
    """
    if sys.version_info >= (3, 14):
        import annotationlib

        try:
            annotationlib.get_annotations(function)
        except Exception:
            return annotationlib.get_annotations(function, format=annotationlib.Format.STRING)
    return None


def _can_wrap_system_random() -> bool:
    calls = []

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(size: int) -> Any:
            calls.append(size)
            return original(size)

        return wrapper

    patches = Patches()
    try:
        wrap_system_random(patches, wrap)
        random.SystemRandom().getrandbits(8)
    except KeyError:
        return False
    finally:
        patches.undo()
    return bool(calls)


def _can_find_calls() -> bool:
    return all(
        ("sample", True) in loaded_names(compile(source, "<probe>", "exec")) for source in _SAMPLE_CALLS
    )


def _unsupported(cause: str) -> UsageError:
    return UsageError(
        f"A callable cannot be crashed or redelivered on Python {platform.python_version()}: {cause}. "
        "Upgrade replay-harness, or run the agent as a command."
    )
