"""One small run, written out in each container and vocabulary. The fuzzer starts from these too."""

import base64
import json

ARGUMENTS = '{"order": "A1"}'
CALL = {"id": "call_1", "type": "function", "function": {"name": "look_up", "arguments": ARGUMENTS}}
MESSAGES = [
    {"role": "system", "content": "You run the café."},
    {"role": "user", "content": "Where is A1?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "shipped"},
    {"role": "assistant", "content": "It has shipped."},
]
PARTS = [
    {"role": "system", "parts": [{"type": "text", "content": "You run the café."}]},
    {"role": "user", "parts": [{"type": "text", "content": "Where is A1?"}]},
    {
        "role": "assistant",
        "parts": [{"type": "tool_call", "id": "call_1", "name": "look_up", "arguments": {"order": "A1"}}],
    },
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "call_1", "response": "shipped"}]},
    {"role": "assistant", "parts": [{"type": "text", "content": "It has shipped."}]},
]
ANTHROPIC = [
    MESSAGES[1],
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "call_1", "name": "look_up", "input": {"order": "A1"}}],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": "shipped"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "It has shipped."}]},
]
RESPONSES = [
    *MESSAGES[:2],
    {"type": "reasoning", "id": "rs_1", "summary": []},
    {"type": "function_call", "call_id": "call_1", "name": "look_up", "arguments": ARGUMENTS},
    {"type": "function_call_output", "call_id": "call_1", "output": "shipped"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "It has shipped."}]},
]
REPLIES = (2, 4)
"""The positions of the model's replies among the messages."""
TRACE = "0af7651916cd43dd8448eb211c80319c"
START = 1_790_000_000
MODEL = "gpt-4o-mini"


def body(at):
    return {"model": MODEL, "messages": MESSAGES[:at], "temperature": 0}


def reply(at):
    usage = {"prompt_tokens": 10, "completion_tokens": 2}
    return {"id": f"reply-{at}", "choices": [{"message": MESSAGES[at]}], "usage": usage}


def genai(at):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": MODEL,
        "gen_ai.input.messages": json.dumps(PARTS[:at]),
        "gen_ai.output.messages": json.dumps([PARTS[at]]),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 2,
    }


def openinference(at):
    return {
        "openinference.span.kind": "LLM",
        "input.value": json.dumps(body(at)),
        "output.value": json.dumps(reply(at)),
    }


def openllmetry(at):
    attributes = {"llm.request.type": "chat", "gen_ai.request.model": MODEL}
    attributes |= {"gen_ai.usage.prompt_tokens": 10, "gen_ai.usage.completion_tokens": 2}
    places = [*(f"gen_ai.prompt.{number}" for number in range(at)), "gen_ai.completion.0"]
    for place, message in zip(places, MESSAGES, strict=False):
        attributes |= {f"{place}.{name}": value for name, value in message.items() if isinstance(value, str)}
        for name, value in {"id": "call_1", **CALL["function"]}.items() if "tool_calls" in message else ():
            attributes[f"{place}.tool_calls.0.{name}"] = value
    return attributes


def span(at, attributes, trace=TRACE, **fields):
    """Return a span of OTLP JSON."""
    return {
        "traceId": trace,
        "spanId": f"{at:016x}",
        "parentSpanId": "f" * 16,
        "startTimeUnixNano": str((START + at) * 10**9),
        "endTimeUnixNano": str((START + at + 1) * 10**9),
        "attributes": [
            {
                "key": name,
                "value": {"stringValue": value} if isinstance(value, str) else {"intValue": str(value)},
            }
            for name, value in attributes.items()
        ],
        **fields,
    }


def otlp(*spans, scope="app"):
    return {"resourceSpans": [{"scopeSpans": [{"scope": {"name": scope}, "spans": list(spans)}]}]}


def otlp_protobuf(export):
    from google.protobuf.json_format import ParseDict
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    def with_base64_ids(fields):
        return {name: _base64(value) if name.endswith("Id") else value for name, value in fields.items()}

    return ParseDict(
        json.loads(json.dumps(export), object_hook=with_base64_ids), TracesData()
    ).SerializeToString()


def _base64(hex_id):
    return base64.b64encode(bytes.fromhex(hex_id)).decode()


