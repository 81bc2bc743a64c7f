"""The model's last tool call has arguments that the tool's own schema forbids."""

import json

from harness.core.exchange import Delivery, HttpRequest, Json
from harness.dialects.values import mapping, parse
from harness.faults.kind import FaultKind, Scene

# Values that no lenient reader turns back into the right one.
_WRONG = {"string": "several", "array": ["several"], "object": {"several": True}}


class BadArguments(FaultKind):
    name = "bad_arguments"
    arguments = ("json", "type", "missing")

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        if scene._turn is None or not scene._turn.tool_calls:
            return None
        assert scene._dialect and isinstance(scene.request, HttpRequest)
        call = scene._turn.tool_calls[-1]
        if argument in (None, "json"):
            return scene._with_last_call(arguments=_unquoted(call.arguments))
        schema = mapping(scene._dialect.conversation(scene.request).tools.get(call.name))
        given = mapping(parse(call.arguments))
        spoiled = _mistyped(given, schema) if argument == "type" else _lacking(given, schema)
        return None if spoiled is None else scene._with_last_call(arguments=json.dumps(spoiled))


def _unquoted(arguments: str) -> str:
    return arguments.replace('"', "", 2) if '"' in arguments else "{,}"


def _mistyped(given: dict[str, Json], schema: dict[str, Json]) -> dict[str, Json] | None:
    for name in reversed(given):
        allowed = _types(mapping(mapping(schema.get("properties")).get(name)))
        wrong = [value for kind, value in _WRONG.items() if kind not in allowed]
        if allowed and wrong:
            return {**given, name: wrong[0]}
    return None


def _types(schema: dict[str, Json]) -> set[str]:
    """Empty if the schema allows any type, or says so in a way that we do not follow."""
    named = schema.get("type")
    if isinstance(named, str | list):
        return {named} if isinstance(named, str) else set(map(str, named))
    options = schema.get("anyOf")
    each = [_types(mapping(option)) for option in options] if isinstance(options, list) else []
    return set().union(*each) if all(each) else set()


def _lacking(given: dict[str, Json], schema: dict[str, Json]) -> dict[str, Json] | None:
    required = schema.get("required")
    present = [name for name in given if isinstance(required, list) and name in required]
    return {name: value for name, value in given.items() if name != present[-1]} if present else None
