"""Reduces a traced model request and a live one to two views, which are equal if the requests match.

A part that the trace holds, or would have held had it been sent, is in both views. An unknown part is in
neither, and `uncompared` names it.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from harness.core.conversation import Called, Entry, Returned, Said
from harness.core.effects import leaves
from harness.core.exchange import HttpRequest, Json, set_only
from harness.core.lazy import lazy_regex
from harness.core.trace import (
    DATED_MODEL,
    EMPTY_RESULTS,
    EVERY_PARAMETER,
    HIDDEN,
    RESPONSE_SCHEMA,
    STRICT,
    SYSTEM_PROMPT,
    TEXT_BESIDE_CALLS,
    ToolDefinition,
    TracedRequest,
)
from harness.dialects.parsing import model_asked_for
from harness.dialects.traced.requests import read_body
from harness.dialects.values import dump, mapping, parse
from harness.engine.secrets.vcrpy_filters import with_whole_numbers

ToolErrors = Mapping[str, Sequence[str]]
"""The messages of the failed tool runs, by `call_key`."""

_DATE = lazy_regex(r"[-@](\d{4}-\d\d-\d\d|\d{8}|\d{4}|\d{3})$")
_ERROR_CLASS = lazy_regex(r"^[\w.]*[A-Z]\w*: ")
_SOUNDS_LIKE_ERROR = lazy_regex(
    r"(?i)\W*(\w+\W+){0,3}?\w*(error|exception|fail|invalid|denied|reject|unknown|not found)"
)
_BLOCK_SEPARATORS = ("", "\n", "\n\n")
_MIN_PAYLOAD_LENGTH = 16
_RESULT_WRAPPERS = {"result", "output"}
"""Gemini takes only objects, so its clients put any other result under one of these."""


def read_live(request: HttpRequest) -> TracedRequest:
    """Return a request of the agent in the neutral form."""
    live = read_body(request.body)
    parameters = dict(live.parameters)
    if config := mapping(parameters.pop("tool_config", None)):  # Bedrock lists its tools here.
        parameters |= set_only(tool_config={k: v for k, v in config.items() if k != "tools"} or None)
    parameters.pop("anthropic_version", None)
    return replace(live, model=live.model or model_asked_for(request), parameters=parameters)


def views(traced: TracedRequest, live: TracedRequest, errors: ToolErrors) -> tuple[Json, Json]:
    """Return the comparable parts of the traced request and of the live one."""
    old: Json = {}
    new: Json = {}
    if traced.model is not None:
        old["model"] = traced.model
        new["model"] = traced.model if _is_same_model(traced, live.model or "") else live.model
    if traced.entries is not None:
        old["history"], new["history"] = _histories(traced, live, errors)
    if traced.tools is not None:
        known = {tool.name: tool for tool in traced.tools}
        for view, tools in ((old, traced.tools), (new, live.tools or ())):
            view["tools"] = {tool.name: _tool(tool, known.get(tool.name, tool), traced) for tool in tools}
    old |= {name: value for name, value in traced.parameters.items() if value != HIDDEN}
    for name, value in live.parameters.items():
        is_default = name in traced.defaults and traced.defaults[name] == value
        if traced.state(name) != "unknown" and not is_default and traced.parameters.get(name) != HIDDEN:
            new[name] = value
    if RESPONSE_SCHEMA in old:
        old[RESPONSE_SCHEMA], new[RESPONSE_SCHEMA] = _response_schemas(old[RESPONSE_SCHEMA], live)
    return with_whole_numbers(old), with_whole_numbers(new)


def uncompared(traced: TracedRequest, live: TracedRequest) -> tuple[str, ...]:
    """Return the names of the fields in which the live request could differ without a miss."""
    names = {name for name in live.parameters if traced.state(name) == "unknown"}
    names.update(name for name, value in traced.parameters.items() if value == HIDDEN)
    names.update(name for name in traced.unknown if name not in (DATED_MODEL, EMPTY_RESULTS))
    if traced.model is None:
        names.add("model")
    if traced.entries is None:
        names.add("history")
    elif any(_content(entry) == HIDDEN for entry in traced.entries):
        names.add("hidden values")
    if traced.tools is None:
        names.add("tools")
    elif any(tool.schema is None for tool in traced.tools):
        names.add("tools.schema")
    if not traced.tools:
        names.discard(STRICT)
    return tuple(sorted(names))


def call_key(name: str, arguments: Json) -> str:
    """Return a text that is equal for equal tool calls."""
    return json.dumps([name, with_whole_numbers(arguments)], sort_keys=True)


def sounds_like_error(result: Json) -> bool:
    """Return whether a result begins like an agent's report of a failed or refused call."""
    return isinstance(result, str) and _SOUNDS_LIKE_ERROR.match(result[:200]) is not None


