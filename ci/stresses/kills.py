"""Kill recordings with SIGKILL at random moments. Most of them are replacing an earlier, good cassette."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ci.stresses.support import (
    Model,
    agent,
    answers_in,
    fork_server,
    output_of,
    require,
    saved_answers,
    wait_until,
)

_STEPS = 8
_JOURNALS = Path(".harness/runs")


def stress(size: int, seed: int) -> Iterator[str]:
    rng, moments, context = random.Random(seed), Counter[str](), fork_server()
    finished = 0
    with Model(padding=20_000) as model:
        full_run = agent("sequential", "httpx2", model.url, _STEPS)
        output_of(Path("good.jsonl"), full_run, record="all")
        good = Path("good.jsonl").read_bytes()
        for number in range(size):
            cassette, log = Path(f"cassettes/{number}/c.jsonl"), Path(f"{number}.log")
            cassette.parent.mkdir(parents=True)
            log.touch()
            before = None
            if number % 4 != 3:
                before = good
                cassette.write_bytes(good)
            for journal in _JOURNALS.iterdir():
                journal.unlink()
            client, as_command = ("urllib" if number % 2 else "httpx2"), number % 10 == 1
            # A command stays alive, as a busy agent would, to show whether it is killed with the harness.
            linger = 600 if as_command else 0
            arguments = client, model.url, _STEPS, str(log), linger
            task = agent("sequential", *arguments, as_command=as_command)
            recorder = context.Process(target=output_of, args=(cassette, task), kwargs={"record": "all"})
            _kill(recorder, _kill_condition(rng, cassette, log, as_command), rng.random() ** 3 * 0.02)
            received = [
                line[:-1] for line in log.read_text().splitlines(keepends=True) if line.endswith("\n")
            ]
            moments[_check_files(f"Kill {number}", cassette, before, received)] += 1
            _check_resume(
                f"Kill {number}", cassette, agent("sequential", client, model.url, _STEPS), received, model
            )
            finished += len(received)
    yield f"{size} recordings killed: {', '.join(f'{n} {when}' for when, n in moments.most_common())}"
    yield f"{finished} finished exchanges, none lost or paid for again; no file damaged, no process left"


def _kill_condition(rng: random.Random, cassette: Path, log: Path, as_command: bool) -> Any:
    """Return a test for when to kill. It follows progress, not time, so kills spread alike on any machine."""
    step = rng.randint(0, _STEPS)
    if not as_command and rng.random() < 0.25:  # Writing the cassette is brief, and matters most.
        return lambda: any(cassette.parent.glob(".harness-*"))
    return lambda: any(_JOURNALS.iterdir()) and log.read_bytes().count(b"\n") >= step


def _kill(recorder: Any, is_due: Any, delay: float) -> None:
    recorder.start()
    wait_until(lambda: is_due() or not recorder.is_alive(), "the moment to kill")
    time.sleep(delay)
    children = []
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(recorder.pid).children(recursive=True)
    recorder.kill()
    recorder.join()
    require(recorder.exitcode in (0, -9), "A recording failed before it was killed.")
    recorder.close()
    wait_until(lambda: not any(map(_is_alive, children)), "a command to end with its harness", 30)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _check_files(name: str, cassette: Path, before: bytes | None, received: list[str]) -> str:
    """Check that the kill lost nothing, and return the stage of the recording at which it came."""
    is_new = (cassette.read_bytes() if cassette.exists() else None) != before
    if is_new:
        require(cassette.exists(), f"{name}: the earlier cassette is gone.")
        require(
            len(received) == _STEPS and answers_in(cassette) == received,
            f"{name}: the cassette is incomplete.",
        )
    require(
        set(received) <= saved_answers(cassette), f"{name}: an answer that the agent received is in no draft."
    )
    journalled = {answer for path in _JOURNALS.iterdir() for answer in answers_in(path)}
    require(set(received) <= journalled, f"{name}: an answer that the agent received is not in the journal.")
    if is_new:
        return "once the cassette was written"
    if any(cassette.parent.glob(".harness-*")):
        return "while writing the cassette"
    if not received:
        return "before any answer"
    if len(received) >= _STEPS:
        return "after the last answer"
    return "part-way"


def _check_resume(name: str, cassette: Path, task: Any, received: list[str], model: Model) -> None:
    """Check that the recording can be finished without paying again, and that it then replays."""
    answers = output_of(cassette, task, record="missing")
    require(answers[: len(received)] == received, f"{name}: resuming paid again for a finished exchange.")
    calls_before = len(model.seen)
    require(output_of(cassette, task) == answers, f"{name}: the finished cassette gives other answers.")
    require(len(model.seen) == calls_before, f"{name}: the replay reached the model.")
    left = sorted(path.name for path in cassette.parent.iterdir() if path != cassette)
    require(not left, f"{name}: the finished recording leaves {left} beside its cassette.")
