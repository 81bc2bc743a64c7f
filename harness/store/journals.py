"""Journal files: one line for each event of a run, written as it happens."""

import os
import re
import secrets
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import get_args

from pydantic import TypeAdapter

from harness.core import limits
from harness.core.errors import FileError
from harness.core.events import Answered, Attempted, Baseline, Ended, Event, Started, Struck
from harness.core.exchange import HttpRequest, Json
from harness.core.journal import Journal
from harness.core.plain import PAST_LIMIT
from harness.dialects.values import mapping
from harness.store.cassettes import blaming
from harness.store.formats import VERSIONS, current_lines
from harness.store.lines import (
    Appender,
    LineTooLong,
    parse_lines,
    read_text,
    replace_file,
    temporary_folder,
    to_line,
)
from harness.store.payloads import RequestReader, RequestWriter, read_reply, write_reply
from harness.store.records import (
    FunctionReplyRecord,
    FunctionRequestRecord,
    HttpReplyRecord,
    HttpRequestRecord,
    McpReplyRecord,
    McpRequestRecord,
)
from harness.store.vcrpy import is_vcrpy

KEPT = 1000
# The names of the events' classes and fields are thus part of the format, and tests/formats holds them.
_NAMES: dict[type, str] = {kind: kind.__name__.lower() for kind in get_args(Event)} | {Started: "journal"}
_IS_OURS = re.compile(r"[0-9].*T.*-.*\.jsonl").fullmatch
_BY_NAME = {name: kind for kind, name in _NAMES.items()}


def state_folder(root: Path) -> Path:
    """`.harness`, which keeps itself out of git. A read-only checkout gets one in the temporary folder."""
    folder = root / ".harness"
    with suppress(OSError, FileError):
        if not (folder / ".gitignore").exists():
            replace_file(folder / ".gitignore", [b"*\n"])
        if os.access(folder, os.W_OK):
            return folder
    return temporary_folder() / f"harness-{os.getuid() if hasattr(os, 'getuid') else ''}"


def runs_folder(root: Path) -> Path:
    return state_folder(root) / "runs"


def new_id(now: datetime) -> str:
    return f"{now:%Y%m%dT%H%M%S%f}-{secrets.token_hex(3)}"


def forget_old(folder: Path) -> None:
    """Run ids begin with the time, so the names sort by age."""
    with suppress(OSError):
        names = os.listdir(folder)
        for name in sorted(filter(_IS_OURS, names))[:-KEPT] if len(names) > KEPT else ():
            (folder / name).unlink(missing_ok=True)


class JournalFile:
    def __init__(self, folder: Path, started: Started) -> None:
        self.path = folder / f"{started.run_id}.jsonl"
        self._file = Appender(self.path)
        self._requests = RequestWriter()
        self.add(started)

    def add(self, event: Event) -> None:
        try:
            self._file.append(_record(event, self._requests))
        except LineTooLong:
            if short := self._shortened(event):
                self._file.append(short)
            raise
        if self._requests.chains.is_full:
            raise FileError(
                f"The requests of this run expand to more than {limits.in_mib(limits.EXPANDED)}, which is "
                "the limit for one file. Split the task into several runs."
            )

    def replace(self, journal: Journal) -> None:
        self._file.stop()
        self._requests = RequestWriter()
        replace_file(self.path, map(self._line, (journal.started, *journal.events)))
        self._file = Appender(self.path)

    def close(self) -> None:
        self._file.close()

    def _line(self, event: Event) -> bytes:
        try:
            return to_line(_record(event, self._requests))
        except LineTooLong:
            short = self._shortened(event)
            return to_line(short) if short else b""

    def _shortened(self, event: Event) -> dict[str, Json] | None:
        """An event without what no line can hold. Later ones speak of its step, or it ends the run."""
        self._requests.start_afresh()
        lost = {"$type": PAST_LIMIT}
        match event:
            case Attempted(request=request, change=change):
                if isinstance(request, HttpRequest):
                    request = replace(request, form="none", body=None)
                else:
                    request = replace(request, arguments={})
                change = change and replace(change, arguments=lost, identity=lost)
                event = replace(event, request=request, change=change)
            case Answered():
                detail = "its reply could not be stored"
                event = replace(event, reply=None, reading=None, ending="dropped", detail=detail)
            case Struck():
                event = replace(event, reply=None, reading=None, ending="dropped")
            case Baseline():
                event = replace(event, output=lost, effects=())
            case Ended():
                event = replace(event, output=lost, error=None)
            case _:
                return None
        return _record(event, self._requests)


def _record(event: Event, requests: RequestWriter) -> dict[str, Json]:
    """`to_line` does the rest. Whatever reads a line by its beginning finds the type there."""
    record: dict[str, Json] = {"type": _NAMES[type(event)]}
    for name in event.__slots__:
        record[name] = getattr(event, name)
    if isinstance(event, Started):
        return {"type": record["type"], "version": VERSIONS["journal"], **record}
    record["at"] = round(event.at, 4)
    if isinstance(event, Attempted):
        record["request"] = requests.write(event.index, event.request)
    elif isinstance(event, (Answered, Struck)):
        record["reply"] = write_reply(event.reply, readable=False)
    return record


def is_journal(path: Path) -> bool:
    if is_vcrpy(path):
        return False
    first = next(parse_lines(path, read_text(path), may_be_cut=True))[1]
    return isinstance(first, dict) and first.get("type") == "journal"


def load(path: Path) -> Journal:
    """A run that was killed leaves a journal with no end, which still opens."""
    lines = current_lines(path, "journal", read_text(path), may_be_cut=True)
    number, first = next(lines)
    with blaming(path, number):
        journal = Journal(_adapter(Started).validate_python(first))
    requests = RequestReader()
    for number, line in lines:
        with blaming(path, number):
            event = _read_event(line, requests)
            index, known = getattr(event, "index", None), len(journal.entries)
            if index is not None and not (
                index == known if isinstance(event, Attempted) else 0 <= index < known
            ):
                raise ValueError(f"it speaks of step {index}, but {known} come before it")
            journal.apply(event)
    return journal


def _read_event(line: Json, requests: RequestReader) -> Event:
    kind = _BY_NAME.get(str(line.get("type"))) if isinstance(line, dict) else None
    if kind is None:
        raise ValueError("this is not an event of a run")
    if isinstance(request := line.get("request"), dict):
        named = McpRequestRecord if "server" in request else FunctionRequestRecord
        request_type = HttpRequestRecord if "url" in request else named
        index = _adapter(int).validate_python(line.get("index"))
        line["request"] = requests.read(index, request_type.model_validate(request))
    if isinstance(reply := line.get("reply"), dict):
        is_mcp = "result" in reply or "messages" in reply or "code" in mapping(reply.get("error"))
        reply_type = (
            HttpReplyRecord if "status" in reply else McpReplyRecord if is_mcp else FunctionReplyRecord
        )
        line["reply"] = read_reply(reply_type.model_validate(reply), line.get("duration", 0))
    event: Event = _adapter(kind).validate_python(line)
    return event


@cache
def _adapter(kind: type) -> TypeAdapter[Json]:
    return TypeAdapter(kind)