def _content(entry: Entry) -> Json:
    return entry.arguments if isinstance(entry, Called) else entry.content


def _response_schemas(held: Json, live: TracedRequest) -> tuple[Json, Json]:
    """Return both schemas of the reply. A tracer sees a class's schema before the SDK makes it strict."""
    settings = [mapping(value) for value in live.parameters.values()]
    settings += [mapping(inner) for outer in settings for inner in outer.values()]
    sent = next((setting["schema"] for setting in settings if "schema" in setting), None)
    if "title" in held and "additionalProperties" in mapping(sent).keys() - held.keys():
        return _outline(held), _outline(sent)
    return held, sent


def _outline(schema: Json) -> Json:
    """Return the names of an object's fields and of its definitions' fields, which strict mode keeps."""
    return {
        "properties": sorted(mapping(mapping(schema).get("properties"))),
        "$defs": {name: _outline(inner) for name, inner in mapping(mapping(schema).get("$defs")).items()},
    }


def _is_same_model(traced: TracedRequest, live: str) -> bool:
    assert traced.model is not None
    names = {traced.model}
    if "/" not in live:  # Frameworks put the provider first, and Google puts "models/".
        names.add(traced.model.rpartition("/")[2])
    if DATED_MODEL in traced.unknown:
        names |= {_DATE.sub("", name) for name in names}
        live = live.removesuffix("-latest")
    return live in names


def _tool(tool: ToolDefinition, known: ToolDefinition, traced: TracedRequest) -> Json:
    """Return the parts of a definition that the trace's own definition, `known`, holds."""
    view: Json = {}
    if known.schema is not None or known.description:
        view["description"] = tool.description
    if known.schema is not None:
        view["schema"] = tool.schema
    if STRICT not in traced.unknown and known.schema is not None:
        view["strict"] = bool(tool.strict)
    return view


def _histories(traced: TracedRequest, live: TracedRequest, errors: ToolErrors) -> tuple[Json, Json]:
    old, new = (_items(request.entries or (), traced.unknown) for request in (traced, live))
    calls = [call_key(item["call"], item["arguments"]) for item in old if "call" in item]
    keeps_blocks = EVERY_PARAMETER in traced.recorded
    for position, (held, sent) in enumerate(zip(old, new, strict=False)):
        if "result" in held and "result" in sent:
            number = held["of_call"]
            messages = errors.get(calls[number], ()) if number is not None else ()
            is_same = number == sent["of_call"] and _is_same_result(held["result"], sent["result"], messages)
            # `is_error` alone makes no difference. Some sources drop it, and frameworks add it to any format.
            if is_same:
                new[position] = held
        elif "call" in held and "call" in sent and held["arguments"] == HIDDEN:
            sent["arguments"] = HIDDEN
        elif "role" in held and held["role"] == sent.get("role"):
            may_be_joined = held["role"] == "assistant" or not keeps_blocks
            if _is_same_message(held["content"], sent["content"], may_be_joined):
                new[position] = held
    return [_compact(item) for item in old], [_compact(item) for item in new]


