"""Many calls at once, recorded and then replayed in another order: each must get its own answer."""

import threading
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from ci.stresses.parts import PATIENCE, Model, agent, answers_in, output_of, require

_WAYS = {
    "threads, in process": ("threads", False),
    "asyncio, in process": ("asyncio", False),
    "threads, in process, through the proxy": ("urllib", False),
    "threads, in a command": ("threads", True),
    "asyncio, in a command": ("asyncio", True),
}


def stress(size: int, seed: int) -> Iterator[str]:
    for (way, (how, as_command)), streamed in product(_WAYS.items(), (False, True)):
        name = f"{way}, {'streamed' if streamed else 'plain'}"
        cassette = Path("cassettes", f"{how}-{as_command}-{streamed}.jsonl")
        # The model answers none until all have come, so a harness that queues them fails.
        with Model(before=threading.Barrier(size, timeout=PATIENCE).wait) as model:
            first, second = (
                agent("at_once", how, model.url, size, streamed, order, as_command=as_command)
                for order in (seed, seed + 1)
            )
            recorded = output_of(cassette, first, record="all")
        truth = sorted([answer.partition("=")[0], answer] for answer in model.said)
        require(len(truth) == size, f"{name}: the model got {len(truth)} calls, not {size}.")
        require(recorded == truth, f"{name}: a call got a wrong answer while recording.")
        require(sorted(answers_in(cassette)) == sorted(model.said), f"{name}: the cassette is not complete.")
        require(output_of(cassette, second) == truth, f"{name}: a call got a wrong answer in the replay.")
        yield f"{name}: {size} calls recorded and replayed, no wrong answer"
