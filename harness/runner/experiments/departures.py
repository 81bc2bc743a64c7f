"""What forks and trials have in common: a run that leaves its recording for a live model."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from harness.core.cassette import Cassette, Forked
from harness.core.errors import UsageError
from harness.core.exchange import Exchange, FunctionRequest, HttpRequest, header
from harness.core.journal import Journal, total
from harness.core.text import brief, clip, count, listed
from harness.core.tools import short_name
from harness.engine.edits import Editor, Edits
from harness.engine.forking import Course, Forking
from harness.engine.sources import Source
from harness.engine.toolbox import Toolbox
from harness.runner.scenarios.branches import unanswered


@dataclass(frozen=True)
class Departure:
    course: Course
    origin: Cassette | None = None
    """For a fork, with `to` and `facts`. A trial writes no cassette."""
    to: Path | None = None
    facts: Forked | None = None
    left: Callable[[], Decimal | None] = lambda: None
    """What the earlier trials have left of the ceiling that they share."""

    def ceiling(self, max_spend: Decimal | None) -> Decimal | None:
        return min((one for one in (max_spend, self.left()) if one is not None), default=None)

    def own(self, drafts: tuple[Cassette, ...]) -> tuple[Cassette, ...]:
        """Another fork's draft may hold a reply that was made up for it."""
        mine = self.facts and (self.facts.at, self.facts.changes)
        return tuple(one for one in drafts if (fork := one.header.fork) and (fork.at, fork.changes) == mine)

    def unanswered(self, journal: Journal) -> str | None:
        cause = unanswered(journal)
        return cause and f"The run says nothing of the model: {cause}. Check the key and the server."

    def untried(self, source: Source, journal: Journal) -> str | None:
        """Why a run that went well does not show what it was meant to."""
        assert isinstance(source, Forking)
        if journal.off_recording:
            return None
        if unused := source.editor.unused():
            return f"The change was never made: from step {self.course.at} on, {unused}."
        if self.to is None and not any(one.evidence == "live" for one in journal.model_calls):
            return "The run made no call to a live model, so it is no trial of one."
        return None

    def ended(self, journal: Journal) -> Forked:
        assert self.facts is not None and journal.ended is not None
        return replace(
            self.facts,
            status=journal.ended.status,
            billed=journal.billed,
            saved=saved_by(journal),
            made_up=tuple(one.index for one in journal.entries if one.evidence == "stand-in"),
        )


def saved_by(journal: Journal) -> Decimal | None:
    return total(entry.cost for entry in journal.entries if entry.evidence != "live")


def edits_of(prompt: object, model: object, params: object) -> Edits:
    prompt, params = prompt or {}, params or {}
    if not isinstance(prompt, Mapping) or not all(
        isinstance(old, str) and old and isinstance(new, str) for old, new in prompt.items()
    ):
        raise UsageError('`prompt` takes each old text with its new one, as in {"Be brief": "Be thorough"}.')
    if model is not None and not (isinstance(model, str) and model):
        raise UsageError(f"`model` is a model's name, not {model!r}.")
    if not isinstance(params, Mapping) or not all(isinstance(name, str) and name for name in params):
        raise UsageError('`params` takes names with their values, as in {"temperature": 0.7}.')
    if "stream" in params:
        raise UsageError(
            "`stream` cannot be changed, since the agent could not read the reply. Edit the agent."
        )
    try:
        json.dumps(dict(params), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"`params` must hold JSON values: {error}.") from None
    return Edits(dict(prompt), model, dict(params))


def refuse_unfit(course: Course, cassette: Cassette, toolbox: Toolbox) -> None:
    """Before anything is paid for."""
    trunk = cassette.trunk
    undeclared = {
        clip(short_name(one.request.name))
        for one in trunk
        if isinstance(one.request, FunctionRequest)
        and one.kind == "function"
        and one.parent is None
        and toolbox.declared(one.kind, one.request) is None
    }
    if undeclared:
        raise UsageError(
            f"The cassette holds calls of {listed(sorted(undeclared))}, which would really run, unseen. "
            "Declare each in `reads` or `effects`, as for the recording."
        )
    if course.at < len(trunk) and (outer := _skipped_around(trunk[course.at], cassette, toolbox)):
        raise UsageError(
            f"Step {course.at} was made inside step {outer.index}, a declared function, which is replayed "
            f"whole. Fork at step {outer.index}."
        )
    editor = Editor(course.edits)
    for one in trunk[course.at :] if course.edits else ():
        if one.kind == "model" and isinstance(one.request, HttpRequest):
            editor.applied(one.kind, one.request, one.request.url, one.request.body)
            if header(one.request.headers, "x-amz-date"):
                raise UsageError(
                    f"The request of step {one.index} is signed, so its provider would refuse a changed one. "
                    "Make the change in the agent instead."
                )
    if unused := editor.unused():
        raise UsageError(
            f"From step {course.at} on, {unused}. `harness show --at {course.at}` shows what the model saw."
        )


def checked_step(at: object, cassette: Cassette) -> int:
    size = len(cassette.trunk)
    if type(at) is not int or not 0 <= at <= size:
        raise UsageError(
            f"There is no step {brief(at, 30)} to fork at: the cassette has {count(size, 'step')}, "
            "numbered from 0. `harness show` lists them."
        )
    return at


def _skipped_around(exchange: Exchange, cassette: Cassette, toolbox: Toolbox) -> Exchange | None:
    outermost = None
    while exchange.parent is not None:
        exchange = cassette.trunk[exchange.parent]
        outermost = exchange if toolbox.is_skipped(exchange.kind, exchange.request) else outermost
    return outermost
