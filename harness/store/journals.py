"""Writes and loads journal files, which have one line for each event of a run, written as it happens.

The journal of a replay does not repeat what its cassette holds. Its first line names a `cassette_copy`. An
event's large fields go under `from_cassette`, as pieces of that copy (see `cassette_copies`), a call's fields
with default values are left out, and a `reading` that follows from the reply is the word "derived".
"""

import json
import math
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import MISSING, fields, replace
from datetime import datetime
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple, get_args

from harness.core import limits
from harness.core.cassette import Cassette
from harness.core.errors import FileError
from harness.core.events import Answered, Attempted, Baseline, Delivered, Ended, Event, Started, Struck
from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.fast_json import dumps
from harness.core.journal import Entry, Journal
from harness.core.lazy import lazy_regex
from harness.core.plain import PAST_LIMIT
from harness.core.text import inert
from harness.core.workspace import to_json
from harness.dialects.values import mapping
from harness.engine.model_calls import read
from harness.store.cassette_copies import CassetteCopy, CopyReader, is_copy, remove_unused
from harness.store.cassette_format import exchange_record
from harness.store.formats import VERSIONS, current_lines, first_record
from harness.store.importers import is_foreign
from harness.store.lines import (
    Appender,
    LineTooLong,
    display_path,
    parse_lines,
    read_text,
    replace_file,
    to_line,
    users_temporary_folder,
    writing,
)
from harness.store.payloads import RequestReader, RequestWriter, read_reply, write_reply
from harness.store.records import (
    FunctionReplyRecord,
    FunctionRequestRecord,
    HttpReplyRecord,
    HttpRequestRecord,
    McpReplyRecord,
    McpRequestRecord,
    validating_line,
)
from harness.store.text_files import decode

MAX_JOURNALS = 1000
# The class and field names of the events are written to the file, so they are part of the format.
# So are the defaults of `Attempted` and `Answered`. The fixtures in tests/formats fail if one changes.
_TYPE_NAMES: dict[type, str] = {kind: kind.__name__.lower() for kind in get_args(Event)} | {
    Started: "journal"
}
_is_journal_name = lazy_regex(r"[0-9].*T.*-.*\.jsonl").fullmatch
_EVENT_CLASSES = {name: kind for kind, name in _TYPE_NAMES.items()}
_MIN_COPIED_BYTES = 100
_DERIVED = "derived"
_PLAIN_TYPES = frozenset({type(None), bool, int, float, str})


def state_folder(root: Path) -> Path:
    """Return the project's `.harness` folder, creating it with a .gitignore if needed.

    A read-only checkout gets a folder under the system's temporary folder instead.
    """
    folder = root / ".harness"
    with suppress(OSError, FileError):
        if not (folder / ".gitignore").exists():
            replace_file(folder / ".gitignore", [b"*\n"])
        if os.access(folder, os.W_OK):
            return folder
    return users_temporary_folder("harness")


def runs_folder(root: Path) -> Path:
    """Return the folder that holds the project's journals."""
    return state_folder(root) / "runs"


def new_id(now: datetime) -> str:
    """Return a unique run id. It begins with the time, so ids sort by age."""
    return f"{now:%Y%m%dT%H%M%S%f}-{secrets.token_hex(3)}"


def remove_old(folder: Path) -> None:
    """Remove all but the newest MAX_JOURNALS journals from a folder, and the copies that none needs."""
    with suppress(OSError):
        names = sorted(os.listdir(folder))
        copies, kept = list(filter(is_copy, names)), names
        if len(names) - len(copies) > MAX_JOURNALS:
            journals = list(filter(_is_journal_name, names))
            kept = journals[-MAX_JOURNALS:]
            for name in journals[:-MAX_JOURNALS]:
                (folder / name).unlink(missing_ok=True)
        if copies:
            oldest = next(filter(_is_journal_name, kept), None)
            since = math.inf if oldest is None else (folder / oldest).stat().st_mtime
            remove_unused(folder, copies, unused_since=since)


