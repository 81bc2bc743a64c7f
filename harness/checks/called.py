"""Checks on which tools a run called."""

import json
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl

from harness.checks.budget import calls_to
from harness.checks.verdict import PASS, Verdict, fail
from harness.core.exchange import FunctionRequest, Json, Request
from harness.core.journal import Journal
from harness.core.plain import plain
from harness.core.text import brief, clip, count, listed
from harness.core.tools import is_route, selects, short_name


class _Use(NamedTuple):
    step: int
    arguments: Json


def called(
    journal: Journal, target: str, times: int | None, arguments: Mapping[str, Json] | None, before: str | None
) -> Verdict:
    name = _name(target)
    every = _uses(journal, target)
    uses = [use for use in every if _has(use.arguments, arguments or {})]
    if every and not uses and times != 0:
        seen = listed([brief(use.arguments, 60) for use in every], 4)
        return fail(f"{name} was never called with {brief(arguments)}, only with {seen}.")
    if not uses and times != 0:
        seen = listed(list(dict.fromkeys(clip(entry.target, 60) for entry in journal.entries)))
        return fail(f"{name} was never called. The run called: {seen or 'nothing'}.")
    if times is not None and len(uses) != times:
        steps = listed([str(use.step) for use in uses])
        return fail(f"{name} was called {count(len(uses), 'time')}, not {times}: at step {steps}.")
    if before is None or not uses:
        return PASS
    later = _uses(journal, before)
    if not later:
        return fail(f"{name} cannot come before {_name(before)}, which was never called.")
    if uses[0].step >= later[0].step:
        return fail(
            f"{name} (step {uses[0].step}) did not come before {_name(before)} (step {later[0].step})."
        )
    return PASS


def never_called(journal: Journal, target: str, arguments: Mapping[str, Json] | None) -> Verdict:
    uses = [use for use in _uses(journal, target) if _has(use.arguments, arguments or {})]
    if not uses:
        return PASS
    verb = "was called" if calls_to(journal, target) else "was asked for by the model"
    return fail(f"{_name(target)} {verb} at step {uses[0].step}, with {brief(uses[0].arguments)}.")


def is_tapped(journal: Journal, target: str) -> bool:
    if target in ("model", "tool") or is_route(target):
        return True
    return any(selects(target, "function", FunctionRequest(name, {})) for name in journal.started.functions)


def _uses(journal: Journal, target: str) -> list[_Use]:
    calls = calls_to(journal, target)
    if calls or is_tapped(journal, target):
        return [_Use(entry.index, _arguments(entry.request)) for entry in calls]
    # Of a tool that is not declared, the journal has only what the model asked for.
    return [
        _Use(entry.index, _parsed(call.arguments))
        for entry in journal.model_calls
        for call in (entry.reading.tool_calls if entry.reading else ())
        if call.name == target
    ]


def _arguments(request: Request) -> Json:
    if isinstance(request, FunctionRequest):
        return plain(request.arguments)
    query = dict(parse_qsl(request.url.partition("?")[2]))
    return {**query, **request.body} if isinstance(request.body, dict) else query or request.body


def _parsed(text: str) -> Json:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _has(arguments: Json, wanted: Mapping[str, Json]) -> bool:
    fields = arguments if isinstance(arguments, dict) else {}
    return all(name in fields and fields[name] == value for name, value in wanted.items())


def _name(target: str) -> str:
    return clip(target if is_route(target) else short_name(target))
