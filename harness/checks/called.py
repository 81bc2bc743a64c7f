"""Checks on which tools a run called, and with which arguments.

A misspelled tool, route or argument would make `never_called` pass for every agent. So that check raises a
`UsageError` when its target looks like a mistake.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple
from urllib.parse import parse_qsl

from harness.checks.budget import calls_to
from harness.checks.hosted import hosted_steps
from harness.checks.timeline import describe_result
from harness.checks.verdict import PASS, Verdict, fail
from harness.core.effects import change_of
from harness.core.errors import UsageError
from harness.core.exchange import FunctionReply, FunctionRequest, HttpRequest, Json, Request
from harness.core.journal import Entry, Journal
from harness.core.lazy import lazy_regex
from harness.core.mcp import PREFIX, Catalogue
from harness.core.plain import plain
from harness.core.text import brief, clip, count, listed
from harness.core.tools import is_route, selects, short_name
from harness.dialects.hosted_calls import hosted_calls, hosted_names
from harness.dialects.values import mapping, parse
from harness.engine.bodies import group_fields
from harness.engine.model_calls import conversation_of

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_RARE_METHODS = ("PROPPATCH", "SEARCH")
_NEVER_RAN = (
    "was asked for by the model, but the harness found no function for it, so nothing shows that it ran. "
    "List its function in `reads` or `effects`"
)
_ENDS_THE_TASK = lazy_regex(r"[:.](?:Task|Agent|Run)?(?:Submitted|Finished|Done|Completed?|FinalAnswer\w*)$")
"""Matches an exception that a tool raises to end the agent's loop once it has done its work."""
_MIN_SIMILARITY = 0.8
_PATH_WORD = r"(?<=/)[A-Za-z_-]+(?=[/?*]|$)"


class _Call(NamedTuple):
    """A call of a tool, or the model's request for one."""

    step: int
    arguments: Json
    failure: str | None = None
    """Why the call did not do its work, as the end of a sentence about it."""


class _FormValue(str):
    """A value in a query string or a form, where numbers and booleans are sent as text."""


class _FormValues(list[_FormValue]):
    """The values of a name that appears more than once in a query string or a form."""


def called(
    journal: Journal,
    target: str,
    times: int | None,
    arguments: Mapping[str, Json] | None,
    before: str | None,
    attempted: bool = False,
) -> Verdict:
    """Check that `target` was called and, unless `attempted` is set, that it ran and its effect was applied.

    Only calls that include `arguments` count. If `times` is given, there must be exactly that many. If
    `before` is given, the first of them must come before the first call of that tool.
    """
    name = _describe_target(target)
    all_calls = _find_calls(journal, target)
    if times == 0:
        all_calls = all_calls or _final_requests(journal, target)
        _reject_misspellings(journal, target, all_calls, arguments or {})
    calls = [call for call in all_calls if _has_arguments(call.arguments, arguments or {})]
    if all_calls and not calls and times != 0:
        seen = listed([brief(call.arguments, 60) for call in all_calls], 4)
        return fail(f"{name} was never called with {brief(arguments)}, only with {seen}.")
    if not calls and times != 0:
        seen = listed(list(dict.fromkeys(clip(entry.target, 60) for entry in journal.entries)))
        return fail(f"{name} was never called. The run called: {seen or 'nothing'}.")
    if times is not None and len(calls) != times:
        steps = listed([str(call.step) for call in calls])
        return fail(f"{name} was called {count(len(calls), 'time')}, not {times}: at step {steps}.")
    failed = [] if attempted else [call for call in calls if call.failure]
    if failed and (times is not None or len(failed) == len(calls)):
        return fail(f"{name} {failed[0].failure}. To count such a call as well, pass attempted=True.")
    calls = [call for call in calls if call not in failed]
    if before is None or not calls:
        return PASS
    later_calls = _find_calls(journal, before, include_requests=attempted)
    if not later_calls:
        return fail(f"{name} cannot come before {_describe_target(before)}, which was never called.")
    if calls[0].step >= later_calls[0].step:
        return fail(
            f"{name} (step {calls[0].step}) did not come before {_describe_target(before)} "
            f"(step {later_calls[0].step})."
        )
    return PASS


def never_called(journal: Journal, target: str, arguments: Mapping[str, Json] | None) -> Verdict:
    """Check that `target` was never called, or never with these arguments."""
    all_calls = _find_calls(journal, target) or _final_requests(journal, target)
    _reject_misspellings(journal, target, all_calls, arguments or {})
    calls = [call for call in all_calls if _has_arguments(call.arguments, arguments or {})]
    if not calls:
        return PASS
    first = calls[0]
    verb = "was asked for by the model" if first.failure == _NEVER_RAN else "was called"
    return fail(f"{_describe_target(target)} {verb} at step {first.step}, with {brief(first.arguments)}.")


