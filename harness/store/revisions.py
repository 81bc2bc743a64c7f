"""Loads cassettes as they were at a git ref, and finds those that have changed or moved since."""

import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.core.cassette import Cassette
from harness.core.conversation import Said
from harness.core.errors import FileError, UsageError
from harness.core.text import clip
from harness.engine.model_calls import conversation_of
from harness.store import cassettes, vcrpy
from harness.store.formats import first_record
from harness.store.lines import display_path
from harness.store.vcrpy.reading import Secrets

_FETCH_HISTORY = "Run `git fetch --unshallow`, or set `fetch-depth: 0` on GitHub's checkout step."


@dataclass(frozen=True)
class CassetteVersions:
    """A cassette that differs from a revision's."""

    revision: "Revision"
    path: Path
    """Where it is now, or where it was if it has been removed."""
    old_path: Path | None
    """Where it was at the revision, or None if it is new."""
    redact: Secrets

    def load(self) -> tuple[Cassette | None, Cassette | None]:
        """Return the old version and the new one. Raise a FileError if either is damaged."""
        new = cassettes.load(self.path, redact=self.redact) if os.path.lexists(self.path) else None
        return self.revision.load(self.old_path, self.redact) if self.old_path else None, new


class Revision:
    """One commit of the git checkout that contains `folder`.

    With `merge_base`, it is the last commit that `ref` and HEAD share, which a pull request is compared with.
    """

    def __init__(self, ref: str, folder: Path, *, merge_base: bool = False) -> None:
        top = _git(folder, "rev-parse", "--show-toplevel")
        if top.returncode:
            raise UsageError(
                f"A baseline comes from git, but git says: {_error_text(top)}. Run it in a checkout."
            )
        self.ref = clip(ref)
        self._top = Path(os.fsdecode(top.stdout).removesuffix("\n")).resolve()
        self.commit = self._resolve(ref)
        if merge_base:
            self.commit = self._merge_base()
        self._renames: dict[Path, Path] | None = None

    def cassette(self, path: Path, redact: Secrets = ()) -> Cassette | None:
        """Return the cassette as it was at this commit, under any name, or None if it did not exist then."""
        if self.has(path):
            return self.load(path, redact)
        self.require_visible(path)
        if self._renames is None:
            self._renames = self._find_renames(self._changes(), redact)
        old_path = self._renames.get(path.resolve())
        return self.load(old_path, redact) if old_path else None

    def load(self, path: Path, redact: Secrets = ()) -> Cassette:
        """Load the cassette that this commit has at `path`."""
        with self._copy(path) as copy:
            return cassettes.load(copy, redact=redact)

    @contextmanager
    def copy_of(self, path: Path) -> Iterator[Path | None]:
        """Give a temporary copy of a file as it was at this commit, or None if it did not exist then."""
        if self.has(path):
            with self._copy(path) as copy:
                yield copy
        else:
            yield None

    def changed_files(self, paths: Sequence[Path]) -> list[Path]:
        """Return the files under `paths` that differ from this commit's, committed or not."""
        return [path for path in self._changes() if _is_under(path, paths)]

    def changed_cassettes(self, paths: Sequence[Path], redact: Secrets = ()) -> list[CassetteVersions]:
        """Return the cassettes under `paths` that were changed, added, removed or renamed."""
        changes = self._changes()
        renames = self._find_renames(changes, redact)
        moved, found = set(renames.values()), []
        for path, is_new in changes.items():
            old_path = renames.get(path) if is_new else path
            is_wanted = _is_under(path, paths) or (old_path is not None and _is_under(old_path, paths))
            if is_wanted and path not in moved and self._is_cassette(path, is_new):
                found.append(CassetteVersions(self, path, old_path, redact))
        return found

    def has(self, path: Path) -> bool:
        """Return whether this commit has a file or a folder at `path`."""
        listing = _git(self._top, "--literal-pathspecs", "ls-tree", self.commit, "--", self._name(path))
        return bool(listing.returncode or listing.stdout)  # If git fails, reading the file says why.

    def require_visible(self, path: Path) -> None:
        """Refuse a path in which git sees no change."""
        name = self._name(path)
        if any((self._top / folder / ".git").exists() for folder in (Path(name), *Path(name).parents)[:-1]):
            raise self._outside_checkout_error(path)
        if name != "." and not _git(self._top, "check-ignore", "--quiet", "--", f"./{name}").returncode:
            raise UsageError(
                f"git ignores {display_path(path)}, so there is no earlier version to compare it with. "
                "Remove it from .gitignore, and commit it."
            )

    def _resolve(self, ref: str) -> str:
        # A CI checkout has no local branches, so `main` may mean `origin/main`.
        for name in (ref, f"origin/{ref}"):
            found = _git(
                self._top, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"
            )
            if not found.returncode:
                return found.stdout.decode().strip()
        remedy = "Check its spelling, or fetch it."
        if self._is_shallow():
            remedy = f"This is a shallow clone, so check its spelling, and fetch it. {_FETCH_HISTORY}"
        raise UsageError(f"git has no ref called {self.ref!r} here. {remedy}")

    def _merge_base(self) -> str:
        found = _git(self._top, "merge-base", self.commit, "HEAD")
        if not found.returncode:
            return found.stdout.decode().strip()
        if self._is_shallow():
            raise UsageError(
                f"This is a shallow clone, so git cannot tell where this branch left {self.ref}. "
                f"{_FETCH_HISTORY}"
            )
        return self.commit

    def _is_shallow(self) -> bool:
        return _git(self._top, "rev-parse", "--is-shallow-repository").stdout.strip() == b"true"

    def _name(self, path: Path) -> str:
        if not path.resolve().is_relative_to(self._top):
            raise self._outside_checkout_error(path)
        return path.resolve().relative_to(self._top).as_posix()

    @contextmanager
    def _copy(self, path: Path) -> Iterator[Path]:
        # --filters makes Git LFS return the file's content instead of its pointer.
        blob = _git(self._top, "cat-file", "--filters", f"{self.commit}:{self._name(path)}")
        if blob.returncode:
            raise FileError(
                f"Cannot read {display_path(path)} at {self.ref}: {_error_text(blob)}. Fetch that ref again."
            )
        with tempfile.TemporaryDirectory(prefix="harness-") as folder:
            copy = Path(folder, path.name)
            copy.write_bytes(blob.stdout)
            try:
                yield copy
            except FileError as error:
                raise FileError(
                    str(error).replace(display_path(copy), f"{display_path(path)} at {self.ref}")
                ) from None

    def _changes(self) -> dict[Path, bool]:
        """Return the files that differ and have a cassette's suffix, each with whether it is new."""
        fields = self._list("diff", "--name-status", "--no-renames", "--no-relative", "-z", self.commit, "--")
        is_new = dict.fromkeys(self._list("ls-files", "--others", "--exclude-standard", "-z"), True)
        is_new |= {name: status == "A" for status, name in zip(fields[::2], fields[1::2], strict=True)}
        changes = {self._top / name: is_new[name] for name in sorted(is_new)}
        # A link's target is reviewed under its own name.
        suffixes = (".jsonl", *vcrpy.SUFFIXES)
        return {
            path: new for path, new in changes.items() if path.suffix in suffixes and not path.is_symlink()
        }

    def _list(self, *arguments: str) -> list[str]:
        done = _git(self._top, *arguments)
        if done.returncode:
            raise FileError(f"Cannot list the changes since {self.ref}: {_error_text(done)}. Fetch it again.")
        return [os.fsdecode(name) for name in done.stdout.split(b"\0")[:-1]]

    def _is_cassette(self, path: Path, is_new: bool) -> bool:
        """Return whether either version is a cassette, or the file is too damaged to say and may be one."""
        if _begins_like_a_cassette(path):
            return True
        if not is_new:
            with self._copy(path) as copy:
                if _begins_like_a_cassette(copy):
                    return True
        if path.suffix != ".jsonl" or not path.exists() or first_record(path) is not None:
            return False
        is_among_cassettes = "cassettes" in path.relative_to(self._top).parts
        return is_among_cassettes or any(map(_begins_like_a_cassette, path.parent.glob("*.jsonl")))

    def _find_renames(self, changes: dict[Path, bool], redact: Secrets) -> dict[Path, Path]:
        """Return the old path of each new cassette that continues a removed one.

        git's own detection sees no untracked file, and no cassette that was also recorded again.
        """
        removed = [path for path, is_new in changes.items() if not is_new and not path.exists()]
        added = [path for path, is_new in changes.items() if is_new and _begins_like_a_cassette(path)]
        if not removed or not added:
            return {}
        old, new = {}, {}
        for path in removed:
            with suppress(FileError):  # It is reported when it is compared.
                old[path] = _identities(path, self.load(path, redact))
        for path in added if old else ():
            with suppress(FileError):
                new[path] = _identities(path, cassettes.load(path, redact=redact))
        renames = {}
        for level in range(len(next(iter(old.values()), ()))):
            groups: dict[Hashable, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
            for side, identities in enumerate((old, new)):
                for path, keys in identities.items():
                    groups[keys[level]][side].append(path)
            for key, (before, after) in groups.items():
                if key is not None and len(before) == len(after) == 1:
                    renames[after[0]] = before[0]
                    del old[before[0]], new[after[0]]
        return renames

    def _outside_checkout_error(self, path: Path) -> UsageError:
        """Return the error for a cassette that git cannot see. Treated as new, it would pass every gate."""
        return UsageError(
            f"{display_path(path)} is outside this checkout or in a submodule, so {self.ref} has no earlier "
            "version to compare it with. Move it into this checkout, or run `harness gate` in its own."
        )


def _is_under(path: Path, paths: Sequence[Path]) -> bool:
    return not paths or any(path.is_relative_to(other.resolve()) for other in paths)


def _begins_like_a_cassette(path: Path) -> bool:
    record = first_record(path) if path.suffix == ".jsonl" else None
    return (isinstance(record, dict) and record.get("type") == "cassette") or vcrpy.begins_like_vcrpy(path)


def _identities(path: Path, cassette: Cassette) -> tuple[Hashable, ...]:
    """Return the signs that two cassettes record the same task, the surest first. None is no sign."""
    header = cassette.header
    first = next((step for step in cassette.trunk if step.kind == "model"), None)
    turns = conversation_of("model", first.request).entries if first else ()
    question = repr([turn.content for turn in turns if isinstance(turn, Said) and turn.role == "user"])
    asked = hash(question) if turns else None
    return (
        (header.recorded_at, header.task, asked, tuple(step.started for step in cassette.trunk)),
        header.task if header.recorder == "pytest" else None,
        (path.name, asked),
        asked,
    )


def _git(folder: Path, *arguments: str) -> "subprocess.CompletedProcess[bytes]":
    try:
        return subprocess.run(["git", *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise UsageError(
            f"A baseline comes from git, which cannot be run: {error.strerror}. Install it."
        ) from None


def _error_text(process: "subprocess.CompletedProcess[bytes]") -> str:
    return clip(process.stderr.decode(errors="replace").strip().partition("\n")[0], 200)
