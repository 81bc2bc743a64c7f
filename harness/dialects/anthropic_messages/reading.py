"""Reads an Anthropic Messages reply, either plain or streamed."""

from dataclasses import replace

from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.usage import Finish, Reading, Usage
from harness.dialects import parsing, sse
from harness.dialects.parsing import CallBlock
from harness.dialects.values import count, mapping, mappings, parse, string

_ANYWHERE = ("", "global", "not_available")


def read(request: HttpRequest, reply: HttpReply | None) -> Reading:
    """Return the usage, text and tool calls in a reply, which may be incomplete."""
    reader = _ReplyReader(parsing.model_asked_for(request) or "")
    if reply is None:
        return reader.reading()
    body = reply.body
    if (document := parsing.json_object(body)) is not None:
        reader.add_message(document)
        reader.error = parsing.error_in(document)
        reader.terminated = reader.usage_is_final = True
    else:
        for event in sse.events(body):
            reader.add_event(event.name, mapping(parse(event.data)))
    reader.error = reader.error or parsing.status_error(reply)
    return reader.reading()


class _ReplyReader:
    """Accumulates a message, or the events of a stream, into a `Reading`."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.text: list[str] = []
        self.calls: list[CallBlock] = []
        self.open_calls: dict[int | None, CallBlock] = {}
        self.stop_reason = ""
        self.usage: dict[str, Json] = {}
        self.output_was_updated = False
        self.usage_is_final = False
        self.terminated = False
        self.error: str | None = None

    def add_message(self, message: dict[str, Json]) -> None:
        self.model = string(message.get("model")) or self.model
        self.stop_reason = string(message.get("stop_reason"))
        self.usage = mapping(message.get("usage"))
        for block in mappings(message.get("content")):
            self.add_block(block, None, closed=True)

    def add_block(self, block: dict[str, Json], index: int | None, closed: bool) -> None:
        match block.get("type"):
            case "text":
                self.text.append(string(block.get("text")))
            case "tool_use":
                self.calls.append(CallBlock(block, closed))
                if not closed:
                    self.open_calls[index] = self.calls[-1]

    def add_event(self, name: str | None, event: dict[str, Json]) -> None:
        index = count(event.get("index"))
        delta = mapping(event.get("delta"))
        match event.get("type", name):
            case "content_block_delta" if delta.get("type") == "text_delta":
                self.text.append(string(delta.get("text")))
            case "content_block_delta" if index in self.open_calls:
                self.open_calls[index].deltas.append(string(delta.get("partial_json")))
            case "content_block_start":
                self.add_block(mapping(event.get("content_block")), index, closed=False)
            case "content_block_stop" if index in self.open_calls:
                self.open_calls.pop(index).closed = True
            case "message_start":
                self.add_message(mapping(event.get("message")))
            case "message_delta":
                # These counts are totals that replace the earlier ones. A null count is unchanged.
                update = {
                    key: value for key, value in mapping(event.get("usage")).items() if value is not None
                }
                self.usage = self.usage | update
                self.stop_reason = string(delta.get("stop_reason")) or self.stop_reason
                self.output_was_updated |= "output_tokens" in update
                self.usage_is_final |= "output_tokens" in update and bool(self.stop_reason)
            case "message_stop":
                self.terminated = True
                self.usage_is_final |= self.output_was_updated
            case "error":
                self.error = parsing.error_in(event) or "The stream sent an error event."

    def finish(self) -> Finish | None:
        match self.stop_reason:
            case "":
                return None
            case "end_turn" | "stop_sequence":
                return "tool_calls" if self.calls else "stop"
            case "tool_use":
                return "tool_calls"
            case "max_tokens" | "model_context_window_exceeded":
                return "length"
            case "refusal":
                return "refusal"
        return "other"

    def reading(self) -> Reading:
        tier = parsing.service_tier(self.usage.get("speed")) or parsing.service_tier(
            self.usage.get("service_tier")
        )
        iterations = mappings(self.usage.get("iterations"))
        served_by = next(
            (item.get("model") for item in iterations if item.get("type") == "fallback_message"), None
        )
        usage = _usage(self.usage, string(served_by) or self.model, tier)
        if not self.usage_is_final:
            usage = replace(usage, output_tokens=None, reasoning_tokens=None)
        return Reading(
            usage=usage,
            sub_calls=tuple(
                _sub_call(item, usage) for item in iterations if _is_billed_separately(item, served_by)
            ),
            reported_cost=parsing.reported_cost(self.usage) if self.usage_is_final else None,
            text="".join(self.text),
            tool_calls=tuple(call.tool_call("id") for call in self.calls),
            finish=self.finish(),
            terminated=self.terminated,
            error=self.error,
        )


def _is_billed_separately(iteration: dict[str, Json], served_by: Json) -> bool:
    """Return whether the top-level counts omit this iteration.

    They cover only the answering model's turns.
    """
    if iteration.get("type") == "message":
        return served_by is not None and iteration.get("model") not in (None, served_by)
    return iteration.get("type") != "fallback_message"


def _sub_call(iteration: dict[str, Json], main: Usage) -> Usage:
    model = string(iteration.get("model")) or main.model
    usage = _usage(iteration, model, main.service_tier if model == main.model else None)
    return replace(usage, region=main.region)


def _usage(usage: dict[str, Json], model: str | None, tier: str | None) -> Usage:
    cache_read, cache_write = usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")
    # Anthropic's input_tokens excludes the tokens that were read from or written to the cache.
    parts = [
        count(usage.get("input_tokens")),
        *(count(part) for part in (cache_read, cache_write) if part is not None),
    ]
    input_tokens, output_tokens = parsing.totals(
        None if None in parts else sum(filter(None, parts)), count(usage.get("output_tokens"))
    )
    region = string(usage.get("inference_geo"))
    return Usage(
        model=model or None,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=count(cache_read),
        cache_write_tokens=count(cache_write),
        cache_write_1h_tokens=count(mapping(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")),
        reasoning_tokens=count(mapping(usage.get("output_tokens_details")).get("thinking_tokens")),
        web_searches=parsing.web_searches(usage),
        service_tier=tier,
        region=None if region in _ANYWHERE else region,
    )
