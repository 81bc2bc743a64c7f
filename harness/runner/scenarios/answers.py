"""Implements the `answers` option: the user's functions that answer calls which no recording has."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl

from harness.core.exchange import FunctionReply, FunctionRequest, Reply, Request
from harness.core.journal import Entry
from harness.core.mcp import McpRequest, reply_from_value
from harness.core.text import clip
from harness.dialects.replies import json_reply
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.tool_registry import ToolRegistry
from harness.runner.views import exchange_view
from harness.taps.functions import Unstorable, encode, encode_error


class Answers:
    """Called by the engine with an unrecorded call. Returns the user's reply, or None if there is none."""

    def __init__(
        self, answers: Mapping[str, object], tool_registry: ToolRegistry, scrubber: Scrubber
    ) -> None:
        self.errors: list[str] = []
        """What went wrong in the user's own functions."""
        self._answers = answers
        self._tool_registry = tool_registry
        self._scrubber = scrubber

    def __call__(self, entry: Entry, effects: Sequence[Entry]) -> Reply | None:
        covering = (
            name for name in self._answers if self._tool_registry.covers(name, entry.kind, entry.request)
        )
        target = next(covering, None)
        if target is None:
            return None
        try:
            return self._scrubber.reply(_reply(self._answers[target], entry, list(effects)))
        except Exception as error:
            self.errors.append(
                f"The function in `answers` for {clip(entry.target)} failed: {type(error).__name__}: "
                f"{clip(str(error), 200)}. To make the tool raise, return the exception."
            )
            return None


def _reply(answer: object, entry: Entry, effects: list[Entry]) -> Reply:
    value = _call_answer(answer, entry, effects) if callable(answer) else answer
    return reply_with(value, entry.request)


def reply_with(value: object, request: Request) -> Reply:
    """Return a reply to this request that carries a value which the user supplied."""
    if isinstance(request, McpRequest):
        return reply_from_value(request, value)
    if not isinstance(request, FunctionRequest):
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], int):
            return json_reply(*value)
        return json_reply(200, value)
    if isinstance(value, BaseException):
        return FunctionReply(error=encode_error(value))
    try:
        return FunctionReply(encode(value))
    except Unstorable as problem:
        raise TypeError(f"its result is not data: {problem}") from None


def _call_answer(answer: Callable[..., Any], entry: Entry, effects: list[Entry]) -> Any:
    """Call the user's function, filling in each parameter by its name.

    A parameter gets the tool's argument of the same name. `call` gets the exchange, and one other parameter
    may take the effects so far.
    """
    arguments = dict(entry.arguments) if isinstance(entry.arguments, dict) else {}
    if not isinstance(entry.request, FunctionRequest):
        arguments = {**dict(parse_qsl(entry.request.url.partition("?")[2])), **arguments}
    parameters = inspect.signature(answer).parameters.values()
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    given: dict[str, Any] = dict(arguments) if takes_all else {}
    unnamed = []
    for parameter in parameters:
        if parameter.name in arguments:
            given[parameter.name] = arguments[parameter.name]
        elif parameter.name == "call":
            given["call"] = exchange_view(entry)
        elif (
            parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            and parameter.default is parameter.empty
        ):
            unnamed.append(parameter.name)
    if len(unnamed) > 1:
        raise TypeError(
            f"it takes {', '.join(unnamed)}, but the call has only: {', '.join(arguments) or 'nothing'}"
        )
    return answer(**given, **{name: list(map(exchange_view, effects)) for name in unnamed})