def _items(entries: Sequence[Entry], unknown: Sequence[str]) -> list[Json]:
    """Return a history without ids. Each result has the number of its call, and they are in that order."""
    items: list[Json] = []
    waiting: list[tuple[str, int]] = []
    calls = 0
    for entry in entries:
        if isinstance(entry, Called):
            if items and "result" in items[-1]:
                waiting.clear()
            waiting.append((entry.id, calls))
            calls += 1
            items.append({"call": entry.name, "arguments": entry.arguments})
        elif isinstance(entry, Returned):
            # Some sources give a call one id and its result another.
            call = next((call for call in waiting if call[0] == entry.id), waiting[0] if waiting else None)
            if call is not None:
                waiting.remove(call)
            if entry.content != "" or EMPTY_RESULTS not in unknown:
                _add_result(items, entry, call and call[1])
        elif entry.role not in ("system", "developer") or SYSTEM_PROMPT not in unknown:
            _add_message(items, entry)
    if TEXT_BESIDE_CALLS not in unknown:
        return items
    following: list[Json] = [*items[1:], {}]
    return [
        item
        for item, after in zip(items, following, strict=False)
        if item.get("role") != "assistant" or "call" not in after
    ]


def _add_result(items: list[Json], entry: Returned, number: int | None) -> None:
    at = len(items)
    while at and "result" in items[at - 1] and (items[at - 1]["of_call"] or 0) > (number or 0):
        at -= 1
    items.insert(
        at, {"result": entry.content, "of_call": number, **set_only(is_error=entry.is_error or None)}
    )


def _add_message(items: list[Json], entry: Said) -> None:
    """Add a block to the message before it if that has its role. The model's text goes before its calls."""
    role = "system" if entry.role == "developer" else entry.role
    at = len(items)
    while role == "assistant" and at and "call" in items[at - 1]:
        at -= 1
    if at and items[at - 1].get("role") == role:
        items[at - 1]["content"].append(entry.content)
    else:
        items.insert(at, {"role": role, "content": [entry.content]})


def _compact(item: Json) -> Json:
    return item | {"content": item["content"][0]} if len(item.get("content", ())) == 1 else item


def _is_same_message(held: list[Json], sent: list[Json], may_be_joined: bool) -> bool:
    if held == [HIDDEN]:
        return True
    if len(held) == len(sent):
        return all(map(_is_same_block, held, sent))
    if not may_be_joined or not all(isinstance(block, str) for block in (*held, *sent)):
        return False
    return any(separator.join(held) == separator.join(sent) for separator in _BLOCK_SEPARATORS)


def _is_same_block(held: Json, sent: Json) -> bool:
    """Compare two blocks. Tracers give an image or a file their own shape, so its URL or data decides."""
    if held in (HIDDEN, sent):
        return True
    if not isinstance(held, dict) or not isinstance(sent, dict) or held.keys() == sent.keys():
        return False
    payload, other = (
        max(leaves(block), key=len, default="").rpartition("base64,")[2] for block in (held, sent)
    )
    return len(payload) >= _MIN_PAYLOAD_LENGTH and payload == other


def _is_same_result(held: Json, sent: Json, errors: Sequence[str]) -> bool:
    if held == HIDDEN:
        return True
    text = sent if isinstance(sent, str) else dump(sent)
    if any(_reports(text, message) for message in errors):
        return True
    is_wrapped = isinstance(sent, dict) and len(sent) == 1 and sent.keys() <= _RESULT_WRAPPERS
    if is_wrapped and _is_same_result(held, next(iter(sent.values())), ()):
        return True
    if not isinstance(held, str):
        return _is_same_value(held, parse(sent, otherwise=sent) if isinstance(sent, str) else sent)
    if not isinstance(sent, str):  # Gemini and Bedrock take values, and tracers write those as JSON.
        return _is_same_value(parse(held, otherwise=held), sent)
    # The trace may not say that the tool raised. It then returns the agent's report, which is encoded again.
    return held == sent or (sounds_like_error(held) and parse(sent) == held)


def _is_same_value(held: Json, sent: Json) -> bool:
    return call_key("", held) == call_key("", sent)


def _reports(text: str, error: str) -> bool:
    """Return whether a result holds an error's message, in whatever words the agent wraps it."""
    message = _ERROR_CLASS.sub("", error).strip()
    forms = (message, json.dumps(message)[1:-1], dump(message)[1:-1], repr(message)[1:-1])
    return bool(message) and any(form in text for form in forms)
