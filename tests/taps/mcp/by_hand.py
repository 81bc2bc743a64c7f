"""An MCP client with no SDK, as one in another language is to the harness. It speaks the handshake version.

As a command: `python by_hand.py careful|careless SERVER...` mails Ada.
"""

import itertools
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import contextmanager

SHIM = [sys.executable, "-m", "harness", "mcp", "--"]


class Connection:
    def __init__(self, command, *, notices_death=True):
        # As the SDKs do, it keeps its variables from the server, those of the run among them.
        environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )
        self._notices_death = notices_death
        self._ids = (f"id-{number}" for number in itertools.count(os.getpid()))
        self._lock = threading.Lock()
        self._waiting, self._listeners = {}, {}
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        hello = {"capabilities": {}, "clientInfo": {"name": "by hand", "version": str(os.getpid())}}
        self.ask("initialize", {"protocolVersion": "2024-11-05", **hello})
        self._write(method="notifications/initialized")

    def call(self, tool, arguments, on_progress=None):
        result = self.ask("tools/call", {"name": tool, "arguments": arguments}, on_progress)
        if result.get("isError"):
            raise RuntimeError(result["content"][0]["text"])
        return result["content"][0]["text"]

    def ask(self, method, params, on_progress=None):
        with self._lock:
            id_ = next(self._ids)
            reply = self._waiting[id_] = Future()
            self._listeners[id_] = on_progress
            meta = {"_meta": {"progressToken": id_}} if on_progress else {}
            self._write(id=id_, method=method, params={**params, **meta})
        return reply.result()

    def close(self):
        self.process.stdin.close()
        self.process.wait()
        self._reader.join()

    def _write(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def _read(self):
        with self.process.stdout as lines:
            for message in map(json.loads, lines):
                if message.get("method") == "notifications/progress":
                    self._listeners[message["params"]["progressToken"]](message["params"]["message"])
                elif "error" in message:
                    self._waiting.pop(message["id"]).set_exception(OSError(message["error"]["message"]))
                elif "result" in message:
                    self._waiting.pop(message["id"]).set_result(message["result"])
        for reply in self._waiting.values() if self._notices_death else ():
            reply.set_exception(EOFError("the server has exited"))


@contextmanager
def connected(server, **options):
    connection = Connection([*SHIM, *server], **options)
    try:
        yield connection
    finally:
        connection.close()


if __name__ == "__main__":
    with connected(sys.argv[2:], notices_death=sys.argv[1] == "careful") as office:
        print(office.call("send", {"to": office.call("look_up", {"name": "ada"})}))
