"""Plays the server for a task that no server has, because a fault or the user supplied the call's result."""

from harness.core.exchange import FunctionReply, Json
from harness.core.mcp import TASK, McpReply, McpRequest, failure, is_error

_CREATED_AT = "2025-11-25T00:00:00Z"
"""An arbitrary fixed time, so that the replies are the same on every run."""
_RELATED_TASK = "io.modelcontextprotocol/related-task"


class InventedTasks:
    """The invented tasks of one run. Each has ended by the time that the client first asks about it."""

    def __init__(self) -> None:
        self._results: dict[str, FunctionReply] = {}

    def create(self, result: FunctionReply) -> Json:
        """Return the announcement of a new task that ends with this result."""
        name = f"harness-task-{len(self._results) + 1}"
        self._results[name] = result
        return {TASK: _state(name, "working")}

    def answer(self, request: McpRequest) -> McpReply | None:
        """Return the reply to a request about an invented task, or None for any other request."""
        name = str(request.arguments.get("taskId"))
        if not request.method.startswith("tasks/") or (result := self._results.get(name)) is None:
            return None
        if request.method == "tasks/get":
            return McpReply(_state(name, "failed" if result.error or is_error(result) else "completed"))
        if request.method != "tasks/result":
            return McpReply(error=failure({"code": -32602, "message": "The task has already ended."}))
        if result.error:
            return McpReply(error=result.error)
        return McpReply({**result.value, "_meta": {_RELATED_TASK: {"taskId": name}}})


def _state(name: str, status: str) -> dict[str, Json]:
    times = {"createdAt": _CREATED_AT, "lastUpdatedAt": _CREATED_AT}
    return {"taskId": name, "status": status, **times, "ttl": None, "pollInterval": 10}
