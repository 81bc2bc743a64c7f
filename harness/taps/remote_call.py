"""The `Call` of a run in another process. Like `remote_port`, it uses only the standard library."""

import base64
import os
from contextlib import suppress
from typing import Any

from harness.core.exchange import Delivery, Ending, FunctionRequest, Headers, Json, Raised, WireRequest
from harness.taps import messages
from harness.taps.call import Call
from harness.taps.inside.control import Control
from harness.taps.messages import Message
from harness.taps.remote_requests import ask_run, journal_name


def open_call(control: Control, request: WireRequest | FunctionRequest, parent: int | None) -> Call:
    """Open a call in the run, over its control channel."""
    fields: Message
    if isinstance(request, FunctionRequest):
        fields = {"function": journal_name(request.name), "arguments": request.arguments}
        fields["defaults"] = request.defaults
    else:
        fields = {"request": messages.write_request(request)}
    return _RemoteCall(control, ask_run(control, "open", parent=parent, **fields))


class _RemoteCall:
    """A `Call` that forwards to the real one in the run's process."""

    def __init__(self, control: Control, opened: Message) -> None:
        self.index: int = opened["call"]
        self.delivery = messages.read_delivery(opened["delivery"])
        self.buffered: bool = opened["buffered"]
        self.outgoing = messages.read_request(opened["outgoing"]) if opened.get("outgoing") else None
        self._control = control
        self._pid = os.getpid()
        self._result: Message | None = None

    def is_queued(self, *, can_wait: bool = True) -> bool:
        answer = ask_run(self._control, "is_queued", call=self.index, can_wait=can_wait)
        self.delivery, self.buffered = messages.read_delivery(answer["delivery"]), answer["buffered"]
        return bool(answer["queued"])

    def head(self, status: int, headers: Headers) -> None:
        self._send("head", status=status, headers=headers)

    def data(self, chunk: bytes) -> None:
        self._send("data", chunk=base64.b64encode(chunk).decode())

    def item(self, value: Json) -> None:
        self._send("item", value=value)

    def result(self, value: Json = None, error: Raised | None = None, *, generator: bool = False) -> None:
        self._result = {"value": value, "error": messages.write_error(error), "generator": generator}

    def finish(self, ending: Ending, detail: str | None = None) -> Delivery | None:
        answer = self._send("finish", ending=ending, detail=detail, result=self._result)
        return messages.read_delivery(answer.get("delivery"))

    def holding(self) -> None:
        self._send("holding")

    def overrun(self) -> None:
        self._send("overrun")

    def delivered(self, ending: Ending) -> None:
        self._send("delivered", ending=ending)

    def _send(self, op: str, **fields: Any) -> Message:
        """Send a report, unless the run has ended or this is a copy that the tool's body forked."""
        if os.getpid() == self._pid:
            with suppress(OSError):
                return ask_run(self._control, op, call=self.index, **fields)
        return {}
