"""The `bad_arguments` fault: the model's last tool call has arguments that the tool's schema forbids."""

import json

from harness.core.exchange import Delivery, HttpRequest, Json
from harness.dialects.values import mapping, parse
from harness.faults.kind import FaultKind, Scene

# A value of each type that even a lenient validator cannot coerce to the correct value.
_WRONG_VALUES = {"string": "several", "array": ["several"], "object": {"several": True}}


class BadArguments(FaultKind):
    """Sends invalid JSON (`json`, the default), a wrong type (`type`), or omits an argument (`missing`)."""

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
        values = mapping(parse(call.arguments))
        invalid = (
            _with_wrong_type(values, schema) if argument == "type" else _without_required(values, schema)
        )
        if invalid is None:
            return None
        return scene._with_last_call(arguments=json.dumps(invalid))


def _unquoted(arguments: str) -> str:
    return arguments.replace('"', "", 2) if '"' in arguments else "{,}"


def _with_wrong_type(values: dict[str, Json], schema: dict[str, Json]) -> dict[str, Json] | None:
    for name in reversed(values):
        allowed = _allowed_types(mapping(mapping(schema.get("properties")).get(name)))
        wrong = [value for kind, value in _WRONG_VALUES.items() if kind not in allowed]
        if allowed and wrong:
            return {**values, name: wrong[0]}
    return None


def _allowed_types(schema: dict[str, Json]) -> set[str]:
    """Return the types that a schema allows, or an empty set if it allows any or is not understood."""
    declared = schema.get("type")
    if isinstance(declared, str):
        return {declared}
    if isinstance(declared, list):
        return set(map(str, declared))
    options = schema.get("anyOf")
    if not isinstance(options, list):
        return set()
    by_option = [_allowed_types(mapping(option)) for option in options]
    return set().union(*by_option) if all(by_option) else set()


def _without_required(values: dict[str, Json], schema: dict[str, Json]) -> dict[str, Json] | None:
    required = schema.get("required")
    present = [name for name in values if isinstance(required, list) and name in required]
    if not present:
        return None
    return {name: value for name, value in values.items() if name != present[-1]}
