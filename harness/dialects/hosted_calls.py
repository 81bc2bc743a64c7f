"""Finds the MCP tools that a provider called by itself while it produced a reply.

No tap sees these calls, but they change things as any tool's call does. OpenAI's Responses format lists them
as `mcp_call` items, and Anthropic's as `mcp_tool_use` blocks.
"""

from collections import defaultdict
from typing import NamedTuple

from harness.core.exchange import HttpReply, Json, Reply
from harness.dialects import sse
from harness.dialects.values import mapping, mappings, parse, string


class HostedCall(NamedTuple):
    """A call that the provider made to an MCP server."""

    name: str
    arguments: Json
    failed: bool


def hosted_calls(reply: Reply | None) -> list[HostedCall]:
    """Return the hosted calls that a model's reply reports, whether it is plain or streamed."""
    items = _items(reply)
    failed = {item.get("tool_use_id") for item in items if item.get("is_error") is True}
    calls = []
    for item in items:
        name = string(item.get("name"))
        if item.get("type") == "mcp_call":
            has_failed = bool(item.get("error")) or item.get("status") == "failed"
            calls.append(HostedCall(name, parse(string(item.get("arguments"))), has_failed))
        elif item.get("type") == "mcp_tool_use":
            calls.append(HostedCall(name, item.get("input"), item.get("id") in failed))
    return calls


def listed_tools(reply: Reply | None) -> dict[str, bool]:
    """Return the hosted tools that a reply lists, each with whether its server marks it as read-only."""
    return {
        string(tool.get("name")): mapping(tool.get("annotations")).get("readOnlyHint") is True
        for item in _items(reply)
        if item.get("type") == "mcp_list_tools"
        for tool in mappings(item.get("tools"))
    }


def hosted_names(reply: Reply | None) -> set[str]:
    """Return the names of the hosted tools that a reply lists or calls."""
    return {*listed_tools(reply), *(call.name for call in hosted_calls(reply))}


def _items(reply: Reply | None) -> list[dict[str, Json]]:
    """Return the output items or content blocks of a reply that mentions MCP."""
    if not isinstance(reply, HttpReply) or b'"mcp_' not in (body := reply.body):
        return []
    if document := mapping(parse(body)):
        return mappings(document.get("output") or document.get("content"))
    items = []
    inputs: dict[int, str] = defaultdict(str)
    for event in (mapping(parse(frame.data)) for frame in sse.events(body)):
        if event.get("type") in ("response.output_item.done", "content_block_start"):
            items.append(mapping(event.get("item") or event.get("content_block")))
        elif piece := string(mapping(event.get("delta")).get("partial_json")):
            inputs[len(items) - 1] += piece
    return [
        {**item, "input": parse(inputs[position])} if position in inputs else item
        for position, item in enumerate(items)
    ]
