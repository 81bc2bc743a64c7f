"""Understands MCP tasks (version 2025-11-25), with which a tool call returns at once and finishes later.

The reply to such a call only names a task. The client then polls the task, and fetches its result. Once that
result is known, the call is *settled*: its reply becomes the result, so that everything else judges the call
by what really came of it. The task moves to the reply's last item, from where a replay sends it again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.core.exchange import Exchange, FunctionReply, Json
from harness.core.mcp import TASK, TOOL_CALL, McpReply, McpRequest, server_key, tool_result

_STATUS_CHANGED = "notifications/tasks/status"
_NO_SUCH_TASK = -32602


def created_task(request: object, reply: object) -> str | None:
    """Return the id of the task that a tool call started, whether or not the call is settled."""
    if not (isinstance(request, McpRequest) and request.method == TOOL_CALL and isinstance(reply, McpReply)):
        return None
    name = _field(_field(announcement(reply) or reply.value, TASK), "taskId")
    return name if isinstance(name, str) else None


def announcement(reply: FunctionReply) -> dict[str, Json] | None:
    """Return the result with which a settled call announced its task. It is empty for an invented task."""
    result: dict[str, Json] | None = _field(reply.items[-1], TASK) if reply.items else None
    return result


def outcomes(request: object, reply: object) -> Iterator[tuple[str, McpReply]]:
    """Yield each task whose end this exchange reports, with its result."""
    if not (isinstance(request, McpRequest) and isinstance(reply, McpReply)):
        return
    states = [item.get("params") for item in reply.items or () if _field(item, "method") == _STATUS_CHANGED]
    if request.method in ("tasks/get", "tasks/cancel"):
        states.append(reply.value)
    elif request.method == "tasks/list" and isinstance(listed := _field(reply.value, "tasks"), list):
        states += listed
    elif request.method == TOOL_CALL and announcement(reply) is None:
        states.append(_field(reply.value, TASK))
    for state in states:
        if (status := _field(state, "status")) in ("failed", "cancelled"):
            message = str(state.get("statusMessage") or f"The task's status is {status}.")
            yield str(state.get("taskId")), tool_result(message, isError=True)
    is_lost = reply.error is not None and _field(reply.error.state, "code") == _NO_SUCH_TASK
    if request.method == "tasks/result" and not is_lost and (reply.error or reply.value is not None):
        yield str(request.arguments.get("taskId")), McpReply(reply.value, reply.error)


def settled(
    request: object, reply: object, reporter: McpRequest, task: str, outcome: McpReply
) -> McpReply | None:
    """Return a call's reply with the outcome of `task` in it, or None if that call did not start the task."""
    if created_task(request, reply) != task:
        return None
    assert isinstance(request, McpRequest) and isinstance(reply, McpReply)
    if server_key(request.server) != server_key(reporter.server):
        return None
    if announcement(reply) is None:
        return replace(outcome, items=(*(reply.items or ()), {TASK: reply.value}))
    # A result that was fetched says more than a status does.
    return replace(outcome, items=reply.items) if reporter.method == "tasks/result" else reply


def with_settled_calls(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """Return the exchanges with every call settled whose task is known to have ended."""
    result = list(exchanges)
    for position, later in enumerate(exchanges):
        for task, outcome in outcomes(later.request, later.reply):
            assert isinstance(later.request, McpRequest)
            for earlier in range(position, -1, -1):
                call = result[earlier]
                if reply := settled(call.request, call.reply, later.request, task, outcome):
                    result[earlier] = replace(call, reply=reply)
                    break
    return result


def _field(value: Json, name: str) -> Json:
    return value.get(name) if isinstance(value, dict) else None
