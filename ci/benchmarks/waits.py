"""Measure how long a replay keeps its user waiting: for sleeps, for a first miss, and for a fault.

Each figure is a median, and its ratio is to a clean replay of the same agent under the same library. With
`--peers PYTHON`, vcrpy and cassetter run the first two workloads too. They cannot inject faults.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, chdir, contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler
from statistics import median
from typing import Any

import httpx2
import workload

ROUNDS = 11
POLLS, PAUSE = 4, 2.0
TRIES, FIRST_BACK_OFF = 4, 0.5
SLEEPS, MISS = "An agent that sleeps 6 s between its polls", "The first miss, retried with back-off"
Times = tuple[float, float]
"""Wall and CPU seconds."""


class Provider(BaseHTTPRequestHandler):
    """Gives a reply that both a plain client and boto3's `converse` accept."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        message = {"role": "assistant", "content": [{"text": "Done."}]}
        usage = {"inputTokens": 1, "outputTokens": 1, "totalTokens": 2}
        body = json.dumps({"output": {"message": message}, "stopReason": "end_turn", "usage": usage}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def poll(url: str, pause: float = 0, job: str = "a") -> None:
    with httpx2.Client(verify=False) as client:  # Loading certificates would outweigh the replay.
        for number in range(POLLS):
            time.sleep(pause if number else 0)
            for attempt in range(TRIES):
                with suppress(Exception):
                    client.post(f"{url}/jobs/{job}/{number}", json={}).raise_for_status()
                    break
                if attempt == TRIES - 1:
                    raise RuntimeError("The job cannot be reached.")
                time.sleep(FIRST_BACK_OFF * 2**attempt)


def timed(work: Callable[[], object]) -> Times:
    wall, cpu = time.monotonic(), time.process_time()
    work()
    return time.monotonic() - wall, time.process_time() - cpu


def compare(clean: Callable[[], object], other: Callable[[], object], rounds: int) -> tuple[Times, Times]:
    """Return the median times of two pieces of work that take turns."""
    clean()
    clean_times, other_times = zip(*((timed(clean), timed(other)) for _ in range(rounds)), strict=True)
    wall, cpu = map(median, zip(*clean_times, strict=True))
    other_wall, other_cpu = map(median, zip(*other_times, strict=True))
    return (wall, cpu), (other_wall, other_cpu)


def run_harness(name: str, agent: Callable[[], object], **options: Any) -> None:
    from harness import Replay

    with Replay(f"{name}.jsonl", **options) as replay:
        replay.run(agent)


def peer_cassette(peer: str, record: str) -> AbstractContextManager[object]:
    if peer == "cassetter":
        from cassetter import use_cassette

        return use_cassette("cassetter.yaml", record_mode=record)
    import vcr

    return vcr.use_cassette("vcrpy.yaml", record_mode=record)


def measure_polling(library: str, url: str) -> dict[str, tuple[Times, Times]]:
    def run(record: str = "none", **arguments: Any) -> None:
        if library == "harness":
            return run_harness("polls", partial(poll, url, **arguments), record=record)
        with peer_cassette(library, record):
            poll(url, **arguments)

    def miss() -> None:
        with suppress(AssertionError, RuntimeError):
            run(job="b")
            sys.exit(f"{library} did not notice the changed request.")

    run("all")
    rounds = ROUNDS if library == "harness" else 1
    return {SLEEPS: compare(run, partial(run, pause=PAUSE), rounds), MISS: compare(run, miss, rounds)}


def measure_faults(url: str) -> dict[str, tuple[Times, Times]]:
    import boto3

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
    bedrock = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)

    async def converse() -> None:
        for number in range(POLLS):
            messages = [{"role": "user", "content": [{"text": f"Question {number}"}]}]
            await asyncio.to_thread(bedrock.converse, modelId="amazon.nova-lite-v1:0", messages=messages)

    def run(*faults: str, record: str = "none") -> None:
        run_harness("bedrock", converse, faults=faults, record=record)

    run(record="all")
    return {
        "A scenario with a 503 and its back-off": compare(run, partial(run, "status:503@model#2"), ROUNDS),
        "A 60 s timeout of boto3 in a worker thread": compare(run, partial(run, "timeout@model#2"), ROUNDS),
    }


def measure(peers: str | None = None) -> dict[str, float]:
    """Print the table, and return the wall-time ratios that have targets."""
    script, peers = os.path.abspath(__file__), peers and os.path.abspath(peers)
    with serving_in_a_new_folder() as url:
        polling, faults = measure_polling("harness", url), measure_faults(url)
        results = {"harness": polling | faults}
        for peer in ("vcrpy", "cassetter") if peers else ():
            results[peer] = json.loads(subprocess.check_output([str(peers), script, "--peer", peer]))
    print_table(results)
    ratios = {"scenario": max(scenario[0] / clean[0] for clean, scenario in faults.values())}
    for library, figures in results.items():
        prefix = "" if library == "harness" else f"{library} "
        ratios[f"{prefix}sleeps"] = figures[SLEEPS][1][0] / (PAUSE * (POLLS - 1))
        ratios[f"{prefix}miss"] = figures[MISS][1][0] / figures[MISS][0][0]
    return ratios


@contextmanager
def serving_in_a_new_folder() -> Iterator[str]:
    with workload.serving(Provider) as url, tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield url


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has vcrpy and cassetter")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        with serving_in_a_new_folder() as url:
            print(json.dumps(measure_polling(arguments.peer, url)))
    else:
        measure(arguments.peers)


def print_table(results: dict[str, dict[str, tuple[Times, Times]]]) -> None:
    from tabulate import tabulate

    rows = []
    for name in results["harness"]:
        for library, figures in results.items():
            if name in figures:
                (clean_wall, clean_cpu), (wall, cpu) = figures[name]
                ratios = f"{wall / clean_wall:,.1f}", f"{cpu / clean_cpu:.1f}"
                rows.append((name, library, f"{wall * 1e3:,.0f}", *ratios))
    headers = ["Work", "Library", "Wall time, ms", "Wall, to a clean replay", "CPU, to a clean replay"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
