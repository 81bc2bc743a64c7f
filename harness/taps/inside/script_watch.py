"""Notices when the main script of a child defines a tool.

A script is not imported, so no import hook sees it end. A worker's script may still be importing its
libraries when the model is called, and then goes on to define the tool and call it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from time import monotonic as _monotonic  # The run's clock replaces these two later.
from time import sleep as _sleep
from types import CodeType, FrameType
from typing import Any

from . import audit

_DEFINITION_TIMEOUT = 10.0
"""The most real seconds to wait for a definition, which may be in a branch that the script never takes."""


class ScriptWatch:
    """Calls `on_defined` with each of the `wanted()` names, once the script has defined that function."""

    def __init__(self, wanted: Callable[[], Collection[str]], on_defined: Callable[[list[str]], Any]) -> None:
        self._wanted = wanted
        self._on_defined = on_defined
        self._script: CodeType | None = None
        self._given_up: set[str] = set()
        audit.listen(["exec"], self._on_exec)

    def wait(self) -> None:
        """Wait for the running script to define the wanted functions. Call this on another thread."""
        if not self._undefined():
            return
        deadline = _monotonic() + _DEFINITION_TIMEOUT
        while self._undefined() and _monotonic() < deadline:
            _sleep(0.005)
        self._given_up.update(self._undefined())

    def _undefined(self) -> list[str]:
        constants = self._script.co_consts if self._script else ()
        functions = {constant.co_name for constant in constants if isinstance(constant, CodeType)}
        expected = functions.intersection(self._wanted()) - self._given_up
        return [name for name in expected if name not in _main_namespace()]

    def _on_exec(self, _: str, arguments: tuple[Any, ...]) -> None:
        code = arguments[0]
        if self._script is None and getattr(code, "co_filename", "") == _main_namespace().get("__file__"):
            self._script = code
            if pending := self._undefined():
                self._trace_until_defined(pending)

    def _trace_until_defined(self, pending: list[str]) -> None:
        """Follow the script's top-level statements. Any tracer that is set already gets its events too."""
        outer = sys.gettrace()
        inner: Any = None

        def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
            nonlocal inner
            local = outer(frame, event, argument) if outer else None
            if frame.f_code is not self._script:
                return local
            inner = local
            return on_line

        def on_line(frame: FrameType, event: Any, argument: Any) -> Any:
            nonlocal inner, pending
            inner = inner and inner(frame, event, argument)
            if defined := [name for name in pending if name in frame.f_globals]:
                pending = [name for name in pending if name not in defined]
                self._on_defined(defined)
            if not pending and sys.gettrace() is on_call:
                sys.settrace(outer)
            return on_line

        sys.settrace(on_call)


def _main_namespace() -> dict[str, Any]:
    namespace: dict[str, Any] = getattr(sys.modules.get("__main__"), "__dict__", {})
    return namespace
