"""Fails a test that takes `replay` if it, or one of its fixtures, calls a model outside any run."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

import pytest


class OutsideCalls:
    """The pytest plugin that turns a refused model call into a failure, even if its error was swallowed."""

    def __init__(self) -> None:
        self._refusals: list[str] = []

    @contextmanager
    def refused(self) -> Iterator[None]:
        """Refuse such calls in the block, which holds one test's setup, call and teardown."""
        from harness.taps.outside_runs import refusing_model_calls

        with refusing_model_calls() as self._refusals:
            try:
                yield
            finally:
                self._refusals = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        __tracebackhide__ = True
        yield from self._checked_phase()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        yield from self._checked_phase()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        __tracebackhide__ = True
        yield from self._checked_phase()

    def _checked_phase(self) -> Generator[None]:
        __tracebackhide__ = True
        earlier = len(self._refusals)
        try:
            yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception):
            # An SDK reports the refusal as a connection error, which would hide the cause.
            _fail_if_any(self._refusals[earlier:])
            raise
        _fail_if_any(self._refusals[earlier:])


def _fail_if_any(refusals: Sequence[str]) -> None:
    __tracebackhide__ = True
    if refusals:
        raise pytest.fail.Exception(refusals[0], pytrace=False) from None
