"""Record many concurrent calls and replay them in another order. Each must get its own answer."""

import threading
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from ci.stresses.support import TIMEOUT, Model, agent, answers_in, output_of, require

_VARIANTS = {
    "threads, in process": ("threads", False),
    "asyncio, in process": ("asyncio", False),
    "threads, in process, through the proxy": ("urllib", False),
    "threads, in a command": ("threads", True),
    "asyncio, in a command": ("asyncio", True),
}


def stress(size: int, seed: int) -> Iterator[str]:
    for (variant, (how, as_command)), streamed in product(_VARIANTS.items(), (False, True)):
        name = f"{variant}, {'streamed' if streamed else 'plain'}"
        cassette = Path("cassettes", f"{how}-{as_command}-{streamed}.jsonl")
        # The model answers only when all calls have arrived, so a harness that queues them fails.
        with Model(before=threading.Barrier(size, timeout=TIMEOUT).wait) as model:
            first, second = (
                agent("concurrent", how, model.url, size, streamed, order, as_command=as_command)
                for order in (seed, seed + 1)
            )
            recorded = output_of(cassette, first, record="all")
        expected = sorted([answer.partition("=")[0], answer] for answer in model.answers)
        require(len(expected) == size, f"{name}: the model got {len(expected)} calls, not {size}.")
        require(recorded == expected, f"{name}: a call got a wrong answer while recording.")
        require(
            sorted(answers_in(cassette)) == sorted(model.answers), f"{name}: the cassette is not complete."
        )
        require(output_of(cassette, second) == expected, f"{name}: a call got a wrong answer in the replay.")
        yield f"{name}: {size} calls recorded and replayed, no wrong answer"
