"""Reads an OpenAI Chat Completions reply. A plain reply is treated as a stream of one frame."""

from dataclasses import field

from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.lazy import dataclass
from harness.core.usage import Finish, Reading, ToolCall, Usage
from harness.dialects import parsing, sse
from harness.dialects.stream_usage import stored_usage
from harness.dialects.values import as_text, content_text, count, mapping, mappings, parse, string

_SPECIAL_FRAME_FIELDS = frozenset({"error", "x_groq"})
_SPECIAL_CHOICE_FIELDS = frozenset({"error", "usage", "stop_reason"})


def read(request: HttpRequest, reply: HttpReply | None) -> Reading:
    """Return the usage, text and tool calls in a reply, which may be incomplete."""
    reader = _ReplyReader(request)
    if reply is None:
        return reader.reading()
    body = reply.body
    if (document := parsing.json_object(body)) is not None:
        reader.add(document)
        reader.terminated = reader.usage_is_final = True
    else:
        for data in sse.data(body):
            if data.startswith(sse.DONE):
                reader.terminated = True
            elif not reader.add_token(frame := mapping(parse(data))):
                reader.add(frame)
        # Some hosts close the connection without sending the blank line after the end marker.
        reader.terminated |= sse.ends_with_done(body[-32:])
        reader.usage = stored_usage(reply) or reader.usage
        reader.usage_is_final |= reader.terminated and reader.error is None
    reader.error = reader.error or parsing.status_error(reply)
    return reader.reading()


def call_parts(call: dict[str, Json]) -> tuple[str, str, str]:
    """Return the id, name and arguments of a tool call, or of one delta of it."""
    function = mapping(call.get("function") or call.get("custom"))
    arguments = function.get("arguments", function.get("input"))
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else as_text(arguments)
    return string(call.get("id")), string(function.get("name")), arguments


