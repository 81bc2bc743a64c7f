"""Looks through the cassettes beside a run's own, for one that explains why the run cannot be replayed."""

import json
import re
from contextlib import suppress
from difflib import SequenceMatcher
from os.path import commonprefix
from pathlib import Path

from harness.core.errors import FileError
from harness.core.exchange import FunctionRequest, Request
from harness.core.text import clip
from harness.store import cassettes
from harness.store.lines import display_path

_MOST_LOADED = 20
_MOST_PEEKED = 200


def explain_cached_call(path: Path, missed: Request) -> str | None:
    """Name another cassette that holds the request which this one lacks, if there is one."""
    wanted = _identity(missed)
    for other in _others_in_folder(path)[:_MOST_LOADED]:
        with suppress(FileError):
            cassette = cassettes.load_shared(other)
            if any(_identity(exchange.request) == wanted for exchange in cassette.trunk):
                return (
                    f"Another cassette, {display_path(other)}, has this very call, from "
                    f"{clip(cassette.header.task, 200)}. If the agent caches it, only the first test to run "
                    "recorded it, so the result depends on the order of the tests. Clear that cache before "
                    "each test, and record again."
                )
    return None


def explain_near_name(path: Path, task: str) -> str | None:
    """Name the cassette that a test probably had before it, or the order of its parameters, was changed."""
    near = []
    for other in _others_in_folder(path)[:_MOST_PEEKED]:
        header = cassettes.peek(other)
        if header is None or header.task == task:
            continue
        if _words(header.task) == _words(task):
            near.append((1.0, other, header.task))
        elif header.task.partition("[")[0] != task.partition("[")[0]:  # Not just another case of one test.
            names = (name.partition("::")[2] for name in (header.task, task))
            is_moved = "::" in task and len(set(names)) == 1
            is_renamed = SequenceMatcher(None, other.stem, path.stem).ratio() > 0.95
            if is_moved or is_renamed:
                near.append((0.5, other, header.task))
    if not near:
        return None
    _, other, recorded_by = max(near)
    return (
        f"{display_path(other)} has a similar name, and was recorded by {clip(recorded_by, 200)}. "
        f"If that is this test under its old name, rename the file to {path.name} instead."
    )


def _others_in_folder(path: Path) -> list[Path]:
    """Return the other cassettes in the folder, beginning with those whose names are most alike."""
    others = (other for other in path.parent.glob("*.jsonl") if other != path)
    return sorted(others, key=lambda other: (-len(commonprefix([other.name, path.name])), other))


def _words(task: str) -> list[str]:
    return sorted(re.split(r"[-\[\]]", task))


def _identity(request: Request) -> tuple[str, str]:
    if isinstance(request, FunctionRequest):
        return request.name, json.dumps(request.arguments, sort_keys=True)
    without_port = re.sub(r"(?<=[\w\]]):\d+(?=/|$)", "", request.url, count=1)
    return f"{request.method} {without_port}", json.dumps(request.body, sort_keys=True)
