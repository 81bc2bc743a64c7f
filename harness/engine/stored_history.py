"""Sends a live model the history that the agent saw, where the provider would otherwise supply its own.

An OpenAI Responses request may name a previous response or a conversation instead of resending its history.
In a branch or a fork the provider does not hold what the agent saw. A fault's reply has an invented id, a
recorded response may have expired, and a recorded conversation already holds the recording's later turns. So
the turns that were not answered live in this run are written out in the request that goes to the provider.
The cassette keeps the agent's own request.

A recorded turn with hidden reasoning or hosted tool calls cannot be written out. It goes by its id for 29
days, since OpenAI keeps a response for 30, and so needs a key of the same project. Gemini's
`previous_interaction_id` goes out as it was recorded, and works for as long as Google keeps that interaction.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from harness.core.exchange import HttpReply, Json, Reply, WireRequest
from harness.core.journal import Entry, Journal
from harness.core.lazy import dataclass, lazy_regex
from harness.dialects.openai_responses.reading import final_response, is_client_call
from harness.dialects.values import mapping, mappings, parse, string, without
from harness.dialects.wire import json_body, with_json_body

_ROUTE = lazy_regex(r"/(?:responses(?:/compact|/(resp_[^/]+))?|conversations(?:/([^/]+)/items)?)/?$")
_BLOCK = 4096
_RETENTION = 29 * 24 * 3600
"""Seconds for which a stored response can be relied on. OpenAI keeps one for 30 days."""


@dataclass(frozen=True)
class _Turn:
    """A call that added to a stored history."""

    entry: Entry
    request: dict[str, Json]
    reply: dict[str, Json]
    """The response or the conversation, as the agent received it."""
    thread: str

    @property
    def is_live(self) -> bool:
        """Whether the provider has just given the agent this very reply."""
        return self.entry.evidence == "live" and not self.entry.spoiled

    def items(self) -> list[Json]:
        output = (_portable(item) for item in mappings(self.reply.get("output")))
        return [*_input(self.request), *filter(None, output)]


class StoredHistory:
    """Remembers a run's stored turns, and rewrites the live requests that continue them.

    `restore` turns a reply in the journal into the one that the agent received.
    """

    def __init__(self, journal: Journal, restore: Callable[[Reply], Reply]) -> None:
        self._journal = journal
        self._restore = restore
        # The journal's requests are redacted, and a placeholder must never go to the provider.
        self._sent: dict[int, tuple[int, WireRequest]] = {}
        """How many bytes each body shares with the one before it, and the request without those."""
        self._last_body = b""
        self._turns: dict[int, _Turn | None] = {}

    def prepare(self, index: int, wire: WireRequest, *, is_live: bool) -> WireRequest | None:
        """Note the request of a step. If it is live, return the request to send in its place, if any."""
        if not (route := _ROUTE.search(wire.url.partition("?")[0])):
            return None
        shared = _shared_bytes(self._last_body, wire.content)
        self._sent[index] = shared, replace(wire, content=wire.content[shared:])
        self._last_body = wire.content
        if not is_live or self._journal.entries[index].kind != "model" or route[1]:
            return None
        body = mapping(json_body(wire))
        if not (body.get("previous_response_id") or _thread(body) or b"item_reference" in wire.content):
            return None
        turns = list(self._finished_turns())
        if all(turn.is_live for turn in turns):
            return None
        rewritten = (
            self._without_thread(body, turns) if _thread(body) else self._from_held_response(body, turns)
        )
        rewritten = _with_references_resolved(rewritten, turns)
        return None if rewritten == body else with_json_body(wire, rewritten)

    def _without_thread(self, body: dict[str, Json], turns: list[_Turn]) -> dict[str, Json]:
        """Replace a conversation by its turns, which also keeps this run from adding to the recorded one."""
        own = [turn for turn in turns if turn.thread == _thread(body)]
        if all(turn.is_live for turn in own):
            return body
        history = [item for turn in own for item in turn.items()]
        return without(body, "conversation") | {"input": [*history, *_input(body)]}

    def _from_held_response(self, body: dict[str, Json], turns: list[_Turn]) -> dict[str, Json]:
        """Continue from the latest response that the provider holds, and write out the turns since then."""
        created = {string(turn.reply.get("id")): turn for turn in turns if turn.entry.kind == "model"}
        previous, history = string(body.get("previous_response_id")), list[Json]()
        while (turn := created.pop(previous, None)) and not self._is_held(turn):
            history = turn.items() + history
            previous = string(turn.request.get("previous_response_id"))
        if previous == string(body.get("previous_response_id")):
            return body
        rest = without(body, "previous_response_id") | {"input": [*history, *_input(body)]}
        return rest | {"previous_response_id": previous} if previous else rest

    def _is_held(self, turn: _Turn) -> bool:
        """Return whether to leave a turn to the provider.

        A recorded turn is left only if writing it out would lose something, such as its hidden reasoning.
        """
        if turn.is_live:
            return True
        output, created = mappings(turn.reply.get("output")), turn.reply.get("created_at")
        is_recent = isinstance(created, int | float) and (
            self._journal.started.started_at.timestamp() - created < _RETENTION
        )
        # A reply that is served a second time has new call ids, which the provider has never seen.
        times_served = sum(entry.recorded == turn.entry.recorded for entry in self._journal.entries)
        is_as_recorded = turn.entry.evidence == "recorded" and not turn.entry.spoiled and times_served == 1
        return is_recent and is_as_recorded and not all(map(_portable, output))

    def _finished_turns(self) -> Iterator[_Turn]:
        """Yield the turns that reached the agent. A background turn gets the reply that was fetched last."""
        turns: dict[object, _Turn] = {}
        latest: dict[str, int] = {}
        content = b""
        for index, (shared, wire) in self._sent.items():
            content = content[:shared] + wire.content
            entry = self._journal.entries[index]
            if index not in self._turns and entry.answer is not None:
                self._turns[index] = self._read_turn(entry, replace(wire, content=content))
            if (turn := self._turns.get(index)) is None:
                continue
            name = string(turn.reply.get("id"))
            if wire.method == "POST":
                turns[index], latest[name] = turn, index
            elif started := turns.get(latest.get(name)):
                turns[latest[name]] = _Turn(started.entry, started.request, turn.reply, started.thread)
        yield from turns.values()

    def _read_turn(self, entry: Entry, wire: WireRequest) -> _Turn | None:
        received = entry.received and self._restore(entry.received)
        if not isinstance(received, HttpReply) or received.status >= 400:
            return None
        body = mapping(json_body(wire))
        if entry.kind == "model":
            response = final_response(received)
            is_usable = response and response.get("status") != "failed"
            return _Turn(entry, body, response, _thread(body)) if is_usable else None
        route, reply = _ROUTE.search(wire.url.partition("?")[0]), mapping(parse(received.body))
        thread = (route and route[2]) or string(reply.get("id"))
        return _Turn(entry, {"input": body.get("items")}, reply, thread) if wire.method == "POST" else None


def _shared_bytes(old: bytes, new: bytes) -> int:
    """Return the length of a common prefix, in whole blocks. An agent may resend its history every time."""
    length, view = 0, memoryview(old)
    while length + _BLOCK <= len(old) and new.startswith(view[length : length + _BLOCK], length):
        length += _BLOCK
    return length


def _with_references_resolved(body: dict[str, Json], turns: list[_Turn]) -> dict[str, Json]:
    """Replace each reference to an item of a reply that was not live by the item itself."""
    items = {
        string(item.get("id")): portable
        for turn in turns
        if not turn.is_live
        for item in mappings(turn.reply.get("output"))
        if (portable := _portable(item))
    }
    if not isinstance(body.get("input"), list):
        return body
    resolved = [
        items.get(string(item.get("id")), item) if item.get("type") == "item_reference" else item
        for item in mappings(body["input"])
    ]
    return body | {"input": resolved}


def _portable(item: dict[str, Json]) -> dict[str, Json] | None:
    """Return an output item as input that needs nothing stored, or None if it has no such form."""
    kind = string(item.get("type"))
    if kind == "message":
        parts = mappings(item.get("content"))
        text = "".join(string(part.get("text")) or string(part.get("refusal")) for part in parts)
        return {"type": "message", "role": "assistant", "content": text}
    if is_client_call(item):
        return without(item, "id", "status")
    return item if kind.startswith("mcp_") or kind == "compaction" else None


def _input(body: dict[str, Json]) -> list[Json]:
    value = body.get("input")
    return [{"role": "user", "content": value}] if isinstance(value, str) else list(mappings(value))


def _thread(body: dict[str, Json]) -> str:
    return string(body.get("conversation")) or string(mapping(body.get("conversation")).get("id"))
