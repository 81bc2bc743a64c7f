"""Identifies a test: the cassette that it uses, and the arguments that run it again."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.core.errors import HarnessError, UsageError
from harness.core.fault import Fault, scenario_id
from harness.pytest_plugin.remote import started_in
from harness.store.project import cassette_path

if TYPE_CHECKING:
    from harness.runner.sweep import Sweep

DATASET_CASE = "harness_case"
"""The marker that the plugin puts on each case of a data set. Its argument is the case's label."""
_MAX_NAME_LENGTH = 90
_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)\.", re.IGNORECASE)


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

    @property
    def scenario(self) -> str:
        """The scenario's id."""
        return scenario_id(self.faults)


def default_name(node_id: str) -> str:
    """Return a test's default cassette name, which is short and unique even if file names ignore case."""
    path, _, test = node_id.partition("::")
    module = path.removesuffix(".py")
    exact = f"{module.replace('/', '.')}.{test.replace('::', '.')}"
    safe = re.sub(r"[^A-Za-z0-9_.]+", "-", exact).strip("-.")
    is_unambiguous = safe == exact.lower() and "." not in module and "::" not in test
    if is_unambiguous and len(safe) <= _MAX_NAME_LENGTH and not _WINDOWS_DEVICES.match(safe):
        return safe
    digest = hashlib.sha256(node_id.encode(errors="backslashreplace")).hexdigest()[:8]
    if len(safe) > _MAX_NAME_LENGTH:
        safe = f"{safe[: _MAX_NAME_LENGTH // 3]}-{safe[-_MAX_NAME_LENGTH // 2 :]}"
    return f"{'_' if _WINDOWS_DEVICES.match(safe) else ''}{safe}-{digest}"


def node_id(item: pytest.Item) -> str:
    """Return the item's node id, without the group that xdist's loadgroup appends."""
    if item.name not in item.nodeid:
        return item.nodeid
    return item.nodeid[: item.nodeid.rindex(item.name) + len(item.name)]


def command_line_id(item: pytest.Item) -> str:
    """Return the argument that selects this item, from the folder where pytest was started."""
    path = Path(os.path.relpath(item.path, started_in(item.config))).as_posix()
    return f"{path}::{node_id(item).partition('::')[2]}"


def command_line_id_of_sweep(item: pytest.Item) -> str:
    """Return the argument that selects every scenario of this item's sweep."""
    return command_line_id(item).removesuffix(item.name) + getattr(item, "originalname", item.name)


def verdict_flags(config: pytest.Config) -> str:
    """Return the flags without which a failed test might pass when it is run again, each after a space."""
    names = ["baseline", "tolerance", "match", "verify_reads", "require_conclusive"]
    if config.getoption("harness_trials", None) is not None:
        names += ["trials", "min_pass_rate", "max_spend"]
    words = []
    for name in names:
        flag, given = f"--harness-{name.replace('_', '-')}", config.getoption(f"harness_{name}", None)
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words.append(f"{flag}={shlex.quote(str(value))}")
    return "".join(f" {word}" for word in words)


def case_of(item: pytest.Item) -> Case | None:
    """Return the item's scenario, or None if it is not part of a sweep."""
    found = getattr(getattr(item, "callspec", None), "params", {}).get("replay")
    return found if isinstance(found, Case) else None


def eval_id(item: pytest.Item) -> str:
    """Return the item's node id, without the scenario if it is part of a sweep."""
    case = case_of(item)
    return case.test if case else node_id(item)


def read_markers(
    test: str, marks: Iterable[pytest.Mark]
) -> tuple[str | os.PathLike[str], list[dict[str, Any]]]:
    """Return the cassette, and each marker's options: from the module's to the test's, then the sweep's."""
    cassette: str | os.PathLike[str] = default_name(test)
    layers = []
    outermost_first = list(marks)[::-1]
    for mark in (mark for name in ("replay", "sweep") for mark in outermost_first if mark.name == name):
        if len(mark.args) > 1:
            raise UsageError(
                f"The {mark.name} marker takes one cassette, and then options by name, as in reads=[...]."
            )
        options = dict(mark.kwargs)
        cassette = options.pop("cassette", None) or (mark.args[0] if mark.args else None) or cassette
        layers.append(options)
    case = next((mark for mark in outermost_first if mark.name == DATASET_CASE), None)
    if case is not None and cassette != default_name(test):
        cassette = _for_one_case(cassette, case.args[0])
    elif case is not None and case.kwargs.get("cassette"):  # The data set is a folder of cassettes.
        cassette = case.kwargs["cassette"]
    return cassette, layers


def _for_one_case(cassette: str | os.PathLike[str], label: str) -> str | os.PathLike[str]:
    """Return a named cassette with a case's label added, since each case of a data set needs its own."""
    if label != label.lower():
        label += f"-{hashlib.sha256(label.encode()).hexdigest()[:8]}"
    name = os.fspath(cassette)
    stem = name.removesuffix(".jsonl")
    if isinstance(cassette, str) and stem == name:
        return f"{name}-{label.replace('.', '~')}"
    return Path(f"{stem}-{label}.jsonl")


def cassette_of(item: pytest.Item, root: Path, folder: Path) -> Path | None:
    """Return the cassette that an item would use, if it uses one."""
    if "replay" not in getattr(item, "fixturenames", ()) and item.get_closest_marker("replay") is None:
        return None
    try:
        cassette, layers = read_markers(eval_id(item), item.iter_markers())
        folders = [folder, *(root / layer["cassettes"] for layer in layers if "cassettes" in layer)]
        return cassette_path(cassette, folders[-1], root).resolve()
    except (UsageError, TypeError):
        return None  # The test will fail, and say why.
