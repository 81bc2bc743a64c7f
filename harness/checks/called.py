"""Checks on which tools a run called."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple
from urllib.parse import parse_qsl

from harness.checks.budget import calls_to
from harness.checks.verdict import PASS, Verdict, fail
from harness.core.errors import UsageError
from harness.core.exchange import FunctionRequest, HttpRequest, Json, Request
from harness.core.journal import Journal
from harness.core.mcp import PREFIX, Catalogue
from harness.core.plain import plain
from harness.core.text import brief, clip, count, listed
from harness.core.tools import is_route, selects, short_name
from harness.dialects.values import mapping, parse
from harness.engine.bodies import grouped
from harness.engine.readings import conversation_of

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_RARE_METHODS = ("PROPPATCH", "SEARCH")


class _Use(NamedTuple):
    step: int
    arguments: Json


class _Field(str):
    """A value in a query or a form, where a number or a truth value has to travel as text."""


class _Repeated(list[_Field]):
    """The values of a name that a query or a form gives more than once."""


def called(
    journal: Journal, target: str, times: int | None, arguments: Mapping[str, Json] | None, before: str | None
) -> Verdict:
    name = _name(target)
    every = _uses(journal, target)
    if times == 0:
        _require_spelling(journal, target, every, arguments or {})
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
    every = _uses(journal, target)
    _require_spelling(journal, target, every, arguments or {})
    uses = [use for use in every if _has(use.arguments, arguments or {})]
    if not uses:
        return PASS
    verb = "was called" if calls_to(journal, target) else "was asked for by the model"
    return fail(f"{_name(target)} {verb} at step {uses[0].step}, with {brief(uses[0].arguments)}.")


def is_tapped(journal: Journal, target: str) -> bool:
    if is_route(target):
        _require_possible(journal, target)
    if target in ("model", "tool") or is_route(target):
        return True
    if any(selects(target, "function", FunctionRequest(name, {})) for name in journal.started.functions):
        return True
    catalogue = Catalogue(entry.as_exchange() for entry in journal.entries if entry.answer)
    return target.startswith(PREFIX) or target in catalogue.names()


def _require_possible(journal: Journal, route: str) -> None:
    """A route that covers no call of any agent would always seem never to be called."""
    method, glob = route.split()
    if not re.match(r"/|https?://|[htps:/]*\*", glob):
        raise UsageError(
            f"{clip(route)} matches no URL. Begin it with a scheme, with / or with *, "
            f'as in "{clip(method)} */{clip(glob)}".'
        )
    known = {*_METHODS, *_RARE_METHODS, *(entry.target.partition(" ")[0] for entry in journal.entries)}
    if method not in known and (close := get_close_matches(method, _METHODS)):
        raise UsageError(f"{clip(method)} is not an HTTP method. Did you mean {close[0]}?")


def _require_spelling(journal: Journal, target: str, uses: list[_Use], arguments: Mapping[str, Json]) -> None:
    """What is misspelt would always seem never to be called."""
    schema = _offered(journal, target)
    if not uses and schema is None:
        _require_tapped(journal, target)
    if not uses and (meant := _nearly_selected(journal, target)):
        raise UsageError(
            f"{clip(target)} covers no call, but differs from {clip(meant)} only in its port, its last slash "
            "or a {name}. Write the route as it is called, with * for what varies."
        )
    known = {
        *mapping(mapping(schema).get("properties")),
        *(name for use in uses for name in mapping(use.arguments)),
    }
    for name in arguments.keys() - known if schema else ():
        if close := get_close_matches(name, known, n=1, cutoff=0.8):
            raise UsageError(
                f"{_name(target)} is offered with no argument {name!r}. Did you mean {close[0]}?"
            )


def _offered(journal: Journal, name: str) -> Json:
    """The schema under which the model was offered that tool, or None."""
    for entry in journal.model_calls if not is_tapped(journal, name) else ():
        if name in (tools := conversation_of(entry.kind, entry.request).tools):
            return mapping(tools[name])
    return None


def _nearly_selected(journal: Journal, route: str) -> str | None:
    glob = re.sub(r"\{\w+\}", "*", route).rstrip("/")
    for entry in journal.entries:
        if isinstance(request := entry.request, HttpRequest):
            place = request.url.partition("?")[0].rstrip("/")
            urls = place, re.sub(r":\d+(?=/|$)", "", place, count=1)
            if any(selects(glob, entry.kind, replace(request, url=url)) for url in urls):
                return f"{request.method} {request.url}"
    return None


def _require_tapped(journal: Journal, target: str) -> None:
    if is_tapped(journal, target):
        return
    raise UsageError(
        f"{_name(target)} is neither declared nor offered to the model, so a call of it could not be seen. "
        'Check its spelling, add it to `reads` or `effects`, or give a route such as "POST */refunds".'
    )


def _uses(journal: Journal, target: str) -> list[_Use]:
    calls = calls_to(journal, target)
    if calls or is_tapped(journal, target):
        return [_Use(entry.index, _arguments(entry.request)) for entry in calls]
    # Of a tool that is not declared, the journal has only what the model asked for.
    return [
        _Use(entry.index, parse(call.arguments, otherwise=call.arguments))
        for entry in journal.model_calls
        for call in (entry.reading.tool_calls if entry.reading else ())
        if call.name == target
    ]


def _arguments(request: Request) -> Json:
    if isinstance(request, FunctionRequest):
        return plain(request.arguments)
    query = _as_fields(grouped(parse_qsl(request.url.partition("?")[2], keep_blank_values=True)))
    body = _as_fields(request.body) if request.form == "form" else request.body
    return {**query, **body} if isinstance(body, dict) else query or body


def _as_fields(fields: dict[str, Json]) -> dict[str, Json]:
    return {
        name: _Repeated(map(_Field, value)) if isinstance(value, list) else _Field(value)
        for name, value in fields.items()
    }


def _has(arguments: Json, wanted: Mapping[str, Json]) -> bool:
    fields = arguments if isinstance(arguments, dict) else {}
    return all(name in fields and _is(fields[name], value) for name, value in wanted.items())


def _is(sent: Json, wanted: Json) -> bool:
    if isinstance(sent, _Repeated) and not isinstance(wanted, list):
        return any(_is(one, wanted) for one in sent)
    if isinstance(sent, _Field) and isinstance(wanted, int | float):
        return sent.lower() == json.dumps(wanted)
    return bool(sent == wanted) and isinstance(sent, bool) == isinstance(wanted, bool)


def _name(target: str) -> str:
    return clip(target if is_route(target) else short_name(target))
