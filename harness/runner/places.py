"""Names the folders that move between machines and runs, so that the paths a tool reached are portable."""

import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from weakref import WeakKeyDictionary

from harness.checks.confinement import Allowed
from harness.core.errors import UsageError
from harness.core.lazy import lazy_regex
from harness.runner.spec import FinishedRun, RunSpec
from harness.taps.inside.hosts import host_matches, is_path

_PYTEST = lazy_regex(r".*?/pytest-of-[^/]+/pytest-\d+(?:/popen-gw\d+)?(?=/|$)")


class Places:
    """The folders of one run that have names. `harness.core.reach` lists them."""

    def __init__(self, root: Path, scratch: Path, watch: Sequence[object]) -> None:
        named = [("<home>", os.path.expanduser("~")), ("<project>", str(root)), ("__SCRATCH__", str(scratch))]
        if watch:
            from harness.state.watches import WatchPaths, folder_paths

            watched = folder_paths(watch, WatchPaths(root, scratch))
            named += [(f"<watch {number}>", path) for number, (_, path) in enumerate(watched)]
        self._names = {os.path.realpath(path): name for name, path in named}
        self._names.pop("/", None)
        self._today = {name: folder for folder, name in self._names.items()}
        self._patterns = {_PYTEST: "<pytest>"}
        if test := os.environ.get("PYTEST_CURRENT_TEST"):
            # pytest makes `tmp_path` from the first 30 characters of the test's name, and a number.
            function, bracket, parameters = test.rpartition(" ")[0].partition("[")
            name = re.sub(r"\W", "_", function.rpartition("::")[2] + bracket + parameters)[:30]
            self._patterns[re.compile(rf".*?/{name}\d+(?=/|$)")] = "<tmp_path>"

    def portable(self, path: str) -> str:
        """Return a real path with a name in place of the innermost folder that has one."""
        matches = [
            (found[0], name) for pattern, name in self._patterns.items() if (found := pattern.match(path))
        ]
        for folder, name in matches:
            self._today.setdefault(name, folder)
        matches += [(folder, name) for folder, name in self._names.items() if _is_within(path, folder)]
        folder, name = max(reversed(matches), key=lambda match: len(match[0]), default=("", ""))
        return name + path[len(folder) :]

    def allowing(self, paths: Iterable[str]) -> list[str]:
        """Return the portable form of these paths, and the names of the folders inside them."""
        allowed = []
        for path in map(os.path.realpath, paths):
            allowed.append(self.portable(path))
            allowed += [name for folder, name in self._names.items() if _is_within(folder, path)]
            if _is_within(temporary_folder(), path) or allowed[-1] == "<pytest>":
                allowed += self._patterns.values()
        return allowed

    def today(self) -> dict[str, str]:
        """Return where each named folder is in this run, as far as that is known."""
        return dict(self._today)


_places: WeakKeyDictionary[object, Places] = WeakKeyDictionary()


def places_of(spec: RunSpec) -> Places:
    """Return the named folders of a run. They are the same for its journal and its checks."""
    if spec.mode not in _places:
        _places[spec.mode] = Places(spec.root, spec.scratch, spec.options.watch)
    return _places[spec.mode]


def bounds(run: FinishedRun, to: Iterable[str | os.PathLike[str]], hosts: Iterable[str]) -> Allowed:
    """Return the arguments of `expect.confined` in the form that the run's journal uses."""
    paths = [to] if isinstance(to, str | os.PathLike) else list(to)
    patterns = [hosts] if isinstance(hosts, str) else list(hosts)
    if not all(isinstance(path, str | os.PathLike) and os.fspath(path) for path in paths):
        raise UsageError(f"`to` takes a list of files and folders, such as [tmp_path], not {paths!r}.")
    if not all(map(_is_host_pattern, patterns)):
        raise UsageError(
            '`hosts` takes a list such as ["api.example.com", "*.example.com", "localhost:5432"], not '
            f"{patterns!r}. A host without a port allows every port."
        )
    places = places_of(run.spec)
    sockets = [pattern for pattern in patterns if is_path(pattern) and not pattern.startswith("@")]
    socket_patterns = [places.portable(os.path.realpath(pattern)) for pattern in sockets]

    def has_host(host: str, port: int | None) -> bool:
        return any(fnmatchcase(host, pattern) for pattern in socket_patterns) or any(
            host_matches(run.scrubber.text(pattern), host, port) for pattern in patterns
        )

    allowed = places.allowing(os.path.expanduser(path) for path in paths)
    today = {name: run.scrubber.redactor.text(folder) for name, folder in places.today().items()}
    return Allowed(list(map(run.scrubber.text, allowed)), has_host, today, temporary_folder())


def _is_host_pattern(pattern: object) -> bool:
    if not isinstance(pattern, str) or "://" in pattern:
        return False
    return is_path(pattern) or "*" not in pattern.removeprefix("*.")


def temporary_folder() -> str:
    """Return the real path of the system's folder for temporary files."""
    return os.path.realpath(tempfile.gettempdir())


def _is_within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)
