"""A fork: the steps before one are replayed, something is changed, and the run goes on live."""

import json
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from harness.core.cassette import Cassette, Forked
from harness.core.errors import UnseenTool, UsageError
from harness.core.exchange import Chunk, Exchange, HttpReply, HttpRequest, Reply
from harness.core.journal import Entry
from harness.core.text import brief, clip, listed
from harness.core.usage import ToolCall
from harness.engine.forking import Course
from harness.engine.readings import dialect_of, reading_of
from harness.runner.experiments.departures import Departure, checked_step, edits_of, saved_by
from harness.runner.host import Host
from harness.runner.options import Options
from harness.runner.run import Run
from harness.runner.scenarios.answers import reply_of
from harness.runner.sweep import unseen_names
from harness.runner.tools import declare
from harness.runner.vcrpy_tools import with_tool_results
from harness.store import cassettes
from harness.store.lines import shown
from harness.store.project import cassette_path

CHANGES = ("prompt", "model", "params", "reply", "calls", "result", "recorded_reads")


@dataclass(frozen=True, eq=False, repr=False)
class Fork(Run):
    """What `Replay.fork` returns."""

    cassette: Path = field(kw_only=True)
    """The new one."""

    @property
    def saved(self) -> Decimal | None:
        """What the steps that were not live would have cost."""
        return saved_by(self._journal)

    def __fspath__(self) -> str:
        return str(self.cassette)


def forked(run: Run, host: Host) -> Fork:
    assert host.departure is not None and host.departure.to is not None
    return Fork(**{one.name: getattr(run, one.name) for one in fields(run)}, cassette=host.departure.to)


def prepare(
    origin: Path,
    at: int,
    to: str | os.PathLike[str],
    given: dict[str, Any],
    settled: Options,
    host: Host,
    functions: bool,
) -> tuple[dict[str, Any], Host]:
    """The options and the host of the fork's run."""
    changes = {name: given[name] for name in CHANGES if name in given}
    rest = {"record": "all"} | {name: value for name, value in given.items() if name not in CHANGES}
    options = settled.with_(rest, "fork")
    if options.faults or host.scenario is not None or options.record not in ("all", "missing"):
        raise UsageError(
            'A fork records a run of its own, so it takes no faults, and `record` is "all" or "missing".'
        )
    path = cassette_path(to, host.root / options.cassettes, host.base)
    if path.resolve() == origin.resolve():
        raise UsageError(
            f"The fork would replace {shown(origin)}, which it comes from. Give it another name."
        )
    if not origin.exists():
        raise cassettes.missing(origin, host.again("all") if host.name != "cli" else "harness record")
    declared = declare(options, functions=functions)
    cassette = with_tool_results(cassettes.load(origin, redact=options.redact), declared, options)
    step = checked_step(at, cassette)
    edits = edits_of(changes.get("prompt"), changes.get("model"), changes.get("params"))
    made_up, words = _made_up(changes, cassette, step)
    course = Course(step, edits, made_up, bool(changes.get("recorded_reads")))
    if unseen := unseen_names(cassette, declared):
        warnings.warn(
            f"No exchange lies behind {listed([clip(name) for name in unseen])}, so that code really runs. "
            "If it changes anything, declare it in `effects` and record again.",
            UnseenTool,
            stacklevel=4,
        )
    facts = Forked(origin.name, step, (*words, *edits.described()))
    return rest, replace(
        host,
        name="cli"
        if host.name == "cli"
        else "python",  # Or pytest would take the new cassette for an orphan.
        again=host.again if host.name == "cli" else lambda record: f'fork again with record="{record}"',
        departure=Departure(course, cassette, path, facts),
        recorded={},
        holds_back=False,
        update=False,
    )


def _made_up(
    changes: dict[str, Any], cassette: Cassette, at: int
) -> tuple[Callable[[Entry, Exchange], Reply] | None, list[str]]:
    is_turn = changes.get("reply") is not None or bool(changes.get("calls"))
    if not is_turn and "result" not in changes:
        return None, []
    if at == len(cassette.trunk):
        raise UsageError(f"Step {at} is past the last one, so it has no reply to replace.")
    step = cassette.trunk[at]
    if step.kind != "model" and is_turn:
        raise UsageError(f"Step {at} is a tool's call. Change it with `result`, or fork at a model call.")
    if step.kind == "model" and "result" in changes:
        raise UsageError(f"Step {at} is a model call. Change it with `reply`, or fork at a tool's call.")
    if is_turn:
        return _turn(changes.get("reply") or "", changes.get("calls") or (), step)
    value = changes["result"]
    try:
        reply = reply_of(value, step.request)
    except (TypeError, ValueError) as error:
        raise UsageError(f"`result` cannot be used: {error}.") from None
    if isinstance(value, str) and isinstance(step.reply, HttpReply):
        # A page or a text goes as it is, under the type that the recorded one had.
        kept = tuple(pair for pair in step.reply.headers if pair[0] == "content-type")
        reply = HttpReply(200, kept, (Chunk(0.0, value.encode(errors="replace")),))
    return lambda entry, recorded: reply, [f"result {brief(value, 200)}"]


def _turn(
    text: object, calls: Sequence[Any], step: Exchange
) -> tuple[Callable[[Entry, Exchange], Reply], list[str]]:
    dialect, reading = dialect_of(step.kind, step.request), reading_of(step)
    if dialect is None or reading is None or not dialect.writable:
        raise UsageError(f"No reply can be written in the format of step {step.index}. Fork at a chat call.")
    try:
        made = [
            ToolCall(f"call_fork{step.index:04}{number:02}", str(name), json.dumps(dict(arguments)))
            for number, (name, arguments) in enumerate(calls)
        ]
    except (TypeError, ValueError):
        raise UsageError(
            '`calls` holds each tool\'s name with its arguments, as in [("refund", {"order_id": "A3"})].'
        ) from None
    if not isinstance(text, str):
        raise UsageError(f"`reply` is the text that the model is to say, not a {type(text).__name__}.")

    def write(entry: Entry, recorded: Exchange) -> Reply:
        assert isinstance(entry.request, HttpRequest)
        return dialect.write(
            entry.request,
            text=text,
            tool_calls=made,
            finish="tool_calls" if made else "stop",
            usage=reading.usage,
        )

    words = [f"call {clip(one.name)}({clip(one.arguments, 200)})" for one in made]
    return write, [f"reply {brief(text, 200)}", *words] if text or not made else words
