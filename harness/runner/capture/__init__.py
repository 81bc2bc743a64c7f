"""`harness.capture`, which records one request inside a running service.

The request only copies its raw traffic to a tape (see `taps.passive`). The thread in `writer` then gives the
tape to `cassette`, which puts it through the pipeline and saves it. A service imports this package in the
middle of a request, so whatever takes long to import is left to that thread.
"""

import os
import random
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from types import FrameType

from harness.core.errors import UsageError
from harness.core.tool_decorator import decorated_tools
from harness.runner.capture import writer
from harness.runner.capture.request import CapturedRequest
from harness.taps.inside import scope
from harness.taps.passive.blocks import Block, warn
from harness.taps.passive.tape import Tape, describe_bug

_random = random.SystemRandom()  # The service's own random numbers stay as they would have been.


class capture:
    """Record the calls that one request makes in a `with` or `async with` block, as a cassette in `to`.

    `sample` is the share of requests that are recorded. `tools` lists functions to record besides those that
    have `@harness.tool`, `redact` lists extra secrets, and `name` is stored as the cassette's task. The block
    never fails the request: problems, wrong arguments included, go to the logger `harness.capture`.
    """

    def __init__(
        self,
        to: str | os.PathLike[str],
        sample: float = 1.0,
        *,
        tools: Sequence[object] = (),
        redact: Sequence[str | re.Pattern[str]] = (),
        name: str = "captured request",
    ) -> None:
        self._to, self._sample, self._tools, self._redact, self._name = to, sample, tools, redact, name
        self._open: dict[Block, tuple[CapturedRequest, ExitStack] | None] = {}
        """Concurrent requests may share this object."""

    def __enter__(self) -> None:
        self._begin(sys._getframe(1))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._end(sys._getframe(1), kind)

    async def __aenter__(self) -> None:
        self._begin(sys._getframe(1))

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._end(sys._getframe(1), kind)

    @staticmethod
    def flush(timeout: float = writer.EXIT_TIMEOUT) -> bool:
        """Wait until the requests that have ended are written. Return False if the time ran out first."""
        return writer.flush(timeout)

    def _begin(self, frame: FrameType) -> None:
        tape = None
        try:
            block = Block(frame, tape := Tape() if self._is_sampled() else None)
            self._open[block] = None
            if tape is not None:
                self._listen(block, tape)
        except Exception as error:
            problem = str(error) if isinstance(error, UsageError) else describe_bug(error)
            if tape is not None:
                tape.spoil(problem)
            writer.report(problem)

    def _is_sampled(self) -> bool:
        if not isinstance(self._sample, int | float) or not 0 <= self._sample <= 1:
            warn(f"Nothing is captured, because `sample` is {self._sample!r}. Give a number from 0 to 1.")
            return False
        # A service that is under test belongs to that test's run.
        return _random.random() < self._sample and scope.current().owner is None

    def _listen(self, block: Block, tape: Tape) -> None:
        if not isinstance(self._to, str | os.PathLike):
            raise UsageError(f"`to` is {self._to!r}. Give the path of a folder.")
        writer.start()
        redact = tuple([self._redact] if isinstance(self._redact, str | re.Pattern) else self._redact)
        request = CapturedRequest(tape, os.path.abspath(self._to), str(self._name), redact, datetime.now(UTC))
        hooks = ExitStack()
        self._open[block] = request, hooks
        if tools := [*decorated_tools(), *self._tools]:
            from harness.taps.passive.tools import listen

            listen(block, tools, hooks.callback)

    def _end(self, frame: FrameType, raised: type[BaseException] | None) -> None:
        try:
            blocks = list(self._open)
            if len(blocks) > 1:
                own = [block for block in blocks if block.frame is frame]
                blocks = own or [block for block in blocks if block.is_current]
            if not blocks:
                return
            blocks[-1].end()
            if sampled := self._open.pop(blocks[-1]):
                request, hooks = sampled
                with hooks:
                    request.raised = raised.__name__ if raised else None
                    writer.submit(request)
        except Exception as error:
            writer.report(describe_bug(error))
