"""Reads a run from a plain list of messages, or from rows that each hold one message.

Each assistant message is a reply, and the messages before it are taken as its request.
"""

from dataclasses import dataclass, replace

from harness.core.conversation import Entry, Said
from harness.core.exchange import Json
from harness.core.text import clip
from harness.core.trace import SYSTEM_PROMPT, ModelCall, TracedReply, TracedRequest
from harness.dialects.traced.messages import first, is_message, read_messages, role_of
from harness.dialects.traced.requests import SYSTEM_FIELDS, read_history, read_tools
from harness.dialects.values import mapping, mappings, string
from harness.store.importers.base import UnusableTrace
from harness.store.importers.replies import read_reply, read_usage
from harness.store.importers.spans import decoded

CONVERSATION_FIELDS = (
    *("trace_id", "conversation_id", "session_id", "thread_id", "run_id", "chat_id"),
    *("traceId", "conversationId", "sessionId", "threadId"),
    *("trace", "conversation", "session", "thread", "run"),
)
_MESSAGE_LISTS = ("messages", "traj", "trajectory", "conversation", "history", "transcript")
_MESSAGE_COLUMNS = ("message", "message_data", "data", "payload", "body")
_REPLY_ITEMS = ("reasoning", "function_call", "custom_tool_call")  # In the Responses API these have no role.
_ROLES = ("", "system", "developer", "user", "assistant", "tool")
_LONGEST_METADATA = 1000


@dataclass(frozen=True, slots=True)
class Run:
    """One run: `messages`, and any other fields that were stored with them."""

    fields: dict[str, Json]

    @property
    def id(self) -> str:
        """The run's own id, or "" if it has none."""
        fields = plain_fields(self.fields)
        if (own := first(fields, "id", *CONVERSATION_FIELDS)) is not None:
            return str(own)
        named = (("task", first(fields, "task_id", "instance_id")), ("trial", fields.get("trial")))
        return "-".join(f"{name}-{value}" for name, value in named if value is not None)


@dataclass(frozen=True, slots=True)
class MessageRow:
    """One message of a conversation."""

    conversation: str
    """The id of the conversation, or "" if the row names none."""
    message: dict[str, Json]


def as_run(record: dict[str, Json]) -> Run | None:
    """Return the run in a record that has a list of messages."""
    for name in _MESSAGE_LISTS:
        if isinstance(messages := decoded(record.get(name)), list) and (
            not messages or is_message(messages[0])
        ):
            return Run({key: value for key, value in record.items() if key != name} | {"messages": messages})
    return None


def as_message_row(record: dict[str, Json]) -> MessageRow | None:
    """Return the message in a record, which is either in its columns or whole in one of them."""
    conversation = first(plain_fields(record), *CONVERSATION_FIELDS)
    whole = next(filter(is_message, (decoded(record.get(name)) for name in _MESSAGE_COLUMNS)), None)
    if whole is None and not is_message(record):
        return None
    message = whole or record
    blocks = decoded(message.get("content"))
    if whole is None and conversation is not None and role_of(record) != "tool" and _are_blocks(blocks):
        message = record | {"content": blocks}  # A text column holds content blocks as JSON.
    return MessageRow("" if conversation is None else str(conversation), message)


def _are_blocks(content: Json) -> bool:
    kinds = ("text", "tool_use", "tool_result", "thinking", "image", "image_url", "input_text", "output_text")
    return bool(mappings(content)) and all(mapping(block).get("type") in kinds for block in content)


def plain_fields(fields: dict[str, Json]) -> dict[str, Json]:
    """Return the fields that are numbers, booleans or short text."""
    return {
        name: value
        for name, value in fields.items()
        if isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_METADATA)
    }


def read_calls(run: Run) -> tuple[list[ModelCall], tuple[Entry, ...]]:
    """Return a run's model calls, and its whole history."""
    fields = run.fields
    history = list(read_history(first(fields, *SYSTEM_FIELDS, "system_prompt"), None))
    tools = read_tools(decoded(fields.get("tools"))) or None
    calls = []
    for is_reply, messages in _turns(fields["messages"]):
        if is_reply:
            has_system = any(
                isinstance(entry, Said) and entry.role in ("system", "developer") for entry in history
            )
            request = TracedRequest(
                tuple(history),
                string(fields.get("model")) or None,
                tools,
                unknown=() if has_system else (SYSTEM_PROMPT,),
            )
            calls.append(ModelCall(request, _reply(messages)))
        history += read_messages(messages).entries
    if not calls:
        raise UnusableTrace(
            "It has no assistant message, so there is no reply to replay. Store the replies too."
        )
    return calls, tuple(history)


def _reply(messages: list[Json]) -> TracedReply:
    reply = read_reply(messages) or TracedReply()
    if reply.usage.input_tokens is None:  # A row may have its counts in columns.
        columns = {name: value for name, value in messages[0].items() if name.endswith("_tokens")}
        reply = replace(reply, usage=replace(read_usage(columns), model=reply.usage.model))
    return replace(reply, id=None)  # A stored message's id is usually the application's own.


def _turns(messages: list[Json]) -> list[tuple[bool, list[Json]]]:
    """Split messages into replies and the rest. In the Responses API one reply is several items."""
    turns: list[tuple[bool, list[Json]]] = []
    for position, message in enumerate(messages):
        if not is_message(message):
            raise UnusableTrace(f"Item {position} of its messages has no role. Give every message one.")
        if role_of(message) not in _ROLES:
            raise UnusableTrace(
                f"Item {position} of its messages has the role {clip(role_of(message), 40)!r}. "
                "Rename it to system, developer, user, assistant or tool."
            )
        is_item = message.get("type") in _REPLY_ITEMS
        is_reply = is_item or role_of(message) == "assistant"
        if is_reply and turns and turns[-1][0] and (is_item or turns[-1][1][-1].get("type") in _REPLY_ITEMS):
            turns[-1][1].append(message)
        else:
            turns.append((is_reply, [message]))
    return turns
