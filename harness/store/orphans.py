"""Keeps the list of cassettes that no test uses any more. Pytest writes it, and `harness prune` reads it."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from harness.core.errors import FileError
from harness.store.journals import state_folder
from harness.store.lines import display_path, read_text, replace_file, to_line, writing


def _list_path(root: Path) -> Path:
    return root / ".harness" / "orphans.json"


def save_list(root: Path, orphans: dict[str, str]) -> None:
    """Save the list. `orphans` maps each cassette's path from `root` to the test file that recorded it."""
    stamps = {
        name: [test_file, _size_and_time(root / name), _size_and_time(root / test_file)]
        for name, test_file in orphans.items()
    }
    with suppress(OSError, FileError):  # Failing to save the list must not fail the test run.
        if stamps:
            state_folder(root)
            replace_file(_list_path(root), [to_line(stamps)])
        else:
            _list_path(root).unlink(missing_ok=True)


def load_list(root: Path) -> tuple[list[Path], list[Path]]:
    """Return the listed cassettes in two groups: unchanged since the pytest run, and changed.

    If a cassette or its test file has changed, the cassette may be in use again.
    """
    path = _list_path(root)
    if not path.exists():
        return [], []
    unchanged: list[Path] = []
    changed: list[Path] = []
    try:
        for name, (test_file, *stamps) in json.loads(read_text(path)).items():
            cassette = root / name
            if not cassette.is_file():
                continue
            if stamps == [_size_and_time(cassette), _size_and_time(root / test_file)]:
                unchanged.append(cassette)
            else:
                changed.append(cassette)
    except (ValueError, TypeError, AttributeError):
        raise FileError(f"{display_path(path)} is damaged. Run pytest again to rewrite it.") from None
    return unchanged, changed


def set_aside(root: Path, cassette: Path) -> Path:
    """Move a cassette to `.harness/pruned` and return its new path. It cost money, so it is not deleted."""
    folder = state_folder(root) / "pruned"
    destination, number = folder / cassette.name, 1
    while destination.exists():
        number += 1
        destination = folder / f"{cassette.stem}.{number}{cassette.suffix}"
    with writing(destination):
        folder.mkdir(parents=True, exist_ok=True)
        shutil.move(cassette, destination)
    return destination


def _size_and_time(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]
