"""Reads an OpenAI Responses reply, either plain or streamed."""

from dataclasses import replace

from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.usage import Finish, Reading, Stored, ToolCall, Usage
from harness.dialects import parsing, sse
from harness.dialects.values import as_text, count, mapping, mappings, parse, string

CALLS = ("function_call", "custom_tool_call")
# OpenAI defines these tools and the agent runs them. They have no name, so the item's type is used.
ACTIONS = ("computer_call", "shell_call", "local_shell_call", "apply_patch_call")
_UNFINISHED = ("queued", "in_progress")
_FINAL_EVENTS = (
    "response.completed",
    "response.incomplete",
    "response.failed",
    "response.cancelled",
    "response.done",
)
# These server-side tools have a separate fee, which the usage does not include.
_PAID_TOOLS = ("file_search", "code_interpreter", "image_generation")


def read(request: HttpRequest, reply: HttpReply | None) -> Reading:
    """Return the usage, text and tool calls in a reply, which may be incomplete."""
    reader = _ReplyReader(request)
    if reply is not None:
        reader.add_reply(reply)
    return reader.reading()


def final_response(reply: HttpReply) -> dict[str, Json]:
    """Return the response object in a plain or streamed reply, with the output items that have arrived."""
    reader = _ReplyReader(HttpRequest("POST", ""))
    reader.add_reply(reply)
    items = [item for index, item in reader.items.items() if index not in reader.deltas]
    return reader.response and reader.response | {"output": items}


def is_client_call(item: dict[str, Json]) -> bool:
    """Return whether an item is a tool call for the agent to run, rather than the provider."""
    kind = item.get("type")
    runs_here = item.get("execution") == "client" or (kind in ACTIONS and not _is_in_container(item))
    return kind in CALLS or (runs_here and string(kind).endswith("_call"))


def tool_call(item: dict[str, Json]) -> ToolCall:
    """Return the `ToolCall` for an item that `is_client_call` accepts."""
    if item.get("type") not in CALLS:
        return ToolCall(string(item.get("call_id")), string(item.get("type")), as_text(payload_fields(item)))
    arguments = item.get("arguments", item.get("input"))
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else as_text(arguments)
    return ToolCall(string(item.get("call_id")), string(item.get("name")), arguments)


def payload_fields(item: dict[str, Json]) -> dict[str, Json]:
    """Return an item's fields, without its type, ids, status and null values."""
    labels = ("type", "id", "call_id", "status")
    return {name: value for name, value in item.items() if name not in labels and value is not None}