def copy_of(cassette: Cassette) -> CassetteCopy:
    """Return the copy that the journals of a cassette's replays refer to."""
    if "copy" not in cassette.derived:
        content = cassette.content
        if not content:  # Another tool's file may hold secrets, so only its redacted exchanges are copied.
            requests = RequestWriter()
            records = (exchange_record(exchange, requests) for exchange in cassette.trunk)
            content = b"".join(dumps(record) + b"\n" for record in records)
        cassette.derived["copy"] = CassetteCopy(content)
    copy: CassetteCopy = cassette.derived["copy"]
    return copy


class JournalFile:
    """The journal file of a run in progress. It refers to `copy`, if one is given and can be stored."""

    def __init__(self, folder: Path, started: Started, copy: CassetteCopy | None = None) -> None:
        self.path = folder / f"{started.run_id}.jsonl"
        self._file = Appender(self.path)
        self._requests = RequestWriter()
        self.copy = copy
        self.is_copy_new = False
        """Whether this is the first replay of the cassette as it is now."""
        self._position = self._copied_bytes = 0
        self._file.append(_header(started, copy))
        if copy is not None:
            try:
                self.is_copy_new = copy.store(folder)
            except OSError:
                self.copy = None

    def add(self, event: Event) -> None:
        """Append an event. If it is too long for a line, append a shortened version and then raise."""
        try:
            if self.copy is None or isinstance(event, Delivered):
                self._file.append(_record(event, self._requests))
            else:
                self._file.append(self._record_with_pieces(event, self.copy))
        except LineTooLong:
            if shortened := self._shortened_record(event):
                self._file.append(shortened)
            raise
        if self._requests.budget.is_exhausted:
            raise FileError(
                f"The requests of this run expand to more than {limits.in_mib(limits.EXPANDED)}, which is "
                "the limit for one file. Split the task into several runs."
            )

    def replace(self, journal: Journal) -> None:
        """Rewrite the whole file from `journal`, without the copy, which may hold what was taken out."""
        self._file.stop()
        self._requests = RequestWriter()
        replace_file(self.path, map(self._line, (journal.started, *journal.events)))
        self._file = Appender(self.path)
        self._release_copy()

    def delete(self) -> None:
        """Delete the file, and the copy unless another journal needs it."""
        self.path.unlink(missing_ok=True)
        self._release_copy()

    def close(self) -> None:
        """Close the file. A later `add` opens it again."""
        self._file.close()

    def _release_copy(self) -> None:
        copy, self.copy = self.copy, None
        if copy is not None:
            with suppress(OSError):
                remove_unused(self.path.parent, [copy.name])

    def _record_with_pieces(self, event: Event, copy: CassetteCopy) -> dict[str, Json]:
        """Return the record of an event, with pieces in place of the values that the copy has."""
        record = _record(event, self._requests, as_in_cassette=True)
        if isinstance(event, Answered) and event.reading and event.reply and event.evidence != "live":
            record["reading"] = _DERIVED
        copied = {}
        for name, value in record.items():
            if type(value) not in _PLAIN_TYPES or name == "output":
                text = dumps(value)
                if _MIN_COPIED_BYTES <= len(text) <= min(limits.LINE, limits.EXPANDED - self._copied_bytes):
                    pieces, self._position = copy.split(text, self._position)
                    if pieces:
                        copied[name] = pieces
                        self._copied_bytes += len(text)
        if copied:
            for name in copied:
                del record[name]
            record["from_cassette"] = copied
        return record

    def _line(self, event: Event) -> bytes:
        try:
            return to_line(_record(event, self._requests))
        except LineTooLong:
            shortened = self._shortened_record(event)
            return to_line(shortened) if shortened else b""

    def _shortened_record(self, event: Event) -> dict[str, Json] | None:
        """Return the record of an event without its large values, or None if the event can be left out.

        These events must be stored, because later events refer to their step or because they end the run.
        """
        self._requests.forget_bases()
        placeholder = {"$type": PAST_LIMIT}
        match event:
            case Attempted(request=request, change=change):
                if isinstance(request, HttpRequest):
                    request = replace(request, form="none", body=None)
                else:
                    request = replace(request, arguments={})
                change = change and replace(change, arguments=placeholder, identity=placeholder)
                event = replace(event, request=request, change=change)
            case Answered():
                detail = "its reply could not be stored"
                event = replace(event, reply=None, reading=None, ending="dropped", detail=detail)
            case Struck():
                event = replace(event, reply=None, reading=None, ending="dropped")
            case Baseline():
                event = replace(event, output=placeholder, effects=())
            case Ended():
                event = replace(event, output=placeholder, error=None)
            case _:
                return None
        return _record(event, self._requests)


