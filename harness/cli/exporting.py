"""Writes the files of `harness export`."""

import json
from dataclasses import replace
from pathlib import Path

import click

from harness.cli.arguments import say
from harness.core.cassette import Cassette
from harness.core.text import count
from harness.report import otlp
from harness.runner.options import project_options
from harness.store import cassettes, journals, vcrpy
from harness.store.drafts import is_draft
from harness.store.lines import display_path, replace_file
from harness.store.project import find_root


def write_vcrpy(source: Path, path: Path | None) -> None:
    """Write a cassette's HTTP exchanges as a vcrpy file, or to stdout."""
    exported = vcrpy.export(_load(source), "json" if path and path.suffix == ".json" else "yaml")
    _write(exported.text, path, count(exported.written, "exchange"))
    for number, what in ((exported.not_http, "not HTTP"), (exported.unfinished, "unfinished")):
        if number:
            say(f"left out {count(number, 'exchange')} that vcrpy cannot hold: {what}")


def write_spans(source: Path, path: Path | None) -> None:
    """Write a cassette or a run's journal as one line of OTLP JSON, to a file or to stdout."""
    if journals.is_journal(source):
        journal = journals.load(source)
        replayed = (
            folder / journal.started.cassette for folder in (Path(), find_root(source.absolute().parent))
        )
        header = next(filter(None, map(cassettes.peek, filter(Path.is_file, replayed))), None)
        request, calls = otlp.export_run(journal, journals.whole_text(source), header), len(journal.entries)
    else:
        cassette = _load(source)
        request, calls = otlp.export_cassette(cassette), len(cassette.trunk)
    _write(json.dumps(request, separators=(",", ":")) + "\n", path, count(calls + 1, "span"))


def _load(source: Path) -> Cassette:
    cassette = cassettes.load(source, draft=is_draft(source), redact=project_options(Path.cwd()).redact)
    if not is_draft(source):
        return cassette
    # A draft lacks the calls that had not finished, and a cassette's exchanges are numbered without gaps.
    steps = {exchange.index: step for step, exchange in enumerate(cassette.trunk)}
    trunk = (
        replace(call, index=steps[call.index], parent=None if call.parent is None else steps.get(call.parent))
        for call in cassette.trunk
    )
    return replace(cassette, trunk=tuple(trunk))


def _write(text: str, path: Path | None, what: str) -> None:
    if path:
        replace_file(path, [text.encode()])
    else:
        click.echo(text, nl=False)
    say(f"exported {what}" + (f" to {display_path(path)}" if path else ""))
