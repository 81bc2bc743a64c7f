"""Many threads in one run, and a thread that outlives its run."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import CheckFailed, Replay
from tests.engine.agents import both_ways, by_httpx, chat, mirror, parrot


@pytest.mark.slow
@both_ways
def test_concurrency_of_32_threads_and_200_calls_replayed_in_another_order(tape, serve, send):
    model = serve(parrot)

    def agent(numbers):
        together = threading.Barrier(32, timeout=60)

        def ask(place):
            if place < 32:
                together.wait()
            return numbers[place], chat(model, f"Call {numbers[place]}", send)

        with ThreadPoolExecutor(32) as pool:
            return dict(pool.map(ask, range(200)))

    answers = {number: f"You said: Call {number}" for number in range(200)}
    assert tape.record(lambda: agent(range(200))).output == answers
    run = tape.replay(lambda: agent(random.Random(1).sample(range(200), 200)))
    assert run.output == answers and len(model.seen) == 200
    assert sorted(entry.recorded for entry in run.exchanges) == list(range(200))


@both_ways
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_concurrency_a_thread_of_one_run_that_calls_during_the_next_is_blamed_on_its_own(
    tape, serve, send, tmp_path
):
    site, go = serve(mirror), threading.Event()
    straggler = threading.Thread(target=lambda: go.wait(60) and send(f"{site.url}/late"))

    def second():
        go.set()
        straggler.join()
        return by_httpx(f"{site.url}/b")

    first = Replay(tmp_path / "a.jsonl", record="all")
    first.run(lambda: straggler.start() or by_httpx(f"{site.url}/a"))
    run = tape.record(second)
    assert [entry.target for entry in run.exchanges] == [f"GET {site.url}/b"]
    assert [seen.path for seen in site.seen] == ["/a", "/b"]
    with pytest.raises(CheckFailed, match=r"run had ended.*Make the agent wait for its threads"):
        first.close()