class _ReplyReader:
    """Accumulates a response, or the events of a stream, into a `Reading`."""

    def __init__(self, request: HttpRequest) -> None:
        self.request_body = mapping(request.body)
        self.fetched = request.method == "GET" or request.url.partition("?")[0].endswith("/cancel")
        self.response: dict[str, Json] = {}
        self.items: dict[int | None, dict[str, Json]] = {}
        self.deltas: dict[int | None, list[str]] = {}
        """The deltas of the items that are still open, by output index."""
        self.terminated = False
        self.error: str | None = None

    def add_reply(self, reply: HttpReply) -> None:
        body = reply.body
        if (document := parsing.json_object(body)) is not None:
            self.add_response(document)
            self.terminated = True
        else:
            for event in sse.events(body):
                self.add_event(event.name, mapping(parse(event.data)))
        self.error = self.error or parsing.status_error(reply)

    def add_response(self, response: dict[str, Json]) -> None:
        self.response = response
        self.error = self.error or parsing.error_in(response)
        if output := mappings(response.get("output")):  # Some hosts leave it out of the last event.
            self.items, self.deltas = dict(enumerate(output)), {}

    def add_event(self, name: str | None, event: dict[str, Json]) -> None:
        index = count(event.get("output_index"))
        match kind := event.get("type", name):
            case "response.output_item.added":
                self.items[index] = mapping(event.get("item"))
            case "response.output_item.done":
                self.items[index] = mapping(event.get("item"))
                self.deltas.pop(index, None)
            case "response.output_text.delta" | "response.refusal.delta":
                self.items.setdefault(index, {"type": "message"})
                self.deltas.setdefault(index, []).append(string(event.get("delta")))
            case "response.function_call_arguments.delta" | "response.custom_tool_call_input.delta":
                self.deltas.setdefault(index, []).append(string(event.get("delta")))
            case "error" | "response.error":
                message = parsing.error_in(event) or string(event.get("message"))
                self.error = message or "The stream sent an error event."
            case _ if isinstance(event.get("response"), dict):
                self.add_response(event["response"])
                self.terminated |= kind in _FINAL_EVENTS
            case _:
                self.error = self.error or parsing.error_in(event)

    def parts(self, item: dict[str, Json]) -> list[dict[str, Json]]:
        return mappings(item.get("content")) if item.get("type") == "message" else []

    def finish(self, has_calls: bool) -> Finish | None:
        if not self.terminated or not (self.items or "status" in self.response):
            return None
        match self.response.get("status") or "completed":
            case "completed":
                parts = [part for item in self.items.values() for part in self.parts(item)]
                if any(part.get("type") == "refusal" for part in parts):
                    return "refusal"
                return "tool_calls" if has_calls else "stop"
            case "incomplete":
                reason = mapping(self.response.get("incomplete_details")).get("reason")
                if reason == "content_filter":
                    return "refusal"
                return "length" if reason in ("max_output_tokens", "max_tokens", None) else "other"
            case status if status in _UNFINISHED:
                return None
        return "other"

    def reading(self) -> Reading:
        text, calls = [], []
        for index, item in self.items.items():
            streamed = "".join(self.deltas.get(index, ()))
            if is_client_call(item):
                call = tool_call(item)
                calls.append(replace(call, arguments=streamed or call.arguments))
            elif item.get("type") == "message":
                texts = (string(part.get("text")) or string(part.get("refusal")) for part in self.parts(item))
                text.append(streamed or "".join(texts))
        status = self.response.get("status")
        unfinished = status in _UNFINISHED
        usage = {} if unfinished else mapping(self.response.get("usage"))
        return Reading(
            usage=self.usage(usage),
            sub_calls=self.fees(),
            reported_cost=parsing.reported_cost(usage),
            text="".join(text),
            tool_calls=tuple(calls),
            finish=self.finish(bool(calls)),
            terminated=self.terminated,
            error=self.error or ('The response\'s status is "failed".' if status == "failed" else None),
            stored=self.stored(unfinished),
        )

    def stored(self, unfinished: bool) -> Stored | None:
        if not (name := string(self.response.get("id"))):
            return None
        keeps_running = self.fetched or self.terminated or self.request_body.get("background") is True
        return Stored(name, pending=unfinished and keeps_running, fetched=self.fetched)

    def usage(self, usage: dict[str, Json]) -> Usage:
        details = mapping(usage.get("input_tokens_details"))
        input_tokens, output_tokens = parsing.totals(
            count(usage.get("input_tokens")), count(usage.get("output_tokens"))
        )
        return Usage(
            model=string(self.response.get("model")) or string(self.request_body.get("model")) or None,
            input_tokens=input_tokens,
            output_tokens=parsing.with_hidden_reasoning(
                input_tokens, output_tokens, count(usage.get("total_tokens"))
            ),
            cache_read_tokens=count(details.get("cached_tokens")),
            cache_write_tokens=count(details.get("cache_write_tokens")),
            cache_write_12h_tokens=parsing.long_cache_writes(self.request_body, details),
            reasoning_tokens=count(mapping(usage.get("output_tokens_details")).get("reasoning_tokens")),
            web_searches=count(parsing.web_searches(usage), self.searches()),
            service_tier=parsing.service_tier(
                self.response.get("service_tier") or self.request_body.get("service_tier")
            ),
        )

    def searches(self) -> int | None:
        reported = mapping(mapping(self.response.get("tool_usage")).get("web_search")).get("num_requests")
        # Opening a page and finding words in it are free.
        seen = sum(
            item.get("type") == "web_search_call"
            and mapping(item.get("action")).get("type") in (None, "search")
            for item in self.items.values()
        )
        return count(reported, seen) or None

    def fees(self) -> tuple[Usage, ...]:
        """Return one sub-call for each use of a paid tool, so that it is priced under the tool's name."""
        used = [string(item.get("type")).removesuffix("_call") for item in self.items.values()]
        paid = [tool for tool in used if tool in _PAID_TOOLS]
        if "shell" in used and any(map(_is_in_container, self.shells())):
            paid.append("shell")  # The fee is for the container, however many commands it runs.
        return tuple(Usage(tool, 0, 0) for tool in paid)

    def shells(self) -> list[dict[str, Json]]:
        """Return the shell tools that were declared, and their calls. Either may name a container."""
        candidates = (*mappings(self.request_body.get("tools")), *self.items.values())
        return [item for item in candidates if item.get("type") in ("shell", "shell_call")]


def _is_in_container(item: dict[str, Json]) -> bool:
    return string(mapping(item.get("environment")).get("type")).startswith("container")