def calls_in(message: dict[str, Json]) -> list[dict[str, Json]]:
    """Return a message's tool calls, treating a legacy `function_call` as one."""
    if legacy := mapping(message.get("function_call")):
        return mappings(message.get("tool_calls")) or [{"index": 0, "function": legacy}]
    return mappings(message.get("tool_calls"))


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class _ReplyReader:
    """Accumulates the frames of a reply into a `Reading`."""

    def __init__(self, request: HttpRequest) -> None:
        self.request_body = request.body
        self.model = parsing.model_asked_for(request) or ""
        self.tier = string(mapping(request.body).get("service_tier"))
        self.text: list[str] = []
        self.refusal: list[str] = []
        self.calls: list[_Call] = []
        self.open_calls: dict[int | None, _Call] = {}
        self.finish_reasons: dict[int, str] = {}
        self.usage: dict[str, Json] = {}
        self.usage_is_final = False
        self.terminated = False
        self.error: str | None = None

    def add(self, frame: dict[str, Json]) -> None:
        self.model = string(frame.get("model")) or self.model
        if "service_tier" in frame:
            self.tier = string(frame["service_tier"]) or self.tier
        usage = frame.get("usage") or ("x_groq" in frame and mapping(frame["x_groq"]).get("usage"))
        for position, choice in enumerate(mappings(frame.get("choices"))):
            index = count(choice.get("index"), position) or 0
            reason = choice.get("finish_reason", choice.get("stop_reason"))  # Mistral on Bedrock
            self.finish_reasons[index] = (reason and string(reason)) or self.finish_reasons.get(index, "")
            if "error" in choice:
                self.error = self.error or parsing.error_in(choice)
            usage = usage or choice.get("usage")  # Moonshot
            if index == 0:
                self.add_message(choice)
        if "error" in frame:
            self.error = self.error or parsing.error_in(frame)
        if usage and isinstance(usage, dict):
            # Some hosts send a running count in every frame. It is final once no more output can follow.
            self.usage = usage
            finished = bool(self.finish_reasons) and all(self.finish_reasons.values())
            self.usage_is_final = finished or self.error is not None

    def add_token(self, frame: dict[str, Json]) -> bool:
        """Handle a frame that only appends to the text or to a call's arguments, and return whether it did.

        This is the fast path, which nearly every frame of a stream takes.
        """
        try:
            [choice] = frame["choices"]
            [(name, piece)] = choice["delta"].items()
            if name == "tool_calls":
                [call] = piece
                [(name, piece)] = call["function"].items()
                pieces = self.open_calls[call["index"]].arguments
                is_token = name == "arguments" and len(call) == 2 and type(call["index"]) is int
            else:
                pieces, is_token = self.text, name == "content"
            has_more = frame.get("usage") or choice["index"] != 0 or choice.get("finish_reason")
        except (LookupError, ValueError, TypeError, AttributeError):
            return False
        is_same_model = frame.get("model") == self.model and frame.get("service_tier", self.tier) == self.tier
        is_ordinary = (
            _SPECIAL_FRAME_FIELDS.isdisjoint(frame)
            and _SPECIAL_CHOICE_FIELDS.isdisjoint(choice)
            and 0 in self.finish_reasons
        )
        if has_more or not (is_token and is_same_model and is_ordinary and type(piece) is str):
            return False
        pieces.append(piece)
        return True

    def add_message(self, choice: dict[str, Json]) -> None:
        delta = mapping(choice.get("delta"))
        # A host that streams may repeat the whole message so far beside each delta.
        message = delta or mapping(choice.get("message")) or {"content": choice.get("text")}
        if content := message.get("content"):
            self.text.append(content_text(content))
        if refusal := message.get("refusal"):
            self.refusal.append(string(refusal))
        if "tool_calls" in message or "function_call" in message:
            for call in calls_in(message):
                self.add_call(call, is_complete=not delta)

    def add_call(self, delta: dict[str, Json], is_complete: bool) -> None:
        call_id, name, arguments = call_parts(delta)
        index = count(delta.get("index"))
        call = None if is_complete else self.open_calls.get(index)
        if call is not None and name and call.name:
            # Not every host numbers its calls, and some give them all the same number.
            is_new_call = call_id != call.id if call_id else index is None
            if is_new_call:
                call = None
        if call is None:
            call = self.open_calls[index] = _Call()
            self.calls.append(call)
        call.id = call.id or call_id
        if name != call.name:  # Some hosts repeat the name in every delta.
            call.name += name
        call.arguments.append(arguments)

    def finish(self) -> Finish | None:
        match self.finish_reasons.get(0):
            case None | "":
                return None
            case "length" | "model_length":
                return "length"
            case reason if reason == "content_filter" or any(self.refusal):
                return "refusal"
            case "tool_calls" | "function_call":
                return "tool_calls"
            case "stop" | "eos":  # A call forced by tool_choice ends in "stop".
                return "tool_calls" if self.calls else "stop"
        return "other"

    def reading(self) -> Reading:
        failed = self.finish_reasons.get(0) == "error"
        return Reading(
            usage=_usage(self.usage, self.usage_is_final, self.model, self.tier, self.request_body),
            reported_cost=parsing.reported_cost(self.usage) if self.usage_is_final else None,
            text="".join(self.text) or "".join(self.refusal),
            tool_calls=tuple(ToolCall(call.id, call.name, "".join(call.arguments)) for call in self.calls),
            finish=self.finish(),
            terminated=self.terminated,
            error=self.error or ('The reply\'s finish reason is "error".' if failed else None),
        )


def _usage(usage: dict[str, Json], final: bool, model: str, tier: str, request_body: Json) -> Usage:
    prompt = mapping(usage.get("prompt_tokens_details"))
    completion = mapping(usage.get("completion_tokens_details")) if final else {}
    input_tokens, output_tokens = parsing.totals(
        count(usage.get("prompt_tokens")), count(usage.get("completion_tokens"))
    )
    output_tokens = parsing.with_hidden_reasoning(
        input_tokens, output_tokens, count(usage.get("total_tokens"))
    )
    return Usage(
        model=model or None,
        input_tokens=input_tokens,
        output_tokens=output_tokens if final else None,
        # Gateways send Anthropic's two cache counters as 0 for models that have no cache at all.
        cache_read_tokens=count(
            prompt.get("cached_tokens"),
            usage.get("prompt_cache_hit_tokens"),  # DeepSeek
            usage.get("num_cached_tokens"),  # Mistral
            usage.get("cached_tokens"),  # Moonshot, Together
            usage.get("cache_read_input_tokens") or None,
        ),
        cache_write_tokens=count(
            prompt.get("cache_write_tokens"), usage.get("cache_creation_input_tokens") or None
        ),
        cache_write_12h_tokens=parsing.long_cache_writes(request_body, prompt),
        input_audio_tokens=count(prompt.get("audio_tokens")),
        output_audio_tokens=count(completion.get("audio_tokens")),
        reasoning_tokens=count(completion.get("reasoning_tokens")),
        web_searches=parsing.web_searches(usage),
        service_tier=parsing.service_tier(tier),
    )
