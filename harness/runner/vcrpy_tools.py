"""Adds function calls to a cassette that came from vcrpy, or from a capture that was not told of them.

vcrpy records only HTTP, so a function's result appears only in the next model request. This module turns each
such result into an exchange, so that a declared function is replayed instead of run.
"""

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
from harness.core.tools import short_name
from harness.core.usage import ToolCall
from harness.dialects.values import parse
from harness.engine import turns
from harness.engine.model_calls import calls_in, conversation_of
from harness.engine.traces.tools import is_traced_cassette, prepared
from harness.runner.options import Options
from harness.runner.tools import Declarations
from harness.taps.functions import Unstorable, describe, encode, name_of, resolve

OUTSIDE_RECORDERS = ("trace", "vcrpy", "capture")
"""The recorders that do not run the agent, and so may not have seen its functions as they are declared."""


def with_tool_results(cassette: Cassette, declared: Declarations, options: Options) -> Cassette:
    """Return the cassette with those exchanges added. Any other cassette is returned as it is.

    A trace has such exchanges already, and they are fitted to the declared functions.
    """
    if cassette.header.recorder not in OUTSIDE_RECORDERS:
        return cassette
    if is_traced_cassette(cassette):
        functions = _given_by_name(declared, options)
        return prepared(cassette, {name: short_name(name_of(found)) for name, found in functions.items()})
    # Branches refer to the trunk by number, so a trunk that has any stays as it is.
    if cassette.branches or not declared.functions:
        return cassette
    functions, trunk = _by_name(cassette, declared, options), cassette.trunk
    added: dict[int, list[Exchange]] = {}
    made_inside: dict[int, int] = {}
    for reply_step, result_step, steps in _turns(trunk):
        made = [
            _exchange(functions[call.name], call, result, declared)
            for call, result in steps
            if result and call.name in functions
        ]
        added.setdefault(reply_step, []).extend(made)
        if len(made) == len(steps) and not any(
            functions[step.call.name] in _live(declared) for step in steps
        ):
            # None of these functions will run, so nothing will ask for the calls that they made.
            made_inside.update(
                {call.index: reply_step for call in trunk[reply_step:result_step] if call.kind == "http"}
            )
    return replace(cassette, trunk=_merged(trunk, added, made_inside)) if any(added.values()) else cassette


def _live(declared: Declarations) -> list[FunctionType]:
    return [function for function in declared.functions if name_of(function) in declared.live]


def _given_by_name(declared: Declarations, options: Options) -> dict[str, FunctionType]:
    named = {function.__name__: function for function in declared.functions}
    for given in (*options.reads, *options.effects, *options.live):
        tool = getattr(given, "tool", given)
        if isinstance(name := getattr(tool, "name", None), str):
            named[name] = resolve(tool)
    return named


def _by_name(cassette: Cassette, declared: Declarations, options: Options) -> dict[str, FunctionType]:
    """Return the functions by the name that the model knows, except those that the cassette already has."""
    named = _given_by_name(declared, options)
    requests = (exchange.request for exchange in cassette.trunk)
    held = {request.name.partition(":")[2] for request in requests if isinstance(request, FunctionRequest)}
    return {name: function for name, function in named.items() if function.__qualname__ not in held}


def _turns(trunk: Sequence[Exchange]) -> Iterator[tuple[int, int, list[turns.Step]]]:
    """Yield each reply that calls tools, the first request that holds their results, and those calls."""
    histories = [turns.steps(conversation_of(call.kind, call.request).entries) for call in trunk]
    for reply_step in trunk:
        calls = calls_in(reply_step)
        before = histories[reply_step.index]
        for result_step in trunk[reply_step.index + 1 :] if calls else ():
            history = histories[result_step.index]
            ids = {call.id for call in calls if call.id}
            steps = [step for step in history if step.call.id in ids and step not in before]
            steps = steps or _steps_by_position(calls, before, history)
            if steps:
                yield reply_step.index, result_step.index, steps
                break


def _steps_by_position(
    calls: Sequence[ToolCall], before: list[turns.Step], history: list[turns.Step]
) -> list[turns.Step]:
    """Find a reply's calls in a later history, for a provider that gives no ids and an agent that does."""
    expected = [*(step.name_and_arguments() for step in before), *map(_name_and_arguments, calls)]
    if [step.name_and_arguments() for step in history[: len(expected)]] != expected:
        return []
    return history[len(before) : len(expected)]


def _name_and_arguments(call: ToolCall) -> Json:
    return [call.name, parse(call.arguments or "{}", otherwise=call.arguments)]


def _exchange(function: FunctionType, call: Called, result: Returned, declared: Declarations) -> Exchange:
    from harness.taps.functions.tool import skipped_parameters

    hints = _hints(function)
    given = call.arguments if isinstance(call.arguments, dict) else {}
    skipped = skipped_parameters(function, declared.functions[function].skip)
    parameters = inspect.signature(function).parameters.values()
    arguments = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.default is not parameter.empty
    }
    arguments.update({name: _validated(hints.get(name), value) for name, value in given.items()})
    described = {name: describe(value) for name, value in arguments.items() if name not in skipped}
    if result.is_error:
        raises = next(iter(declared.functions[function].types), RuntimeError)
        reply = FunctionReply(error=Raised(f"{raises.__module__}:{raises.__qualname__}", str(result.content)))
    else:
        reply = FunctionReply(_return_value(result.content, hints.get("return")))
    return Exchange(-1, "function", FunctionRequest(name_of(function), described), reply)


def _hints(function: FunctionType) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function)
    except Exception:  # An annotation may name what is imported only for type checkers.
        plain = {"str": str}
        return {name: plain.get(str(hint), hint) for name, hint in function.__annotations__.items()}


def _return_value(content: Json, hint: Any) -> Json:
    """Recover a value from the text that the model got, which was its JSON or repr unless it is a str."""
    value = content
    if isinstance(content, str) and hint is not str:
        for read in (json.loads, ast.literal_eval):  # Neither runs anything.
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = read(content)
                break
    with suppress(Unstorable):
        return encode(_validated(hint, value))
    return encode(content)


def _validated(hint: Any, value: Json) -> Any:
    """Convert a value as a framework would, if its annotation is more than a JSON type."""
    if hint is None or isinstance(hint, str) or hint in (str, int, float, bool, list, dict, Any):
        return value
    from pydantic import TypeAdapter

    with suppress(Exception):  # The user's validators may raise anything.
        return TypeAdapter(hint).validate_python(value)
    return value


def _merged(
    trunk: Sequence[Exchange], added: dict[int, list[Exchange]], made_inside: dict[int, int]
) -> tuple[Exchange, ...]:
    merged: list[Exchange] = []
    places: dict[int | None, int | None] = {None: None}
    for exchange in trunk:
        places[exchange.index] = len(merged)
        parent = places[exchange.parent]
        if parent is None and exchange.index in made_inside:
            parent = (places[made_inside[exchange.index]] or 0) + 1
        merged.append(replace(exchange, index=len(merged), parent=parent))
        # The file does not say in which order one turn's calls were made, so they all overlap.
        calls = added.get(exchange.index, [])
        for number, call in enumerate(calls, 1):
            merged.append(
                replace(call, index=len(merged), started=exchange.started, overlaps=len(calls) - number)
            )
    return tuple(merged)
