"""What each source of traces records and loses. A source is the library that wrote a model call's span.

To support another source, or a new quirk of one, add an entry to `SOURCES`. The first entry that fits a span
is used, so the more specific ones come first.
"""

from dataclasses import dataclass, field

from harness.core.exchange import Json
from harness.core.trace import EVERY_PARAMETER, STRICT, TEXT_BESIDE_CALLS
from harness.store.importers.spans import Span

_SAMPLING = ("temperature", "top_p", "frequency_penalty", "presence_penalty")
_OTEL = (*_SAMPLING, "max_tokens", "seed", "stop")
_CHOICES = ("tool_choice", "parallel_tool_calls", "reasoning_effort", "thinking")
STANDARD_PARAMETERS = (
    *(*_OTEL, *_CHOICES, "n", "user", "response_format", "logit_bias", "logprobs", "top_logprobs"),
    *("include", "store", "text", "truncation", "reasoning_summary", "previous_response_id", "service_tier"),
)
"""The parameters of OpenAI and Anthropic, for sources that store them among other things."""

_OTEL_CONTENT = (
    "Set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT (to SPAN_ONLY, or to true in older "
    "instrumentors) where the agent runs. If the content went to logs, name the logs file beside the spans."
)


@dataclass(frozen=True)
class Source:
    """How to recognise one source, and its quirks."""

    name: str
    scopes: tuple[str, ...] = ()
    """Prefixes of its instrumentation scopes."""
    markers: tuple[str, ...] = ()
    """Attributes that only it writes."""
    recorded: tuple[str, ...] = ()
    """The parameters that it records if they are sent."""
    unknown: tuple[str, ...] = ()
    """The parts of a request that it loses."""
    defaults: dict[str, Json] = field(default_factory=dict)
    """The values that it fills in for parameters that were not sent."""
    records_tools: bool = False
    """Whether a span without tools means that none was sent."""
    echoes_parameters: bool = False
    """Whether its parameters come from the reply, which has the provider's defaults too."""
    is_in_sdk: bool = False
    """Whether it sees the request as it is sent, so that its parameters can complete another source's."""
    system_last: bool = False
    """Whether it puts Anthropic's system prompt after the messages."""
    first_request_only: bool = False
    """Whether it records the messages of only the first call."""
    not_calls: str | None = None
    """Why its model spans cannot be replayed, if they cannot."""
    content_setting: str = _OTEL_CONTENT
    """How to make it record messages."""


_OPENLLMETRY_CONTENT = "Set TRACELOOP_TRACE_CONTENT=true where the agent runs."
_OPENINFERENCE_CONTENT = (
    "Unset OPENINFERENCE_HIDE_INPUTS, OPENINFERENCE_HIDE_OUTPUTS and the other OPENINFERENCE_HIDE_ variables "
    "where the agent runs."
)
_VERCEL_CONTENT = "Turn on recordInputs and recordOutputs in the telemetry settings of the call."

