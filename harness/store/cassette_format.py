"""Converts a cassette to and from its lines.

A cassette is a JSON Lines file: a header, the exchanges of the trunk, each branch followed by its
exchanges, a line for each judge, the result of its case if it belongs to a data set, and a closing outcome.
"""

from collections.abc import Iterator
from dataclasses import asdict, astuple, fields, replace
from decimal import Decimal
from pathlib import Path

from harness.core.cassette import Branch, CaseResult, Cassette, Header, JudgeCalls, Outcome
from harness.core.exchange import Exchange, HttpRequest, Json, Kind, set_only
from harness.core.mcp import annotated
from harness.core.mcp_tasks import with_settled_calls
from harness.core.prices import Price
from harness.core.reach import Reach
from harness.core.text import brief
from harness.core.watch import Footprint, Mark
from harness.core.workspace import to_json
from harness.dialects import recognise
from harness.engine.secrets.redaction import highest_number
from harness.store.formats import VERSIONS, current_lines
from harness.store.lines import line_error, to_line
from harness.store.payloads import RequestReader, RequestWriter, read_reply, write_reply
from harness.store.records import (
    BY_TYPE,
    AnyRecord,
    BranchRecord,
    CaseRecord,
    FunctionRecord,
    HeaderRecord,
    HttpRecord,
    JudgeRecord,
    McpRecord,
    OutcomeRecord,
    PriceRecord,
    StateRecord,
    validating_line,
)

EXPORT_ATTRIBUTE = "harness.cassette"
"""The attribute of an exported trace's root span that holds these lines."""


def parse(path: Path, text: str, *, draft: bool = False) -> Cassette:
    """Return the cassette in the text of a file. Raise a FileError that names the line if it is damaged."""
    lines = current_lines(path, "cassette", text, may_be_cut=draft)
    number, first = next(lines)
    with validating_line(path, number):
        header = read_header(HeaderRecord.model_validate(first))
    requests = RequestReader()
    exchanges: list[Exchange] = []
    applied: list[tuple[int, ...]] = []
    branch_starts: list[tuple[int, BranchRecord]] = []
    judges: list[JudgeCalls] = []
    case: CaseResult | None = None
    outcome_record: OutcomeRecord | None = None
    for number, line in lines:
        with validating_line(path, number):
            record = _validate(line)
            position = len(exchanges)
            if outcome_record is not None or isinstance(record, HeaderRecord):
                raise ValueError(f"a {record.type!r} line does not belong here")
            if isinstance(record, OutcomeRecord):
                if record.exchanges != position:
                    raise ValueError(f"it counts {record.exchanges} exchanges, but {position} come before it")
                outcome_record = record
            elif isinstance(record, JudgeRecord):
                judges.append(_read_judge(record))
            elif isinstance(record, CaseRecord):
                case = CaseResult(record.test, record.id, record.passed, record.group)
            elif isinstance(record, BranchRecord):
                branch_starts.append((position, record))
                trunk_length = branch_starts[0][0]
                if record.prefix > trunk_length:
                    raise ValueError(
                        f"the branch starts after {record.prefix} exchanges, but the trunk has {trunk_length}"
                    )
            elif not draft and record.index != position:
                raise ValueError(f"expected exchange {position}, but found exchange {record.index}")
            else:
                exchanges.append(_read_exchange(record, requests))
                applied.append(record.applied)
    if outcome_record is None and not draft:
        raise line_error(path, number, "the file is cut off after this line: its closing outcome is missing")
    outcome = None
    if outcome_record is not None and outcome_record.status:
        with validating_line(path, number):
            outcome = Outcome(outcome_record.status, outcome_record.output, _read_state(outcome_record.state))
    exchanges = with_settled_calls(annotated(list(map(_with_current_kind, exchanges))))
    boundaries = [*(start for start, _ in branch_starts), len(exchanges)]
    branches = tuple(
        Branch(
            branch.scenario,
            branch.prefix,
            branch.recorded_at,
            tuple(exchanges[start:stop]),
            tuple(applied[start:stop]),
        )
        for (start, branch), stop in zip(branch_starts, boundaries[1:], strict=True)
    )
    trunk = sorted(exchanges[: boundaries[0]], key=lambda exchange: exchange.index)
    return Cassette(header, tuple(trunk), outcome, highest_number(text), branches, tuple(judges), case)


def to_lines(cassette: Cassette) -> Iterator[bytes]:
    """Return the lines that store a cassette."""
    return map(to_line, _records(cassette))


