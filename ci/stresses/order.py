"""Replay agents that use 20 overlapping calls in the order in which they finish. Every replay must agree."""

import random
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ci.stresses.support import output_of, require
from tests.order.pages import slow_page
from tests.order.racers import AGENTS, afetch, fetch
from tests.support.server import Server

_CALLS = 20


def stress(size: int, seed: int) -> Iterator[str]:
    choose = random.Random(seed).choice
    for number, (name, agent) in enumerate(AGENTS.items()):
        # Several calls have each length, so they end too close together for their times to tell them apart.
        lengths = [choose([0.5, 0.55, 0.6, 0.65, 0.7]) for _ in range(_CALLS)]
        run = partial(output_of, Path("cassettes", f"order-{number}.jsonl"), reads=[fetch, afetch])
        with Server(slow_page) as server:
            task = partial(agent, server.url, lengths)
            recorded = run(task, record="all")
        require(recorded != sorted(recorded), f"{name}: the calls finished in the order in which they began.")
        began = time.monotonic()
        same = sum(run(task) == recorded for _ in range(size))
        require(same == size, f"{name}: only {same} replays of {size} kept the recorded order.")
        milliseconds = (time.monotonic() - began) / size * 1000
        yield f"{name}: {same} of {size} replays kept the order of {_CALLS} calls, {milliseconds:.0f} ms each"
