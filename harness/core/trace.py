"""A run that another tool traced, in a form that is the same for every source and every provider.

A trace seldom holds a whole request. So each field of a request is in one of three states: the trace holds
it, the agent did not send it (the source would have recorded it), or it is unknown.
"""

from dataclasses import field
from datetime import datetime
from typing import Any, Literal, TypeAlias

from harness.core.conversation import Entry
from harness.core.exchange import Json
from harness.core.lazy import dataclass
from harness.core.usage import Finish, ToolCall, Usage

FieldState: TypeAlias = Literal["held", "not_sent", "unknown"]

HIDDEN: Json = {"$hidden": True}
"""Stands for a text, arguments or a result that the source hid. Its value is unknown."""

EVERY_PARAMETER = "*"
"""In `TracedRequest.recorded`, says that the source records every parameter that is sent."""

RESPONSE_SCHEMA = "response_schema"
"""In `TracedRequest.parameters`, the reply's JSON Schema, from a source that loses the rest of its format."""

# Parts of a request, other than parameters, that `TracedRequest.unknown` can name.
SYSTEM_PROMPT = "system_prompt"
STRICT = "tools.strict"
TEXT_BESIDE_CALLS = "text_beside_calls"
EMPTY_RESULTS = "empty_results"
DATED_MODEL = "model.date"
"""The source stores the model that replied, whose name may have a date that the request's did not have."""


@dataclass(frozen=True, slots=True)
class ToolDefinition:
    """A tool that a request offers to the model."""

    name: str
    description: str = ""
    schema: Json = None
    """The JSON Schema of its arguments, or None if there is none or the trace does not hold it."""
    strict: bool | None = None


@dataclass(frozen=True, slots=True)
class TracedRequest:
    """What a trace holds of one model request."""

    entries: tuple[Entry, ...] | None
    """The system prompt and the history, without the model's reasoning. None if they are unknown."""
    model: str | None = None
    """The model, or None if it is unknown."""
    tools: tuple[ToolDefinition, ...] | None = None
    """The tools. An empty tuple means that none was sent, and None that they are unknown."""
    parameters: dict[str, Json] = field(default_factory=dict)
    """The parameters that the trace holds, by their neutral names."""
    recorded: tuple[str, ...] = ()
    """The parameters that the source records if they are sent."""
    defaults: dict[str, Json] = field(default_factory=dict)
    """Parameters that were either not sent or sent with this value, since the source fills in defaults."""
    unknown: tuple[str, ...] = ()
    """Parameters that the source loses in spite of `recorded`, and other parts that it loses."""

    def state(self, parameter: str) -> FieldState:
        """Return what the trace says about a parameter. One of the `defaults` counts as not sent."""
        if parameter in self.parameters:
            return "held"
        if parameter in self.defaults:
            return "not_sent"
        if parameter not in self.unknown and (parameter in self.recorded or EVERY_PARAMETER in self.recorded):
            return "not_sent"
        return "unknown"


@dataclass(frozen=True, slots=True)
class TracedReply:
    """What the model answered."""

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls. The id of a call is empty if the trace does not hold it."""
    finish: Finish | None = None
    usage: Usage = field(default_factory=Usage)
    """The model that replied and the token counts. Each is None if the trace does not hold it."""
    id: str | None = None
    reasoning: tuple[Json, ...] = ()
    """The model's reasoning as `{"text", "signature", "id"}` objects, each with the fields that are held."""


@dataclass(frozen=True, slots=True)
class TracedFailure:
    """Why a model call failed."""

    message: str
    status: int | None = None
    """The HTTP status, if the trace or the message gives it."""


@dataclass(frozen=True, slots=True)
class ModelCall:
    """One call of a model. It has either a reply or a failure."""

    request: TracedRequest
    reply: TracedReply | None = None
    failure: TracedFailure | None = None
    provider: str | None = None
    started: float = 0.0
    """When the call began, in seconds since the start of the run."""
    duration: float = 0.0


@dataclass(frozen=True, slots=True)
class ToolRun:
    """One run of a tool, known from its own span, from the result that the model was given, or from both."""

    name: str
    arguments: Json = None
    result: Json = None
    """The result as the model was given it, or else as the tool's span holds it. It may be `HIDDEN`."""
    error: str | None = None
    """The message of the tool's failure, if its span or its result says that it failed."""
    call_id: str = ""
    """The id of the model's call. It is empty if the trace has no id, or no reply asked for this run."""
    started: float = 0.0
    duration: float = 0.0


# The docstrings of this class are part of docs/cassette.schema.json.
@dataclass(frozen=True)
class TraceOrigin:
    """The trace that a cassette was imported from, and what the traced run was given."""

    id: str
    format: str
    """The container, such as otlp or langfuse."""
    source: str = ""
    """What wrote the model calls, such as openinference."""
    input: Any = None
    """The last user message of the first model call."""
    turns: tuple[Any, ...] = ()
    """Everything that the user said during the run, in order, beginning with `input`."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """Other fields that were stored with the run, such as `task_id`, `trial` and `reward`."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trace:
    """One traced run."""

    origin: TraceOrigin
    steps: tuple[ModelCall | ToolRun, ...]
    """The model calls and the tool runs, in the order in which they began."""
    started_at: datetime | None = None
