"""A vcrpy file shows a function's result only inside the next model request. This makes it an exchange."""

import ast
import inspect
import json
import typing
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from types import FunctionType
from typing import Any

from harness.core.cassette import Cassette
from harness.core.conversation import Called, Returned
from harness.core.exchange import Exchange, FunctionReply, FunctionRequest, Json, Raised
from harness.core.usage import ToolCall
from harness.dialects.values import parse
from harness.engine import turns
from harness.engine.readings import calls_in, conversation_of
from harness.runner.options import Options
from harness.runner.tools import Declarations
from harness.taps.functions import Unstorable, describe, encode, name_of, resolve
from harness.taps.functions.tool import skipped_parameters


def with_tool_results(cassette: Cassette, declared: Declarations, options: Options) -> Cassette:
    # Branches refer to the trunk by number, so a trunk that has any stays as it is.
    if cassette.header.recorder != "vcrpy" or cassette.branches or not declared.functions:
        return cassette
    functions, trunk = _by_name(cassette, declared, options), cassette.trunk
    added: dict[int, list[Exchange]] = {}
    inside: dict[int, int] = {}
    for asking, telling, steps in _turns(trunk):
        made = [
            _exchange(functions[call.name], call, result, declared)
            for call, result in steps
            if result and call.name in functions
        ]
        added.setdefault(asking, []).extend(made)
        if len(made) == len(steps) and not any(functions[one.call.name] in _live(declared) for one in steps):
            # None of these functions will run, so nothing will ask for the calls that they made.
            inside.update({one.index: asking for one in trunk[asking:telling] if one.kind == "http"})
    return replace(cassette, trunk=_merged(trunk, added, inside)) if any(added.values()) else cassette


def _live(declared: Declarations) -> list[FunctionType]:
    return [function for function in declared.functions if name_of(function) in declared.live]


def _by_name(cassette: Cassette, declared: Declarations, options: Options) -> dict[str, FunctionType]:
    """By the name that the model knows, less those whose calls the cassette holds already."""
    named = {function.__name__: function for function in declared.functions}
    for given in (*options.reads, *options.effects, *options.live):
        tool = getattr(given, "tool", given)
        if isinstance(name := getattr(tool, "name", None), str):
            named[name] = resolve(tool)
    requests = (exchange.request for exchange in cassette.trunk)
    held = {one.name.partition(":")[2] for one in requests if isinstance(one, FunctionRequest)}
    return {name: function for name, function in named.items() if function.__qualname__ not in held}


def _turns(trunk: Sequence[Exchange]) -> Iterator[tuple[int, int, list[turns.Step]]]:
    """Each reply that calls tools, the first request that holds their results, and those calls."""
    histories = [turns.steps(conversation_of(one.kind, one.request).entries) for one in trunk]
    for asking in trunk:
        calls = calls_in(asking)
        before = histories[asking.index]
        for telling in trunk[asking.index + 1 :] if calls else ():
            history = histories[telling.index]
            ids = {call.id for call in calls if call.id}
            steps = [step for step in history if step.call.id in ids and step not in before]
            if not steps and [step.asked() for step in history[: len(before)]] == [s.asked() for s in before]:
                # Some providers give no ids, and the agent makes its own.
                steps = history[len(before) : len(before) + len(calls)]
                steps = steps if list(map(_asked, calls)) == [step.asked() for step in steps] else []
            if steps:
                yield asking.index, telling.index, steps
                break


def _asked(call: ToolCall) -> Json:
    return [call.name, parse(call.arguments or "{}", otherwise=call.arguments)]


def _exchange(function: FunctionType, call: Called, result: Returned, declared: Declarations) -> Exchange:
    hints = _hints(function)
    given = call.arguments if isinstance(call.arguments, dict) else {}
    skipped = skipped_parameters(function, declared.functions[function].skip)
    parameters = inspect.signature(function).parameters.values()
    arguments = {one.name: one.default for one in parameters if one.default is not one.empty}
    arguments.update({name: _as(hints.get(name), value) for name, value in given.items()})
    described = {name: describe(value) for name, value in arguments.items() if name not in skipped}
    if result.is_error:
        raises = next(iter(declared.functions[function].types), RuntimeError)
        reply = FunctionReply(error=Raised(f"{raises.__module__}:{raises.__qualname__}", str(result.content)))
    else:
        reply = FunctionReply(_value(result.content, hints.get("return")))
    return Exchange(-1, "function", FunctionRequest(name_of(function), described), reply)


def _hints(function: FunctionType) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function)
    except Exception:  # An annotation may name what is imported only for type checkers.
        plain = {"str": str}
        return {name: plain.get(str(hint), hint) for name, hint in function.__annotations__.items()}


def _value(content: Json, hint: Any) -> Json:
    """The model was sent text. Unless the function returns text, that was the JSON or repr of its value."""
    value = content
    if isinstance(content, str) and hint is not str:
        for read in (json.loads, ast.literal_eval):  # Neither runs anything.
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = read(content)
                break
    with suppress(Unstorable):
        return encode(_as(hint, value))
    return encode(content)


def _as(hint: Any, value: Json) -> Any:
    """As a framework would validate it, where the annotation names more than a JSON type."""
    if hint is None or isinstance(hint, str) or hint in (str, int, float, bool, list, dict, Any):
        return value
    from pydantic import TypeAdapter

    with suppress(Exception):  # The user's validators may raise anything.
        return TypeAdapter(hint).validate_python(value)
    return value


def _merged(
    trunk: Sequence[Exchange], added: dict[int, list[Exchange]], inside: dict[int, int]
) -> tuple[Exchange, ...]:
    merged: list[Exchange] = []
    places: dict[int | None, int | None] = {None: None}
    for exchange in trunk:
        places[exchange.index] = len(merged)
        parent = places[exchange.parent]
        if parent is None and exchange.index in inside:
            parent = (places[inside[exchange.index]] or 0) + 1
        merged.append(replace(exchange, index=len(merged), parent=parent))
        # The file does not say in which order one turn's calls were made, so they all overlap.
        calls = added.get(exchange.index, [])
        for number, call in enumerate(calls, 1):
            merged.append(
                replace(call, index=len(merged), started=exchange.started, overlaps=len(calls) - number)
            )
    return tuple(merged)