def is_tapped(journal: Journal, target: str) -> bool:
    """Return whether the journal would show a call of `target`. Raise UsageError for an impossible route."""
    if is_route(target):
        _require_valid_route(journal, target)
    if target in ("model", "tool") or is_route(target):
        return True
    discovered = [tool.function for tool in journal.tools_found.tools] if journal.tools_found else []
    if _is_among(target, (*journal.started.functions, *discovered)):
        return True
    catalogue = Catalogue(entry.as_exchange() for entry in journal.entries if entry.answer)
    return target.startswith(PREFIX) or target in catalogue.names()


def _is_among(target: str, functions: Iterable[str]) -> bool:
    return any(selects(target, "function", FunctionRequest(name, {})) for name in functions)


def _require_valid_route(journal: Journal, route: str) -> None:
    """Reject a route that could never match a call."""
    method, glob = route.split()
    if not re.match(r"/|https?://|[htps:/]*\*", glob):
        raise UsageError(
            f"{clip(route)} matches no URL. Begin it with a scheme, with / or with *, "
            f'as in "{clip(method)} */{clip(glob)}".'
        )
    known = {*_METHODS, *_RARE_METHODS, *(entry.target.partition(" ")[0] for entry in journal.entries)}
    if method not in known and (close := get_close_matches(method, _METHODS)):
        raise UsageError(f"{clip(method)} is not an HTTP method. Did you mean {close[0]}?")


def _reject_misspellings(
    journal: Journal, target: str, calls: list[_Call], arguments: Mapping[str, Json]
) -> None:
    """Raise UsageError if the target or an argument name seems to be misspelled."""
    schema = _offered_schema(journal, target)
    is_hosted = any(target in hosted_names(entry.reply) for entry in journal.model_calls)
    if not calls and schema is None and not is_hosted:
        _require_tapped(journal, target)
    if not calls and (similar := _near_miss(journal, target)):
        raise UsageError(
            f"{clip(target)} matches no call, but differs from {clip(similar)} only in its port, a trailing "
            "slash or a {name} placeholder. Write the route as it is called, with * for the parts that vary."
        )
    if not calls and (similar := _misspelt_path(journal, target)):
        raise UsageError(
            f"{clip(target)} matches no call, but the run called {clip(similar)}. Correct the spelling. If "
            "both routes exist, assert on `run.exchanges` instead."
        )
    known = {
        *mapping(mapping(schema).get("properties")),
        *(name for call in calls for name in mapping(call.arguments)),
    }
    for name in arguments.keys() - known if schema or is_route(target) else ():
        if close := get_close_matches(name, known, n=1, cutoff=_MIN_SIMILARITY):
            raise UsageError(f"{_describe_target(target)} has no argument {name!r}. Did you mean {close[0]}?")
    for name, wanted in arguments.items():
        for sent in (mapping(call.arguments).get(name) for call in calls):
            if _is_same_but_for_type(sent, wanted):
                raise UsageError(
                    f"{_describe_target(target)} was called with {name}={sent!r}, which differs from "
                    f"{wanted!r} only in its type. Write the value as it is sent."
                )


def _is_same_but_for_type(sent: Json, wanted: Json) -> bool:
    """Return whether one value is a number and the other is that number as text."""
    return str(sent) == str(wanted) and not _value_matches(sent, wanted)


def _misspelt_path(journal: Journal, route: str) -> str | None:
    """Return a call that the route would match if one word of its path were spelled a little otherwise."""
    for entry in journal.entries:
        if not isinstance(entry.request, HttpRequest):
            continue
        called_words = re.findall(_PATH_WORD, entry.request.url)
        for word in re.findall(_PATH_WORD, route):
            for close in get_close_matches(word, called_words, cutoff=_MIN_SIMILARITY):
                # An added prefix makes another word, as in subscribe and unsubscribe.
                is_other_word = word[2:].endswith(close) or close[2:].endswith(word)
                if not is_other_word and selects(
                    route.replace(f"/{word}", f"/{close}"), entry.kind, entry.request
                ):
                    return f"{entry.request.method} {entry.request.url}"
    return None


def _offered_schema(journal: Journal, name: str) -> Json:
    """Return the schema of an undeclared tool that was offered to the model, or None."""
    if _is_among(name, journal.started.functions):
        return None
    for entry in journal.model_calls:
        if name in (tools := conversation_of(entry.kind, entry.request).tools):
            return mapping(tools[name])
    return None


