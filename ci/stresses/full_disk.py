"""Make writes really fail, at every stage of a recording and of a replay.

A limit on file size works on any POSIX system. Where a private mount is allowed, the job also fills a
small tmpfs: under the cassette and its draft, under the journal, and under everything at once.
"""

import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from ci.stresses.support import (
    Model,
    StressFailure,
    agent,
    answers_in,
    output_of,
    require,
    saved_answers,
    wait_until,
)
from harness import HarnessError

_STEPS = 6
_UNSHARE = ["unshare", "--map-root-user", "--mount"]
_MOUNT = ["mount", "-t", "tmpfs", "-o", "size=1m", "stress"]
_PLACES = {"the cassette's disk": "cassettes", "the journal's disk": ".harness", "the only disk": "."}
_FILES = {".draft:": "the draft", "/c.jsonl:": "the cassette", "runs/": "the journal"}

SpaceLimit = Callable[[int], AbstractContextManager[None]]


def stress(size: int, seed: int) -> Iterator[str]:
    yield _run_with_little_space("a limit on file size", _size_limit, size, seed)
    if (
        not shutil.which("unshare")
        or subprocess.run([*_UNSHARE, *_MOUNT, "."], capture_output=True).returncode
    ):
        yield "a full tmpfs: NOT RUN, since this system allows no private mount"
        return
    done = subprocess.run(
        [*_UNSHARE, sys.executable, "-m", __name__, str(size), str(seed)], stdout=subprocess.PIPE, text=True
    )
    require(done.returncode == 0, done.stdout.strip())
    yield from done.stdout.splitlines()


@contextmanager
def _size_limit(room: int) -> Iterator[None]:
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def _filled(folder: Path, room: int) -> Iterator[None]:
    """Fill the folder's disk until only `room` bytes are free."""
    status, filler = os.statvfs(folder), folder / "filler"
    with suppress(OSError):
        filler.write_bytes(bytes(max(0, status.f_bavail * status.f_frsize - room)))
    try:
        yield
    finally:
        filler.unlink()


def _run_with_little_space(name: str, limit_space: SpaceLimit, size: int, seed: int) -> str:
    rng, endings = random.Random(seed), Counter[str]()
    cassette, descriptors = Path("cassettes/c.jsonl"), psutil.Process().num_fds()
    with Model(padding=4_000) as model:
        for number in range(size):
            task = agent("ignore_errors", "urllib" if number % 2 else "httpx2", model.url, _STEPS)
            output_of(cassette, task, record="all")
            # The free space ranges from none to enough for all three files, and is usually small.
            max_room = 4 * cassette.stat().st_size
            room = int((number + rng.random()) ** 2 / size**2 * max_room) if number else 0
            for record in ("none", "all"):
                shutil.rmtree(".harness/runs", ignore_errors=True)
                label = f"{name}, {room} bytes, record={record}"
                endings[_attempt(label, limit_space(room), model, task, record)] += 1
    with suppress(StressFailure):  # The model's connections close a moment after it.
        wait_until(lambda: psutil.Process().num_fds() <= descriptors, "", 5)
    require(psutil.Process().num_fds() <= descriptors, f"{name}: files are still open.")
    require(set(endings) - {"fitted"}, f"{name}: no write failed.")
    return f"{name}: {2 * size} runs; {', '.join(f'{n} {how}' for how, n in sorted(endings.items()))}"


def _attempt(name: str, limit: AbstractContextManager[None], model: Model, task: object, record: str) -> str:
    """Run once with limited space, check what is left on disk, and return how the run ended."""
    cassette = Path("cassettes/c.jsonl")
    before, calls_before = cassette.read_bytes(), len(model.answers)
    try:
        with limit:
            answers = output_of(cassette, task, record=record)
    except HarnessError as error:
        message = str(error)
    except Exception as error:
        raise StressFailure(f"{name}: the error is not one of the harness's: {error!r}") from error
    else:
        require(len(answers) == _STEPS, f"{name}: it passed, though calls were refused.")
        require(answers_in(cassette) == answers, f"{name}: it passed without its cassette.")
        (journal,) = Path(".harness/runs").glob("*.jsonl")
        is_complete = answers_in(journal) == answers and re.search(
            rb'"type":"ended".*\n', journal.read_bytes()
        )
        require(is_complete, f"{name}: it passed without its journal.")
        return "fitted"
    require(re.search("Cannot write .*Make room", message), f"{name}: the error is not clear: {message}")
    require(cassette.read_bytes() == before, f"{name}: the earlier cassette has changed.")
    paid = model.answers[calls_before:]
    if spare := re.search(r"draft is in (\S+): move it", message):
        shutil.move(spare[1], cassette.with_name(Path(spare[1]).name))
    kept = saved_answers(cassette)
    lost = [answer for answer in paid if answer not in kept]
    # With no room anywhere, the latest answer cannot be saved. The error message must say so.
    is_disclosed = lost == paid[-1:] and "that fitted" in message
    require(not lost or is_disclosed, f"{name}: {len(lost)} answers that were paid for are lost. {message}")
    answers = output_of(cassette, task, record="missing")
    require(
        set(paid) - set(lost) <= set(answers), f"{name}: resuming paid again for answers that were saved."
    )
    if lost:
        return "failed with no room anywhere for the last answer"
    return f"failed at {next((file for marker, file in _FILES.items() if marker in message), 'the start')}"


def _on_small_disks(size: int, seed: int) -> None:
    home = Path.cwd()
    for number, (name, place) in enumerate(_PLACES.items()):
        project = home / f"project{number}"
        (project / place).mkdir(parents=True)
        subprocess.run([*_MOUNT, project / place], check=True)
        shutil.copy(home / "pyproject.toml", project)
        os.chdir(project)
        if place == ".":
            (project / "tmp").mkdir()
            tempfile.tempdir = str(project / "tmp")
        print(_run_with_little_space(f"{name} full", partial(_filled, project / place), size, seed))


if __name__ == "__main__":
    try:
        _on_small_disks(int(sys.argv[1]), int(sys.argv[2]))
    except StressFailure as failure:
        print(failure)
        sys.exit(1)
