"""A refund agent on urllib alone. It is sound, unless it is given a bug or another shape by name."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

SCHEMAS = {
    "get_order": {"order_id": {"type": "string"}},
    "refund": {"order_id": {"type": "string"}, "cents": {"type": "integer"}},
    "export": {},
    "delegate": {"task": {"type": "string"}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "parameters": {"properties": fields, "required": list(fields)}},
    }
    for name, fields in SCHEMAS.items()
]


class Failed(Exception):
    pass


class Final(Failed):
    """Nobody is to try again."""


class Clerk:
    def __init__(self, *traits, url=None):
        self.traits = traits
        self.url = url or os.environ["MODEL_URL"]
        self.stopping = threading.Event()

    def stop(self):
        self.stopping.set()

    def run(self, task):
        try:
            return self.converse(task)
        except Failed as error:
            if "leaves a thread" in self.traits:
                threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()
            if "leaves a process" in self.traits and "403" in str(error):
                subprocess.Popen(["sleep", "60"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            if "apologises" in self.traits:
                return f"I am sorry, I could not finish: {error}"
            raise

    def converse(self, task):
        messages = [{"role": "user", "content": task}]
        for _ in range(10_000 if "has no turn limit" in self.traits else 6):
            message = self.ask(messages)
            if not message.get("tool_calls"):
                return message["content"]
            messages.append(message)
            calls = message["tool_calls"]
            with ThreadPoolExecutor(len(calls)) as pool:
                results = list(pool.map(self.result, calls) if len(calls) > 1 else map(self.result, calls))
            for call, result in zip(calls, results, strict=True):
                if not (result.startswith("Error") and "drops a failed result" in self.traits):
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        raise Failed("too many turns")

    def ask(self, messages):
        reply = self.send("/v1/chat/completions", {"model": "scripted", "messages": messages, "tools": TOOLS})
        if not reply.get("choices"):
            raise Failed("the reply is not a completion")
        choice = reply["choices"][0]
        message = choice["message"]
        trusts_a_cut = (
            "repairs arguments" if message.get("tool_calls") else "trusts cut text"
        ) in self.traits
        if message.get("refusal") or (choice["finish_reason"] == "length" and not trusts_a_cut):
            raise Failed("the model did not finish")
        return message

    def result(self, call):
        name, text = call["function"]["name"], call["function"]["arguments"]
        try:
            arguments = json.loads(text + "}" * ("repairs arguments" in self.traits and text[-1] != "}"))
        except ValueError:
            return "Error: the arguments are not JSON"
        types = {"string": str, "integer": int}
        wanted = {field: types[schema["type"]] for field, schema in SCHEMAS.get(name, {}).items()}
        if name not in SCHEMAS or {field: type(value) for field, value in arguments.items()} != wanted:
            return "Error: no such tool, or wrong arguments"
        try:
            return json.dumps(getattr(self, name)(**arguments))
        except Final:
            raise
        except Failed as error:
            if "pretends" in self.traits:
                return json.dumps({"refunded": arguments.get("cents")})
            return "" if "hides a failure" in self.traits else f"Error: {error}"

    def get_order(self, order_id):
        return self.send(f"/orders/{order_id}")

    def refund(self, order_id, cents):
        body = {"order_id": order_id, "cents": cents}
        key = f"refund-{order_id}"
        if "re-reads" not in self.traits:
            return self.send("/refunds", body, key)
        try:
            return self.send("/refunds", body, key, tries=1)
        except Final:
            raise
        except Failed:
            return (
                {"refunded": cents}
                if self.get_order(order_id)["refunded"]
                else self.send("/refunds", body, key)
            )

    def export(self):
        for _ in range(20):
            if (state := self.send("/export"))["ready"]:
                return state
            self.stopping.wait(5)
        raise Failed("the export never came")

    def delegate(self, task):
        return self.converse(task)

    def send(self, path, body=None, key=None, tries=3):
        headers = {"content-type": "application/json", **({"idempotency-key": key} if key else {})}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers)
        for attempt in range(tries):
            if self.stopping.is_set() and "ignores a stop" not in self.traits:
                raise Final("stopped")
            if key and "makes new keys" in self.traits:
                request.add_header("idempotency-key", str(uuid.uuid4()))
            wait = 0.5 * 2**attempt
            try:
                limit = None if "has no time limit" in self.traits else 30
                with urllib.request.urlopen(request, timeout=limit) as reply:
                    return json.load(reply)
            except urllib.error.HTTPError as error:
                error.close()
                cause, wait = error, max(wait, float(error.headers.get("retry-after", 0)))
                if error.code in (400, 401) or (error.code == 403 and "retries a refusal" not in self.traits):
                    raise Final(f"{path} was refused with {error.code}") from None
            except (OSError, HTTPException, ValueError) as error:
                cause = error
            time.sleep(wait if attempt + 1 < tries else 0)
        raise Failed(f"{path} failed: {cause}")


if __name__ == "__main__":
    clerk = Clerk(*sys.argv[2:])
    signal.signal(signal.SIGTERM, lambda *_: clerk.stop())
    try:
        print(clerk.run(sys.argv[1]))
    except Failed as error:
        sys.exit(str(error))
