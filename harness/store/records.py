"""The records that validate each line of a cassette, in the current format.

The published JSON Schema is generated from these classes, and their docstrings are its descriptions. So
adding or changing a docstring on a record changes docs/cassette.schema.json. Other notes are comments.
"""
# Validation copies a mutable default.
# ruff: noqa: RUF012

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic_core import ValidationError, core_schema

from harness.core.cassette import Declared, Forked, Status
from harness.core.exchange import BodyForm, Ending
from harness.core.reach import Reach
from harness.core.text import clip
from harness.core.tools import DiscoveredTool
from harness.core.trace import TraceOrigin
from harness.core.workspace import FolderChanges
from harness.store.lines import line_error
from harness.store.validation import Record, Schema, before, by_type, limits

_TIMESTAMP = r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)$"


def _require_time_zone(value: object) -> object:
    if not isinstance(value, str) or not re.match(_TIMESTAMP, value):
        raise ValueError("it must be a time with its zone, such as 2025-03-01T09:00:00Z")
    return value


def _require_integer_steps(fork: object) -> object:
    """Check a fork's step numbers, since pydantic would accept "1" or true for an int in a dataclass."""
    if isinstance(fork, dict):
        made_up = fork.get("made_up")
        steps = [fork.get("at", 0), *(made_up if isinstance(made_up, list) else ())]
        if any(type(step) is not int for step in steps):
            raise ValueError("`at` and `made_up` must hold whole numbers")
    return fork


def _validate_and_keep(value: object, validate: Callable[[object], object]) -> object:
    """Validate an object, but return the original dict instead of a record.

    A server may add any field, and pydantic rejects a field name that contains half of a surrogate pair.
    """
    if isinstance(value, dict):
        validate({name.encode(errors="replace").decode(): field for name, field in value.items()})
        return value
    return validate(value)


def _verbatim(schema: Schema) -> Schema:
    return core_schema.no_info_wrap_validator_function(_validate_and_keep, schema)


StrictBool = Annotated[bool, limits(strict=True)]
StrictInt = Annotated[int, limits(strict=True)]
StrictFloat = Annotated[float, limits(strict=True)]
Count = Annotated[int, limits(ge=0, strict=True)]
Seconds = Annotated[float, limits(ge=0, allow_inf_nan=False, strict=True)]
Timestamp = Annotated[
    datetime, limits(metadata={"pydantic_js_updates": {"pattern": _TIMESTAMP}}), before(_require_time_zone)
]
Rate = str | StrictInt | StrictFloat | None
Layout = Annotated[str, limits(pattern=r"^(compact|spaced|indented)(-ascii)?(-newline)?$")]
HeaderLine = Annotated[str, limits(pattern=r"^[^:\s]+: [^\r\n]*$")]


class RatesRecord(Record):
    """The rates that a price and each of its tiers can have."""

    input: Rate = None
    output: Rate = None
    cache_read: Rate = None
    cache_write: Rate = None
    cache_write_1h: Rate = None
    input_audio: Rate = None
    output_audio: Rate = None
    cache_write_12h: Rate = None
    cache_audio_read: Rate = None
    web_searches: Rate = None
    requests: Rate = None


class TierRecord(RatesRecord):
    """Rates that replace the usual ones for a call with more input tokens than `above`."""

    above: Count


class PriceRecord(RatesRecord):
    """In USD per million tokens, but for `web_searches` and `requests`, which are per thousand."""

    tiers: tuple[TierRecord, ...] = ()


