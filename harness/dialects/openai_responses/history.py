"""Reads the conversation in a Responses request. The provider may hold the start of it."""

from collections.abc import Iterator

from harness.core.conversation import Called, Conversation, Entry, Returned, Said
from harness.core.exchange import Json
from harness.dialects.histories import Pairing, pieces, result_content, settings
from harness.dialects.openai_responses.reading import CALLS, tool_call
from harness.dialects.values import mapping, mappings, parse, string

_RESULTS = tuple(f"{call}_output" for call in CALLS)
# The agent runs these too, but they have no name and no arguments of the usual kind.
_ACTIONS = ("computer_call", "shell_call", "apply_patch_call")


def conversation(body: Json) -> Conversation:
    schemas = {name: mapping(tool.get("parameters")) for name, tool in tools(body).items()}
    entries = tuple(entry for item in _items(body) for entry in _entries(item))
    return Conversation(settings(body, "input"), schemas, entries)


def tools(body: Json) -> dict[str, dict[str, Json]]:
    """The agent's tools by name, each with its `namespace` if it is in one."""
    found = []
    for tool in mappings(mapping(body).get("tools")):
        if tool.get("type") == "namespace":
            found += [inner | {"namespace": tool.get("name")} for inner in mappings(tool.get("tools"))]
        else:
            found.append(tool)
    return {name: tool for tool in found if (name := string(tool.get("name")))}


def errors(body: Json) -> list[str]:
    asked, items = mapping(body), _items(body)
    held_elsewhere = bool(asked.get("previous_response_id") or asked.get("conversation")) or any(
        item.get("type") == "item_reference" or set(item) == {"id"} for item in items
    )
    pairing = Pairing("after the call in the input", "input")
    seen = set()
    for position, item in enumerate(items):
        kind, call_id = string(item.get("type")), string(item.get("call_id"))
        if kind in CALLS + _ACTIONS:
            pairing.called(position, [(call_id, string(item.get("name")) or kind)])
        elif kind.removesuffix("_output") not in CALLS + _ACTIONS:
            continue
        elif call_id in seen or not held_elsewhere:
            pairing.returned(position, call_id)
        seen.add(call_id)
    pairing.close()
    return pairing.errors


def _items(body: Json) -> list[dict[str, Json]]:
    given = mapping(body).get("input")
    return [{"role": "user", "content": given}] if isinstance(given, str) else mappings(given)


def _entries(item: dict[str, Json]) -> Iterator[Entry]:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if kind in CALLS:
        call = tool_call(item)
        yield Called(call.id, call.name, parse(call.arguments, otherwise=call.arguments))
    elif kind in _RESULTS:
        yield Returned(string(item.get("call_id")), result_content(item.get("output")))
    elif kind == "message":
        yield from (Said(string(item.get("role")), piece) for piece in pieces(item.get("content")))
    else:
        yield Said("user" if string(kind).endswith(("_output", "_response")) else "assistant", item)
