"""Loads cassettes as they were at a git ref, to serve as the baseline of a comparison."""

import os
import subprocess
import tempfile
from pathlib import Path

from harness.core.cassette import Cassette
from harness.core.errors import FileError, UsageError
from harness.core.text import clip
from harness.store import cassettes
from harness.store.lines import display_path
from harness.store.vcrpy.reading import Secrets


class Revision:
    """One commit of the git checkout that contains `folder`."""

    def __init__(self, ref: str, folder: Path) -> None:
        top = _git(folder, "rev-parse", "--show-toplevel")
        if top.returncode:
            raise UsageError(
                f"A baseline comes from git, but git says: {_error_text(top)}. Run it in a checkout."
            )
        self.ref = clip(ref)
        self._top = Path(os.fsdecode(top.stdout).removesuffix("\n")).resolve()
        # A CI checkout has no local branches, so `main` may mean `origin/main`.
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
        """Return the cassette as it was at this commit, or None if the file did not exist then."""
        if not path.resolve().is_relative_to(self._top):
            raise self._outside_checkout_error(path)
        name = path.resolve().relative_to(self._top).as_posix()
        listing = _git(self._top, "--literal-pathspecs", "ls-tree", self._commit, "--", name)
        if not listing.returncode and not listing.stdout:
            if any((self._top / folder / ".git").exists() for folder in Path(name).parents[:-1]):
                raise self._outside_checkout_error(path)
            if not _git(self._top, "check-ignore", "--quiet", "--", f"./{name}").returncode:
                raise UsageError(
                    f"git ignores {display_path(path)}, so there is no earlier version to compare it with. "
                    "Remove it from .gitignore, and commit it."
                )
            return None
        # --filters makes Git LFS return the file's content instead of its pointer.
        blob = _git(self._top, "cat-file", "--filters", f"{self._commit}:{name}")
        if blob.returncode:
            raise FileError(
                f"Cannot read {display_path(path)} at {self.ref}: {_error_text(blob)}. Fetch that ref again."
            )
        with tempfile.TemporaryDirectory(prefix="harness-") as folder:
            copy = Path(folder, path.name)
            copy.write_bytes(blob.stdout)
            try:
                return cassettes.load(copy, redact=redact)
            except FileError as error:
                raise FileError(
                    str(error).replace(display_path(copy), f"{display_path(path)} at {self.ref}")
                ) from None

    def _outside_checkout_error(self, path: Path) -> UsageError:
        """Return the error for a cassette that git cannot see. Treated as new, it would pass every gate."""
        return UsageError(
            f"{display_path(path)} is outside this checkout or in a submodule, so {self.ref} has no earlier "
            "version to compare it with. Move it into this checkout, or run `harness gate` in its own."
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
