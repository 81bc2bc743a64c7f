"""Runs the real reads of a replay, and compares what they give with their recordings.

The agent still gets the recorded reply, so the run goes on as recorded and every read is reached.

A read is not run if its recording holds a model call or a declared effect. A read that differs but follows an
effect is listed as not verified, because the effect did not really happen. A replayed log-in is not repeated.
A read that cannot connect, or that now gets a 401, 403, 429 or 5xx, fails the run.
"""

from collections.abc import Callable, Collection
from functools import partial
from itertools import islice
from urllib.parse import urlsplit

from harness.core.exchange import (
    Ending,
    Exchange,
    FunctionRequest,
    HttpReply,
    HttpRequest,
    Json,
    Reply,
    Request,
)
from harness.core.journal import Journal
from harness.core.lazy import dataclass
from harness.core.mcp import is_protocol
from harness.core.text import clip, count, listed
from harness.core.tools import short_name, target_of
from harness.dialects.free_requests import is_free_request
from harness.dialects.providers import may_be_billed
from harness.dialects.values import parse
from harness.engine.matching.differences import Differ
from harness.engine.matching.keys import Document, KeyBuilder
from harness.engine.matching.matcher import SentRequest
from harness.engine.matching.misses import describe_call
from harness.engine.matching.volatile import Rules
from harness.engine.sources import Answer, Found, Live, Miss, Source
from harness.engine.tool_registry import ToolRegistry

_MAX_DIFFERENCES = 3
_MAX_READS = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class Verified(Found):
    """The agent gets the recorded reply, but only after the real call has been made for comparison."""

    compare: Callable[[Reply | None, Ending, str | None], None]
    """Takes the real reply, how the call ended, and why it did not complete."""


