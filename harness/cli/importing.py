"""The work of `harness import`: reads its sources, and writes one cassette or a folder of them."""

import hashlib
import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TypeVar

import click

from harness.cli.arguments import say
from harness.cli.lookup import find_file
from harness.core.cassette import Cassette
from harness.core.errors import FileError, UsageError
from harness.core.exchange import HttpReply
from harness.core.text import count, inert
from harness.store import cassettes
from harness.store.drafts import check_replaceable
from harness.store.importers import Refused, is_foreign, sql
from harness.store.importers.batch import Batch
from harness.store.lines import display_path

T = TypeVar("T")

_LONGEST_NAME = 100
_RESERVED_ON_WINDOWS = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\.|$)")


def load_importers(module: str) -> None:
    """Import a module of the user's, which registers the importers that it defines."""
    try:
        import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        raise UsageError(
            f"--importer cannot import {module!r}: {error}. Give a module's dotted name."
        ) from None


def read_sources(batch: Batch, sources: Sequence[str], query: str | None, *, skip_bad_files: bool) -> None:
    """Add files, folders of files and databases to a batch."""
    databases = [source for source in sources if sql.is_database(source)]
    if databases and query is None:
        raise UsageError('A database needs --query, as in: --query "SELECT trace_id, role, content FROM ..."')
    if query is not None and not databases:
        raise UsageError("--query needs a database: a postgresql:// URL, or a SQLite file that exists.")
    paths = [path for source in sources if source not in databases for path in _files(source)]
    with _progress(itertools.count(), "Reading records") as numbers:
        batch.on_record = iter(numbers).__next__
        for number, database in enumerate(databases, 1):
            batch.add_records(sql.read_rows(database, query or ""), f"database {number}", "rows")
        for path in paths:
            try:
                batch.add_file(path)
            except FileError as error:
                if not skip_bad_files or len(paths) == 1:
                    raise
                batch.refused.append(Refused(display_path(path), str(error)))


def write_cassette(cassette: Cassette, path: Path, *, force: bool) -> None:
    """Write the one cassette of an import, and say what was done."""
    _save(cassette, path, force=force, remedy="Choose another name, or pass --force.")
    say(f"imported {count(len(cassette.trunk), 'exchange')} into {display_path(path)}")
    for warning in cassette.header.trace.warnings if cassette.header.trace else ():
        say(f"warning: {warning}")


def write_folder(batch: Batch, trace: str | None, folder: Path, *, force: bool) -> bool:
    """Write a cassette for each run, and name what was skipped. Return whether nothing was."""
    skipped, imported, unrelated = list(batch.refused), 0, 0
    names: set[str] = set()
    warned: dict[str, list[str]] = {}
    with _progress(batch.runs(trace), "Importing traces") as runs:
        for run in runs:
            if isinstance(result := batch.convert(run), Refused):
                unrelated += result.is_unrelated
                skipped += [] if result.is_unrelated else [result]
                continue
            origin = result.header.trace
            path = folder / _file_name(origin.id if origin else run[0], names)
            if not _try_to_save(result, path, skipped, force=force):
                continue
            imported += 1
            for warning in origin.warnings if origin else ():
                warned.setdefault(warning, []).append(path.name)
    for refused in skipped:
        say(f"skipped {refused.name}: {refused.reason}")
    for warning, files in warned.items():
        say(f"warning for {files[0]}{f' and {len(files) - 1:,} more' if files[1:] else ''}: {warning}")
    if unrelated:
        say(f"left out {count(unrelated, 'trace')} without a model call")
    if not imported:
        raise FileError(
            "Nothing was imported."
            if skipped
            else "Nothing was imported: no trace holds a model call. Check the export or the query."
        )
    summary = f"imported {count(imported, 'trace')} into {display_path(folder)}"
    say(f"{summary}, and skipped {len(skipped):,}" if skipped else summary)
    return not skipped


def _files(source: str) -> list[Path]:
    if not Path(source).is_dir():
        if re.match(r"\w+(\+\w+)?://", source):  # Do not print the URL, which may have a password.
            raise UsageError("The harness imports files, PostgreSQL and SQLite. Export the traces to a file.")
        return [find_file(source)]
    if not (found := sorted(filter(is_foreign, Path(source).rglob("*")))):
        raise FileError(f"{inert(source)} holds no trace and no vcrpy file. Check the path.")
    return found


def _progress(items: Iterable[T], label: str) -> AbstractContextManager[Iterable[T]]:
    """Return the items, with a bar that follows them if standard error is a terminal."""
    if not sys.stderr.isatty():
        return nullcontext(items)
    return click.progressbar(items, label=label, file=sys.stderr, show_pos=True)


def _file_name(trace: str, taken: set[str]) -> str:
    """Return a name that is safe on every system. An id that had to be changed gets its hash added."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", trace).strip("-")[:_LONGEST_NAME]
    if name != trace or not name or name.lower() in taken or _RESERVED_ON_WINDOWS.match(name):
        name = f"{name or 'trace'}-{hashlib.sha256(trace.encode(errors='replace')).hexdigest()[:8]}"
    numbered = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    name = next(name for name in numbered if name.lower() not in taken)
    taken.add(name.lower())
    return f"{name}.jsonl"


def _try_to_save(cassette: Cassette, path: Path, skipped: list[Refused], *, force: bool) -> bool:
    existed = path.exists()
    try:
        _save(cassette, path, force=force, remedy="Pass --force to replace it.")
    except FileError as error:
        if not existed:  # The folder cannot be written to, so the rest would fail too.
            raise
        skipped.append(Refused(f"trace {path.stem}", str(error)))
        return False
    return True


def _save(cassette: Cassette, path: Path, *, force: bool, remedy: str) -> None:
    check_replaceable(path)
    if not force and path.exists() and path.stat().st_size:
        # The header is also None for a cassette in a newer format, which must not be overwritten.
        old = cassettes.peek(path)
        if old and old.recorder == "trace" and _has_same_calls(cassettes.load(path), cassette):
            return
        if old is None or not old.recorder == cassette.header.recorder == "vcrpy":
            raise FileError(f"{display_path(path)} holds a recording. {remedy}")
    cassettes.save(path, cassette)


def _has_same_calls(old: Cassette, new: Cassette) -> bool:
    def calls(cassette: Cassette) -> list[object]:
        return [
            (exchange.request, replace(reply, chunks=()), reply.body)
            if isinstance(reply := exchange.reply, HttpReply)
            else (exchange.request, reply)
            for exchange in cassette.trunk
        ]

    return old.header.trace == new.header.trace and calls(old) == calls(new)