def _iso(at):
    return f"2026-09-21T14:13:2{at}Z"


def _phoenix(at):
    def listed(messages):
        return [
            {
                f"message.{name}": [
                    {
                        "tool_call.id": "call_1",
                        "tool_call.function.name": "look_up",
                        "tool_call.function.arguments": ARGUMENTS,
                    }
                ]
                if name == "tool_calls"
                else value
                for name, value in message.items()
            }
            for message in messages
        ]

    llm = {
        "model_name": MODEL,
        "input_messages": listed(MESSAGES[:at]),
        "output_messages": listed([MESSAGES[at]]),
    }
    llm["token_count"] = {"prompt": 10, "completion": 2}
    context = {"trace_id": TRACE, "span_id": f"{at:016x}"}
    return {"context": context, "span_kind": "LLM", "start_time": _iso(at), "attributes": {"llm": llm}}


def _mlflow(at):
    attributes = {
        "mlflow.spanType": "CHAT_MODEL",
        "mlflow.spanInputs": body(at),
        "mlflow.spanOutputs": reply(at),
    }
    return {
        "trace_id": _base64(TRACE),
        "span_id": _base64(f"{at:016x}"),
        "start_time_unix_nano": (START + at) * 10**9,
        "attributes": {name: json.dumps(value) for name, value in attributes.items()},
    }


def _each(make):
    return [make(at) for at in reversed(REPLIES)]  # No container promises an order.


EXPORTS = {
    "otlp": otlp(*_each(lambda at: span(at, genai(at)))),
    "openinference": otlp(*_each(lambda at: span(at, openinference(at)))),
    "tempo": {
        "batches": [{"instrumentationLibrarySpans": [{"spans": _each(lambda at: span(at, openllmetry(at)))}]}]
    },
    "jaeger": {
        "data": [
            {
                "spans": _each(
                    lambda at: {
                        "traceID": TRACE,
                        "spanID": f"{at:016x}",
                        "startTime": (START + at) * 10**6,
                        "tags": [{"key": name, "value": value} for name, value in genai(at).items()],
                    }
                )
            }
        ]
    },
    "dump": _each(
        lambda at: {
            "context": {"trace_id": int(TRACE, 16), "span_id": at},
            "start_time": [START + at, 0],
            "attributes": genai(at),
        }
    ),
    "phoenix": _each(_phoenix),
    "logfire": {
        "rows": _each(
            lambda at: {
                "trace_id": TRACE,
                "span_id": f"{at:016x}",
                "start_timestamp": _iso(at),
                "attributes": json.dumps(genai(at)),
            }
        )
    },
    "langfuse": {
        "id": TRACE,
        "observations": _each(
            lambda at: {
                "id": str(at),
                "type": "GENERATION",
                "startTime": _iso(at),
                "model": MODEL,
                "input": json.dumps(json.dumps(MESSAGES[:at])),
                "output": MESSAGES[at],
                "usageDetails": {"input": 6, "input_cache_read": 4, "output": 2},
            }
        ),
    },
    "langsmith": {
        "post": _each(
            lambda at: {
                "id": str(at),
                "trace_id": TRACE,
                "run_type": "llm",
                "start_time": _iso(at),
                "inputs": body(at),
            }
        ),
        "patch": _each(
            lambda at: {"trace_id": TRACE, "dotted_order": f"1Z{at}", "outputs": json.dumps(reply(at))}
        ),
    },
    "mlflow": {"info": {"trace_id": TRACE}, "data": {"spans": _each(_mlflow)}},
    "braintrust": [
        *_each(
            lambda at: {
                "span_id": str(at),
                "root_span_id": TRACE,
                "span_attributes": {"type": "llm"},
                "input": MESSAGES[:at],
                "metadata": {"model": MODEL},
                "metrics": {"start": START + at},
            }
        ),
        *_each(
            lambda at: {
                "span_id": str(at),
                "root_span_id": TRACE,
                "output": reply(at)["choices"],
                "metrics": reply(at)["usage"],
            }
        ),
    ],
    "openai messages": MESSAGES,
    "responses messages": RESPONSES,
    "anthropic messages": {"system": MESSAGES[0]["content"], "messages": ANTHROPIC},
    "rows of messages": [{"conversation_id": 7, **message} for message in MESSAGES],
}