def rewrite(path: Path, change: Callable[[Journal], Journal], *, is_needed: bool) -> bool:
    """Write the journal of a run that is over again, whole, if `change` changes it or `is_needed` is set.

    Return whether it was written. On a FileError, the file is as it was.
    """
    with writing(path), path.open("rb") as old_file:
        text = decode(old_file.read(), display_path(path), allow_utf16=True, may_be_cut=True)
        journal = _parse(path, text)
        times = os.fstat(old_file.fileno())
        try:
            changed = change(journal)
            if changed is journal and not is_needed:
                return False
            content = b"".join(_lines(changed))
            _parse(path, content.decode())
        except (FileError, ValueError):
            raise FileError(f"{display_path(path)} would no longer open if it were rewritten.") from None
        replace_file(path, [content])
        with path.open("ab") as new_file:
            new_file.write(old_file.read())  # Another process's test may have added a check meanwhile.
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # It tells a dead run from a running one.
    return True


def whole_text(path: Path) -> str:
    """Return the text of a journal in a form that needs no other file, to be sent elsewhere."""
    if "cassette_copy" not in mapping(first_record(path)):
        return read_text(path)
    return b"".join(_lines(load(path))).decode()


def _lines(journal: Journal) -> Iterator[bytes]:
    requests = RequestWriter()
    return (to_line(_record(event, requests)) for event in (journal.started, *journal.events))


def append(path: Path, event: Event) -> None:
    """Add an event that holds no request to the file of a run that is over."""
    with closing(Appender(path)) as file:
        file.append(_record(event, RequestWriter()))


class JournalHeader(NamedTuple):
    """What the first line of a journal says about the files that its run used."""

    path: Path
    cassette: str
    """The name of the cassette's file. Its folder is left out, since that depends on where the run began."""
    copy: str | None
    is_recording: bool


def headers_of(cassette: Path, folder: Path) -> list[JournalHeader]:
    """Return the journals in a folder whose cassette has this one's name, oldest first."""
    headers, directory, wanted = [], str(folder), inert(cassette.name)
    with suppress(OSError):
        for name in filter(_is_journal_name, os.listdir(folder)):
            try:
                header = _read_header(directory, name)
            except (OSError, ValueError):
                continue
            if header.cassette == wanted:
                headers.append(header)
    return sorted(headers)


@lru_cache(maxsize=4 * MAX_JOURNALS)
def _read_header(folder: str, name: str) -> JournalHeader:
    """Read a journal's first line. The copy that it names may since have been given up."""
    path = Path(folder, name)
    with path.open("rb") as file:
        started = mapping(json.loads(file.readline()))
    copy = str(started.get("cassette_copy"))
    return JournalHeader(
        path,
        os.path.basename(str(started.get("cassette"))),
        copy if is_copy(copy) and os.sep not in copy else None,
        str(started.get("mode")).startswith("record"),
    )


def _header(started: Started, copy: CassetteCopy | None = None) -> dict[str, Json]:
    header: dict[str, Json] = {"type": _TYPE_NAMES[Started], "version": VERSIONS["journal"]}
    if copy is not None:  # It goes before the task, because only the start of a long line is searched.
        header["cassette_copy"] = copy.name
    return header | {field.name: getattr(started, field.name) for field in fields(started)}


