"""An MCP server whose one tool runs as a task, which the SDK's cannot do. As a command it uses stdio."""

import json
import secrets
import sys
from pathlib import Path


class TaskServer:
    """A refund of "A3" succeeds on the second poll, and any other fails. `log` lists the tasks."""

    def __init__(self, log):
        self.log, self.tasks = Path(log), {}

    def answer(self, message):
        params = message.get("params", {})
        envelope = {"jsonrpc": "2.0", "id": message["id"]}
        if "taskId" in params and params["taskId"] not in self.tasks:
            return envelope | {"error": {"code": -32602, "message": "Task not found"}}
        return envelope | {"result": self.result(message["method"], params)}

    def result(self, method, params):
        if method == "initialize":
            capabilities = {"tools": {}, "tasks": {"requests": {"tools": {"call": {}}}}}
            info = {"name": "tasks", "version": "1"}
            return {"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": info}
        if method == "tools/list":
            return {"tools": [{"name": "refund", "inputSchema": {"type": "object"}}]}
        if method == "tools/call":
            name, order = secrets.token_hex(4), params["arguments"]["order"]
            with self.log.open("a") as log:
                print(order, file=log)
            self.tasks[name] = ["working", "working", "completed" if order == "A3" else "failed"]
            return {"task": self.state(name)}
        if method == "tasks/get":
            return self.state(params["taskId"])
        failed = self.tasks[params["taskId"]][-1] == "failed"
        return {
            "content": [{"type": "text", "text": "No such order" if failed else "Refunded"}],
            "isError": failed,
        }

    def state(self, name):
        statuses, time = self.tasks[name], "2026-01-01T00:00:00Z"
        status = statuses.pop(0) if len(statuses) > 1 else statuses[0]
        return {"taskId": name, "status": status, "createdAt": time, "lastUpdatedAt": time, "ttl": None}


if __name__ == "__main__":
    server = TaskServer(sys.argv[1])
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            print(json.dumps(server.answer(message)), flush=True)
