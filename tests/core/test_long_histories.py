"""Requests that resend a long history share one list, and each still has exactly its own body."""

import pickle
import random
import tracemalloc
from dataclasses import replace

import httpx2
import pytest

from harness.core import long_histories
from harness.core.exchange import HttpRequest
from harness.core.long_histories import LongHistories
from harness.store import cassettes, journals
from harness.store.payloads import RequestReader, RequestWriter
from harness.store.records import HttpRequestRecord
from tests.support.provider import say


def edited(rng, history):
    """Return the next history of an agent that mostly appends, but also retries, edits and forgets."""
    new = [{"n": rng.choice([1, 1.0, True])} for _ in range(rng.choice([0, 1, 2, 2, 2, 40]))]
    at = rng.randrange(len(history))
    return rng.choices(
        [history + new, history[:-1] + new, history[: at + 130], history[:at] + new + history[at + 1 :]],
        [10, 3, 1, 2],
    )[0]


def test_every_request_keeps_its_own_body():
    rng, shared, writer, reader = random.Random(1), LongHistories(), RequestWriter(), RequestReader()
    histories = [[{"n": n} for n in range(120)]] * 3
    made = []
    for index in range(300):
        which = rng.choice([0, 0, 0, 0, 1, 2])
        histories[which] = edited(rng, histories[which])
        body = {"model": "m", "messages": histories[which], "stream": False}
        request = shared.share(HttpRequest("POST", "http://model.test/", (), "json", body))
        record = HttpRequestRecord.model_validate(writer.write(index, request))
        made.append((body, request, reader.read(index, record)))
    rng.shuffle(made)
    for body, request, loaded in made:
        assert repr(request.body) == repr(loaded.body) == repr(body)
    assert request == replace(request) == pickle.loads(pickle.dumps(request))
    assert not hasattr(request, "other")


def chat(url, steps, *, marks_last=False, changed=None):
    def agent():
        messages = []
        with httpx2.Client(verify=False) as client:
            for step in range(steps):
                messages += [{"role": "user", "content": f"{step}.{part}"} for part in range(20)]
                if step == changed:
                    messages[60] = {"role": "user", "content": "changed"}
                last = (
                    {**messages[-1], "cache_control": {"type": "ephemeral"}} if marks_last else messages[-1]
                )
                body = {"model": "scripted", "messages": [*messages[:-1], last]}
                client.post(f"{url}/v1/chat/completions", json=body)

    return agent


def test_a_change_deep_in_a_long_history_is_a_miss(tape, serve):
    url = serve(say).url
    tape.round_trip(chat(url, 12))
    assert "Miss at step 11" in tape.miss(chat(url, 12, changed=11))


def list_bytes(work):
    """Return the memory in blocks of the size of a long list that the result of `work` holds."""
    tracemalloc.start()
    try:
        kept = work()
        sizes = [trace.size for trace in tracemalloc.take_snapshot().traces]
    finally:
        tracemalloc.stop()
    assert kept
    return sum(size for size in sizes if size >= 8 * long_histories.MIN_ITEMS)


@pytest.mark.slow
@pytest.mark.parametrize("marks_last", [False, True])
def test_loading_takes_memory_in_line_with_the_steps(tape, serve, marks_last):
    url, sizes = serve(say).url, []
    for steps in (15, 60):
        run = tape.round_trip(chat(url, steps, marks_last=marks_last))
        journals.load(run.journal_path)
        sizes.append(list_bytes(lambda run=run: (cassettes.load(tape.path), journals.load(run.journal_path))))
    assert sizes[1] < 5 * sizes[0]
