"""Helpers that the dialects share for reading a request: its settings, its history and its tool results."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from harness.core.conversation import Called, Conversation, Entry, Returned, Said
from harness.core.exchange import HttpRequest, Json
from harness.dialects.values import mapping, string


def pieces(content: Json) -> list[Json]:
    """Return a message's content as a list. Text becomes a str, and other blocks lose their cache marker."""
    blocks = content if isinstance(content, list) else [content]
    return [piece for piece in map(_piece, blocks) if piece not in (None, "")]


def result_content(content: Json) -> Json:
    """Return the content of a tool result, as one string if it is all text."""
    if isinstance(content, dict):
        return content
    parts = pieces(content)
    # Join with a line break, so that the end of one block and the start of the next are not one word.
    return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts


def settings(body: Json, history: str = "messages") -> Json:
    """Return the request body without the field that holds its history."""
    if not isinstance(body, dict):
        return body
    return {name: value for name, value in body.items() if name != history}


def prompt_conversation(request: HttpRequest, field: str) -> Conversation:
    """Return the conversation for a format that takes a single prompt, with no history or tools."""
    return Conversation(settings(request.body, field), {}, (Said("user", mapping(request.body).get(field)),))


def _piece(block: Json) -> Json:
    if mapping(block).get("type") in ("text", "input_text", "output_text"):
        return string(block.get("text"))
    if "cache_control" in mapping(block):
        return {name: value for name, value in block.items() if name != "cache_control"}
    return block


class _PendingCall(NamedTuple):
    position: int
    id: str
    name: str


class Pairing:
    """Matches tool results to tool calls one to one, so that empty and repeated ids pair up too."""

    def __init__(self, place: str, history: str = "messages") -> None:
        self.history = history
        self.place = place
        """Where the provider expects a call's result, as a phrase for error messages."""
        self.waiting: list[_PendingCall] = []
        self.errors: list[str] = []

    def add_calls(self, position: int, calls: Iterable[tuple[str, str]]) -> None:
        """Record the calls, given as `(id, name)`, that the message at `position` makes."""
        self.waiting += [_PendingCall(position, call_id, name) for call_id, name in calls]

    def add_result(self, position: int, call_id: str) -> None:
        """Match a result to a waiting call, or record an error if there is none."""
        call = next((call for call in self.waiting if call.id == call_id), None)
        if call is not None:
            self.waiting.remove(call)
        else:
            self.errors.append(
                f"{self.history}[{position}] holds a result for {call_id!r}, but no such tool call is "
                f"waiting for one there. Drop it, or put it {self.place}."
            )

    def close(self) -> None:
        """Record an error for each call that is still waiting, because no more results are allowed here."""
        self.errors += [
            f"{self.history}[{call.position}] calls {call.name} (id {call.id!r}), but no result for it "
            f"follows. Put one {self.place}, even if the tool failed."
            for call in self.waiting
        ]
        self.waiting = []


class Message(NamedTuple):
    """One message of a history, as entries that are independent of the dialect."""

    role: str
    entries: list[Entry]


def errors_by_turn(
    messages: list[Message], place: str, history: str = "messages", *, in_one_message: bool = False
) -> list[str]:
    """Return the pairing errors for a format that expects tool results in the next user turn.

    With `in_one_message`, the results of a turn's calls must all be in one message. Without it they may be
    spread over neighbouring messages, but must come before anything else.
    """
    pairing = Pairing(place, history)
    previous_role = None
    for position, (role, entries) in enumerate(messages):
        # The provider joins neighbouring messages of one role into a single turn.
        if role == "assistant" and previous_role != role:
            pairing.close()
        previous_role = role
        for entry in entries:
            if isinstance(entry, Called):
                pairing.add_calls(position, [(entry.id, entry.name)])
            elif isinstance(entry, Returned):
                if role != "user":
                    pairing.close()
                pairing.add_result(position, entry.id)
            elif not in_one_message and role != "assistant":
                pairing.close()
        if in_one_message and any(isinstance(entry, Returned) for entry in entries):
            pairing.close()
    pairing.close()
    return pairing.errors


def pair_by_name(messages: list[tuple[str, list[tuple[Entry, str]]]]) -> list[Message]:
    """Fill in the ids of calls and results, for formats in which ids are optional.

    Each result comes with its tool's name, if the agent gave one. A call with no id uses its name as its
    id, and a result takes the id of the first waiting call that it can answer.
    """
    found: list[Message] = []
    waiting: list[Called] = []
    for role, named_entries in messages:
        if role == "assistant" and found and found[-1].role != role:
            waiting = []
        found.append(Message(role, []))
        for entry, name in named_entries:
            if isinstance(entry, Called):
                entry = replace(entry, id=entry.id or entry.name)
                waiting.append(entry)
            elif isinstance(entry, Returned):
                if call := _find_call(waiting, entry.id, name):
                    waiting.remove(call)
                    entry = replace(entry, id=call.id)
                else:
                    entry = replace(entry, id=entry.id or name)
            found[-1].entries.append(entry)
    return found


def _find_call(waiting: list[Called], result_id: str, name: str) -> Called | None:
    """Return the first call with the result's id, or else the first that matches by name."""
    for call in waiting:
        if call.id == result_id:
            return call
    for call in waiting:
        if name in ("", call.name) and (not result_id or call.id == call.name):
            return call
    return None


def forces_tool_call(settings: Json) -> bool:
    """Return whether a request's settings, in any dialect, require the model to call a tool."""
    request = mapping(settings)
    choice, config = request.get("tool_choice"), mapping(request.get("toolConfig"))
    kind = choice.get("mode", choice.get("type")) if isinstance(choice, dict) else choice
    return (
        kind not in (None, "auto", "none", "allowed_tools")
        or mapping(mapping(choice).get("allowed_tools")).get("mode") == "required"
        or bool({"any", "tool"} & mapping(config.get("toolChoice")).keys())
        or mapping(config.get("functionCallingConfig")).get("mode") == "ANY"
    )
