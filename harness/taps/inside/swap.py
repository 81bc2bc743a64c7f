"""Redirects a function's calls to a hook by replacing its code, which affects every reference to it."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple

Shape = Literal["function", "coroutine", "generator", "async generator"]
Hook = Callable[[FunctionType, tuple[Any, ...], dict[str, Any]], Any]
"""A hook receives a copy of the original function and the call's arguments, with defaults applied.

It returns the result, an awaitable, a generator or an `AsyncStepper`, to match the function's shape.
"""

# `inspect` has these flags too, but a process that only searches for tools should not have to import it.
_CO_VARARGS = 0x4
_CO_VARKEYWORDS = 0x8
_CO_GENERATOR = 0x20
_CO_COROUTINE = 0x80
_CO_ITERABLE_COROUTINE = 0x100
_CO_ASYNC_GENERATOR = 0x200

_PLACEHOLDER = "the hook"
_COPY = "A copy of a function whose calls go to a hook."
_BODIES: dict[Shape, str] = {
    "function": "return {call}",
    "coroutine": "return await {call}",
    "generator": "return (yield from {call})",
    # An async generator cannot use `yield from`.
    "async generator": """_harness_relay = {call}
        while await _harness_relay.advance():
            try:
                _harness_relay.send((yield _harness_relay.item))
            except BaseException as _harness_error:
                _harness_relay.throw(_harness_error)""",
}
# New code must have as many free variables as the old, and `enclosing` is what makes them free.
_SOURCE = """
def enclosing({free}):
    {keyword} swapped({parameters}):
        {declaration}
        __tracebackhide__ = True
        {body}
"""


class Parameters(NamedTuple):
    """A function's parameter names, read from its code, as `__signature__` and `__wrapped__` may differ."""

    positional: tuple[str, ...]
    star: str | None
    keyword: tuple[str, ...]
    double_star: str | None

    @classmethod
    def of(cls, code: CodeType) -> Parameters:
        """Read the parameter names from a code object."""
        named = code.co_argcount + code.co_kwonlyargcount
        rest = iter(code.co_varnames[named:])
        star = next(rest) if code.co_flags & _CO_VARARGS else None
        double_star = next(rest) if code.co_flags & _CO_VARKEYWORDS else None
        names = code.co_varnames
        return cls(names[: code.co_argcount], star, names[code.co_argcount : named], double_star)


def shape_of(function: FunctionType) -> Shape:
    """Return whether a function is plain, a coroutine, a generator or an async generator."""
    return _shape_of_code(function.__code__)


def _shape_of_code(code: CodeType) -> Shape:
    flags = code.co_flags
    if flags & _CO_ASYNC_GENERATOR:
        return "async generator"
    if flags & _CO_COROUTINE:
        return "coroutine"
    return "generator" if flags & _CO_GENERATOR else "function"


class _Constant:
    """Holds the hook among the new code's constants, so that nothing is added to the user's globals."""

    def __init__(self, hook: Hook, code: CodeType) -> None:
        self.hook = hook
        self.code = code

    def original(self, sibling: FunctionType) -> FunctionType:
        """Rebuild the function that was called. `sibling` is a lambda that shares its globals and cells."""
        cells = dict(zip(sibling.__code__.co_freevars, sibling.__closure__ or ()))
        closure = tuple(cells[name] for name in self.code.co_freevars)
        copy = FunctionType(self.code, sibling.__globals__, None, None, closure)
        copy.__doc__ = _COPY
        return copy


def is_copy(function: FunctionType) -> bool:
    """Return whether a function is the copy that a hook has received. Its code must never be replaced."""
    return function.__doc__ is _COPY


def swap(function: FunctionType, hook: Hook) -> Callable[[], None]:
    """Make every call of `function` go to `hook`. Return a function that undoes this."""
    before = function.__code__
    function.__code__ = swapped = hooked_code(before, hook)

    def undo() -> None:
        if function.__code__ is swapped:
            function.__code__ = before

    return undo


def hooked_code(original: CodeType, hook: Hook) -> CodeType:
    """Return code that can replace `original` in any function, and that passes each call to `hook`."""
    code = _compile(original, _shape_of_code(original))
    constant = _Constant(hook, original)
    qualified: dict[str, Any] = {}
    if hasattr(original, "co_qualname"):
        qualified["co_qualname"] = original.co_qualname
    return code.replace(
        co_consts=tuple(constant if item == _PLACEHOLDER else item for item in code.co_consts),
        co_flags=code.co_flags | (original.co_flags & _CO_ITERABLE_COROUTINE),
        # With these fields, `inspect.getsource` and tracebacks still find the user's function.
        co_name=original.co_name,
        co_filename=original.co_filename,
        co_firstlineno=original.co_firstlineno,
        **qualified,
    )


def _compile(original: CodeType, shape: Shape) -> CodeType:
    """Compile code with the same parameters, so that Python binds the arguments and rejects a bad call."""
    import ast

    positional, star, keyword, double_star = Parameters.of(original)
    stars = [f"*{star}"] if star else []
    double_stars = [f"**{double_star}"] if double_star else []
    parameters = [*positional, *stars]
    if keyword and not star:
        parameters.append("*")
    parameters += [*keyword, *double_stars]
    if original.co_posonlyargcount:
        parameters.insert(original.co_posonlyargcount, "/")
    args = "".join(f"{name}, " for name in (*positional, *stars))
    kwargs = ", ".join([*(f"{name!r}: {name}" for name in keyword), *double_stars])
    free = ", ".join(original.co_freevars)
    call = f"{_PLACEHOLDER!r}.hook({_PLACEHOLDER!r}.original(lambda: [{free}]), ({args}), {{{kwargs}}})"
    tree = ast.parse(
        _SOURCE.format(
            free=free,
            keyword="async def" if shape in ("coroutine", "async generator") else "def",
            parameters=", ".join(parameters),
            declaration=f"nonlocal {free}" if free else "pass",
            body=_BODIES[shape].format(call=call),
        )
    )
    for node in ast.walk(tree):
        # Every instruction points at the function's first line, and at no column.
        vars(node).update(lineno=1, end_lineno=1, col_offset=-1, end_col_offset=-1)
    return _inner_code(_inner_code(compile(tree, original.co_filename, "exec", dont_inherit=True)))


def _inner_code(code: CodeType) -> CodeType:
    return next(item for item in code.co_consts if isinstance(item, CodeType))
