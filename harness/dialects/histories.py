"""The parts of reading a request's history that are the same in every dialect."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from harness.core.conversation import Called, Conversation, Entry, Returned, Said
from harness.core.exchange import HttpRequest, Json
from harness.dialects.values import mapping, string


def pieces(content: Json) -> list[Json]:
    """A message's content as a list: text as a str, and any other block as it is, less its cache mark."""
    blocks = content if isinstance(content, list) else [content]
    return [piece for piece in map(_piece, blocks) if piece not in (None, "")]


def result_content(content: Json) -> Json:
    if isinstance(content, dict):
        return content
    parts = pieces(content)
    # A line break, so that the end of one block and the start of the next do not read as one word.
    return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts


def settings(body: Json, history: str = "messages") -> Json:
    return (
        {name: value for name, value in body.items() if name != history} if isinstance(body, dict) else body
    )


def lone_prompt(request: HttpRequest, field: str) -> Conversation:
    """For a format that takes a prompt, and has neither a history nor tools."""
    return Conversation(settings(request.body, field), {}, (Said("user", mapping(request.body).get(field)),))


def _piece(block: Json) -> Json:
    if mapping(block).get("type") in ("text", "input_text", "output_text"):
        return string(block.get("text"))
    if "cache_control" in mapping(block):
        return {name: value for name, value in block.items() if name != "cache_control"}
    return block


class _Waiting(NamedTuple):
    position: int
    id: str
    name: str


class Pairing:
    """Matches results to calls, one for one, so that empty and repeated ids pair up too."""

    def __init__(self, place: str, history: str = "messages") -> None:
        self.history = history
        self.place = place
        """Where the provider wants a call's result, in words."""
        self.waiting: list[_Waiting] = []
        self.errors: list[str] = []

    def called(self, position: int, calls: Iterable[tuple[str, str]]) -> None:
        self.waiting += [_Waiting(position, call_id, name) for call_id, name in calls]

    def returned(self, position: int, call_id: str) -> None:
        call = next((call for call in self.waiting if call.id == call_id), None)
        if call is not None:
            self.waiting.remove(call)
        else:
            self.errors.append(
                f"{self.history}[{position}] holds a result for {call_id!r}, but no such tool call is "
                f"waiting for one there. Drop it, or put it {self.place}."
            )

    def close(self) -> None:
        """The place for results has ended."""
        self.errors += [
            f"{self.history}[{call.position}] calls {call.name} (id {call.id!r}), but no result for it "
            f"follows. Put one {self.place}, even if the tool failed."
            for call in self.waiting
        ]
        self.waiting = []


class Message(NamedTuple):
    role: str
    entries: list[Entry]


def errors_by_turn(
    messages: list[Message], place: str, history: str = "messages", *, first: bool = True
) -> list[str]:
    """For formats that want results in the user's next turn, and if `first`, before all else in it."""
    pairing = Pairing(place, history)
    previous_role = None
    for position, (role, entries) in enumerate(messages):
        # The provider joins neighbouring messages of one role into a single turn.
        if role == "assistant" and previous_role != role:
            pairing.close()
        previous_role = role
        for entry in entries:
            if isinstance(entry, Called):
                pairing.called(position, [(entry.id, entry.name)])
            elif isinstance(entry, Returned):
                if role != "user":
                    pairing.close()
                pairing.returned(position, entry.id)
            elif first and role != "assistant":
                pairing.close()
    pairing.close()
    return pairing.errors


def paired(messages: list[tuple[str, list[tuple[Entry, str]]]]) -> list[Message]:
    """For formats in which ids are optional. Beside each result is the tool's name, if the agent gave it.

    A call with no id goes by its name, and a result takes the id of the first call that it can answer.
    """
    found: list[Message] = []
    waiting: list[Called] = []
    for role, named in messages:
        if role == "assistant" and found and found[-1].role != role:
            waiting = []
        found.append(Message(role, []))
        for entry, name in named:
            if isinstance(entry, Called):
                waiting.append(entry := replace(entry, id=entry.id or entry.name))
            elif isinstance(entry, Returned):
                fitting = [call for call in waiting if call.id == entry.id] or [
                    call
                    for call in waiting
                    if name in ("", call.name) and (not entry.id or call.id == call.name)
                ]
                if fitting:
                    waiting.remove(fitting[0])
                entry = replace(entry, id=fitting[0].id if fitting else entry.id or name)
            found[-1].entries.append(entry)
    return found