def _near_miss(journal: Journal, route: str) -> str | None:
    """Return a call that the route would match but for a port, a trailing slash or a {name} placeholder."""
    glob = re.sub(r"\{\w+\}", "*", route).rstrip("/")
    for entry in journal.entries:
        if isinstance(request := entry.request, HttpRequest):
            path = request.url.partition("?")[0].rstrip("/")
            urls = path, re.sub(r":\d+(?=/|$)", "", path, count=1)
            if any(selects(glob, entry.kind, replace(request, url=url)) for url in urls):
                return f"{request.method} {request.url}"
    return None


def _require_tapped(journal: Journal, target: str) -> None:
    if is_tapped(journal, target):
        return
    raise UsageError(
        f"{_describe_target(target)} is neither declared nor offered to the model, so the harness "
        "cannot see its calls. Check its spelling, add it to `reads` or `effects`, or give a route such as "
        '"POST */refunds".'
    )


def _find_calls(journal: Journal, target: str, *, include_requests: bool = True) -> list[_Call]:
    calls = calls_to(journal, target)
    if calls:
        lost = _lost_effects(journal)
        return [_Call(entry.index, _arguments(entry.request), lost.get(entry.index)) for entry in calls]
    hosted = [
        _Call(
            entry.index,
            call.arguments,
            f"failed on its server at step {entry.index}" if call.failed else None,
        )
        for entry in hosted_steps(journal)
        for call in hosted_calls(entry.reply)
        if call.name == target
    ]
    if hosted or is_tapped(journal, target) or not include_requests:
        return hosted
    # For a tool that nothing intercepts, the journal shows only the calls that the model asked for.
    return _requests(journal.model_calls, target)


def _lost_effects(journal: Journal) -> dict[int, str]:
    """Describe each effect that no try applied, by its step and by the steps of the tools around it."""
    applied = [(entry.target, change_of(entry).identity) for entry in journal.effects if _did_its_work(entry)]
    lost = {}
    for effect in journal.effects:
        if _did_its_work(effect) or (effect.target, change_of(effect).identity) in applied:
            continue
        description = f"was called, but step {effect.index} applied nothing ({describe_result(effect)})"
        step: int | None = effect.index
        while step is not None:
            lost[step] = description
            step = journal.entries[step].parent
    return lost


def _did_its_work(effect: Entry) -> bool:
    """Return whether an effect was applied, and is not a listed function that returned {"ok": False}."""
    reply, is_listed = effect.reply, change_of(effect).declared
    if isinstance(reply, FunctionReply) and reply.error and _ENDS_THE_TASK.search(reply.error.type):
        return True
    result = mapping(plain(reply.value)) if is_listed and isinstance(reply, FunctionReply) else {}
    return effect.applied and result.get("ok") is not False and result.get("success") is not False


def _final_requests(journal: Journal, target: str) -> list[_Call]:
    """Return the requests for an undeclared tool with which the run ended. Its caller may yet run them."""
    if journal.started.faults or _is_among(target, journal.started.functions):
        return []
    if journal.is_conversation and is_tapped(journal, target):
        return []  # The agent is waiting for an approval, and a later turn would show the call.
    return _requests(journal.model_calls[-1:], target)


def _requests(model_calls: Iterable[Entry], target: str) -> list[_Call]:
    return [
        _Call(entry.index, parse(call.arguments, otherwise=call.arguments), _NEVER_RAN)
        for entry in model_calls
        for call in (entry.reading.tool_calls if entry.reading else ())
        if call.name == target
    ]


def _arguments(request: Request) -> Json:
    if isinstance(request, FunctionRequest):
        return plain(request.arguments)
    query = _as_form_values(group_fields(parse_qsl(request.url.partition("?")[2], keep_blank_values=True)))
    body = _as_form_values(request.body) if request.form == "form" else request.body
    if isinstance(body, dict):
        return {**query, **body}
    return query or body


def _as_form_values(fields: dict[str, Json]) -> dict[str, Json]:
    return {
        name: _FormValues(map(_FormValue, value)) if isinstance(value, list) else _FormValue(value)
        for name, value in fields.items()
    }


def _has_arguments(arguments: Json, wanted: Mapping[str, Json]) -> bool:
    fields = arguments if isinstance(arguments, dict) else {}
    return all(name in fields and _value_matches(fields[name], value) for name, value in wanted.items())


def _value_matches(sent: Json, wanted: Json) -> bool:
    if isinstance(sent, _FormValues) and not isinstance(wanted, list):
        return any(_value_matches(value, wanted) for value in sent)
    if isinstance(sent, _FormValue) and isinstance(wanted, int | float):
        return sent.lower() == json.dumps(wanted)
    return bool(sent == wanted) and isinstance(sent, bool) == isinstance(wanted, bool)


def _describe_target(target: str) -> str:
    return clip(target if is_route(target) else short_name(target))
