"""Defines `Call`, the interface through which a tap reports one exchange and learns what to do with it."""

from typing import Literal, Protocol

from harness.core.exchange import Delivery, Ending, FunctionRequest, Headers, Json, Raised, WireRequest


class Call(Protocol):
    """One exchange on its way through the pipeline. Any thread may use it.

    If `delivery` is set, the tap performs it and then calls `delivered`. Otherwise the tap makes the real
    call, reports what comes back, and then calls `finish`. Reports that come after the end are ignored.
    """

    @property
    def index(self) -> int:
        """The call's position in the journal. Calls that are made inside it give this as their `parent`."""

    @property
    def delivery(self) -> Delivery | None:
        """What to give the agent, or None if the tap must make the real call."""

    @property
    def buffered(self) -> bool:
        """Whether to keep the real reply from the agent, and perform what `finish` returns instead."""

    @property
    def outgoing(self) -> WireRequest | None:
        """The request to send to the same host in place of the agent's, if the run has changed it."""

    def is_queued(self, *, can_wait: bool = True) -> bool:
        """Return whether a real HTTP call must still wait for room under `max_spend`.

        The tap asks until the answer is no, and only then sends the request. By then `delivery` may hold a
        refusal instead. `can_wait` is false if waiting would block an event loop.
        """

    def head(self, status: int, headers: Headers) -> None:
        """Report the real reply's status and headers, unchanged."""

    def data(self, chunk: bytes) -> None:
        """Report a piece of the real body, still in its Content-Encoding. Raises if the body is too large."""

    def item(self, value: Json) -> None:
        """Report an item that the real generator yielded."""

    def result(self, value: Json = None, error: Raised | None = None, *, generator: bool = False) -> None:
        """Report what the real function returned or raised."""

    def finish(self, ending: Ending, detail: str | None = None) -> Delivery | None:
        """End the real call and save it. Return the delivery to perform if the call is buffered.

        The tap must do this before the agent can see that the call has ended.
        """

    def holding(self) -> None:
        """Report that all of a `stalled` or `abandoned` delivery is sent and the agent is now waiting."""

    def overrun(self) -> None:
        """Report that the agent wants more of an `abandoned` delivery than the recording holds."""

    def delivered(self, ending: Ending) -> None:
        """Report how the delivery ended for the agent."""


class UnrecordedCall:
    """A `Call` that is not journalled. The tap makes the real call unless there is a `delivery`."""

    index = -1
    buffered = False
    outgoing = None

    def __init__(self, delivery: Delivery | None) -> None:
        self.delivery = delivery

    def is_queued(self, *, can_wait: bool = True) -> bool:
        return False

    def head(self, status: int, headers: Headers) -> None: ...
    def data(self, chunk: bytes) -> None: ...
    def item(self, value: Json) -> None: ...
    def result(self, value: Json = None, error: Raised | None = None, *, generator: bool = False) -> None: ...
    def finish(self, ending: Ending, detail: str | None = None) -> Delivery | None: ...
    def holding(self) -> None: ...
    def overrun(self) -> None: ...
    def delivered(self, ending: Ending) -> None: ...


class CallPort(Protocol):
    """The part of a run's `Port` that opens calls and takes reports of problems."""

    def open(self, request: WireRequest | FunctionRequest, parent: int | None = None) -> Call:
        """Begin an exchange. Raises `RunEnded` once the harness has had to end the run."""

    def report(self, kind: Literal["bypass", "unsupported", "upstream", "unread"], message: str) -> None:
        """Fail the run for traffic that cannot be recorded or replayed. The run redacts the message.

        `unread` does not fail the run. Its message is the "host:port" of traffic whose cost is unknown.
        """
