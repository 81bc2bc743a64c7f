"""What a fault's run and a fork alike do with a tool call that no cassette answers."""

from collections.abc import Callable, Sequence

from harness.core.effects import standing
from harness.core.events import Change
from harness.core.exchange import Exchange, FunctionReply, Reply
from harness.core.journal import Entry, Journal
from harness.core.mcp import McpRequest, made_up
from harness.dialects.replies import json_reply
from harness.engine.sources import Found
from harness.engine.tool_registry import Toolbox

Answerer = Callable[[Entry, Sequence[Entry]], Reply | None]
"""The `answers` option: from a call and the effects that stand, to its reply."""


def would_change(entry: Entry, toolbox: Toolbox) -> Change | None:
    """What really running it would do. In a declared read a POST is reading, but a declared effect is not."""
    change = toolbox.change(entry.kind, entry.request)
    return change if change and (entry.call.change or change.declared) else None


def users_answer(entry: Entry, answers: Answerer | None, journal: Journal) -> Found | None:
    reply = answers(entry, standing(journal.effects)) if answers else None
    return None if reply is None else _standing_in(entry, reply)


def handed_over(entry: Entry) -> Found:
    """An escalation succeeds, and has nothing to say."""
    if isinstance(entry.request, McpRequest):
        return _standing_in(entry, made_up(entry.request, ""))
    return _standing_in(entry, FunctionReply() if entry.kind == "function" else json_reply(200, {}))


def _standing_in(entry: Entry, reply: Reply) -> Found:
    return Found(Exchange(-1, entry.kind, entry.request, reply), "stand-in")
