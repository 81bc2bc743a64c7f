"""Decides whether a new reply says what a recorded one said, so that the recorded one can stay in the file.

Two model replies say the same if they differ only in ids, times, token counts and the way that their text is
cut into deltas. Anything else counts, since an agent may send it back, as it does a reasoning signature.
"""

import re
from collections.abc import Iterator
from dataclasses import field, replace
from typing import NamedTuple

from harness.core.exchange import Exchange, HttpReply, Json, Reply, header
from harness.core.lazy import dataclass, lazy_regex
from harness.dialects import sse, stream_usage
from harness.dialects.values import parse
from harness.engine.matching.headers import role_of_header
from harness.engine.matching.volatile import Path

_IDS = frozenset({"id", "call_id", "item_id", "request_id", "response_id", "responseId", "toolUseId"})
_DELTAS = frozenset(
    {"content", "text", "arguments", "partial_json", "delta", "thinking", "reasoning_content"}
)
_TOOL_ARGUMENTS = frozenset({"input", "args", "arguments"})
_USAGE = frozenset({"usage", "usageMetadata", "eval_count", "prompt_eval_count"})
_is_incidental = lazy_regex(
    r"created|(created|completed)_at|createTime|system_fingerprint|obfuscation|sequence_number|timings"
    r"|time_info|latencyMs|\w+_duration|\w+_time"
).fullmatch


class Kept(NamedTuple):
    """A recorded reply that can stand for a new one."""

    reply: Reply | None
    ids: dict[str, str]
    """The recorded id for each new one."""
    is_cut_differently: bool = False


@dataclass
class _Content:
    """What a model's reply says, and what is set aside when two are compared."""

    events: list[tuple[list[Json], list[str]]] = field(default_factory=list)
    """The fixed fields and the texts of each event, with neighbouring deltas joined."""
    deltas: list[list[str]] = field(default_factory=list)
    ids: dict[str, int] = field(default_factory=dict)
    counters: set[str] = field(default_factory=set)


def kept_reply(new: Exchange, old: Exchange) -> Kept | None:
    """Return the old exchange's reply, with the new one's token counts, or None if the two differ."""
    if (new.ending, new.detail) != (old.ending, old.detail):
        return None
    if not isinstance(new.reply, HttpReply) or not isinstance(old.reply, HttpReply):
        return Kept(old.reply, {}) if repr(new.reply) == repr(old.reply) else None
    if (new.reply.status, new.reply.streamed) != (old.reply.status, old.reply.streamed):
        return None
    if new.kind != "model":
        is_same = new.reply.body == old.reply.body and _headers(new.reply) == _headers(old.reply)
        return Kept(old.reply, {}) if is_same else None
    if new.reply.body == old.reply.body:
        return Kept(_with_usage_header(old.reply, new.reply), {})
    said, recorded = _content(new.reply), _content(old.reply)
    if said is None or recorded is None or said.events != recorded.events:
        return None
    if (reply := _with_counts(old.reply, new.reply, said.counters | recorded.counters)) is None:
        return None
    ids = dict(zip(said.ids, recorded.ids, strict=True))
    return Kept(_with_usage_header(reply, new.reply), ids, said.deltas != recorded.deltas)


def _headers(reply: HttpReply) -> list[tuple[str, str]]:
    return [pair for pair in reply.headers if role_of_header(pair[0]) != "noise"]


def _content(reply: HttpReply) -> _Content | None:
    body = reply.body
    if sse.is_stream(body):
        documents = [parse(text, otherwise=text) for text in sse.data(body)]
    elif (whole := parse(body)) is not None:
        documents = [whole]
    else:
        documents = [parse(line) for line in body.splitlines() if line.strip()]
    if not documents or None in documents:
        return None
    content = _Content()
    for document in documents:
        fixed, texts = _split(document, content)
        content.deltas.append(texts)
        if texts and content.events and content.events[-1][0] == fixed:
            texts = [before + text for before, text in zip(content.events.pop()[1], texts, strict=True)]
        content.events.append((fixed, texts))
    return content


def _split(document: Json, content: _Content) -> tuple[list[Json], list[str]]:
    """Return an event's fixed fields and its texts. Ids are numbered in order of first appearance."""
    fixed: list[Json] = []
    texts = []
    for path, value in _leaves(document, ()):
        names = [step for step in path if isinstance(step, str)] or [""]
        if not _TOOL_ARGUMENTS.isdisjoint(names[:-1]):
            fixed.append((path, repr(value)))
        elif names[-1] in _IDS and isinstance(value, str):
            fixed.append((path, content.ids.setdefault(value, len(content.ids))))
        elif names[-1] in _DELTAS and isinstance(value, str):
            fixed.append(path)
            texts.append(value)
        elif any(map(_is_incidental, names)):
            continue
        elif type(value) in (int, float) and not _USAGE.isdisjoint(names):
            content.counters.add(names[-1])
        else:
            fixed.append((path, repr(value)))
    return fixed, texts


def _leaves(value: Json, path: Path) -> Iterator[tuple[Path, Json]]:
    if value and isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*path, step))
    else:
        yield path, value


def _with_counts(old: HttpReply, new: HttpReply, counters: set[str]) -> HttpReply | None:
    """Return the old reply with the new one's usage, on which budgets depend, or None on failure."""
    names = "|".join(map(re.escape, counters)) or "(?!)"
    pattern = re.compile(rf'("(?:{names})"\s*:\s*)(-?[0-9][0-9.eE+-]*)'.encode())
    counts = pattern.findall(new.body)
    numbers = (number for _, number in counts)
    chunks = tuple(
        chunk._replace(data=pattern.sub(lambda found: found[1] + next(numbers, b"0"), chunk.data))
        for chunk in old.chunks
    )
    patched = replace(old, chunks=chunks)
    return patched if pattern.findall(patched.body) == counts else None


def _with_usage_header(old: HttpReply, new: HttpReply) -> HttpReply:
    usage = header(new.headers, stream_usage.HEADER)
    if usage == header(old.headers, stream_usage.HEADER):
        return old
    others = [pair for pair in old.headers if pair[0] != stream_usage.HEADER]
    return replace(old, headers=(*others, *([(stream_usage.HEADER, usage)] if usage else [])))
