"""Cassette files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, fields
from decimal import Decimal
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from harness.core.cassette import Branch, Cassette, Header, Outcome
from harness.core.errors import FileError
from harness.core.exchange import Exchange, Json, set_only
from harness.core.mcp import annotated
from harness.core.prices import Price
from harness.core.text import brief, clip
from harness.core.watch import Footprint, Mark
from harness.engine.secrets.redaction import highest_number
from harness.store import vcrpy
from harness.store.formats import VERSIONS, current_lines, first_record, is_current
from harness.store.lines import bad_line, read_text, replace_file, shown, to_line
from harness.store.payloads import RequestReader, RequestWriter, read_reply, write_reply
from harness.store.records import (
    BY_TYPE,
    AnyRecord,
    BranchRecord,
    FunctionRecord,
    HeaderRecord,
    HttpRecord,
    McpRecord,
    OutcomeRecord,
    StateRecord,
)
from harness.store.vcrpy.reading import Secrets


def load(path: Path, *, draft: bool = False, redact: Secrets = ()) -> Cassette:
    """A draft may be cut off, and holds its exchanges in the order in which they finished.

    `redact` is for a vcrpy file, which is redacted as it is read.
    """
    if vcrpy.is_vcrpy(path):
        return vcrpy.load(path, redact)
    text = read_text(path)
    lines = current_lines(path, "cassette", text, may_be_cut=draft)
    number, first = next(lines)
    with blaming(path, number):
        header = _read_header(HeaderRecord.model_validate(first))
    requests = RequestReader()
    exchanges: list[Exchange] = []
    applied: list[tuple[int, ...]] = []
    starts: list[tuple[int, BranchRecord]] = []
    end: OutcomeRecord | None = None
    for number, line in lines:
        with blaming(path, number):
            record, size = _validated(line), len(exchanges)
            if end is not None or isinstance(record, HeaderRecord):
                raise ValueError(f"a {record.type!r} line does not belong here")
            if isinstance(record, OutcomeRecord):
                if record.exchanges != size:
                    raise ValueError(f"it counts {record.exchanges} exchanges, but {size} come before it")
                end = record
            elif isinstance(record, BranchRecord):
                starts.append((size, record))
                if record.prefix > (length := starts[0][0]):
                    raise ValueError(f"it rests on {record.prefix} exchanges, but the trunk has {length}")
            elif not draft and record.index != size:
                raise ValueError(f"exchange {record.index} stands where exchange {size} should")
            else:
                exchanges.append(_read_exchange(record, requests))
                applied.append(record.applied)
    if end is None and not draft:
        raise bad_line(path, number, "the file is cut off after this line: its closing outcome is missing")
    with blaming(path, number):
        outcome = Outcome(end.status, end.output, _read_state(end.state)) if end and end.status else None
    exchanges = annotated(exchanges)
    edges = [*(start for start, _ in starts), len(exchanges)]
    branches = tuple(
        Branch(one.scenario, one.prefix, one.recorded_at, tuple(exchanges[a:b]), tuple(applied[a:b]))
        for (a, one), b in zip(starts, edges[1:], strict=True)
    )
    trunk = sorted(exchanges[: edges[0]], key=lambda exchange: exchange.index)
    return Cassette(header, tuple(trunk), outcome, highest_number(text), branches)


def load_shared(path: Path, *, redact: Secrets = ()) -> Cassette:
    """For a sweep's many runs. The file's bytes tell whether it has changed; its time might not."""
    try:
        return _parsed(path, path.read_bytes(), tuple(redact))
    except OSError:
        return load(path)


@lru_cache(maxsize=2)
def _parsed(path: Path, content: bytes, redact: Secrets) -> Cassette:
    return load(path, redact=redact)


def peek(path: Path) -> Header | None:
    """Just the header, or None if the file does not begin as a cassette."""
    try:
        if (header := first_record(path)) is None:
            return None
        if not is_current(header, "cassette"):
            header = next(current_lines(path, "cassette", read_text(path), may_be_cut=True))[1]
        return _read_header(HeaderRecord.model_validate(header))
    except (ValueError, FileError):
        return None


def size(path: Path) -> int | None:
    """How many exchanges its trunk has, or None if it is absent or damaged."""
    try:
        return len(load(path).trunk)
    except FileError:
        return None


def save(path: Path, cassette: Cassette) -> None:
    vcrpy.refuse_writing(path)
    replace_file(path, map(to_line, _records(cassette)))


def header_record(header: Header) -> dict[str, Json]:
    values = {field.name: getattr(header, field.name) for field in fields(header)}
    values["recorded_at"] = header.recorded_at.isoformat(timespec="seconds")
    values["prices"] = {model: price.to_json() for model, price in sorted(header.prices.items())}
    if header.fork:
        facts = vars(header.fork).items()
        values["fork"] = {name: f"{one:f}" if isinstance(one, Decimal) else one for name, one in facts}
    return {"type": "cassette", "version": VERSIONS["cassette"], **set_only(**values)}


def exchange_record(exchange: Exchange, requests: RequestWriter) -> dict[str, Json]:
    # What a reviewer reads comes first, and the times, which differ in every recording, last.
    return set_only(
        type=exchange.kind,
        index=exchange.index,
        parent=exchange.parent,
        request=requests.write(exchange.index, exchange.request),
        reply=write_reply(exchange.reply),
        ending=None if exchange.ending == "complete" else exchange.ending,
        detail=exchange.detail,
        started=round(exchange.started, 3),
        duration=round(exchange.duration, 3),
        overlaps=exchange.overlaps or None,
    )


@contextmanager
def blaming(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        place = ".".join(map(str, first["loc"]))
        if first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            cause = f"{clip(place, 160)}: this format has no such field"
            raise bad_line(path, number, cause, "Take it out, or upgrade replay-harness.") from None
        raise bad_line(path, number, clip(f"{place}: {first['msg']}", 200)) from None
    except (ValueError, RecursionError) as error:
        raise bad_line(path, number, clip(str(error), 200).rstrip(".")) from None


def missing(path: Path, remedy: str) -> FileError:
    return FileError(f"There is no cassette at {shown(path)}. Record it: {remedy}")


def _records(cassette: Cassette) -> Iterator[Json]:
    yield header_record(cassette.header)
    requests = RequestWriter()
    for exchange in cassette.trunk:
        yield exchange_record(exchange, requests)
    for branch in cassette.branches:
        when = branch.recorded_at.isoformat(timespec="seconds")
        yield {"type": "branch", "scenario": branch.scenario, "prefix": branch.prefix, "recorded_at": when}
        for exchange, applied in zip(branch.exchanges, branch.applied, strict=True):
            yield {**exchange_record(exchange, requests), **set_only(applied=list(applied) or None)}
    size = len(cassette.trunk) + sum(len(branch.exchanges) for branch in cassette.branches)
    outcome = cassette.outcome
    ending = {"status": outcome.status, "output": outcome.output} if outcome else {}
    if outcome and (state := outcome.footprint):
        ending["state"] = {"watches": state.watches, "changes": list(map(astuple, state.marks))}
        ending["state"] |= set_only(own=state.own or None)
    yield {"type": "outcome", "exchanges": size, **ending}


def _validated(line: Json) -> AnyRecord:
    kind = line.get("type") if isinstance(line, dict) else None
    if not isinstance(kind, str) or kind not in BY_TYPE:
        raise ValueError(f"a line's type is one of {', '.join(BY_TYPE)}, not {brief(kind, 40)}")
    return BY_TYPE[kind].model_validate(line)


def _read_state(record: StateRecord | None) -> Footprint | None:
    if record is None:
        return None
    if any(watch >= len(record.watches) for watch, *_ in record.changes):
        raise ValueError("a change belongs to a watch that is not listed")
    if any(number >= len(record.changes) for number in record.own):
        raise ValueError("`own` names a change that is not listed")
    return Footprint(record.watches, tuple(Mark(*change) for change in record.changes), record.own)


def _read_header(record: HeaderRecord) -> Header:
    values = {field.name: getattr(record, field.name) for field in fields(Header)}
    values["prices"] = {
        model: Price.from_json(price.model_dump(exclude_none=True)) for model, price in record.prices.items()
    }
    return Header(**values)


def _read_exchange(record: HttpRecord | FunctionRecord | McpRecord, requests: RequestReader) -> Exchange:
    if record.parent is not None and record.parent >= record.index:
        raise ValueError(f"its parent, exchange {record.parent}, does not come before it")
    if record.reply is None and record.ending == "complete":
        raise ValueError("it is complete, yet has no reply")
    return Exchange(
        record.index,
        record.type,
        requests.read(record.index, record.request),
        read_reply(record.reply, record.duration),
        record.ending,
        record.started,
        record.duration,
        record.parent,
        record.detail,
        record.overlaps,
    )
