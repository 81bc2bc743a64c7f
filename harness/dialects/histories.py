"""The parts of reading a request's history that are the same in every dialect."""

from collections.abc import Iterable
from typing import NamedTuple

from harness.core.exchange import Json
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


def settings(body: Json) -> Json:
    return (
        {name: value for name, value in body.items() if name != "messages"}
        if isinstance(body, dict)
        else body
    )


def _piece(block: Json) -> Json:
    if mapping(block).get("type") == "text":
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

    def __init__(self, place: str) -> None:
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
                f"messages[{position}] holds a result for {call_id!r}, but no such tool call is waiting "
                f"for one there. Drop it, or put it {self.place}."
            )

    def close(self) -> None:
        """The place for results has ended."""
        self.errors += [
            f"messages[{call.position}] calls {call.name} (id {call.id!r}), but no result for it follows. "
            f"Put one {self.place}, even if the tool failed."
            for call in self.waiting
        ]
        self.waiting = []
