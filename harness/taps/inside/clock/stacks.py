"""Reads where other threads are."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType

_PACKAGE = __name__.rpartition(".")[0] + "."
_TEST_TOOLS = {"harness", __name__.partition(".")[0], "pytest", "_pytest", "pytest_timeout", "pluggy"}
_TEST_TOOLS |= {"xdist", "execnet"}


def is_test_tool(module: str) -> bool:
    """Whether a module belongs to what runs the test, as opposed to what is tested."""
    return module.partition(".")[0] in _TEST_TOOLS


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_clocks(frame: FrameType) -> bool:
    return module_of(frame).startswith(_PACKAGE)


def is_in(frame: FrameType, module: str, function: str) -> bool:
    return frame.f_code.co_name == function and module_of(frame) == module


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
