"""Recordings killed with SIGKILL at random moments, most of them over an earlier, good cassette."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ci.stresses.parts import Model, agent, answers_in, forks, kept_for, output_of, require, wait_until

_STEPS = 8
_JOURNALS = Path(".harness/runs")


def stress(size: int, seed: int) -> Iterator[str]:
    chance, moments, context = random.Random(seed), Counter[str](), forks()
    finished = 0
    with Model(padding=20_000) as model:
        whole = agent("in_turn", "httpx2", model.url, _STEPS)
        output_of(Path("good.jsonl"), whole, record="all")
        good = Path("good.jsonl").read_bytes()
        for number in range(size):
            cassette, log = Path(f"cassettes/{number}/c.jsonl"), Path(f"{number}.log")
            cassette.parent.mkdir(parents=True)
            log.touch()
            if before := None if number % 4 == 3 else good:
                cassette.write_bytes(before)
            for journal in _JOURNALS.iterdir():
                journal.unlink()
            client, as_command = ("urllib" if number % 2 else "httpx2"), number % 10 == 1
            # A command lingers, as one at work would, to show whether it is ended with the harness.
            arguments = client, model.url, _STEPS, str(log), 600 * as_command
            task = agent("in_turn", *arguments, as_command=as_command)
            recorder = context.Process(target=output_of, args=(cassette, task), kwargs={"record": "all"})
            _kill(recorder, _moment(chance, cassette, log, as_command), chance.random() ** 3 * 0.02)
            got = [line[:-1] for line in log.read_text().splitlines(keepends=True) if line.endswith("\n")]
            moments[_check(f"Kill {number}", cassette, before, got)] += 1
            _go_on(f"Kill {number}", cassette, agent("in_turn", client, model.url, _STEPS), got, model)
            finished += len(got)
    yield f"{size} recordings killed: {', '.join(f'{n} {when}' for when, n in moments.most_common())}"
    yield f"{finished} finished exchanges, none lost or paid for again; no file damaged, no process left"


def _moment(chance: random.Random, cassette: Path, log: Path, as_command: bool) -> Any:
    """Tied to the recording's progress, so that the kills are spread alike on any machine."""
    step = chance.randint(0, _STEPS)
    if not as_command and chance.random() < 0.25:  # Writing the cassette is brief, and matters most.
        return lambda: any(cassette.parent.glob(".harness-*"))
    return lambda: any(_JOURNALS.iterdir()) and log.read_bytes().count(b"\n") >= step


def _kill(recorder: Any, has_come: Any, delay: float) -> None:
    recorder.start()
    wait_until(lambda: has_come() or not recorder.is_alive(), "the moment to kill")
    time.sleep(delay)
    children = []
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(recorder.pid).children(recursive=True)
    recorder.kill()
    recorder.join()
    require(recorder.exitcode in (0, -9), "A recording failed before it was killed.")
    recorder.close()
    wait_until(lambda: not any(map(_lives, children)), "a command to end with its harness", 30)


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _check(name: str, cassette: Path, before: bytes | None, got: list[str]) -> str:
    """Returns when the kill came."""
    is_new = (cassette.read_bytes() if cassette.exists() else None) != before
    if is_new:
        require(cassette.exists(), f"{name}: the earlier cassette is gone.")
        require(len(got) == _STEPS and answers_in(cassette) == got, f"{name}: the cassette is not whole.")
    require(set(got) <= kept_for(cassette), f"{name}: an answer that the agent had got is in no draft.")
    journalled = {answer for path in _JOURNALS.iterdir() for answer in answers_in(path)}
    require(set(got) <= journalled, f"{name}: an answer that the agent had got is not in the journal.")
    if is_new:
        return "once the cassette was written"
    if any(cassette.parent.glob(".harness-*")):
        return "while writing the cassette"
    return "before any answer" if not got else "after the last answer" if got[_STEPS - 1 :] else "part-way"


def _go_on(name: str, cassette: Path, task: Any, got: list[str], model: Model) -> None:
    answers = output_of(cassette, task, record="missing")
    require(answers[: len(got)] == got, f"{name}: going on paid again for a finished exchange.")
    asked = len(model.seen)
    require(output_of(cassette, task) == answers, f"{name}: the finished cassette gives other answers.")
    require(len(model.seen) == asked, f"{name}: the replay reached the model.")
    left = sorted(path.name for path in cassette.parent.iterdir() if path != cassette)
    require(not left, f"{name}: the finished recording leaves {left} beside its cassette.")
