"""Race two recorders on one cassette, while a third process keeps replaying it."""

import json
import os
import random
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ci.stresses.support import TIMEOUT, Model, agent, answers_in, fork_server, output_of, require

_STEPS = 10


def stress(size: int, seed: int) -> Iterator[str]:
    rng, context = random.Random(seed), fork_server()
    reads = 0
    with Model(padding=2_000, before=lambda: threading.Event().wait(rng.random() * 0.004)) as model:
        task = agent("sequential", "httpx2", model.url, _STEPS)
        for number in range(size):
            cassette = Path(f"cassettes/{number}/c.jsonl")
            for record, calls in (("missing", _STEPS), ("all", 2 * _STEPS)):
                name, calls_before = f"Round {number}, record={record}", len(model.seen)
                earlier = [answers_in(cassette)] if cassette.exists() else []
                # The second recorder refers to the cassette by a different path.
                paths = cassette, Path("cassettes/../cassettes", str(number), "c.jsonl").absolute()
                outputs, seen = _race(context, paths, task, record, reads=bool(earlier))
                paid = len(model.seen) - calls_before
                require(paid == calls, f"{name}: {paid} calls were paid for, not {calls}.")
                require(answers_in(cassette) in outputs, f"{name}: the cassette is neither one's recording.")
                require(
                    all(output in earlier + outputs for output in seen), f"{name}: a replay got a mixture."
                )
                require(os.listdir(cassette.parent) == ["c.jsonl"], f"{name}: a draft is left.")
                reads += len(seen)
    yield f"{2 * size} races: the cassette was always one whole recording, and `missing` paid once"
    yield f"{reads} replays during them, each of one whole recording"


def _race(context: Any, paths: tuple[Path, Path], task: Any, record: str, *, reads: bool) -> Any:
    """Return the output of each recorder's agent, and the outputs of the replays made in the meantime."""
    start = context.Barrier(2)
    recorders = [
        context.Process(target=_record, args=(start, path, task, record, Path(f"{index}.json")))
        for index, path in enumerate(paths)
    ]
    for recorder in recorders:
        recorder.start()
    seen = []
    while reads and any(recorder.is_alive() for recorder in recorders):
        seen.append(output_of(paths[0], task))
    for recorder in recorders:
        recorder.join(TIMEOUT)
        require(recorder.exitcode == 0, f"A recorder failed. {Path('stderr.txt').read_text()[-500:]}")
    return [json.loads(Path(f"{index}.json").read_text()) for index in range(2)], seen


def _record(start: Any, cassette: Path, task: Any, record: str, result: Path) -> None:
    os.dup2(os.open("stderr.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)  # Hide the waiting notice.
    start.wait(TIMEOUT)
    result.write_text(json.dumps(output_of(cassette, task, record=record)))