def header_record(header: Header) -> dict[str, Json]:
    """Return the record that stores a cassette's header."""
    values = {field.name: getattr(header, field.name) for field in fields(header)}
    values["recorded_at"] = header.recorded_at.isoformat(timespec="seconds")
    values["prices"] = {model: price.to_json() for model, price in sorted(header.prices.items())}
    values["machine"] = dict(header.machine) or None
    if header.fork:
        values["fork"] = {
            name: f"{value:f}" if isinstance(value, Decimal) else value
            for name, value in vars(header.fork).items()
        }
    if header.declared:
        values["declared"] = {name: value for name, value in vars(header.declared).items() if value} or None
    if header.trace:
        values["trace"] = asdict(header.trace)
    if header.tools:
        values["tools"] = [set_only(**asdict(tool)) for tool in header.tools]
    return {"type": "cassette", "version": VERSIONS["cassette"], **set_only(**values)}


def exchange_record(exchange: Exchange, requests: RequestWriter) -> dict[str, Json]:
    """Return the record that stores an exchange. Its request may refer to earlier ones in `requests`."""
    # The fields that a reviewer reads come first. The times differ in every recording, so they come last.
    return set_only(
        type=exchange.kind,
        index=exchange.index,
        parent=exchange.parent,
        request=requests.write(exchange.index, exchange.request),
        reply=write_reply(exchange.reply),
        ending=None if exchange.ending == "complete" else exchange.ending,
        detail=exchange.detail,
        stale=exchange.stale,
        files=to_json(exchange.files) if exchange.files else None,
        reach=exchange.reach and _reach_record(exchange.reach),
        started=round(exchange.started, 6),
        duration=round(exchange.duration, 3),
        overlaps=exchange.overlaps or None,
        ended=None if exchange.ended is None else round(exchange.ended, 6),
    )


def _reach_record(reach: Reach) -> Json:
    return asdict(reach, dict_factory=lambda pairs: {name: value for name, value in pairs if value})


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
    yield from map(_judge_record, cassette.judges)
    if case := cassette.case:
        yield set_only(type="case", passed=case.passed, id=case.id, test=case.test, group=case.group)
    yield _outcome_record(cassette)


def _judge_record(judge: JudgeCalls) -> dict[str, Json]:
    requests = RequestWriter()
    return set_only(
        type="judge",
        scenario=judge.scenario,
        number=judge.number,
        reusable=None if judge.is_reusable else False,
        calls=[exchange_record(exchange, requests) for exchange in judge.recording.trunk],
        header=header_record(judge.recording.header),
    )


def _read_judge(record: JudgeRecord) -> JudgeCalls:
    if [call.index for call in record.calls] != list(range(len(record.calls))):
        raise ValueError("the judge's calls are not numbered in order from 0")
    requests = RequestReader()
    calls = [_with_current_kind(_read_exchange(call, requests)) for call in record.calls]
    recording = Cassette(read_header(record.header), tuple(with_settled_calls(annotated(calls))))
    return JudgeCalls(record.scenario, record.number, recording, record.reusable)


def _outcome_record(cassette: Cassette) -> dict[str, Json]:
    total = len(cassette.trunk) + sum(len(branch.exchanges) for branch in cassette.branches)
    record: dict[str, Json] = {"type": "outcome", "exchanges": total}
    if outcome := cassette.outcome:
        record |= {"status": outcome.status, "output": outcome.output}
        if footprint := outcome.footprint:
            record["state"] = {
                "watches": footprint.watches,
                "changes": list(map(astuple, footprint.marks)),
                **set_only(own=footprint.own or None),
            }
    return record


def _validate(line: Json) -> AnyRecord:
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


def read_header(record: HeaderRecord) -> Header:
    """Return the header that a record stores."""
    values = {field.name: getattr(record, field.name) for field in fields(Header)}
    values["prices"] = {model: Price.from_json(_price_json(price)) for model, price in record.prices.items()}
    return Header(**values)


def _price_json(record: PriceRecord) -> dict[str, Json]:
    return {**set_only(**vars(record)), "tiers": [set_only(**vars(tier)) for tier in record.tiers]}


def _read_exchange(record: HttpRecord | FunctionRecord | McpRecord, requests: RequestReader) -> Exchange:
    if record.parent is not None and record.parent >= record.index:
        raise ValueError(f"its parent, exchange {record.parent}, does not come before it")
    if record.reply is None and record.ending == "complete":
        raise ValueError("it is marked complete, but has no reply")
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
        record.ended,
        stale=record.stale,
        reach=record.reach,
        files=record.files,
    )


def _with_current_kind(exchange: Exchange) -> Exchange:
    """Return an HTTP exchange with the kind that its request has now, since the known routes change."""
    if exchange.kind not in ("http", "model") or not isinstance(exchange.request, HttpRequest):
        return exchange
    kind: Kind = "model" if recognise(exchange.request) else "http"
    return exchange if kind == exchange.kind else replace(exchange, kind=kind)
