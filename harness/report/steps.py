"""What each step of a run asked and got, in terms that are the same for every provider and tool."""

import base64
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from re import Pattern

from harness.core.conversation import Called, Said
from harness.core.conversation import Entry as Piece
from harness.core.exchange import Ending, FunctionReply, Json, Reply
from harness.core.journal import Entry
from harness.core.plain import plain
from harness.core.usage import Reading
from harness.dialects.values import parse
from harness.engine.matching.keys import Document, Keyer, Shape
from harness.engine.matching.volatile import Rules
from harness.engine.readings import conversation_of
from harness.engine.toolbox import Toolbox

Message = dict[str, Json]
"""`role` and `content`. A tool call has the role `call`, and its result `result`; both have an `id`."""


@dataclass(frozen=True)
class Step:
    """The numbers stand for meanings. They can be compared among the steps of one `Reader`."""

    entry: Entry
    asked: Document
    """What is matched of the request. For a model call, its body is less the history."""
    messages: list[Message]
    marks: list[int]
    """The meaning of each message."""
    fresh: list[int]
    """The places of the messages that no earlier step of the run sent."""
    result: dict[str, Json]
    target: int
    request: int
    news: int
    """The request, less the history that was sent before."""
    reply: int


class Reader:
    def __init__(self, volatile: Sequence[str | Pattern[str]] = (), toolbox: Toolbox | None = None) -> None:
        self.rules = Rules(volatile)
        self.toolbox = toolbox or Toolbox()
        self._numbers: dict[object, int] = {}
        self._messages: dict[str, Message] = {}

    def steps(self, entries: Sequence[Entry], keyer: Keyer | None = None) -> list[Step]:
        keyer = keyer or Keyer(self.rules, self.toolbox)
        steps: list[Step] = []
        last: list[tuple[Piece, Message, int]] = []
        sent: Counter[int] = Counter()
        for entry in entries:
            asked = keyer.document(entry.kind, entry.request)
            request = news = self._number(keyer.key_of(entry.kind, asked).digest)
            history: list[tuple[Piece, Message, int]] = []
            fresh: list[int] = []
            if entry.kind == "model":
                conversation = conversation_of(entry.kind, entry.request)
                if conversation.entries:
                    asked = asked._replace(body=conversation.settings)
                    last = history = self._history(conversation.entries, last, keyer)
                    fresh = _unsent([mark for _, _, mark in history], sent)
                    news = self._number(tuple(history[place][2] for place in fresh))
            result = received(entry)
            steps.append(
                Step(
                    entry,
                    asked,
                    [message for _, message, _ in history],
                    [mark for _, _, mark in history],
                    fresh,
                    result,
                    self.meaning("model" if entry.kind == "model" else asked.route, keyer),
                    request,
                    news,
                    self.meaning(result, keyer),
                )
            )
        return steps

    def meaning(self, value: Json, keyer: Keyer) -> int:
        return self._number(json.dumps(keyer.shape(value, None, Shape(False))))

    def mark(self, message: Message, keyer: Keyer) -> int:
        """Tool-call ids differ in every run, and Gemini calls the assistant `model`."""
        role = "assistant" if message["role"] == "model" else message["role"]
        return self.meaning({**message, "role": role, "id": None}, keyer)

    def _number(self, key: object) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _history(
        self, pieces: Sequence[Piece], last: list[tuple[Piece, Message, int]], keyer: Keyer
    ) -> list[tuple[Piece, Message, int]]:
        """Equal messages are one object, so a history that is sent again takes no more room."""
        history = []
        for place, piece in enumerate(pieces):
            if place < len(last) and last[place][0] == piece:
                history.append(last[place])
            else:
                message = message_of(piece)
                message = self._messages.setdefault(json.dumps(message), message)
                history.append((piece, message, self.mark(message, keyer)))
        return history


def _unsent(marks: list[int], sent: Counter[int]) -> list[int]:
    """The same words said once more are a new message."""
    extra = Counter(marks) - sent
    sent.update(extra)
    places = []
    for place in reversed(range(len(marks))):
        if extra.get(marks[place]):
            extra[marks[place]] -= 1
            places.append(place)
    return places[::-1]


def message_of(piece: Piece) -> Message:
    if isinstance(piece, Said):
        return {"role": piece.role, "content": piece.content}
    if isinstance(piece, Called):
        return {"role": "call", "id": piece.id, "name": piece.name, "content": piece.arguments}
    failed = {"error": True} if piece.is_error else {}
    return {"role": "result", "id": piece.id, "content": piece.content, **failed}


def received(entry: Entry) -> dict[str, Json]:
    """What the agent got, faults included."""
    if entry.struck and entry.spoiled:
        return result_of(entry.struck.reply, entry.struck.ending, entry.struck.reading)
    if entry.struck and entry.disrupted:
        return {"ending": "stalled"}
    return result_of(entry.reply, entry.ending, entry.reading)


def result_of(reply: Reply | None, ending: Ending | None, reading: Reading | None) -> dict[str, Json]:
    result: dict[str, Json] = {} if ending == "complete" else {"ending": ending or "no answer"}
    if reply is None:
        return result
    if isinstance(reply, FunctionReply):
        result |= {} if reply.items is None else {"items": plain(list(reply.items))}
        if reply.error:
            return {**result, "raised": f"{reply.error.type.rpartition(':')[2]}: {reply.error.message}"}
        return {**result, "value": plain(reply.value)}
    result["status"] = reply.status
    if reading is None or not (reading.text or reading.tool_calls or reading.finish):
        return {**result, "body": _body(reply.body)}
    calls = [
        {"name": call.name, "arguments": parse(call.arguments, otherwise=call.arguments)}
        for call in reading.tool_calls
    ]
    said = {"text": reading.text, "calls": calls, "finish": reading.finish, "error": reading.error}
    return result | {name: value for name, value in said.items() if value}


def _body(data: bytes) -> Json:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data).decode()}
    return parse(text, otherwise=text) if text.startswith(("{", "[")) else text
