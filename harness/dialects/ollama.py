"""The dialects for Ollama's native chat and generate routes. A stream has one JSON object on each line."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from harness.core.conversation import Called, Conversation, Entry, Returned, Said
from harness.core.exchange import HttpReply, HttpRequest, Json, set_only
from harness.core.usage import Finish, Reading, ToolCall, Usage
from harness.dialects import parsing
from harness.dialects.base import Dialect
from harness.dialects.histories import (
    Message,
    errors_by_turn,
    pair_by_name,
    prompt_conversation,
    result_content,
)
from harness.dialects.openai_chat import history as chat_history
from harness.dialects.openai_chat.reading import call_parts
from harness.dialects.replies import Failure, Turn, default_message, deltas
from harness.dialects.values import count, encode, mapping, mappings, parse, string

_CREATED_AT = "2025-06-15T15:06:40Z"


class OllamaChat(Dialect):
    """Ollama's `/api/chat`."""

    name = "ollama"
    stream_type = "application/x-ndjson"

    def claims(self, request: HttpRequest, path: str) -> bool:
        body = mapping(request.body)
        return (
            request.method == "POST" and path.endswith("/api/chat") and "model" in body and "messages" in body
        )

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        body = reply.body if reply else b""
        whole = parsing.json_object(body)
        lines = mappings([parse(line) for line in body.splitlines()]) if whole is None else [whole]
        messages = [mapping(line.get("message")) or {"content": line.get("response")} for line in lines]
        calls = [call for message in messages for call in mappings(message.get("tool_calls"))]
        last = next((line for line in lines if line.get("done") is True), {})
        errors = [*map(parsing.error_in, lines), parsing.status_error(reply) if reply else None]
        model = (string(lines[0].get("model")) if lines else "") or parsing.model_asked_for(request)
        return Reading(
            usage=Usage(
                model, *parsing.totals(count(last.get("prompt_eval_count")), count(last.get("eval_count")))
            ),
            text="".join(string(message.get("content")) for message in messages),
            tool_calls=tuple(ToolCall(*call_parts(call)) for call in calls),
            finish=_finish(last, bool(calls)),
            terminated=bool(last) or (whole is not None and "done" not in whole),
            error=next(filter(None, errors), None),
        )

    def conversation(self, request: HttpRequest) -> Conversation:
        entries = tuple(entry for message in _messages(request.body) for entry in message.entries)
        return replace(chat_history.conversation(request), entries=entries)

    def history_errors(self, request: HttpRequest) -> list[str]:
        # Ollama accepts other messages among the results, so only calls and results are judged.
        messages = [
            message._replace(entries=[entry for entry in message.entries if not isinstance(entry, Said)])
            for message in _messages(request.body)
        ]
        return errors_by_turn(messages, "in a tool message after the call")

    def _rename_calls(self, document: Json, ids: Mapping[str, str]) -> None:
        for call in mappings(mapping(mapping(document).get("message")).get("tool_calls")):
            if (call_id := string(call.get("id"))) in ids:
                call["id"] = ids[call_id]

    def stream_error(self) -> bytes:
        return encode({"error": "an error was encountered while running the model"}) + b"\n"

    def wants_stream(self, request: HttpRequest) -> bool:
        return mapping(request.body).get("stream") is not False

    def _body(self, turn: Turn) -> Json:
        return self._line(turn, *_text_and_calls(turn)) | _final_fields(turn)

    def _frames(self, turn: Turn) -> list[bytes]:
        text, calls = _text_and_calls(turn)
        lines = [self._line(turn, piece, []) for piece in deltas(text)]
        if calls or not lines:
            lines.append(self._line(turn, "", calls))
        if turn.finish is not None:
            lines.append(self._line(turn, "", []) | _final_fields(turn))
        return [encode(line) + b"\n" for line in lines]

    def _line(self, turn: Turn, text: str, calls: list[Json]) -> dict[str, Json]:
        message = set_only(role="assistant", content=text, tool_calls=calls or None)
        return {"model": turn.model, "created_at": _CREATED_AT, "message": message, "done": False}

    def _error_body(self, failure: Failure) -> Json:
        if failure == "context_overflow":
            return {"error": "the input length exceeds the context length"}
        return {"error": default_message(failure)}


class OllamaGenerate(OllamaChat):
    """Ollama's `/api/generate`, which takes a single prompt and has no tools."""

    def claims(self, request: HttpRequest, path: str) -> bool:
        body = mapping(request.body)
        return (
            request.method == "POST"
            and path.endswith("/api/generate")
            and "model" in body
            and "prompt" in body
        )

    def conversation(self, request: HttpRequest) -> Conversation:
        return prompt_conversation(request, "prompt")

    def _line(self, turn: Turn, text: str, calls: list[Json]) -> dict[str, Json]:
        return {"model": turn.model, "created_at": _CREATED_AT, "response": text, "done": False}


def _finish(last: dict[str, Json], has_calls: bool) -> Finish | None:
    if not last:
        return None
    match last.get("done_reason") or "stop":
        case "stop":
            return "tool_calls" if has_calls else "stop"
        case "length":
            return "length"
    return "other"


def _text_and_calls(turn: Turn) -> tuple[str, list[Json]]:
    """Return the turn's text and tool calls as Ollama would send them.

    Ollama never streams part of a call. If it cannot parse a call, it sends it as text when the turn ends.
    """
    text, calls = turn.text, []
    for index, call in enumerate(turn.tool_calls):
        if isinstance(arguments := parse(call.arguments), dict):
            function = {"index": index, "name": call.name, "arguments": arguments}
            calls.append(set_only(id=call.id or None, function=function))
        elif turn.finish is not None:
            text += f'{{"name": "{call.name}", "arguments": {call.arguments}'
    return text, calls


def _final_fields(turn: Turn) -> dict[str, Json]:
    ending: dict[str, Json] = {"done": True, "done_reason": "length" if turn.finish == "length" else "stop"}
    if turn.usage.input_tokens is None or turn.usage.output_tokens is None:
        return ending
    return ending | {"prompt_eval_count": turn.usage.input_tokens, "eval_count": turn.usage.output_tokens}


def _messages(body: Json) -> list[Message]:
    messages = []
    for message in mappings(mapping(body).get("messages")):
        role = string(message.get("role"))
        messages.append(("user" if role == "tool" else role, list(_entries(message))))
    return pair_by_name(messages)


def _entries(message: dict[str, Json]) -> Iterator[tuple[Entry, str]]:
    role = string(message.get("role"))
    if role == "tool":
        result = Returned(string(message.get("tool_call_id")), result_content(message.get("content")))
        yield result, string(message.get("tool_name") or message.get("name"))
        return
    for field in ("thinking", "images"):
        if message.get(field):
            yield Said(role, {field: message[field]}), ""
    if message.get("content"):
        yield Said(role, message["content"]), ""
    for call_id, name, arguments in map(call_parts, mappings(message.get("tool_calls"))):
        yield Called(call_id, name, parse(arguments, otherwise=arguments)), ""
