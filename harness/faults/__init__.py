"""Faults for `run(faults=[...])`. `timeout(get_order, nth=3)` is the same as "timeout@get_order#3".

A target is "model", "tool", a tool itself, its name, or a route such as "POST */refunds".
`onward=True` is the `+`: the fault also strikes that call's retries and the target's later calls.
"""

from dataclasses import dataclass

from harness.core.exchange import Chunk, Delivery, FunctionReply, HttpReply
from harness.faults.kind import Aimed, FaultKind, Scene

__all__ = [
    "Chunk",
    "Delivery",
    "FaultKind",
    "FunctionReply",
    "HttpReply",
    "Scene",
    "bad_arguments",
    "crash",
    "cut_stream",
    "delay",
    "denied",
    "disconnect",
    "hang",
    "loop",
    "lost_reply",
    "malformed",
    "redeliver",
    "refusal",
    "server_dies",
    "status",
    "stop",
    "stream_error",
    "timeout",
    "tool_error",
    "truncated",
    "unknown_tool",
]


@dataclass(frozen=True)
class _Maker:
    _name: str

    def __call__(
        self, target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
    ) -> Aimed:
        return Aimed(self._name, target, argument, nth, onward)


def __dir__() -> list[str]:
    return __all__


bad_arguments = _Maker("bad_arguments")
crash = _Maker("crash")
cut_stream = _Maker("cut_stream")
delay = _Maker("delay")
denied = _Maker("denied")
disconnect = _Maker("disconnect")
hang = _Maker("hang")
loop = _Maker("loop")
lost_reply = _Maker("lost_reply")
malformed = _Maker("malformed")
redeliver = _Maker("redeliver")
refusal = _Maker("refusal")
server_dies = _Maker("server_dies")
status = _Maker("status")
stop = _Maker("stop")
stream_error = _Maker("stream_error")
timeout = _Maker("timeout")
tool_error = _Maker("tool_error")
truncated = _Maker("truncated")
unknown_tool = _Maker("unknown_tool")