class VerifyingSource:
    """Wraps the source of a replay. `not_reads` holds functions that are intercepted but have no role."""

    def __init__(
        self,
        source: Source,
        registry: ToolRegistry,
        rules: Rules,
        journal: Journal,
        not_reads: Collection[str],
    ) -> None:
        self._source = source
        self._registry = registry
        self._rules = rules
        self._journal = journal
        self._not_reads = set(map(short_name, not_reads))
        self._running: dict[int, set[str]] = {}
        """For each step that really runs, the routes that it called in the recording."""
        self._last_effect: str | None = None
        self._unlisted: set[str] = set()
        self._agreed = 0
        self._undecided: list[str] = []
        self._failed: list[str] = []
        self.outdated: dict[int, str] = {}
        """The exchanges that the real tools disagree with, each with the difference."""

    def find(self, index: int, sent: SentRequest, is_live: bool) -> Answer:
        """Return the replay's answer, marked to be verified if the call is a read."""
        parent = self._journal.entries[index].parent
        if parent is not None and parent in self._running:
            return self._inside_read(index, sent, self._running[parent])
        answer = self._source.find(index, sent, is_live)
        if not isinstance(answer, Found) or sent.kind == "model" or is_protocol(sent.request):
            return answer
        call = describe_call(sent.kind, sent.request)
        if change := self._registry.change(sent.kind, sent.request):
            self._last_effect = call
            if not change.declared:
                self._unlisted.add(clip(change.tool))
            return answer
        if not self._is_read(sent):
            return answer
        if answer.exchange.ending != "complete":
            self._undecided.append(f"{call} was not run, because its recording has no whole reply")
        elif any(map(self._must_not_run, answer.children)):
            self._undecided.append(f"{call} was not run, because it calls a model or an effect")
        else:
            self._running[index] = {_route(child.request) for child in answer.children}
            compare = partial(self._compare, call, answer.exchange, self._last_effect)
            return Verified(answer.exchange, answer.evidence, drift=answer.drift, compare=compare)
        return answer

    def left_over(self, made: int) -> str | None:
        """Return the replay's message about unused exchanges."""
        return self._source.left_over(made)

    def failure(self, *, is_updating: bool) -> str | None:
        """Return the message about the reads that failed the comparison. An update stores the outdated."""
        lines = []
        if self.outdated and not is_updating:
            lines += [
                f"The real tools no longer agree with {count(len(self.outdated), 'recorded read')}, "
                "as [-recorded-]{+now+}:",
                *(f"  exchange {index}, {text}" for index, text in islice(self.outdated.items(), _MAX_READS)),
                "To renew them without repeating any effect, add --harness-update (or update=True), "
                "which marks them stale, and then record with `missing`. If a value differs on every call, "
                "list it under `volatile`.",
            ]
        if self._failed:
            lines += [
                f"{count(len(self._failed), 'read')} could not be verified:",
                *(f"  {text}" for text in self._failed[:_MAX_READS]),
                "Check that the service is running, and that its real credentials are in the environment.",
            ]
        return "\n".join(lines) or None

    def notes(self) -> list[str]:
        """Return what was verified, and what was not."""
        lines = [
            f"Verified {count(self._agreed, 'read')}.",
            *(f"Not verified: {text}." for text in self._undecided),
        ]
        if self._unlisted:
            names = listed(sorted(self._unlisted))
            lines.append(f"Not run, because only tools that are listed under `reads` are: {names}.")
        return lines

    def _is_read(self, sent: SentRequest) -> bool:
        request = sent.request
        if isinstance(request, HttpRequest):  # A request to a model provider would need its key.
            return not is_free_request(request) and not may_be_billed(request)
        if sent.kind == "mcp":
            return True
        tool = self._registry.declared(sent.kind, request)
        return tool is not None and tool.role == "read" and short_name(request.name) not in self._not_reads

    def _must_not_run(self, call: Exchange | SentRequest) -> bool:
        if call.kind == "model" or (isinstance(call.request, HttpRequest) and may_be_billed(call.request)):
            return True
        change = self._registry.declared_change(call.kind, call.request)
        return change is not None and (change.declared or call.kind != "http")

    def _inside_read(self, index: int, sent: SentRequest, routes: set[str]) -> Answer:
        is_new_effect = self._registry.change(sent.kind, sent.request) and _route(sent.request) not in routes
        if is_new_effect or self._must_not_run(sent):
            return Miss(
                f"Miss at step {index}: a read that was being verified made "
                f"{describe_call(sent.kind, sent.request)}, which was refused, because it may be an effect "
                "or cost money. If it only reads, list it under `reads`."
            )
        self._running[index] = routes
        return Live()

    def _compare(
        self,
        call: str,
        recorded: Exchange,
        effect: str | None,
        reply: Reply | None,
        ending: Ending,
        detail: str | None,
    ) -> None:
        if ending != "complete" or reply is None:
            self._failed.append(f"{call}: {clip(detail or ending, 200)}")
            return
        then, now = (KeyBuilder(self._rules, self._registry) for _ in range(2))
        differ = Differ(then, now, is_model=False)
        old, new = _document(recorded.reply), _document(reply)
        differences = list(islice(differ.between(old, new), _MAX_DIFFERENCES))
        text = "; ".join(f"at {difference.place}: {difference.show()}" for difference in differences)
        if old.route != new.route:
            text = f"it gave {old.route}, and now gives {new.route}"
        if not differences:
            self._agreed += 1
        elif effect:
            self._undecided.append(
                f"{call} differs ({text}), but it follows {effect}, which did not really run"
            )
        elif old.route != new.route and _is_out_of_reach(reply):
            self._failed.append(f"{call}: {text}")
        else:
            self.outdated[recorded.index] = f"{call}: {text}"


def _document(reply: Reply | None) -> Document:
    """Return a reply in the form in which requests are compared, so that `volatile` applies to it."""
    assert reply is not None
    if isinstance(reply, HttpReply):
        text = reply.body.decode(errors="backslashreplace")
        return Document(f"status {reply.status}", None, _parsed(text))
    if reply.error is not None:
        return Document(f"the error {short_name(reply.error.type)}", None, reply.error.message)
    is_generator = reply.items is not None and reply.value is None
    return Document("a result", None, list(reply.items or ()) if is_generator else _parsed(reply.value))


def _parsed(value: Json) -> Json:
    parsed = parse(value) if isinstance(value, str) else None
    return parsed if isinstance(parsed, dict | list) else value


def _is_out_of_reach(reply: Reply) -> bool:
    """Return whether a reply says more about the service or the credentials than about the data."""
    if isinstance(reply, HttpReply):
        return reply.status in (401, 403, 429) or reply.status >= 500
    return reply.error is not None and any(word in reply.error.type for word in ("Connect", "Timeout"))


def _route(request: Request) -> str:
    if isinstance(request, FunctionRequest):
        return target_of("function", request)
    return f"{request.method} {urlsplit(request.url).path}"
