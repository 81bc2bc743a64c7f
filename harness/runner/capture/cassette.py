"""Puts the tape of a captured request through the pipeline, and saves the result as a cassette."""

import os
from collections.abc import Callable
from pathlib import Path

from harness.core.cassette import Cassette, Header
from harness.core.errors import FileError
from harness.core.events import Started
from harness.core.exchange import HttpRequest, WireRequest
from harness.core.journal import Journal
from harness.core.version import __version__
from harness.engine.calls import Call
from harness.engine.ceilings import Ceilings
from harness.engine.intake import Intake
from harness.engine.matching.keys import KeyBuilder
from harness.engine.matching.matcher import SentRequest
from harness.engine.matching.volatile import Rules
from harness.engine.meter import Meter
from harness.engine.pipeline import Pipeline, PipelineParts
from harness.engine.secrets.late import without_known_secrets
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.rules import signing_variables
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import Live
from harness.engine.tool_registry import ToolRegistry
from harness.runner.capture.request import CapturedRequest
from harness.runner.options import Options, project_options
from harness.runner.tools import declare
from harness.store import cassettes
from harness.store.imported_prices import with_prices
from harness.store.journals import new_id
from harness.store.vcrpy.reading import NO_SCRATCH
from harness.taps.passive.blocks import logger, warn
from harness.taps.passive.tape import Tape

_SHARED_WORKER = (
    "A task or thread that outlived its request made some of its calls. It may serve other requests too, so "
    "those calls were left out, and a replay will miss them. Make the calls in the request's own tasks."
)


class _AllLive:
    """The source of a capture, whose calls have all been made already."""

    def find(self, index: int, sent: SentRequest, is_live: bool) -> Live:
        return Live()

    def left_over(self, made: int) -> None:
        return None


def save(request: CapturedRequest) -> None:
    """Write a request's cassette. Raise a FileError if it has none that would be true."""
    options = project_options(Path.cwd())
    redactor = Redactor(dict(os.environ), [*options.redact, *request.redact])
    scrubber = Scrubber(redactor, NO_SCRATCH)
    run_id = new_id(request.started_at)
    journal = Journal(Started(run_id, "", "", "capture", request.started_at, {}, os.getpid()))
    _play(request.tape, journal, scrubber, options)
    if problem := request.tape.problem or next((problem.message for problem in journal.problems), None):
        raise FileError(problem)
    if not journal.entries:
        return
    task = scrubber.text(request.name)
    trunk = tuple(entry.as_exchange() for entry in without_known_secrets(journal, redactor).entries)
    requests = [exchange.request for exchange in trunk if isinstance(exchange.request, HttpRequest)]
    header = Header(
        request.started_at,
        __version__,
        task,
        "capture",
        secret_variables=tuple(sorted({*redactor.variables, *signing_variables(requests)})),
        reasoning="drop" if options.reasoning == "drop" else "keep",
        note=f"The request raised {request.raised}." if request.raised else None,
    )
    path = Path(request.folder, f"{run_id}.jsonl")
    try:
        cassettes.save(path, Cassette(with_prices(header, trunk), trunk))
    except FileError as error:  # Without the file's name, a full disk is one warning instead of thousands.
        raise FileError(str(error).replace(path.name, "*.jsonl")) from None
    logger.info("Captured %s in %s", task, path)


def _play(tape: Tape, journal: Journal, scrubber: Scrubber, options: Options) -> None:
    """Repeat a tape's reports to a pipeline, at the times at which they were made."""
    reports, taped = list(tape.reports), list(tape.calls)
    only_hosts = Options().with_({"ignore": options.ignore}, "[tool.harness]")
    is_ignored = declare(only_hosts, functions=False).is_ignored
    now = 0.0
    pipeline = _pipeline(journal, scrubber, options, lambda: now)
    calls: dict[int | None, Call] = {}
    for now, index, method, arguments in reports if taped else ():  # noqa: B007 - the pipeline reads `now`.
        if method == "open":
            made, request = taped[index], taped[index].request
            if made.has_ended is not None and not made.has_ended():
                warn(_SHARED_WORKER)
            elif not (isinstance(request, WireRequest) and is_ignored(request.url)):
                parent = calls.get(made.parent)
                calls[index] = pipeline.open(request, parent.index if parent else None)
        elif index in calls and method == "result":
            calls[index].result(*arguments[:2], generator=arguments[2])
        elif index in calls:
            getattr(calls[index], method)(*arguments)
    for call in calls.values():
        call.finish("abandoned", "still open when the capture ended")


def _pipeline(journal: Journal, scrubber: Scrubber, options: Options, now: Callable[[], float]) -> Pipeline:
    registry = ToolRegistry()
    parts = PipelineParts(
        scrubber,
        Intake(scrubber, drop_reasoning=options.reasoning == "drop"),
        KeyBuilder(Rules(()), registry),
        registry,
        _AllLive(),
        Meter({}, {}),
        Ceilings(None, None),
    )
    return Pipeline(journal, parts, now, lambda event: None)