def _record(event: Event, requests: RequestWriter, *, as_in_cassette: bool = False) -> dict[str, Json]:
    """Return an event's record. `type` comes first, because some readers look only at how a line begins."""
    if isinstance(event, Started):
        return _header(event)
    kind: type = type(event)
    record: dict[str, Json] = {"type": _TYPE_NAMES[kind]}
    for name, left_out in _fields_of(kind, as_in_cassette):
        if (value := getattr(event, name)) is not left_out:
            record[name] = value
    record["at"] = round(event.at, 4)
    if isinstance(event, Attempted):
        record["request"] = requests.write(event.index, event.request)
    elif isinstance(event, (Answered, Struck)):
        record["reply"] = write_reply(event.reply, readable=as_in_cassette)
        if isinstance(event, Answered) and event.files:
            record["files"] = to_json(event.files)
    return record


@cache
def _fields_of(kind: type, is_brief: bool) -> list[tuple[str, Json]]:
    """Return each field's name, and the value for which it is left out. Only calls are ever made brief."""
    is_brief = is_brief and kind in (Attempted, Answered)
    return [(field.name, field.default if is_brief else MISSING) for field in fields(kind)]


def is_journal(path: Path) -> bool:
    """Return whether a file is a journal, as opposed to a cassette or another tool's file."""
    if is_foreign(path):
        return False
    first = next(parse_lines(path, read_text(path), may_be_cut=True))[1]
    return isinstance(first, dict) and first.get("type") == "journal"


def load(path: Path) -> Journal:
    """Load a journal. The journal of a killed run has no end, and loads all the same."""
    return _parse(path, read_text(path))


def _parse(path: Path, text: str) -> Journal:
    lines = current_lines(path, "journal", text, may_be_cut=True)
    number, first = next(lines)
    with validating_line(path, number):
        journal = Journal(_adapter(Started).validate_python(first))
    requests = RequestReader()
    copy = CopyReader(path, first.get("cassette_copy"), journal.started.cassette)
    for number, line in lines:
        with validating_line(path, number):
            if isinstance(line, dict) and "from_cassette" in line:
                line.update(copy.values(line.pop("from_cassette")))
            journal.apply(_read_event(line, requests, journal.entries))
    return journal


def _check_step(event: Event, steps: int) -> None:
    """Check that a new call takes the next step number, and that any other event names an existing step."""
    index = getattr(event, "index", None)
    if index is None:
        return
    is_valid = index == steps if isinstance(event, Attempted) else 0 <= index < steps
    if not is_valid:
        raise ValueError(f"it refers to step {index}, but {steps} come before it")


def _read_event(line: Json, requests: RequestReader, entries: Sequence[Entry]) -> Event:
    kind = _EVENT_CLASSES.get(str(line.get("type"))) if isinstance(line, dict) else None
    if kind is None:
        raise ValueError("this is not an event of a run")
    if isinstance(request := line.get("request"), dict):
        index = _adapter(int).validate_python(line.get("index"))
        line["request"] = requests.read(index, _request_record(request))
    if isinstance(reply := line.get("reply"), dict):
        line["reply"] = read_reply(_reply_record(reply), line.get("duration", 0))
    is_derived = line.get("reading") == _DERIVED
    event: Event = _adapter(kind).validate_python({**line, "reading": None} if is_derived else line)
    _check_step(event, len(entries))
    if is_derived:
        if not isinstance(event, Answered) or not isinstance(event.reply, HttpReply):
            raise ValueError("it has no reply from which a reading could be derived")
        call = entries[event.index]
        return replace(event, reading=read(call.kind, call.request, event.reply))
    return event


def _request_record(request: dict[str, Json]) -> HttpRequestRecord | McpRequestRecord | FunctionRequestRecord:
    if "url" in request:
        return HttpRequestRecord.model_validate(request)
    if "server" in request:
        return McpRequestRecord.model_validate(request)
    return FunctionRequestRecord.model_validate(request)


def _reply_record(reply: dict[str, Json]) -> HttpReplyRecord | McpReplyRecord | FunctionReplyRecord:
    if "status" in reply:
        return HttpReplyRecord.model_validate(reply)
    if "result" in reply or "messages" in reply or "code" in mapping(reply.get("error")):
        return McpReplyRecord.model_validate(reply)
    return FunctionReplyRecord.model_validate(reply)


@cache
def _adapter(kind: type) -> Json:
    from pydantic import TypeAdapter  # A run only writes journals, and this import is slow.

    return TypeAdapter(kind)
