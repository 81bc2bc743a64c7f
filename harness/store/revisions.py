"""Cassettes as they are at a git ref."""

import os
import subprocess
import tempfile
from pathlib import Path

from harness.core.cassette import Cassette
from harness.core.errors import FileError, UsageError
from harness.core.text import clip
from harness.store import cassettes
from harness.store.lines import shown
from harness.store.vcrpy.reading import Secrets


class Revision:
    def __init__(self, ref: str, folder: Path) -> None:
        """A CI checkout has no local branches, so `main` may mean `origin/main`."""
        top = _git(folder, "rev-parse", "--show-toplevel")
        if top.returncode:
            raise UsageError(f"A baseline comes from git, but git says: {_said(top)}. Run it in a checkout.")
        self.ref = clip(ref)
        self._top = Path(os.fsdecode(top.stdout).removesuffix("\n")).resolve()
        for name in (ref, f"origin/{ref}"):
            found = _git(
                self._top, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"
            )
            if not found.returncode:
                self._commit = found.stdout.decode().strip()
                return
        raise UsageError(
            f"git has no ref called {self.ref!r} here. Check its spelling; "
            f"in a shallow clone, fetch it first."
        )

    def cassette(self, path: Path, redact: Secrets = ()) -> Cassette | None:
        """None if there was no such file."""
        if not path.resolve().is_relative_to(self._top):
            raise self._elsewhere(path)
        name = path.resolve().relative_to(self._top).as_posix()
        listed = _git(self._top, "--literal-pathspecs", "ls-tree", self._commit, "--", name)
        if not listed.returncode and not listed.stdout:
            if any((self._top / folder / ".git").exists() for folder in Path(name).parents[:-1]):
                raise self._elsewhere(path)
            if not _git(self._top, "check-ignore", "--quiet", "--", f"./{name}").returncode:
                raise UsageError(
                    f"git ignores {shown(path)}, so no ref will ever have an earlier one to compare it with. "
                    "Take it out of .gitignore, and commit it."
                )
            return None
        # With the filters of a checkout, so that a file under Git LFS is its content.
        blob = _git(self._top, "cat-file", "--filters", f"{self._commit}:{name}")
        if blob.returncode:
            raise FileError(f"Cannot read {shown(path)} at {self.ref}: {_said(blob)}. Fetch that ref again.")
        with tempfile.TemporaryDirectory(prefix="harness-") as folder:
            copy = Path(folder, path.name)
            copy.write_bytes(blob.stdout)
            try:
                return cassettes.load(copy, redact=redact)
            except FileError as error:
                raise FileError(str(error).replace(shown(copy), f"{shown(path)} at {self.ref}")) from None

    def _elsewhere(self, path: Path) -> UsageError:
        """Taken for a new one, it would pass every gate for ever."""
        return UsageError(
            f"{shown(path)} is outside this checkout or in a submodule, so {self.ref} has no earlier one to "
            "compare it with. Keep it in this checkout, or run `harness gate` in its own."
        )


def _git(folder: Path, *words: str) -> "subprocess.CompletedProcess[bytes]":
    try:
        return subprocess.run(["git", *words], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise UsageError(
            f"A baseline comes from git, which cannot be run: {error.strerror}. Install it."
        ) from None


def _said(done: "subprocess.CompletedProcess[bytes]") -> str:
    return clip(done.stderr.decode(errors="replace").strip().partition("\n")[0], 200)