class HeaderRecord(Record):
    """The first line."""

    type: Literal["cassette"]
    version: Literal[1, 2]
    recorded_at: Timestamp
    harness: str
    task: str
    """A pytest node id, a command, or a callable's name."""
    recorder: Literal["pytest", "cli", "python", "vcrpy", "trace", "capture"] = "python"
    record: Literal["all", "missing"] = "all"
    commit: str | None = None
    """The git commit of the project that was recorded."""
    clients: tuple[str, ...] = ()
    """Each User-Agent."""
    models: tuple[str, ...] = ()
    """As the replies name them."""
    prices: dict[str, PriceRecord] = {}
    """The rates then in force, by model."""
    price_table: str | None = None
    secret_variables: tuple[str, ...] = ()
    """The names of the environment variables whose values were redacted."""
    reasoning: Literal["keep", "drop"] = "keep"
    note: str | None = None
    declared: Declared | None = None
    fork: Annotated[Forked | None, before(_require_integer_steps)] = None
    tools: tuple[DiscoveredTool, ...] | None = None
    """The discovered tools that were called. Absent if the recorder did not look for any."""
    trace: TraceOrigin | None = None
    """The trace that the cassette was imported from, if it was."""
    machine: dict[str, str] = {}
    """The recording's folders, user name, host name and platform, if they occur in the cassette."""


class HttpRequestRecord(Record):
    method: str
    url: str
    form: BodyForm = "none"
    base: Count | None = None
    """The earlier exchange that $same, $text and $items in `body` and `headers` refer to."""
    body: Any = None
    headers: list[HeaderLine] | dict[Literal["$same"], Literal[True]] = []


class FunctionRequestRecord(Record):
    function: str
    base: Count | None = None
    """The earlier exchange that $same, $text and $items in `arguments` refer to."""
    arguments: dict[str, Any]
    defaults: tuple[str, ...] = ()
    """The arguments that had their default value."""


class Binary(Record):
    base64: str


class HttpReplyRecord(Record):
    """It has at most one of `body`, `text`, `base64` and `chunks`."""

    status: Annotated[int, limits(ge=100, le=999, strict=True)]
    body: Any = None
    """JSON whose exact bytes follow from `layout`."""
    layout: Layout | None = None
    text: str | None = None
    base64: str | None = None
    chunks: list[tuple[Seconds, str | Binary]] | None = None
    """A stream, as [seconds since the request, data]."""
    headers: list[HeaderLine] = []


class RaisedRecord(Record):
    type: str
    message: str
    state: Any = None


class FunctionReplyRecord(Record):
    value: Any = None
    error: RaisedRecord | None = None
    items: list[Any] | None = None
    """What a generator yielded."""


class McpRequestRecord(Record):
    server: str
    """Its URL, or the word of its command that names it."""
    method: str
    """Also `answer`, to a request from the server, and `unprompted`, for what it says between calls."""
    name: str | None = None
    """The tool, or what is answered."""
    base: Count | None = None
    """The earlier exchange that $same, $text and $items in `arguments` refer to."""
    arguments: dict[str, Any]
    """A tool's arguments, or another method's params."""
    params: dict[str, Any] = {}
    """The rest of a tool call's params."""


class McpErrorRecord(Record):
    unknown_fields = "ignore"

    code: Any
    message: str


class McpMessageRecord(Record):
    """A notification, or with an `id` a request, from the server."""

    unknown_fields = "ignore"

    method: str
    params: dict[str, Any] = {}


class McpAnsweredRecord(Record):
    answered: StrictInt | str
    """The server went on once the client had answered its request with this id."""


class McpAfterRecord(Record):
    after: Count
    """The server went on once calls on the connection had begun or ended this many times."""


class McpTaskRecord(Record):
    task: dict[str, Any]
    """The call ran as a task, which the server announced with this result. It is empty if it was made up."""


McpItemRecord = McpMessageRecord | McpAnsweredRecord | McpAfterRecord | McpTaskRecord


class McpReplyRecord(Record):
    messages: list[Annotated[McpItemRecord, _verbatim]] | None = None
    """What came before the result."""
    result: Any = None
    error: Annotated[McpErrorRecord, _verbatim] | None = None


