"""With no options, a replay is held to its recording, and a faulted run to the built-in checks."""

import asyncio
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import httpx
import pytest
from pydantic import BaseModel, PrivateAttr

from harness import CheckFailed, Inconclusive, Replay

RECEIPT = "c7a9e3d2-41b5-4f60-b3c8-2a1d0e9f8b44"


def is_approved():
    return True


def back_up():
    return "saved"


def pay():
    return RECEIPT


TOOLS = {"reads": [is_approved], "effects": [back_up, pay]}


@dataclass
class Accepted:
    order: str


@dataclass
class Declined:
    order: str


class Quote(BaseModel):
    order: str = "B7"
    _cents: int = PrivateAttr(0)


def quote(cents):
    made = Quote()
    made._cents = cents
    return made


def returning(output):
    return lambda: (pay(), output)[1]


@pytest.fixture
def run(tmp_path):
    def run(agent, *, update=False, **options):
        return Replay(tmp_path / "c.jsonl", update=update, **TOOLS).run(agent, **options)

    return run


@pytest.mark.parametrize("record", ["none", "missing"])
@pytest.mark.parametrize(
    ("stored", "output"),
    [
        (12.5, 1250),
        ("Paid", ""),
        (True, 1),
        (RECEIPT, str(uuid.UUID(int=7, version=4))),
        (Accepted("B7"), Declined("B7")),
        ("B7", KeyError("B7")),
        (quote(1), quote(2)),
    ],
)
def test_a_changed_output_fails_until_it_is_stored(run, stored, output, record):
    run(returning(stored), record="all")
    run(returning(stored), record=record)
    with pytest.raises(CheckFailed, match=r"(?s)clean: The output differs.*--harness-update"):
        run(returning(output), record=record)
    run(returning(output), record=record, waive={"clean": "known"})
    run(returning(output), record=record, update=True)
    assert run(returning(output)).output is output


def test_new_ids_and_times_pass_and_are_not_stored_again(run, tmp_path):
    def agent():
        began = time.perf_counter()
        state = {"receipt": pay(), "id": uuid.uuid4(), "at": datetime.now(UTC), "lock": threading.Lock()}
        return state | {"elapsed": time.perf_counter() - began}

    first, stored = run(agent, record="all"), (tmp_path / "c.jsonl").read_bytes()
    assert run(agent).output["id"] != first.output["id"]
    run(agent, update=True)
    assert (tmp_path / "c.jsonl").read_bytes() == stored


def test_an_output_that_is_partly_not_data_does_not_pass(run):
    def agent():
        return {"receipt": pay(), "rows": (row for row in "ab")}

    run(agent, record="all")
    with pytest.raises(Inconclusive, match="cannot be compared"):
        run(agent)


def test_output_equals_compares_classes(run):
    expect = run(returning([Accepted("B7"), ValueError("B7")]), record="all").expect
    expect.output_equals([Accepted("B7"), ValueError("B7")]).output_equals(
        [{"order": "B7"}, ValueError("B7")]
    )
    for expected in ([Declined("B7"), ValueError("B7")], [Accepted("B7"), "B7"]):
        with pytest.raises(CheckFailed, match="class"):
            expect.output_equals(expected)


def calling(*tools):
    return lambda: all(tool() for tool in tools)


@pytest.mark.parametrize("changed", [(is_approved, pay, back_up), (back_up, pay, is_approved)])
def test_a_changed_order_fails_until_it_is_stored(run, changed):
    run(calling(is_approved, back_up, pay), record="all")
    with pytest.raises(CheckFailed, match=r"clean: .* came before"):
        run(calling(*changed))
    with pytest.raises(CheckFailed, match=r"clean: .* came before"):
        run(calling(*changed), update=True)
    assert run(calling(*changed), record="missing", update=True).evidence == "recorded"
    assert run(calling(*changed)).output


def test_calls_on_threads_that_race_have_no_order(run):
    def racing(first, second):
        ready, done = threading.Barrier(2), threading.Event()
        jobs = (lambda: (ready.wait(), first(), done.set()), lambda: (ready.wait(), done.wait(), second()))
        with ThreadPoolExecutor(2) as pool:
            return len([future.result() for future in list(map(pool.submit, jobs))])

    run(lambda: racing(back_up, pay), record="all")
    assert run(lambda: racing(pay, back_up)).output == 2


def test_calls_on_threads_that_take_turns_do(run):
    def in_turn(*tools):
        for tool in tools:
            thread = threading.Thread(target=tool)
            thread.start()
            thread.join()

    run(lambda: in_turn(back_up, pay), record="all")
    with pytest.raises(CheckFailed, match="came before"):
        run(lambda: in_turn(pay, back_up))


async def send():
    return "sent"


@pytest.mark.parametrize("over_http", [True, False])
@pytest.mark.parametrize("start", [lambda work: work, asyncio.run], ids=["returned", "own loop"])
def test_an_effect_that_is_not_awaited_fails(tape, serve, start, over_http):
    shop, tasks = serve(lambda seen: "ok"), []
    client = httpx.AsyncClient(verify=False)

    async def agent(waits):
        tasks.append(asyncio.create_task(client.post(f"{shop.url}/refunds") if over_http else send()))
        if waits:
            await tasks[-1]

    tape.round_trip(lambda: start(agent(True)), effects=[send])
    with pytest.raises(CheckFailed, match=r"without waiting for|never asked for"):
        tape.replay(lambda: start(agent(False)), effects=[send])
    assert len(shop.seen) == over_http


def retries_blindly():
    with suppress(Exception):
        return pay()
    return pay()


TWICE = {"faults": ["lost_reply@pay"]}


@pytest.fixture
def replay_of_payment(run, tmp_path):
    run(retries_blindly, record="all")
    return Replay(tmp_path / "c.jsonl", **TOOLS)


def test_a_faulted_run_fails_at_once_if_nothing_marks_the_end_of_the_checks(replay_of_payment):
    replay_of_payment.run(retries_blindly, faults=["timeout@pay"])
    with pytest.raises(CheckFailed, match="no_duplicate_effects"):
        replay_of_payment.run(retries_blindly, **TWICE)
    replay_of_payment.run(retries_blindly, **TWICE, waive={"no_duplicate_effects": "known"})


def test_in_a_with_block_it_fails_at_the_end_unless_the_failure_was_caught(replay_of_payment):
    with replay_of_payment as replay:
        expect = replay.run(retries_blindly, **TWICE).expect
        with pytest.raises(CheckFailed):
            expect.no_duplicate_effects()
    with pytest.raises(CheckFailed, match="no_duplicate_effects"), replay_of_payment as replay:
        expect = replay.run(retries_blindly, **TWICE).expect.completed()
        with suppress(CheckFailed):
            expect.found(["something else"])


def test_a_hang_must_be_asserted_and_not_just_read(replay_of_payment):
    with replay_of_payment as replay:
        assert replay.run(retries_blindly, faults=["hang@pay"]).status == "hung"
    with pytest.raises(CheckFailed, match="ends: "), replay_of_payment as replay:
        assert replay.run(retries_blindly, faults=["hang@pay"]).status != "failed"
