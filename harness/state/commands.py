"""Looks at a command's output. Each line is a thing, so that part of a change can be told from all of it."""

import shlex
import subprocess
from collections import Counter
from collections.abc import Sequence

from harness.core.exchange import Json
from harness.core.text import clip
from harness.state.source import Source, Thing, Things, Unreadable

_PATIENCE = 60


class CommandSource(Source):
    kind = "command"

    def __init__(self, words: Sequence[str], folder: str) -> None:
        self.words, self.folder = list(words), folder
        self.label = f"`{clip(shlex.join(words), 60)}`"
        self.failure: str | None = None
        """What it said at the last look, if it failed with a complaint."""

    def spec(self) -> dict[str, Json]:
        return {"words": self.words, "folder": self.folder}

    def place(self, name: str, thing: Thing) -> str:
        return "output"

    def read(self, *, patient: bool = True) -> Things:
        try:
            done = subprocess.run(
                self.words, cwd=self.folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = getattr(error, "strerror", f"it took over {_PATIENCE} s")
            raise Unreadable(f"Cannot watch {self.label}: {cause}. Check the command.") from None
        complaint = done.stderr.decode(errors="replace").strip()
        self.failure = clip(complaint, 200) if done.returncode and complaint else None
        lines = done.stdout.decode(errors="backslashreplace").splitlines()
        lines += [f"(exit status {done.returncode})"] if done.returncode else []
        return {
            f"{line} (#{number + 1})" if number else line: {"kind": "line", "text": line}
            for line, times in Counter(filter(str.strip, lines)).items()
            for number in range(times)
        }
