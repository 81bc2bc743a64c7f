"""Reads and writes the small file, beside a cassette, that accepts a change of its effects.

The file names one pair of recordings by a digest, so it accepts no later change.
"""

import json
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path

from harness.core.cassette import Cassette
from harness.core.exchange import FunctionRequest
from harness.store.lines import read_text, replace_file

SUFFIX = ".accepted-effects.txt"


def path_for(cassette: Path) -> Path:
    """Return the file that belongs to a cassette."""
    return cassette.with_name(f"{cassette.stem}{SUFFIX}")


def is_accepted(path: Path, old: Cassette, new: Cassette) -> bool:
    """Return whether the change from `old` to `new` is accepted for the cassette at `path`."""
    file = path_for(path)
    return file.is_file() and _digest_line(old, new) in read_text(file).splitlines()


def accept(path: Path, old: Cassette, new: Cassette, changes: Sequence[str]) -> Path:
    """Accept the change from `old` to `new`, and return the file. `changes` describes it for a reviewer."""
    lines = [
        "# Written by `harness gate --accept`. It can be deleted once this change is merged.",
        _digest_line(old, new),
        *changes,
    ]
    replace_file(path_for(path), [f"{line}\n".encode(errors="backslashreplace") for line in lines])
    return path_for(path)


def _digest_line(old: Cassette, new: Cassette) -> str:
    text = json.dumps([_tool_calls(old), _tool_calls(new)], sort_keys=True)
    return f"recordings {blake2b(text.encode(), digest_size=12).hexdigest()}"


def _tool_calls(cassette: Cassette) -> list[object]:
    footprint = cassette.outcome and cassette.outcome.footprint
    calls: list[object] = [[mark.place, mark.after] for mark in footprint.marks] if footprint else []
    # A vcrpy file holds its function calls inside the model's requests. Only a replay turns them into steps.
    left_out = "function" if cassette.header.recorder == "vcrpy" else "model"
    for request in (step.request for step in cassette.trunk if step.kind != left_out):
        if isinstance(request, FunctionRequest):
            calls.append([request.name, request.arguments])
        else:
            calls.append([request.method, request.url, request.headers, request.body])
    return calls
