"""Notices that a command writes to its working directory, which parallel scenarios would share."""

import os
from collections import deque
from contextlib import suppress
from pathlib import Path

_MAX_ENTRIES = 20_000
"""How much of a large project is scanned. Files near the top come first."""
_NOT_THE_AGENTS = frozenset({".git", ".harness", "__pycache__", "node_modules"})


class FolderWatch:
    """Compares modification times. A lock that has come and gone still shows in that of its folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._times = self._read_times()

    def changed_path(self) -> str | None:
        """Return a path that has changed since the last call, or None if nothing has."""
        before, self._times = self._times, self._read_times()
        changed = sorted(path for path, _ in before.items() ^ self._times.items())
        return os.path.relpath(changed[-1], self._folder) if changed else None

    def _read_times(self) -> dict[str, int]:
        own_output = {(status.st_dev, status.st_ino) for status in map(os.fstat, (1, 2))}
        times = {str(self._folder): self._folder.stat().st_mtime_ns}
        folders = deque([str(self._folder)])
        while folders and len(times) < _MAX_ENTRIES:
            with suppress(OSError), os.scandir(folders.popleft()) as entries:
                for entry in entries:
                    if entry.name in _NOT_THE_AGENTS:
                        continue
                    status = entry.stat(follow_symlinks=False)
                    if (status.st_dev, status.st_ino) not in own_output:
                        times[entry.path] = status.st_mtime_ns
                    if entry.is_dir(follow_symlinks=False) and not Path(entry.path, "pyvenv.cfg").exists():
                        folders.append(entry.path)
        return times
