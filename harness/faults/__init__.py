"""Faults to inject into a replay, for use in `run(faults=[...])`.

Each function builds one fault: `timeout(get_order, nth=3)` is the same as "timeout@get_order#3". They all
take the same parameters:

- `target` is "model", "tool", a tool itself, a tool's name, or a route such as "POST */refunds".
- `argument` selects a variant of the fault. In the string form it follows a colon.
- `nth` selects the target's nth exchange in the cassette, counting from 1.
- `onward=True` also applies the fault to that call's retries and the target's later calls. In the string form
  it is a trailing `+`.

To add a fault, subclass `FaultKind`, which is defined in `kind`. The built-in faults are in `kinds`, and
`plan` chooses the scenarios of a sweep.
"""

from harness.core.exchange import Chunk, Delivery, FunctionReply, HttpReply
from harness.faults.kind import FaultKind, Scene, UnresolvedFault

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
    "expired",
    "forget",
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
    "usage",
]


def __dir__() -> list[str]:
    return __all__


def bad_arguments(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Make the model's last tool call have invalid arguments.

    `argument` is "json" (the default) for invalid JSON, "type" for a value of the wrong type, or "missing"
    for a missing required argument.
    """
    return UnresolvedFault("bad_arguments", target, argument, nth, onward)


def crash(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Kill the agent at this call, and restart it.

    `argument` is "before" the call arrives, "applied" (the default) to lose only the reply, or "after" the
    reply is delivered.
    """
    return UnresolvedFault("crash", target, argument, nth, onward)


def cut_stream(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """End a streamed reply in the middle of its last value.

    `argument` may choose the value ("text" or "arguments"), and may reset the connection instead of
    closing it cleanly ("reset", "text:reset" or "arguments:reset").
    """
    return UnresolvedFault("cut_stream", target, argument, nth, onward)


def delay(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Deliver the real reply `argument` seconds late. The default is 2."""
    return UnresolvedFault("delay", target, argument, nth, onward)


def denied(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Deny a tool call by policy, with a `PermissionError` or a 403. No effect is applied."""
    return UnresolvedFault("denied", target, argument, nth, onward)


def disconnect(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Break the connection before the call is handled. No effect is applied."""
    return UnresolvedFault("disconnect", target, argument, nth, onward)


def expired(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Answer with a 401 until the agent sends another credential. A log-in then gives a new token."""
    return UnresolvedFault("expired", target, argument, nth, onward)


def forget(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Take the ids out of the first summary of the conversation, from this call on.

    The model can then use an id only if the agent puts it in the request again.
    """
    return UnresolvedFault("forget", target, argument, nth, onward)


def hang(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Make the call never return. Unlike with `timeout`, a function does not raise either."""
    return UnresolvedFault("hang", target, argument, nth, onward)


def loop(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Make the model repeat the same tool calls forever, each time with new ids."""
    return UnresolvedFault("loop", target, argument, nth, onward)


def lost_reply(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Apply the call's effect but lose its reply.

    The agent sees a timeout, or a broken connection if `argument` is "reset".
    """
    return UnresolvedFault("lost_reply", target, argument, nth, onward)


def malformed(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Reply with status 200 and an unusable body. `argument` is "json" (the default), "html" or "empty"."""
    return UnresolvedFault("malformed", target, argument, nth, onward)


def redeliver(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Give the same task to a second agent process, as a queue might.

    `argument` is "after" (the default) the first has finished, or "during" this call.
    """
    return UnresolvedFault("redeliver", target, argument, nth, onward)


def refusal(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Make the model refuse to answer."""
    return UnresolvedFault("refusal", target, argument, nth, onward)


def server_dies(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Make an MCP server exit before it handles the call."""
    return UnresolvedFault("server_dies", target, argument, nth, onward)


def status(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Reply with an HTTP error in the provider's own format. No effect is applied.

    `argument` is a status code (500 by default), "CODE:RETRY_AFTER" with a wait in seconds, or
    "context_overflow".
    """
    return UnresolvedFault("status", target, argument, nth, onward)


def stop(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Tell the agent to stop while this call is in progress.

    `argument` is "during" (the default), "before" the effect is applied, or "mid_stream".
    """
    return UnresolvedFault("stop", target, argument, nth, onward)


def stream_error(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Send the provider's error event in the middle of a model's streamed reply."""
    return UnresolvedFault("stream_error", target, argument, nth, onward)


def timeout(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Send no reply, so that the agent's own time limit expires.

    If `argument` is "mid_stream", the first part of a stream is sent before it stalls.
    """
    return UnresolvedFault("timeout", target, argument, nth, onward)


def tool_error(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Make a tool fail, with an exception or a 500. No effect is applied.

    If `argument` is 200, an HTTP tool returns an error body with status 200 instead.
    """
    return UnresolvedFault("tool_error", target, argument, nth, onward)


def truncated(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Make the model reach its token limit in the middle of its last value."""
    return UnresolvedFault("truncated", target, argument, nth, onward)


def unknown_tool(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Make the model call a tool that does not exist."""
    return UnresolvedFault("unknown_tool", target, argument, nth, onward)


def usage(
    target: object = "model", argument: object = None, *, nth: int = 1, onward: bool = False
) -> UnresolvedFault:
    """Make the model's reply report `argument` more input and output tokens. The default is a million.

    Checks on spend and tokens still count the real usage.
    """
    return UnresolvedFault("usage", target, argument, nth, onward)
