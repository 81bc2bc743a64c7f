"""Describes the tools that a recording has discovered, and the line that declares the reads among them."""

import json
import shlex
from collections.abc import Collection

from harness.core.exchange import FunctionRequest
from harness.core.journal import Journal
from harness.core.lazy import lazy_regex
from harness.core.text import clip, count
from harness.core.tools import DiscoveredTool

_READING_NAME = lazy_regex(r"(?i:get|list|read|search|find|fetch|look_?up|query|show|describe)(?![a-z])")
_NOT_CALLED = "was not called"


def found_tool_lines(journal: Journal, *, as_flags: bool = False) -> list[str]:
    """Return what to print after a recording. `as_flags` gives the line for a command, instead of Python."""
    return describe_found_tools(found_tools(journal), as_flags=as_flags)


def found_tools(journal: Journal) -> list[tuple[str, str]]:
    """Return the name of each unlisted tool that a recording found, and what a replay does with it."""
    found = journal.tools_found
    if found is None or not found.unlisted:
        return []
    called = {entry.request.name for entry in journal.entries if isinstance(entry.request, FunctionRequest)}
    return [
        (tool.name, _describe_replay(tool, tool.function in called))
        for tool in found.tools
        if tool.name in found.unlisted
    ]


def describe_found_tools(found: Collection[tuple[str, str]], *, as_flags: bool = False) -> list[str]:
    """Describe what `found_tools` has returned for one recording or for many."""
    if not found:
        return []
    tools = {name for name, _ in found}
    called = {name for name, in_replay in found if in_replay != _NOT_CALLED}
    lines = [f"Found {count(len(tools), 'tool')}:"]
    lines += [
        f"  {clip(name)} {in_replay}"
        for name, in_replay in sorted(set(found))
        if in_replay != _NOT_CALLED or name not in called
    ]
    # Only the user knows what is a read. Suggesting an effect here would switch off the checks on it.
    reads = [name for name in sorted(tools) if _READING_NAME.match(name)]
    names = [clip(name, 200) for name in reads] or ["NAME"]
    if as_flags:
        line = " ".join(f"--reads={shlex.quote(name)}" for name in names)
    else:
        line = f"reads={json.dumps(names)}"
    lines.append(
        f"Each counts as an effect until it is listed as a read. For those that change nothing: {line}"
    )
    return lines


def _describe_replay(tool: DiscoveredTool, was_called: bool) -> str:
    if not was_called:
        return _NOT_CALLED
    if tool.touches is not None:
        return f"is answered from the cassette in a replay, because it {clip(tool.touches)}"
    if tool.makes_calls:
        return "runs in a replay, and its calls are answered from the cassette"
    return "runs in a replay, because it stayed inside its process"
