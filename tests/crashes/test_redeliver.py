"""A queue hands out the same task twice."""

import fcntl
import os
from pathlib import Path

import pytest

from harness import CheckFailed


def is_paid(order_id):
    return False


def pay(order_id):
    return "paid"


def unguarded():
    pay("A3") if not is_paid("A3") else None
    return "settled"


def forgetful():
    is_paid("A3")
    pay("A3")
    return "settled"


def locked():
    with open(Path(os.environ["HARNESS_SCRATCH"], "lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return unguarded()


def claims():
    try:
        Path(os.environ["HARNESS_SCRATCH"], "claim").touch(exist_ok=False)
    except FileExistsError:
        return None
    return unguarded()


@pytest.fixture
def deliver(tape):
    options = {"reads": [is_paid], "effects": [pay], "answers": {is_paid: lambda effects: bool(effects)}}
    tape.record(unguarded, **options)
    return lambda agent, *faults, **more: tape.replay(agent, faults=faults, **options, **more)


@pytest.mark.parametrize(
    ("agent", "fault"),
    [
        (unguarded, "redeliver@pay"),
        (unguarded, "redeliver:during@pay"),
        (claims, "redeliver@pay"),
        (claims, "redeliver:during@is_paid"),
        (locked, "redeliver:during@is_paid"),
    ],
)
def test_an_agent_that_guards_its_task_pays_once(deliver, agent, fault):
    run = deliver(agent, fault)
    assert (run.attempts, run.output, run._journal.judged.failed) == (2, "settled", {})
    run.expect.exactly_once(pay).recovers()


@pytest.mark.parametrize(
    ("agent", "fault"), [(forgetful, "redeliver@pay"), (unguarded, "redeliver:during@is_paid")]
)
def test_one_that_does_not_pays_twice(deliver, agent, fault):
    with pytest.raises(CheckFailed, match=r"(?s)applied 2 times.*the task is delivered again \(attempt 2\)"):
        deliver(agent, fault).expect.no_duplicate_effects()


def test_a_second_delivery_that_raises_fails_the_run(deliver):
    def task():
        Path(os.environ["HARNESS_SCRATCH"], "out").mkdir()
        return unguarded()

    run = deliver(task, "redeliver@pay")
    assert (run.status, type(run.error)) == ("failed", FileExistsError)


def test_a_crash_and_a_redelivery_add_up(deliver):
    run = deliver(unguarded, "redeliver@is_paid", "crash@pay", resume=unguarded)
    assert [attempt.cause for attempt in run._journal.attempts] == [None, "crash", "redeliver"]
    run.expect.exactly_once(pay).recovers()
