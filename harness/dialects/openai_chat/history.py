"""Reads the conversation in an OpenAI Chat Completions request."""

from collections.abc import Iterator

from harness.core.conversation import Called, Conversation, Entry, Returned, Said
from harness.core.exchange import HttpRequest, Json
from harness.dialects.histories import Pairing, pieces, result_content, settings
from harness.dialects.openai_chat.reading import call_parts, calls_in
from harness.dialects.values import mapping, mappings, parse, string

_HANDLED_SEPARATELY = ("role", "content", "tool_calls", "function_call", "cache_control")


def conversation(request: HttpRequest) -> Conversation:
    """Return the request's settings, tools and history."""
    body = mapping(request.body)
    functions = [mapping(tool.get("function") or tool.get("custom")) for tool in mappings(body.get("tools"))]
    tools = {
        name: mapping(function.get("parameters"))
        for function in functions + mappings(body.get("functions"))
        if (name := string(function.get("name")))
    }
    entries = tuple(entry for message in mappings(body.get("messages")) for entry in _entries(message))
    return Conversation(settings(request.body), tools, entries)


def errors(request: HttpRequest) -> list[str]:
    """Return a message for each tool call or result that is not paired as OpenAI requires."""
    pairing = Pairing("among the tool messages directly after the call's assistant message")
    for position, message in enumerate(mappings(mapping(request.body).get("messages"))):
        if message.get("role") == "tool":
            pairing.add_result(position, string(message.get("tool_call_id")))
        else:
            # The older function_call has no id, and the provider does not demand its result.
            pairing.close()
            pairing.add_calls(
                position, (call_parts(call)[:2] for call in mappings(message.get("tool_calls")))
            )
    pairing.close()
    return pairing.errors


def _entries(message: dict[str, Json]) -> Iterator[Entry]:
    role = string(message.get("role"))
    if role in ("tool", "function"):
        yield Returned(string(message.get("tool_call_id")), result_content(message.get("content")))
        return
    content = pieces(message.get("content"))
    # Refusals, audio and reasoning are in fields of their own, but count as content. `name` only labels the
    # content, so it is skipped when there is none.
    for field, value in sorted(message.items()):
        if value and field not in _HANDLED_SEPARATELY and (content or field != "name"):
            yield Said(role, {field: value})
    yield from (Said(role, piece) for piece in content)
    for call_id, name, arguments in map(call_parts, calls_in(message)):
        yield Called(call_id, name, parse(arguments, otherwise=arguments))
