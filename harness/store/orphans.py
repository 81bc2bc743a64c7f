"""The list of orphaned cassettes, which a pytest run leaves for `harness prune`."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from harness.core.errors import FileError
from harness.store.journals import state_folder
from harness.store.lines import read_text, replace_file, shown, to_line, writing


def _list_path(root: Path) -> Path:
    return root / ".harness" / "orphans.json"


def remember(root: Path, orphans: dict[str, str]) -> None:
    """`orphans` gives each cassette's path from `root`, and the test file that recorded it."""
    stamps = {
        name: [test_file, _stamp(root / name), _stamp(root / test_file)]
        for name, test_file in orphans.items()
    }
    with suppress(OSError, FileError):  # A test run does not fail for want of this list.
        if stamps:
            state_folder(root)
            replace_file(_list_path(root), [to_line(stamps)])
        else:
            _list_path(root).unlink(missing_ok=True)


def listed(root: Path) -> tuple[list[Path], list[Path]]:
    """Those that are still as the pytest run saw them, and those that may be in use again."""
    path = _list_path(root)
    if not path.exists():
        return [], []
    same: list[Path] = []
    changed: list[Path] = []
    try:
        for name, (test_file, *stamps) in json.loads(read_text(path)).items():
            if (root / name).is_file():
                is_same = stamps == [_stamp(root / name), _stamp(root / test_file)]
                (same if is_same else changed).append(root / name)
    except (ValueError, TypeError, AttributeError):
        raise FileError(f"{shown(path)} is damaged. Run pytest again, which writes it anew.") from None
    return same, changed


def set_aside(root: Path, cassette: Path) -> Path:
    """A cassette was paid for, so it is moved and not deleted."""
    folder = state_folder(root) / "pruned"
    place, number = folder / cassette.name, 1
    while place.exists():
        number += 1
        place = folder / f"{cassette.stem}.{number}{cassette.suffix}"
    with writing(place):
        folder.mkdir(parents=True, exist_ok=True)
        shutil.move(cassette, place)
    return place


def _stamp(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]