class ExchangeRecord(Record):
    """The fields that every kind of exchange has."""

    index: Count
    parent: Count | None = None
    """The declared function inside which the call was made."""
    ending: Ending = "complete"
    detail: str | None = None
    started: Seconds = 0
    duration: Seconds = 0
    overlaps: Count = 0
    """How many of the later exchanges began before this one had ended."""
    ended: Seconds | None = None
    """When the agent had the end of it. Calls that overlapped finish in this order in a replay."""
    stale: str | None = None
    """How the request was changed after the reply was recorded. Its evidence is then `stale`."""
    applied: tuple[Annotated[int, limits(ge=-1, strict=True)], ...] = ()
    """In a branch: the trunk's effects that had been applied by then. -1 is any other effect."""
    reach: Reach | None = None
    """The files and hosts that a function reached. Absent if it was not observed."""
    files: tuple[FolderChanges, ...] = ()
    """What the call changed in watched folders. A replay makes these changes in its place."""


class HttpRecord(ExchangeRecord):
    """A model call, or a tool call over HTTP."""

    type: Literal["model", "http"]
    request: HttpRequestRecord
    reply: HttpReplyRecord | None = None


class FunctionRecord(ExchangeRecord):
    """A call of a declared Python function."""

    type: Literal["function"]
    request: FunctionRequestRecord
    reply: FunctionReplyRecord | None = None


class McpRecord(ExchangeRecord):
    """An MCP request. Its reply is stored as HTTP only if it was not a JSON-RPC message under status 200."""

    type: Literal["mcp"]
    request: McpRequestRecord
    reply: McpReplyRecord | HttpReplyRecord | None = None


class BranchRecord(Record):
    """The exchanges that follow, up to the next branch or the outcome, were recorded after these faults."""

    type: Literal["branch"]
    scenario: str
    prefix: Count
    """How many of the trunk's exchanges it rests on."""
    recorded_at: Timestamp


class JudgeRecord(Record):
    """The calls of one judge. They are not among the exchanges that the outcome counts."""

    type: Literal["judge"]
    scenario: str
    number: Count
    """Which of the task's judges this is, counted from 0."""
    reusable: StrictBool = True
    """False if the reply could not be read, so that a new recording asks again."""
    calls: list[Annotated[HttpRecord | FunctionRecord | McpRecord, by_type]]
    header: HeaderRecord


class CaseRecord(Record):
    """Whether the recorded run got its case of a data set right."""

    type: Literal["case"]
    passed: StrictBool
    id: str
    test: str
    group: str | None = None
    """The case's value in the field that the score is broken down by."""


class StateRecord(Record):
    """What the trunk's run left changed in watched state."""

    watches: tuple[str, ...]
    """The kind of each."""
    changes: tuple[tuple[Count, str, str, str], ...]
    """[watch, path or table, fingerprint before, fingerprint after]. An empty one means absent."""
    own: tuple[Count, ...] = ()
    """Which changes, counted from 0, the agent made outside any tool."""


class OutcomeRecord(Record):
    """The last line, with the trunk's outcome. A file without it is cut off."""

    type: Literal["outcome"]
    exchanges: Count
    """In the trunk and the branches together."""
    status: Status | None = None
    """Null where the run's outcome is not known."""
    output: Any = None
    state: StateRecord | None = None


AnyRecord = (
    HeaderRecord
    | HttpRecord
    | FunctionRecord
    | McpRecord
    | BranchRecord
    | JudgeRecord
    | CaseRecord
    | OutcomeRecord
)
BY_TYPE: dict[str, type[AnyRecord]] = {
    "cassette": HeaderRecord,
    "model": HttpRecord,
    "http": HttpRecord,
    "function": FunctionRecord,
    "mcp": McpRecord,
    "branch": BranchRecord,
    "judge": JudgeRecord,
    "case": CaseRecord,
    "outcome": OutcomeRecord,
}


@contextmanager
def validating_line(path: Path, number: int) -> Iterator[None]:
    """Turn a validation error in the block into a FileError that names the file and the line."""
    try:
        yield
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        location = ".".join(map(str, first["loc"]))
        if first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            cause = f"{clip(location, 160)}: this format has no such field"
            raise line_error(path, number, cause, "Remove it, or upgrade replay-harness.") from None
        raise line_error(path, number, clip(f"{location}: {first['msg']}", 200)) from None
    except (ValueError, RecursionError) as error:
        raise line_error(path, number, clip(str(error), 200).rstrip(".")) from None
