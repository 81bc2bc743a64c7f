"""Works out what the checks need to know about the clean run's tool calls, for the `Baseline` event."""

from collections.abc import Sequence

from harness.core.events import CleanResult
from harness.core.exchange import Exchange, HttpReply, Json, Reply
from harness.core.journal import Journal
from harness.core.mcp import PREFIX, TOOL_CALL, McpReply, McpRequest
from harness.core.plain import plain
from harness.dialects.hosted_calls import hosted_calls
from harness.dialects.values import mapping, mappings, parse, string
from harness.engine.tool_registry import ToolRegistry

_MAX_TEXT = 40


def withheld_results(trunk: Sequence[Exchange], journal: Journal) -> tuple[CleanResult, ...]:
    """Return the recorded result of each tool call that a fault disrupted."""
    disrupted = {entry.recorded for entry in journal.entries if entry.disrupted and entry.kind != "model"}
    return tuple(
        CleanResult(exchange.index, _outline(_result(exchange.reply)))
        for exchange in (trunk if disrupted else ())
        if exchange.index in disrupted
    )


def hosted_reads(tool_registry: ToolRegistry, journal: Journal) -> tuple[str, ...]:
    """Return the hosted tools that the run called and that `reads` lists."""
    names = {call.name for entry in journal.model_calls for call in hosted_calls(entry.reply)}
    requests = (McpRequest(PREFIX + name, {}, "", TOOL_CALL) for name in sorted(names))
    return tuple(request.tool for request in requests if tool_registry.change("mcp", request) is None)


def _result(reply: Reply | None) -> Json:
    if isinstance(reply, HttpReply):
        text = reply.body.decode(errors="replace")
    elif isinstance(reply, McpReply):
        text = "".join(string(block.get("text")) for block in mappings(mapping(reply.value).get("content")))
    elif reply is not None and isinstance(reply.value, str):
        text = reply.value
    else:
        return reply and plain(reply.value)
    return parse(text, otherwise=text)


def _outline(value: Json, *, is_field: bool = False) -> Json:
    if isinstance(value, dict) and not is_field:
        return {name: _outline(field, is_field=True) for name, field in value.items()}
    if isinstance(value, list) and [type(item) is bool for item in value] == [True, False]:
        return value[0]  # A verdict and its reason.
    if isinstance(value, dict | list):
        return type(value)()
    return value[:_MAX_TEXT] if isinstance(value, str) else value
