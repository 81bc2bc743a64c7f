"""Gives the agent a recorded result or an injected fault in place of running a tool's body."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NoReturn

from harness.core.errors import Mismatch
from harness.core.exchange import Delivery, Ending, FunctionReply, Json, Raised
from harness.core.tools import TRACED_ERROR
from harness.taps.call import Call
from harness.taps.turns import await_turn, wait_for_turn

from . import traced
from .classes import GONE, Unstorable
from .decoding import decode, decode_error
from .generators import Resumption, unwrap_step
from .recording import ending_for
from .tool import Tool


class Playback:
    """Performs one delivery. Use it as a context manager, which reports how the delivery ended.

    `originals` pairs stored values with the real objects of a buffered call. The agent gets the real object
    wherever the delivery has left the value unchanged.
    """

    def __init__(
        self,
        tool: Tool,
        call: Call,
        delivery: Delivery,
        originals: Sequence[tuple[Json | Raised, Any]] = (),
    ) -> None:
        self._tool = tool
        self._call = call
        self._delivery = delivery
        self._originals = originals
        self._reply = delivery.reply if isinstance(delivery.reply, FunctionReply) else FunctionReply()
        self._items = self._reply.items or ()
        self._sent = 0
        self._ending: Ending | None = None
        self._resumption = Resumption()

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._ending is not None:
            self._call.delivered(self._ending)
        elif error is not None:
            self._call.delivered(ending_for(error))
        else:
            self._call.delivered("abandoned")

    @property
    def has_item(self) -> bool:
        """Whether the generator has more items to yield."""
        return self._sent < len(self._items)

    def wait(self) -> None:
        """Perform the delay, stop or stall that comes before the next item or before the end."""
        __tracebackhide__ = True
        for pause in self._pauses():
            if pause == "stop":
                self._tool.port.stop()
            else:
                self._tool.port.wait(pause)
        if not self.has_item:
            wait_for_turn(self._tool.port, self._call)

    async def await_(self) -> None:
        """Do the same as `wait`, on the agent's event loop."""
        __tracebackhide__ = True
        if self._sent == 0 and not self._originals:
            # The real body would let other tasks run, so a task that nobody waits for must not finish here.
            await self._tool.port.await_(0)
        for pause in self._pauses():
            if pause == "stop":
                await self._tool.port.astop()
            else:
                await self._tool.port.await_(pause)
        if not self.has_item:
            await await_turn(self._tool.port, self._call)

    def _pauses(self) -> Iterator[Literal["stop"] | float | None]:
        """Yield each pause that is due: "stop", a delay in seconds, or None for an endless wait."""
        stop_at = self._delivery.stop_at
        if self._sent == 0 and self._delivery.delay > 0:
            yield self._delivery.delay
        if stop_at == self._sent:
            yield "stop"
        if self.has_item:
            return
        if stop_at is not None and stop_at > self._sent:
            yield "stop"
        if self._delivery.ending == "stalled":
            self._ending = "stalled"
            self._call.holding()
            yield None

    def resumed(self, resumption: Resumption) -> None:
        """Note how the agent resumed the generator.

        An exception that the agent threw in is raised again, unless the recorded generator caught it too.
        """
        __tracebackhide__ = True
        self._resumption = resumption
        recorded, _ = unwrap_step(self._items[self._sent] if self.has_item else self._reply.value)
        if resumption.thrown is not None and resumption.described() != recorded:
            self._ending = None
            raise resumption.thrown

    def item(self) -> Any:
        """Return the generator's next item."""
        __tracebackhide__ = True
        item = self._decode(self._check_resumption(self._items[self._sent]), decode)
        self._sent += 1
        return item

    def result(self) -> Any:
        """Return the function's result, or raise its exception."""
        __tracebackhide__ = True
        ending, error = self._delivery.ending, self._reply.error
        if ending == "abandoned":
            self._call.overrun()
            raise Mismatch(
                f"The agent wants more of {self._tool.name} than the recording holds. The recorded run "
                f"stopped reading after {self._sent} item(s). Record again with record='all'."
            )
        if error is not None and error.type == TRACED_ERROR:
            self._ending = ending
            return traced.raise_or_report(self._tool.function, error, self._tool.declared_errors)
        if ending == "complete" and error is None and traced.is_traced_value(self._reply.value):
            self._ending = ending
            return traced.result_of(self._tool.function, self._reply.value)
        if error is not None:
            if self._reply.value is not None:  # An injected error has no recorded resumption to check.
                self._check_resumption(self._reply.value)
            exception = self._decode(error, decode_error)
            self._ending = ending
            raise exception
        if ending != "complete":
            self._ending = ending
            raise ConnectionError(self._delivery.detail or f"{self._tool.name}: {ending}")
        value = self._decode(self._check_resumption(self._reply.value), decode)
        self._ending = ending
        return value

    def check_shape(self, *, generator: bool) -> None:
        """Fail the run if the tool has become a generator since the recording, or has stopped being one."""
        __tracebackhide__ = True
        reply = self._reply
        if generator and reply.items is None and reply.value is not None:
            self._fail("it is a generator now, and was not when it was recorded")
        if not generator and reply.items is not None:
            self._fail("it was a generator when it was recorded, and is not now")

    def _check_resumption(self, step: Json) -> Json:
        """Return a step's value, after checking that the agent resumed the generator as it did before."""
        __tracebackhide__ = True
        recorded, value = unwrap_step(step)
        if (given := self._resumption.described()) != recorded:
            self._fail(
                f"after item {self._sent} the agent resumed it with {given or 'nothing'}, "
                f"but the recording has {recorded or 'nothing'}"
            )
        return value

    def _decode(self, stored: Any, build: Callable[[Any, Sequence[type]], Any]) -> Any:
        __tracebackhide__ = True
        for original, real in self._originals[self._sent : self._sent + 1]:
            if original == stored:
                return real
        try:
            return build(stored, self._tool.types())
        except Unstorable as problem:
            self._fail(str(problem))

    def _fail(self, cause: str) -> NoReturn:
        __tracebackhide__ = True
        advice = "If the code has changed, record again with record='all'."
        if GONE in cause:
            advice = (
                "If it was only renamed, no key is needed: replay once with --harness-update or "
                f"update=True, or keep the old name as an alias. {advice}"
            )
        message = f"{self._tool.name} cannot be replayed: {cause}. {advice}"
        self._tool.port.report("unsupported", message)
        raise Mismatch(message) from None
