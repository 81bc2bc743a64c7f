"""Helpers that format calls and lists for the messages of checks."""

import re
from collections.abc import Iterable, Sequence

from harness.core.events import Change
from harness.core.journal import Entry
from harness.core.plain import plain
from harness.core.text import brief, clip, listed
from harness.engine.matching.misses import describe_call

_MAX_LINES = 5


def format_call(entry: Entry) -> str:
    """Describe a call in a few words."""
    return describe_call(entry.kind, entry.request)


def format_step(entry: Entry) -> str:
    """Describe a call, followed by its step number."""
    return f"{format_call(entry)} (step {entry.index})"


def format_steps(entries: Iterable[Entry]) -> str:
    """List the step numbers of several calls, as in "steps 2, 5"."""
    return "steps " + listed([str(entry.index) for entry in entries])


def format_effect(change: Change) -> str:
    """Describe an effect by its tool and its arguments."""
    return f"{clip(change.tool)} {brief(plain(change.arguments), 80)}"


def tool_names(targets: Iterable[str]) -> str:
    """Name some tools in the same way in every run: sorted, and each route without its host, ids or query."""
    return ", ".join(sorted(set(map(_tool_name, targets))))


def is_path_id(part: str) -> bool:
    """Return whether a part of a URL's path is an id: it has a digit, and is not a version such as v1."""
    return not re.fullmatch(r"\D*|v\d+", part)


def _tool_name(target: str) -> str:
    method, _, url = target.partition(" ")
    if not url:
        return "the model" if target == "model" else clip(target)
    parts = url.partition("?")[0].split("/")[3:]
    path = "/".join("*" if is_path_id(part) else part for part in parts)
    return clip(f"{method} /{path}")


def indented_list(items: Sequence[object]) -> str:
    """Put each of the first few items on a new, indented line, and say how many more there are."""
    lines = [str(item) for item in items[:_MAX_LINES]]
    if len(items) > _MAX_LINES:
        lines.append(f"and {len(items) - _MAX_LINES} more")
    return "".join(f"\n  {line}" for line in lines)
