"""Measure `harness view` of one long conversation against `harness verify` of the same cassette.

Each figure is the CPU time of the whole command, start-up included. The two commands take turns.
"""

import json
import resource
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

STEPS = 1200
_ROUNDS = 5


def write_conversation(path: Path, steps: int) -> None:
    """Write a cassette of model calls, each of which resends all the messages before it."""
    from harness.core.cassette import Cassette, Header, Outcome
    from harness.core.exchange import Chunk, Exchange, HttpReply, HttpRequest
    from harness.store import cassettes

    url, headers = "https://api.openai.com/v1/chat/completions", (("content-type", "application/json"),)
    usage = {"prompt_tokens": 50, "completion_tokens": 20, "total_tokens": 70}
    messages: list[dict[str, str]] = []
    trunk = []
    for step in range(steps):
        messages.append({"role": "user", "content": f"What is in box {step}?"})
        request = HttpRequest("POST", url, headers, "json", {"model": "gpt-4o-mini", "messages": [*messages]})
        messages.append({"role": "assistant", "content": f"Box {step} holds tea."})
        choice = {"index": 0, "message": messages[-1], "finish_reason": "stop"}
        head = {"id": f"chatcmpl-{step}", "object": "chat.completion", "created": 1, "model": "gpt-4o-mini"}
        body = json.dumps({**head, "choices": [choice], "usage": usage}).encode()
        trunk.append(Exchange(step, "model", request, HttpReply(200, headers, (Chunk(0.1, body),))))
    header = Header(task="boxes", recorded_at=datetime.now(UTC), harness="benchmark")
    cassettes.save(path, Cassette(header, tuple(trunk), Outcome("completed", "Tea.")))


def _cpu_seconds(folder: str, *words: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "harness", *words], cwd=folder, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(steps: int = STEPS) -> dict[str, float]:
    """Return the ratio, by the name of its row."""
    with tempfile.TemporaryDirectory() as folder:
        write_conversation(Path(folder, "long.jsonl"), steps)
        ratios = [
            _cpu_seconds(folder, "view", "long.jsonl", "-o", "page.html")
            / _cpu_seconds(folder, "verify", "long.jsonl")
            for _ in range(_ROUNDS)
        ]
    return {f"`harness view` of {steps:,} steps, against `harness verify`": median(ratios)}


if __name__ == "__main__":
    for name, ratio in measure(*map(int, sys.argv[1:])).items():
        print(f"{name}: {ratio:.2f}")