SOURCES = (
    Source(
        "claude-agent-sdk",
        markers=("claude.assistant.turn",),
        not_calls="Each block of one reply is a generation of its own, so its rows are not model calls and "
        "hold no requests. Record the agent with `harness record` instead.",
    ),
    Source(
        "anthropic-sdk",
        scopes=("com.anthropic.sdk",),
        recorded=("max_tokens", "stop", "thinking"),
        is_in_sdk=True,
        content_setting="Set ANTHROPIC_OPEN_TELEMETRY_TRACES_CONTENT_MODE where the agent runs, so that the "
        "Anthropic SDK records content.",
    ),
    Source(
        "pydantic-ai",
        scopes=("pydantic-ai",),
        markers=("model_request_parameters",),
        recorded=(*_SAMPLING, "seed"),
        unknown=(STRICT,),
        content_setting="Pass include_content=True in pydantic-ai's InstrumentationSettings.",
    ),
    Source(
        "vercel-ai",
        markers=("ai.operationId",),
        recorded=(*_SAMPLING, "seed", "stop"),
        records_tools=True,
        content_setting=_VERCEL_CONTENT,
    ),
    Source(
        "vercel-ai",
        scopes=("gen_ai",),
        recorded=(*_SAMPLING, "stop"),
        records_tools=True,
        content_setting=_VERCEL_CONTENT,
    ),
    Source(
        "google-adk",
        markers=("gcp.vertex.agent.llm_request",),
        records_tools=True,
        content_setting="Set ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS=true where the agent runs.",
    ),
    Source("any-agent", markers=("gen_ai.output",), first_request_only=True),
    Source("logfire", scopes=("logfire.",), markers=("request_data",), recorded=_OTEL, records_tools=True),
    Source(
        "openinference",
        scopes=("openinference.instrumentation.openai_agents",),
        echoes_parameters=True,
        content_setting=_OPENINFERENCE_CONTENT,
    ),
    Source(
        "openinference",
        scopes=("openinference.instrumentation.openai", "openinference.instrumentation.anthropic"),
        recorded=STANDARD_PARAMETERS,
        records_tools=True,
        content_setting=_OPENINFERENCE_CONTENT,
    ),
    Source(
        "openinference",
        markers=("llm.invocation_parameters", "llm.model_name", "llm.input_messages.0.message.role"),
        content_setting=_OPENINFERENCE_CONTENT,
    ),
    Source(
        "openllmetry",
        scopes=("opentelemetry.instrumentation.openai_agents",),
        unknown=(STRICT,),
        echoes_parameters=True,
        content_setting=_OPENLLMETRY_CONTENT,
    ),
    Source(
        "openllmetry",
        scopes=("opentelemetry.instrumentation.openai.v1", "opentelemetry.instrumentation.anthropic"),
        markers=("llm.request.type", "gen_ai.is_streaming"),
        recorded=_SAMPLING,
        unknown=(STRICT,),
        records_tools=True,
        content_setting=_OPENLLMETRY_CONTENT,
    ),
    Source(
        "opentelemetry",
        scopes=("opentelemetry.instrumentation.openai_v2",),
        recorded=(*_SAMPLING, "seed", "stop"),
        unknown=(STRICT, TEXT_BESIDE_CALLS),
    ),
    Source(
        "opentelemetry", scopes=("opentelemetry.instrumentation.genai.",), recorded=_OTEL, unknown=(STRICT,)
    ),
    Source(
        "mlflow",
        markers=("mlflow.spanType",),
        recorded=(EVERY_PARAMETER,),
        records_tools=True,
        content_setting="Remove the span processor that masks inputs and outputs.",
    ),
    Source(
        "langsmith",
        markers=("langsmith.run_type",),
        recorded=(EVERY_PARAMETER,),
        records_tools=True,
        content_setting="Unset LANGSMITH_HIDE_INPUTS and LANGSMITH_HIDE_OUTPUTS, and export whole runs.",
    ),
    Source(
        "braintrust",
        markers=("braintrust.type",),
        recorded=(*_OTEL, *_CHOICES),
        records_tools=True,
        system_last=True,
        content_setting="Export the rows with their input and output.",
    ),
    Source("opentelemetry", markers=("gen_ai.operation.name", "gen_ai.request.model"), unknown=(STRICT,)),
    Source("openinference", markers=("openinference.span.kind",), content_setting=_OPENINFERENCE_CONTENT),
    Source(
        "langfuse",
        markers=("langfuse.observation.type",),
        recorded=(*_SAMPLING, "max_tokens"),
        defaults={"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "n": 1},
        content_setting="Turn off any mask in the Langfuse client. A download may omit large inputs, so "
        "fetch the trace from Langfuse's API.",
    ),
)
_OTHER = Source("opentelemetry", unknown=(STRICT,))


def source_of(span: Span) -> Source:
    """Return the source that wrote a span. A marker can also be the span's name."""
    for source in SOURCES:
        if span.scope.startswith(source.scopes) or any(
            marker in span.attributes or marker == span.name for marker in source.markers
        ):
            return source
    return _OTHER
