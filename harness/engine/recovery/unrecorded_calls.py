"""Answers tool calls that no cassette holds. Fault scenarios and forks both use these functions."""

from collections.abc import Callable, Sequence

from harness.core.effects import standing_effects
from harness.core.events import Change
from harness.core.exchange import Exchange, FunctionReply, Reply
from harness.core.journal import Entry, Journal
from harness.core.mcp import McpRequest, reply_from_value
from harness.dialects.replies import json_reply
from harness.engine.sources import Found
from harness.engine.tool_registry import ToolRegistry

Answerer = Callable[[Entry, Sequence[Entry]], Reply | None]
"""The `answers` option. It takes a call and the effects that are in force, and returns a reply or None."""


def would_change(entry: Entry, tool_registry: ToolRegistry) -> Change | None:
    """Return the effect that really running this call would have, or None if it only reads.

    Inside a declared read, an undeclared POST counts as part of the read. A declared effect does not, and
    neither does a command that changed nothing while it was recorded, since it might now.
    """
    change = tool_registry.declared_change(entry.kind, entry.request)
    is_effect = change and (entry.call.change or change.declared or tool_registry.only_read(entry.request))
    return change if is_effect else None


def user_answer(entry: Entry, answers: Answerer | None, journal: Journal) -> Found | None:
    """Return the answer that the user's `answers` option gives to a call, or None."""
    reply = answers(entry, standing_effects(journal.effects)) if answers else None
    return None if reply is None else _stand_in_answer(entry, reply)


def escalation_answer(entry: Entry) -> Found:
    """Return an empty, successful reply to a call that hands the task over to a person."""
    if isinstance(entry.request, McpRequest):
        return _stand_in_answer(entry, reply_from_value(entry.request, ""))
    if entry.kind == "function":
        return _stand_in_answer(entry, FunctionReply())
    return _stand_in_answer(entry, json_reply(200, {}))


def _stand_in_answer(entry: Entry, reply: Reply) -> Found:
    return Found(Exchange(-1, entry.kind, entry.request, reply), "stand-in")
