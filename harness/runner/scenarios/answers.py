"""The `answers` option: the user's functions that answer the calls which only recovery makes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl

from harness.core.exchange import FunctionReply, FunctionRequest, Reply, Request
from harness.core.journal import Entry
from harness.core.mcp import McpRequest, made_up
from harness.core.text import clip
from harness.dialects.replies import json_reply
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.toolbox import Toolbox
from harness.runner.views import exchange_of
from harness.taps.functions import Unstorable, encode, encode_error


class Answers:
    def __init__(self, answers: Mapping[str, object], toolbox: Toolbox, scrubber: Scrubber) -> None:
        self.broken: list[str] = []
        """What went wrong in the user's own functions."""
        self._answers = answers
        self._toolbox = toolbox
        self._scrubber = scrubber

    def __call__(self, entry: Entry, effects: Sequence[Entry]) -> Reply | None:
        covering = (name for name in self._answers if self._toolbox.covers(name, entry.kind, entry.request))
        target = next(covering, None)
        if target is None:
            return None
        try:
            return self._scrubber.reply(_reply(self._answers[target], entry, list(effects)))
        except Exception as error:
            self.broken.append(
                f"The function in `answers` for {clip(entry.target)} failed: {type(error).__name__}: "
                f"{clip(str(error), 200)}. To make the tool raise, return the exception."
            )
            return None


def _reply(answer: object, entry: Entry, effects: list[Entry]) -> Reply:
    value = _called(answer, entry, effects) if callable(answer) else answer
    return reply_of(value, entry.request)


def reply_of(value: object, request: Request) -> Reply:
    if isinstance(request, McpRequest):
        return made_up(request, value)
    if not isinstance(request, FunctionRequest):
        has_status = isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], int)
        return json_reply(*value) if isinstance(value, tuple) and has_status else json_reply(200, value)
    if isinstance(value, BaseException):
        return FunctionReply(error=encode_error(value))
    try:
        return FunctionReply(encode(value))
    except Unstorable as problem:
        raise TypeError(f"its result is not data: {problem}") from None


def _called(answer: Callable[..., Any], entry: Entry, effects: list[Entry]) -> Any:
    """It gets the arguments that it names, the `call` if it names that, and the effects for any other."""
    arguments = dict(entry.arguments) if isinstance(entry.arguments, dict) else {}
    if not isinstance(entry.request, FunctionRequest):
        arguments = {**dict(parse_qsl(entry.request.url.partition("?")[2])), **arguments}
    parameters = inspect.signature(answer).parameters.values()
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
    given: dict[str, Any] = dict(arguments) if takes_all else {}
    unnamed = []
    for one in parameters:
        if one.name in arguments or one.name == "call":
            given[one.name] = arguments[one.name] if one.name in arguments else exchange_of(entry)
        elif one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL) and one.default is one.empty:
            unnamed.append(one.name)
    if len(unnamed) > 1:
        raise TypeError(
            f"it takes {', '.join(unnamed)}, but the call has only: {', '.join(arguments) or 'nothing'}"
        )
    return answer(**given, **{name: list(map(exchange_of, effects)) for name in unnamed})
