"""Prepares the tool runs of a trace for a replay, and compares a live call's arguments with the model's."""

import ast
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from harness.core.cassette import Cassette
from harness.core.exchange import Exchange, FunctionReply, FunctionRequest, Json, Raised
from harness.core.plain import plain
from harness.core.tools import TRACED_ERROR, TRACED_PREFIX, TRACED_VALUE
from harness.core.trace import HIDDEN
from harness.dialects.traced.exchanges import is_traced
from harness.dialects.values import parse
from harness.engine.secrets.vcrpy_filters import with_whole_numbers

_NOT_ARGUMENTS = ("self", "$content", "$function")
_MAX_LITERAL_LENGTH = 1_000_000


def prepared(cassette: Cassette, function_names: Mapping[str, str]) -> Cassette:
    """Return the cassette with each tool run in the form that the taps replay. Doing it twice is harmless.

    `function_names` gives the declared function behind each name that the model knows.
    """
    trunk = [
        _prepared_run(step, function_names) if step.kind == "function" and is_traced(step.request) else step
        for step in cassette.trunk
    ]
    header = replace(cassette.header, tools=cassette.header.tools or ())
    return replace(cassette, header=header, trunk=tuple(_with_parents(trunk)))


def is_traced_cassette(cassette: Cassette | None) -> bool:
    """Return whether a cassette still has a trace's neutral requests, and not the agent's real ones."""
    return cassette is not None and cassette.header.recorder == "trace"


def argument_views(asked: Json, request: FunctionRequest, ignored: Collection[str]) -> tuple[Json, Json]:
    """Return the arguments that the model gave and those of the live call, equal if the call is that one.

    The trace knows nothing of the arguments that the agent adds, so those are left out.
    """
    given = {name: plain(value) for name, value in request.arguments.items() if name not in _NOT_ARGUMENTS}
    if asked == HIDDEN:
        return {}, {}
    if not isinstance(asked, dict):
        return {"arguments": asked}, {"arguments": asked if asked in given.values() else given}
    asked = {name: value for name, value in asked.items() if name not in ignored}
    if given.keys().isdisjoint(asked):  # The function may take all the arguments as one object.
        values = (parse(value) if isinstance(value, str) else value for value in given.values())
        given = next((v for v in values if isinstance(v, dict) and not v.keys().isdisjoint(asked)), given)
    others = [value for name, value in given.items() if name not in asked]
    sent = {}
    for name, value in asked.items():
        if name in given:
            sent[name] = value if is_converted(value, given[name]) else given[name]
        elif value is None or any(is_converted(value, other) for other in others):
            sent[name] = value  # The function has its own name for it.
    return with_whole_numbers(asked), with_whole_numbers(sent)


def added_arguments(asked: Json, request: FunctionRequest) -> list[str]:
    """Return the names of a call's arguments that are neither the model's nor the function's defaults."""
    if not isinstance(asked, dict) or asked == HIDDEN:
        return []
    given = {name: plain(value) for name, value in request.arguments.items() if name not in _NOT_ARGUMENTS}
    if asked and given.keys().isdisjoint(asked):  # They are renamed, or come as one object.
        return []
    renamed = [value for name, value in asked.items() if name not in given]
    return [
        name
        for name, value in given.items()
        if name not in (*asked, *request.defaults) and not any(is_converted(old, value) for old in renamed)
    ]


def is_converted(asked: Json, given: Json) -> bool:
    """Return whether `given` is what a framework makes of the model's value when it validates it."""
    if isinstance(asked, dict) and isinstance(given, dict):  # A model class fills in its defaults.
        return all(is_converted(value, given.get(name)) for name, value in asked.items())
    if isinstance(asked, list) and isinstance(given, list):
        return len(asked) == len(given) and all(map(is_converted, asked, given))
    if isinstance(asked, str) != isinstance(given, str):
        asked, given = (parse(v, otherwise=v) if isinstance(v, str) else v for v in (asked, given))
    elif isinstance(asked, str) and asked.endswith("Z") and given == f"{asked[:-1]}+00:00":
        return True
    return bool(asked == given) and isinstance(asked, bool) == isinstance(given, bool)


def _prepared_run(exchange: Exchange, function_names: Mapping[str, str]) -> Exchange:
    request, reply = exchange.request, exchange.reply
    assert isinstance(request, FunctionRequest)
    if not isinstance(reply, FunctionReply) or _is_prepared(reply):
        return exchange
    name = request.name.removeprefix(TRACED_PREFIX)
    request = replace(request, name=TRACED_PREFIX + function_names.get(name, name))
    if reply.error is None:
        reply = FunctionReply(_tagged(reply.value))
    else:
        state = None if reply.value is None else {"result": _tagged(reply.value)}
        reply = FunctionReply(error=Raised(TRACED_ERROR, reply.error.message, state))
    return replace(exchange, request=request, reply=reply, detail=None)


def _is_prepared(reply: FunctionReply) -> bool:
    if reply.error is not None:
        return reply.error.type == TRACED_ERROR
    return isinstance(reply.value, dict) and reply.value.get("$type") == TRACED_VALUE


def _tagged(result: Json) -> Json:
    """Keep a result both as text and as a value. Only the tool's own code shows which one it returns."""
    if result == HIDDEN:
        result = ""
    if not isinstance(result, str):
        return {"$type": TRACED_VALUE, "value": result}
    value = parse(result, otherwise=result)
    if value is result and result.startswith(("{", "[", "True", "False", "None")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            literal = ast.literal_eval(result[:_MAX_LITERAL_LENGTH])  # This runs nothing.
            value = literal if _is_json(literal) else result
    return {"$type": TRACED_VALUE, "value": value} | ({} if value is result else {"text": result})


def _is_json(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(name, str) and _is_json(item) for name, item in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float)


def _with_parents(trunk: list[Exchange]) -> list[Exchange]:
    """Put a sub-agent's calls inside the tool run that made them, since a replay skips that tool's body."""
    running: list[Exchange] = []
    outer: Exchange | None = None
    for position, step in enumerate(trunk):
        if step.parent is not None:
            continue
        if step.kind == "model":
            running = [run for run in running if step.started < run.started + run.duration]
            outer = next((run for run in running if _lies_within(step, run)), None)
        if outer is not None:
            trunk[position] = replace(step, parent=outer.index)
        elif step.kind == "function":
            running.append(step)
    return trunk


def _lies_within(step: Exchange, run: Exchange) -> bool:
    return run.started <= step.started and 0 < step.duration <= run.started + run.duration - step.started
