"""A support agent that streams its answers, and pauses for a person's approval before a refund."""

import json
import os
from collections.abc import Generator, Iterator
from functools import cache
from typing import Any

import openai

from evals.support import store
from evals.support.prompt import TOOLS, opening

MODEL = "scripted"
MAX_STEPS = 4
FUNCTIONS = {"get_order": store.get_order, "refund": store.refund}

Event = dict[str, Any]


class BadReply(Exception):
    """The model's reply cannot be trusted."""


def model_client() -> openai.OpenAI:
    """Return a client for the model at `SUPPORT_MODEL_URL`."""
    return _client_for(os.environ.get("SUPPORT_MODEL_URL", "http://127.0.0.1:8089/v1"))


@cache
def _client_for(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=url, api_key="the-local-model-needs-none", timeout=120, max_retries=0)


class Agent:
    """One customer's conversation. Each method yields `text` events, and then `done` or `approval`."""

    def __init__(self, client: openai.OpenAI, model: str) -> None:
        self.pending: dict[str, Any] | None = None
        """The refund that is waiting for approval."""
        self._client = client
        self._model = model
        self._messages = opening()

    def say(self, text: str) -> Iterator[Event]:
        """Answer the customer. A refund that is still waiting counts as declined."""
        self._settle(approved=False)
        self._messages.append({"role": "user", "content": text})
        yield from self._work()

    def decide(self, approved: bool) -> Iterator[Event]:
        """Make or decline the refund that is waiting, and go on."""
        self._settle(approved)
        yield from self._work()

    def _settle(self, approved: bool) -> None:
        call, self.pending = self.pending, None
        if call is not None and approved:
            self._run(call)
        elif call is not None:
            self._add_result(call, {"declined": True})

    def _work(self) -> Iterator[Event]:
        for _ in range(MAX_STEPS):
            call = yield from self._ask()
            if call is None:
                yield {"type": "done"}
                return
            if call["function"]["name"] == "refund":
                self.pending = call
                yield {"type": "approval", **json.loads(call["function"]["arguments"])}
                return
            self._run(call)
        raise BadReply(f"The model had no answer after {MAX_STEPS} steps.")

    def _run(self, call: dict[str, Any]) -> None:
        result = {"error": "The call failed, and may or may not have been applied."}
        try:
            result = FUNCTIONS[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
        finally:
            self._add_result(call, result)  # A call with no result would make every later request invalid.

    def _add_result(self, call: dict[str, Any], result: dict[str, Any]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})

    def _ask(self) -> Generator[Event, None, dict[str, Any] | None]:
        """Stream the model's next message, and return its tool call if it has one."""
        text, call_id, name, arguments, finish_reason = "", "", "", "", None
        with self._client.chat.completions.create(
            model=self._model,
            messages=self._messages,
            tools=TOOLS,
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=60,
            stream=True,
        ) as stream:
            for choice in (choice for chunk in stream for choice in chunk.choices):
                finish_reason = choice.finish_reason or finish_reason
                if choice.delta.content:
                    text += choice.delta.content
                    yield {"type": "text", "text": choice.delta.content}
                for part in choice.delta.tool_calls or ():
                    call_id += part.id or ""
                    name += part.function.name or ""
                    arguments += part.function.arguments or ""
        if finish_reason not in ("stop", "tool_calls") or not (text or name):
            raise BadReply(f"The model did not finish its reply: finish_reason is {finish_reason!r}.")
        if not name:
            self._messages.append({"role": "assistant", "content": text})
            return None
        _check_call(name, arguments)
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._messages.append({"role": "assistant", "content": text or None, "tool_calls": [call]})
        return call


def _check_call(name: str, arguments: str) -> None:
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    if name not in schemas:
        raise BadReply(f"The model asked for an unknown tool, {name!r}.")
    types = {"string": str, "integer": int}
    wanted = {field: types[schema["type"]] for field, schema in schemas[name]["properties"].items()}
    if {field: type(value) for field, value in json.loads(arguments).items()} != wanted:
        raise BadReply(f"The model gave {name} invalid arguments: {arguments}")
