"""Describes a declared function: which arguments identify a call, and which classes it may return."""

import re
import typing
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

from harness.core.errors import UsageError
from harness.taps.compat import derives_from
from harness.taps.inside.scope import Owner
from harness.taps.inside.swap import Parameters
from harness.taps.port import Port

from .classes import name_of

# Frameworks pass these objects to a tool. They differ in every run, so they do not identify a call.
_CONTEXT_CLASSES = {
    "pydantic_ai": ("RunContext",),
    "agents": ("RunContextWrapper", "ToolContext"),
    "langgraph": ("ToolRuntime", "Runtime"),
    "langchain": ("ToolRuntime",),
    "langchain_core": ("BaseCallbackManager", "BaseRunManager"),
    "mcp": ("Context",),
    "fastmcp": ("Context",),
}
# A RunnableConfig is a plain dict at run time and a callback manager may be None, so these are recognised
# by their annotations.
_CONTEXT_ANNOTATION = re.compile(
    r"\b(RunnableConfig|(Async)?CallbackManagerForToolRun|Injected(State|Store|ToolCallId))\b"
)
_STATE_FIELD = re.compile(r"""InjectedState\((?:field=)?['"](\w+)""")


class Tool:
    """A function that one run has declared as a tool."""

    def __init__(
        self,
        owner: Owner,
        port: Port,
        function: FunctionType,
        skip: Sequence[str],
        types: Sequence[type],
        live: bool,
    ) -> None:
        self.owner = owner
        self.port = port
        self.function = function
        self.name = name_of(function)
        self.live = live
        self._types = tuple(types)
        self._parameters = positional, star, keyword, double_star = Parameters.of(function.__code__)
        names = [name for name in (*positional, star, *keyword) if name]
        unknown = [name for name in skip if name not in names]
        if unknown and not double_star:
            raise UsageError(
                f"{self.name} has no parameter {unknown[0]!r} to skip. "
                f"Its parameters are: {', '.join(names) or 'none'}."
            )
        self._skip = skipped_parameters(function, skip)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that identify a call, by name. Those in `**kwargs` keep their own names."""
        positional, star, _, double_star = self._parameters
        named = dict(zip(positional, args, strict=False))
        if star:
            named[star] = [value for value in args[len(positional) :] if not _is_context(value)]
        for name, value in kwargs.items():
            # A keyword may repeat the name of a positional-only parameter.
            named[f"{double_star}.{name}" if name in named else name] = value
        return {
            name: value for name, value in named.items() if name not in self._skip and not _is_context(value)
        }

    def types(self) -> list[type]:
        """Return the classes that decoding may not find by name, such as those defined inside a test."""
        hints = list(self.function.__annotations__.values())
        for cell in self.function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                if issubclass(type(cell.cell_contents), type):
                    hints.append(cell.cell_contents)
        return [*self._types, *_classes_in(hints)]


def skipped_parameters(function: FunctionType, skip: Sequence[str]) -> set[str]:
    """Return the parameters that never identify a call: `skip`, `self`, `cls` and framework contexts."""
    first = Parameters.of(function.__code__)[0][:1]
    hints = function.__annotations__.items()
    contexts = (name for name, hint in hints if _is_context_annotation(hint))
    return {*skip, *(name for name in first if name in ("self", "cls")), *contexts}


def _is_context_annotation(hint: object) -> bool:
    """Return whether an annotation marks a parameter that a framework fills with its own context.

    A single field of a graph's state is an ordinary argument. The exception is `messages`, whose ids are new
    in each run.
    """
    fields = [getattr(metadata, "field", None) for metadata in getattr(hint, "__metadata__", ())]
    fields += _STATE_FIELD.findall(str(hint))
    return bool(_CONTEXT_ANNOTATION.search(str(hint))) and all(
        field in (None, "messages") for field in fields
    )


def _is_context(value: object) -> bool:
    cls = type(value)
    return cls.__module__ != "builtins" and any(
        derives_from(cls, package, *names) for package, names in _CONTEXT_CLASSES.items()
    )


def _classes_in(hints: Iterable[Any]) -> Iterator[type]:
    for hint in hints:
        if issubclass(type(hint), type):
            yield hint
        else:
            yield from _classes_in(typing.get_args(hint))
