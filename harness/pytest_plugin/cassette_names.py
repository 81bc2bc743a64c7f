"""Which cassette a test uses."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.core.errors import HarnessError, UsageError
from harness.core.fault import Fault
from harness.pytest_plugin.remote import started_in
from harness.store.project import cassette_path

if TYPE_CHECKING:
    from harness.runner.sweep import Sweep

_LONGEST = 90
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)\.", re.IGNORECASE)


@dataclass(frozen=True)
class Case:
    """One scenario of a sweep: the parameter of its `replay` fixture."""

    test: str
    faults: tuple[Fault, ...] = ()
    number: int = 0
    sweep: "Sweep | None" = field(default=None, repr=False, compare=False)
    is_recording: bool = False
    error: HarnessError | None = None
    """Why the sweep could not be planned."""


def default_name(node_id: str) -> str:
    """Readable, short, and distinct even where the file system ignores case."""
    path, _, test = node_id.partition("::")
    module = path.removesuffix(".py")
    exact = f"{module.replace('/', '.')}.{test.replace('::', '.')}"
    safe = re.sub(r"[^A-Za-z0-9_.]+", "-", exact).strip("-.")
    is_unambiguous = safe == exact.lower() and "." not in module and "::" not in test
    if is_unambiguous and len(safe) <= _LONGEST and not _DEVICES.match(safe):
        return safe
    digest = hashlib.sha256(node_id.encode(errors="backslashreplace")).hexdigest()[:8]
    if len(safe) > _LONGEST:
        safe = f"{safe[: _LONGEST // 3]}-{safe[-_LONGEST // 2 :]}"
    return f"{'_' if _DEVICES.match(safe) else ''}{safe}-{digest}"


def node_id(item: pytest.Item) -> str:
    """Without the group that xdist's loadgroup adds to it."""
    return (
        item.nodeid[: item.nodeid.rindex(item.name) + len(item.name)]
        if item.name in item.nodeid
        else item.nodeid
    )


def from_here(item: pytest.Item) -> str:
    """What selects this test on a command line, in the folder where pytest was started."""
    path = Path(os.path.relpath(item.path, started_in(item.config))).as_posix()
    return f"{path}::{node_id(item).partition('::')[2]}"


def case_of(item: pytest.Item) -> Case | None:
    found = getattr(getattr(item, "callspec", None), "params", {}).get("replay")
    return found if isinstance(found, Case) else None


def test_of(item: pytest.Item) -> str:
    """Its node id, without the scenario if it is one of a sweep's."""
    case = case_of(item)
    return case.test if case else node_id(item)


def marked(test: str, marks: Iterable[pytest.Mark]) -> tuple[str | os.PathLike[str], list[dict[str, Any]]]:
    """The cassette, and each marker's options from the module's to the test's own, and then the sweep's."""
    cassette = default_name(test)
    layers = []
    outermost_first = list(marks)[::-1]
    for mark in (one for name in ("replay", "sweep") for one in outermost_first if one.name == name):
        if len(mark.args) > 1:
            raise UsageError(
                f"The {mark.name} marker takes one cassette, and then options by name, as in reads=[...]."
            )
        options = dict(mark.kwargs)
        cassette = options.pop("cassette", None) or (mark.args[0] if mark.args else None) or cassette
        layers.append(options)
    return cassette, layers


def claimed(item: pytest.Item, root: Path, folder: Path) -> Path | None:
    if "replay" not in getattr(item, "fixturenames", ()) and item.get_closest_marker("replay") is None:
        return None
    try:
        cassette, layers = marked(test_of(item), item.iter_markers())
        folders = [folder, *(root / layer["cassettes"] for layer in layers if "cassettes" in layer)]
        return cassette_path(cassette, folders[-1], root).resolve()
    except (UsageError, TypeError):
        return None  # The test will fail, and say why.
