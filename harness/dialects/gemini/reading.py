"""Reads a Gemini reply. A plain reply is treated as a stream of one piece."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.lazy import lazy_regex
from harness.core.usage import Finish, Reading, ToolCall, Usage
from harness.dialects import parsing, sse
from harness.dialects.values import as_text, count, mapping, mappings, parse, string

# Google's older clients ask for enums as numbers.
_STOP = ("STOP", 1)
_LENGTH = ("MAX_TOKENS", 2)
_REFUSALS = ("SAFETY", 3, "RECITATION", 4, "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR")
_AUDIO = ("AUDIO", 4)
_IMAGE = ("IMAGE", 2)
_BEFORE_ITEM = lazy_regex(r"\s*[\[,]\s*")
_PATH_STEP = lazy_regex(r"\.([^.\[]+)|\[(\d+)\]")


def read(request: HttpRequest, reply: HttpReply | None) -> Reading:
    """Return the usage, text and tool calls in a reply, which may be incomplete."""
    reader = _ReplyReader(parsing.model_asked_for(request))
    if reply is None:
        return reader.reading(is_plain=False)
    body = reply.body
    document = parsing.json_object(body)
    for piece in _pieces(body) if document is None else [document]:
        reader.add(mapping(piece))
    reader.error = reader.error or parsing.status_error(reply)
    return reader.reading(is_plain=document is not None)


def _pieces(body: bytes) -> Iterator[Json]:
    """Yield each JSON document of a stream, which is either server-sent events or one JSON list."""
    text = body.decode("utf-8-sig", "replace")
    if not text.lstrip().startswith("["):
        events = sse.events(body)
        yield from (parse(event.data) for event in events)
        # Google sends an error as bare JSON, and clients also accept a last frame that was never closed.
        rest = body[events[-1].end :] if events else body
        yield parse(sse.unclosed_data(rest))
        return
    decoder, offset = json.JSONDecoder(), 0
    with suppress(ValueError, RecursionError):  # The list may have been cut off.
        while separator := _BEFORE_ITEM.match(text, offset):
            piece, offset = decoder.raw_decode(text, separator.end())
            yield piece


class _ReplyReader:
    """Accumulates the pieces of a reply into a `Reading`."""

    def __init__(self, model: str | None) -> None:
        self.model = model
        self.text: list[str] = []
        self.calls: list[dict[str, Json]] = []
        self.finish_reasons: dict[int, Json] = {}
        self.blocked = False
        self.queries: set[str] = set()
        self.used_maps = False
        self.usage: dict[str, Json] = {}
        self.usage_is_final = False
        self.error: str | None = None

    @property
    def finished(self) -> bool:
        return self.blocked or (bool(self.finish_reasons) and all(self.finish_reasons.values()))

    def add(self, piece: dict[str, Json]) -> None:
        self.model = string(piece.get("modelVersion")) or self.model
        self.error = self.error or parsing.error_in(piece)
        self.blocked |= bool(mapping(piece.get("promptFeedback")).get("blockReason"))
        for position, candidate in enumerate(mappings(piece.get("candidates"))):
            index = count(candidate.get("index"), position) or 0
            self.finish_reasons[index] = candidate.get("finishReason") or self.finish_reasons.get(index)
            grounding = mapping(candidate.get("groundingMetadata"))
            sources = mappings(grounding.get("groundingChunks"))
            self.used_maps |= "googleMapsWidgetContextToken" in grounding or any("maps" in s for s in sources)
            queries = grounding.get("webSearchQueries")
            self.queries.update(filter(None, map(string, queries)) if isinstance(queries, list) else ())
            if index == 0:
                for part in mappings(mapping(candidate.get("content")).get("parts")):
                    self.add_part(part)
        usage = mapping(piece.get("usageMetadata"))
        # Each usage object is a running total that includes the input.
        if any(name.endswith("TokenCount") for name in usage):
            self.usage, self.usage_is_final = usage, self.finished

    def add_part(self, part: dict[str, Json]) -> None:
        if not part.get("thought"):
            self.text.append(string(part.get("text")))
        call = mapping(part.get("functionCall"))
        if call.get("name"):
            self.calls.append(call | {"args": call.get("args") or {}})
        if self.calls:
            for argument in mappings(call.get("partialArgs")):  # Vertex AI can stream arguments.
                _add_partial_argument(self.calls[-1]["args"], argument)

    def finish(self) -> Finish | None:
        reason = self.finish_reasons.get(0)
        if self.blocked or reason in _REFUSALS:
            return "refusal"
        if reason in _STOP:
            return "tool_calls" if self.calls else "stop"
        if reason in _LENGTH:
            return "length"
        return "other" if reason else None

    def reading(self, is_plain: bool) -> Reading:
        final = is_plain or self.usage_is_final
        # Before Gemini 3, a grounded prompt is billed once, however many searches it takes.
        is_billed_by_prompt = re.search(r"gemini-[12]\b", self.model or "")
        searches = min(len(self.queries), 1) if is_billed_by_prompt else len(self.queries)
        images = _modality_tokens(self.usage.get("candidatesTokensDetails"), _IMAGE)
        # Image tokens cost many times what text does, and `Usage` has no count for them.
        fees = {"image_generation": images, "google_maps": self.used_maps}
        return Reading(
            usage=_usage(self.usage, final, self.model, searches),
            sub_calls=tuple(Usage(name, 0, 0) for name, is_due in fees.items() if is_due),
            text="".join(self.text),
            tool_calls=tuple(
                ToolCall(string(call.get("id")), string(call["name"]), as_text(call["args"]))
                for call in self.calls
            ),
            finish=self.finish(),
            terminated=is_plain or self.finished,
            error=self.error,
        )


def _add_partial_argument(arguments: Json, piece: dict[str, Json]) -> None:
    """Store one streamed value at its JSON path in `arguments`. Pieces of a string are concatenated."""
    steps = [name or int(index[:9]) for name, index in _PATH_STEP.findall(string(piece.get("jsonPath")))]
    value = next((piece[name] for name in ("stringValue", "numberValue", "boolValue") if name in piece), None)
    container = arguments
    with suppress(LookupError, TypeError):
        for step, next_step in zip(steps, [*steps[1:], None], strict=False):
            if isinstance(container, list) and step == len(container):
                container.append(None)
            old = container.get(step) if isinstance(container, dict) else container[step]
            if next_step is None:
                container[step] = old + string(value) if isinstance(old, str) else value
            elif old is None:
                container[step] = [] if isinstance(next_step, int) else {}
            container = container[step]


def _modality_tokens(details: Json, modality: tuple[str, int]) -> int | None:
    return count(*(item.get("tokenCount") for item in mappings(details) if item.get("modality") in modality))


def _usage(usage: dict[str, Json], final: bool, model: str | None, searches: int) -> Usage:
    if not usage:
        return Usage(model)
    # The format leaves out a count that is 0.
    answer, thoughts, cached, tool_prompt = (
        count(usage.get(f"{name}TokenCount")) or 0
        for name in ("candidates", "thoughts", "cachedContent", "toolUsePrompt")
    )
    prompt = count(usage.get("promptTokenCount"))
    input_tokens = prompt + tool_prompt if prompt else None
    # Some models include thinking tokens in the candidates' count. Only the total reveals this.
    included = answer >= thoughts and count(usage.get("totalTokenCount")) == (input_tokens or 0) + answer
    output_tokens = answer if included else answer + thoughts
    traffic = string(usage.get("trafficType")).removeprefix("ON_DEMAND_")
    tier = string(usage.get("serviceTier")) or traffic
    return Usage(
        model=model,
        input_tokens=input_tokens,
        output_tokens=output_tokens if final and (input_tokens or output_tokens) else None,
        cache_read_tokens=cached,
        cache_read_audio_tokens=_modality_tokens(usage.get("cacheTokensDetails"), _AUDIO),
        input_audio_tokens=_modality_tokens(usage.get("promptTokensDetails"), _AUDIO),
        output_audio_tokens=_modality_tokens(usage.get("candidatesTokensDetails"), _AUDIO) if final else None,
        reasoning_tokens=thoughts if final else None,
        web_searches=searches or None,
        service_tier=None if tier.lower().endswith("unspecified") else parsing.service_tier(tier),
    )
