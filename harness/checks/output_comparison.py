"""Compares a run's output with the clean run's: its content, its classes and its private attributes.

The baseline already has this run's own ids and times in place of the stored ones (see `engine.outputs`), so
every difference that remains is real.
"""

import json
from collections.abc import Iterator

from harness.checks.output import CLASS, changes_between, class_name, opaque_values, output_of
from harness.checks.verdict import Verdict, inconclusive
from harness.core.exchange import Json
from harness.core.journal import Journal
from harness.core.lazy import lazy_regex
from harness.core.plain import PAST_LIMIT, NotData, plain
from harness.core.text import brief, clip

_FRAMEWORKS = lazy_regex(
    r"(?:agent_framework|agno|anthropic|autogen_\w+|claude_agent_sdk|crewai|dspy|google\.(?:adk|genai)|haystack"
    r"|instructor|langchain\w*|langgraph|litellm|llama_index|mcp|openai|pydantic_ai|pydantic_graph"
    r"|semantic_kernel|smolagents|strands|workflows\.(?:context|events|handler)"
    r"|agents\.(?:_\w+|agent\w*|guardrail|handoffs|items|mcp|memory|model\w*|result|run\w*|tool|tool_\w+"
    r"|stream_events|tracing|usage))[.:]"
)
"""The modules whose result objects hold their own machinery beside the result.

Users often call a package of their own `agents` or `workflows`, so those two are listed by module.
"""
_MACHINERY = lazy_regex(
    r"(?:[lL]ock|Event|Condition|Semaphore|Client|Session|Connection|Transport|Pool|Engine|Executor|Thread"
    r"|Logger|Loop|Context|ContextVar|socket|module|OpenAI|Anthropic|:object)>$"
)
"""The types that do work and hold no result, so that leaving them out hides nothing."""
_CONTAINERS = ("tuple", "dict", "set", "frozenset", "deque")
_RETURN_DATA = "Return the part that matters, as text or data."


def has_clean_output(journal: Journal) -> bool:
    """Return whether the run's output is the clean run's, apart from values that differ by themselves."""
    clean_output, output = _outputs(journal)
    # As text, because Python takes True for 1.
    return json.dumps(clean_output, sort_keys=True) == json.dumps(output, sort_keys=True)


def incomparable_output(journal: Journal) -> Verdict | None:
    """Return an inconclusive verdict if a part of the output that may hold a result was not stored."""
    output = output_of(journal)
    opaque = list(opaque_values(output))
    if f"<{PAST_LIMIT}>" in opaque:
        return inconclusive(
            "The output is too deep or too large to store whole, so it cannot be compared with the stored "
            f"one. {_RETURN_DATA}"
        )
    if opaque and not _contains_data(output):
        return inconclusive(
            f"Nothing in the output can be compared with the stored one: {clip(opaque[0])} is not data. "
            "Make the task return data, such as list(...) of a generator."
        )
    if hidden := next(_hidden_results(journal.ended.output if journal.ended else None), None):
        return inconclusive(
            f"A part of the output cannot be compared with the stored one: {clip(hidden)} is not data. "
            "Make the task return data in its place, such as list(...) of a generator, or leave it out."
        )
    return None


def describe_diff(journal: Journal) -> str:
    """Show how the run's output differs from the clean run's."""
    clean_output, output = _outputs(journal)
    # Short outputs are easier to read whole than as a word-by-word diff.
    if max(len(brief(clean_output, 1000)), len(brief(output, 1000))) <= 100:
        lines = [f"[-{brief(clean_output)}-]", f"{{+{brief(output)}+}}"]
    else:
        lines = changes_between(clean_output, output)
    return "([-clean-]{+now+}):" + "".join(f"\n  {line}" for line in lines[:4])


def _outputs(journal: Journal) -> tuple[Json, Json]:
    assert journal.baseline is not None
    return _comparable(journal.baseline.output), _comparable(journal.ended.output if journal.ended else None)


def _comparable(encoded: Json) -> Json:
    """Return plain JSON that also has each object's class and private attributes."""
    if isinstance(encoded, list):
        return [_comparable(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    tag = encoded.get("$type")
    if not isinstance(tag, str):
        return _comparable_fields(encoded)
    if tag == "cycle":  # Its number depends on how many other objects came before.
        return "<cycle>"
    if tag == "callable":
        return {CLASS: tag, "value": class_name(str(encoded.get("value")))}
    content: dict[str, Json] = {}
    is_framework = _FRAMEWORKS.match(tag) is not None
    for part in ("fields", "extra") if is_framework else ("fields", "extra", "private", "attributes"):
        if isinstance(fields := encoded.get(part), dict):
            content |= _comparable_fields(fields)
    if is_framework:  # An upgrade often adds a field that is unset.
        content = {name: item for name, item in content.items() if item is not None}
    for part in ("value", "root", "base64", "message", "state", "entries"):
        if part in encoded:
            content[part] = _comparable(encoded[part])
    if tag in _CONTAINERS:
        return content["value"] if "value" in encoded else content
    return {CLASS: class_name(tag), **content}


def _comparable_fields(fields: dict[str, Json]) -> dict[str, Json]:
    return {name: _comparable(item) for name, item in fields.items()}


def _hidden_results(encoded: Json) -> Iterator[NotData]:
    """Yield the placeholders for objects that may hold a result, such as a generator that is still unread."""
    if isinstance(encoded, list):
        for item in encoded:
            yield from _hidden_results(item)
    elif isinstance(encoded, dict) and not _FRAMEWORKS.match(str(encoded.get("$type"))):
        value = plain(encoded) if "$type" in encoded else None
        if not isinstance(value, NotData):
            # The names in `fields` are the agent's own, so a "$type" among them is no tag.
            fields = encoded.get("fields") if "$type" in encoded else None
            parts = {**encoded, "fields": list(fields.values())} if isinstance(fields, dict) else encoded
            yield from _hidden_results(list(parts.values()))
        elif value.startswith("<") and not _MACHINERY.search(value):
            yield value


def _contains_data(value: Json) -> bool:
    if isinstance(value, dict):
        return any(map(_contains_data, value.values()))
    if isinstance(value, list):
        return any(map(_contains_data, value))
    return value is not None and not isinstance(value, NotData)
