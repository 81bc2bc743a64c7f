"""Describes the tools that a recording has discovered, and the line that declares the reads among them."""

import json
import re
import shlex

from harness.core.exchange import FunctionRequest
from harness.core.journal import Journal
from harness.core.text import clip, count
from harness.core.tools import DiscoveredTool

_READING_NAME = re.compile(r"(?i:get|list|read|search|find|fetch|look_?up|query|show|describe)(?![a-z])")


def found_tool_lines(journal: Journal, *, as_flags: bool = False) -> list[str]:
    """Return what to print after a recording. `as_flags` gives the line for a command, instead of Python."""
    found = journal.tools_found
    if found is None or not found.unlisted:
        return []
    called = {entry.request.name for entry in journal.entries if isinstance(entry.request, FunctionRequest)}
    tools = {tool.name: tool for tool in found.tools if tool.name in found.unlisted}
    tools |= {tool.name: tool for tool in found.tools if tool.name in tools and tool.function in called}
    lines = [f"Found {count(len(tools), 'tool')}:"]
    lines += [
        f"  {clip(name)} {_fate(tool, tool.function in called)}" for name, tool in sorted(tools.items())
    ]
    # Only the user knows what is a read. Suggesting an effect here would switch off the checks on it.
    reads = [name for name in sorted(tools) if _READING_NAME.match(name)]
    names = [clip(name, 200) for name in reads] or ["NAME"]
    line = (
        " ".join(f"--reads={shlex.quote(name)}" for name in names)
        if as_flags
        else f"reads={json.dumps(names)}"
    )
    lines.append(
        f"Each counts as an effect until it is listed as a read. For those that change nothing: {line}"
    )
    return lines


def _fate(tool: DiscoveredTool, was_called: bool) -> str:
    if not was_called:
        return "was not called"
    if tool.touches is not None:
        return f"is answered from the cassette in a replay, because it {clip(tool.touches)}"
    if tool.makes_calls:
        return "runs in a replay, and its calls are answered from the cassette"
    return "runs in a replay, because it stayed inside its process"
