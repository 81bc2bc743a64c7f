"""Read the request and the result of each step, in a form that is the same for every provider and tool."""

import base64
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from re import Pattern

from harness.core.conversation import Called, Said
from harness.core.conversation import Entry as Turn
from harness.core.exchange import Ending, FunctionReply, Json, Reply
from harness.core.journal import Entry
from harness.core.plain import plain
from harness.core.usage import Reading
from harness.dialects.values import parse
from harness.engine.matching.keys import Document, Extracted, KeyBuilder
from harness.engine.matching.volatile import Rules
from harness.engine.model_calls import conversation_of
from harness.engine.tool_registry import ToolRegistry

Message = dict[str, Json]
"""A `role` and its `content`. Tool calls (role `call`) and their results (`result`) also have an `id`."""

# Each turn of a conversation, with its message and that message's id.
_History = list[tuple[Turn, Message, int]]


@dataclass(frozen=True)
class Step:
    """One call of a run.

    Equivalent values get the same id, so comparing steps is cheap. Ids can only be compared between steps
    that were read by the same `StepReader`.
    """

    entry: Entry
    document: Document
    """The parts of the request that are matched. For a model call, the body leaves out the messages."""
    messages: list[Message]
    message_ids: list[int]
    result: dict[str, Json]
    target_id: int
    request_id: int
    new_content_id: int
    """The id of the request without the messages that earlier steps sent."""
    reply_id: int


class StepReader:
    """Turns journal entries into steps, and assigns ids that are shared by all the runs that it reads."""

    def __init__(
        self, volatile: Sequence[str | Pattern[str]] = (), tools: ToolRegistry | None = None
    ) -> None:
        self.rules = Rules(volatile)
        self.tools = tools or ToolRegistry()
        self._ids: dict[object, int] = {}
        self._messages: dict[str, Message] = {}

    def steps(self, entries: Sequence[Entry], key_builder: KeyBuilder | None = None) -> list[Step]:
        """Return a step for each entry of one run."""
        key_builder = key_builder or KeyBuilder(self.rules, self.tools)
        steps: list[Step] = []
        previous: _History = []
        sent: Counter[int] = Counter()
        for entry in entries:
            document = key_builder.document(entry.kind, entry.request)
            request_id = new_content_id = self._intern(key_builder.key_of(entry.kind, document).digest)
            history: _History = []
            if entry.kind == "model":
                conversation = conversation_of(entry.kind, entry.request)
                if conversation.entries:
                    document = document._replace(body=conversation.settings)
                    previous = history = self._history(conversation.entries, previous, key_builder)
                    new_messages = _find_new([message_id for _, _, message_id in history], sent)
                    new_content_id = self._intern(tuple(history[position][2] for position in new_messages))
            result = delivered_result(entry)
            steps.append(
                Step(
                    entry=entry,
                    document=document,
                    messages=[message for _, message, _ in history],
                    message_ids=[message_id for _, _, message_id in history],
                    result=result,
                    target_id=self._value_id(
                        "model" if entry.kind == "model" else document.route, key_builder
                    ),
                    request_id=request_id,
                    new_content_id=new_content_id,
                    reply_id=self._value_id(result, key_builder),
                )
            )
        return steps

    def message_id(self, message: Message, key_builder: KeyBuilder) -> int:
        """Return the id of a message."""
        return self._value_id(comparable(message), key_builder)

    def _value_id(self, value: Json, key_builder: KeyBuilder) -> int:
        return self._intern(json.dumps(key_builder.normalise(value, None, Extracted(False))))

    def _intern(self, key: object) -> int:
        return self._ids.setdefault(key, len(self._ids))

    def _history(self, turns: Sequence[Turn], previous: _History, key_builder: KeyBuilder) -> _History:
        """Convert a conversation. Equal messages share one object, so resent history takes no more memory."""
        history = []
        for position, turn in enumerate(turns):
            if position < len(previous) and previous[position][0] == turn:
                history.append(previous[position])
            else:
                message = to_message(turn)
                message = self._messages.setdefault(json.dumps(message), message)
                history.append((turn, message, self.message_id(message, key_builder)))
        return history


def _find_new(message_ids: list[int], sent: Counter[int]) -> list[int]:
    """Return the positions of the messages that are not in `sent`, and add them to it.

    A further copy of a message that was sent before counts as new.
    """
    extra = Counter(message_ids) - sent
    sent.update(extra)
    positions = []
    for position in reversed(range(len(message_ids))):
        if extra.get(message_ids[position]):
            extra[message_ids[position]] -= 1
            positions.append(position)
    return positions[::-1]


def to_message(turn: Turn) -> Message:
    """Convert one turn of a conversation to a JSON message."""
    if isinstance(turn, Said):
        return {"role": turn.role, "content": turn.content}
    if isinstance(turn, Called):
        return {"role": "call", "id": turn.id, "name": turn.name, "content": turn.arguments}
    message: Message = {"role": "result", "id": turn.id, "content": turn.content}
    if turn.is_error:
        message["error"] = True
    return message


def comparable(message: Message) -> Message:
    """Return a message without its tool call id, which differs in every run."""
    role = "assistant" if message["role"] == "model" else message["role"]  # As Gemini calls it.
    return {**message, "role": role, "id": None}


def delivered_result(entry: Entry) -> dict[str, Json]:
    """Return the result that the agent received, after any fault was applied to it."""
    if entry.struck and entry.spoiled:
        return to_result(entry.struck.reply, entry.struck.ending, entry.struck.reading)
    if entry.struck and entry.disrupted:
        return {"ending": "stalled"}
    return to_result(entry.reply, entry.ending, entry.reading)


def to_result(reply: Reply | None, ending: Ending | None, reading: Reading | None) -> dict[str, Json]:
    """Convert a reply to a JSON object that has only the fields that apply to it."""
    result: dict[str, Json] = {}
    if ending != "complete":
        result["ending"] = ending or "no answer"
    if reply is None:
        return result
    if isinstance(reply, FunctionReply):
        if reply.items is not None:
            result["items"] = plain(list(reply.items))
        if reply.error:
            return {**result, "raised": f"{reply.error.type.rpartition(':')[2]}: {reply.error.message}"}
        return {**result, "value": plain(reply.value)}
    result["status"] = reply.status
    if reading is None or not (reading.text or reading.tool_calls or reading.finish):
        return {**result, "body": _decode_body(reply.body)}
    calls = [
        {"name": call.name, "arguments": parse(call.arguments, otherwise=call.arguments)}
        for call in reading.tool_calls
    ]
    fields = {"text": reading.text, "calls": calls, "finish": reading.finish, "error": reading.error}
    return result | {name: value for name, value in fields.items() if value}


def _decode_body(data: bytes) -> Json:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data).decode()}
    if text.startswith(("{", "[")):
        return parse(text, otherwise=text)
    return text
