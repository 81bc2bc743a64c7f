"""Watches a command's output. Each line is an item, so a partial change differs from a complete one."""

import shlex
import subprocess
from collections import Counter
from collections.abc import Sequence

from harness.core.exchange import Json
from harness.core.text import clip
from harness.state.source import Item, Items, Source, Unreadable

_TIMEOUT_SECONDS = 60


class CommandSource(Source):
    """A command that is run in `folder` at every scan."""

    kind = "command"

    def __init__(self, words: Sequence[str], folder: str) -> None:
        self.words, self.folder = list(words), folder
        self.label = f"`{clip(shlex.join(words), 60)}`"
        self.failure: str | None = None
        """The command's error output, if it failed at the last scan and printed any."""

    def spec(self) -> dict[str, Json]:
        return {"words": self.words, "folder": self.folder}

    def place(self, name: str, item: Item) -> str:
        return "output"

    def read(self, *, can_wait: bool = True) -> Items:
        try:
            process = subprocess.run(
                self.words,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = getattr(error, "strerror", f"it took over {_TIMEOUT_SECONDS} s")
            raise Unreadable(f"Cannot watch {self.label}: {cause}. Check the command.") from None
        stderr = process.stderr.decode(errors="replace").strip()
        self.failure = clip(stderr, 200) if process.returncode and stderr else None
        lines = process.stdout.decode(errors="backslashreplace").splitlines()
        if process.returncode:
            lines.append(f"(exit status {process.returncode})")
        return {
            f"{line} (#{number + 1})" if number else line: {"kind": "line", "text": line}
            for line, occurrences in Counter(filter(str.strip, lines)).items()
            for number in range(occurrences)
        }
