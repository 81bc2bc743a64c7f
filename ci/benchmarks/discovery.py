"""Measure what tool discovery and the guard add to a replay of the refund eval.

The variants take turns in one process, and each figure is the median of their CPU times. The floor is the
same replay with the finder and every hook of the guard left out.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from tabulate import tabulate

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from evals.refund.agent import RefundAgent  # noqa: E402
from evals.test_refund import ORDERS, pytestmark  # noqa: E402
from harness import Effect, Replay  # noqa: E402
from harness.taps.functions import discovery  # noqa: E402
from harness.taps.inside import guard, native_sockets, touches  # noqa: E402

ROUNDS = 60
DECLARED = pytestmark.kwargs
BY_NAME = {
    "reads": ["get_order"],
    "effects": [Effect("refund", identity=["order_id"], key="idempotency_key")],
}


@contextmanager
def _without_discovery_or_guard() -> Iterator[None]:
    with ExitStack() as stack:
        for module in (discovery, guard, touches):
            stack.enter_context(patch.object(module, "install", lambda *_: None))
        stack.enter_context(patch.object(native_sockets, "watching", lambda _: nullcontext()))
        yield


def _replay(options: dict[str, Any]) -> float:
    """Return the CPU time of the eval's test: building the agent, the replay and its checks."""
    start = time.process_time()
    with Replay(ROOT / "cassettes/refund.jsonl", **options) as replay:
        agent = RefundAgent()
        run = replay.run(lambda: agent.settle(ORDERS))
        run.expect.completed().called("refund", times=1).output_equals({"A3": 1250})
    return time.process_time() - start


def _floor() -> float:
    with _without_discovery_or_guard():
        return _replay(DECLARED)


def main() -> None:
    variants: dict[str, Callable[[], float]] = {
        "Without discovery or the guard": _floor,
        "As committed, with its functions declared": lambda: _replay(DECLARED),
        "With its tools found by name": lambda: _replay(BY_NAME),
    }
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        rounds = [[measure() for measure in variants.values()] for _ in range(ROUNDS)]
    times = [median(column) for column in zip(*rounds, strict=True)]
    rows = [
        (name, f"{cost * 1e3:.1f}", f"{cost / times[0]:.2f}")
        for name, cost in zip(variants, times, strict=True)
    ]
    print(tabulate(rows, ["The refund eval", "CPU, ms", "Ratio"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
