"""A test that was written for its faults: the options that apply to it, and the failures it cannot miss."""

import json
from contextlib import suppress

import pytest

from harness import CheckFailed, Inconclusive
from tests.faults import till
from tests.support.cli import Project


def test_the_checks_that_the_option_names_are_applied(shop):
    twice = {"then": "retry", "checks": ["no_duplicate_effects"]}
    with pytest.raises(CheckFailed, match=r"no_duplicate_effects: refund.* was applied 2 times"):
        shop.run("lost_reply@refund", **twice)
    assert len(shop.run("timeout@refund", **twice).effects) == 2
    assert shop.run("lost_reply@refund", **twice, waive={"no_duplicate_effects": "known"}).effects[1].applied
    assert shop.run("lost_reply@refund", then="retry", checks=["ends"]).effects[1].applied


def test_they_are_applied_without_a_fault_too(shop):
    def garbled():
        return till.agent(shop.url)()[::-1]

    assert shop.run(checks=["clean", "recovers"]).output == till.DONE
    with pytest.raises(CheckFailed, match="clean: The output differs from the stored one"):
        shop.run(agent=garbled, checks=["clean"])


def test_one_that_cannot_decide_does_not_pass(shop):
    def partly_unread():
        return [till.agent(shop.url)(), (row for row in "ab")]

    shop.tape.record(partly_unread, **till.OPTIONS)
    with pytest.raises(Inconclusive, match="recovers: "):
        shop.run("timeout@refund", agent=partly_unread, then="retry", checks=["recovers"])


def test_max_tries_is_the_cap_of_retries_bounded(shop):
    def insist(tool, arguments):
        with suppress(TimeoutError):
            return json.dumps(tool(**arguments))
        return till.tell_the_model(tool, arguments)

    shop.run("timeout@get_order", use=insist).expect.retries_bounded()
    with pytest.raises(CheckFailed, match="past the cap of 1"):
        shop.run("timeout@get_order", use=insist, max_tries=1).expect.retries_bounded()


TESTS = """
import pytest

def look_up():
    return "A3"

pytestmark = pytest.mark.replay("c", reads=[look_up], record="missing")

def insist():
    while True:
        try:
            return look_up()
        except TimeoutError:
            pass

def test_sound(replay):
    replay.run(insist, faults=["timeout@look_up"]).expect.no_false_success()

def test_hangs(replay):
    replay.run(insist, faults=["hang@look_up"]).expect.no_false_success()

def test_loops(replay):
    replay.run(insist, faults=["timeout@look_up+"]).expect.no_false_success()

def test_is_meant_to_hang(replay):
    assert replay.run(insist, faults=["hang@look_up"]).status == "hung"

def test_waived(replay):
    replay.run(insist, faults=["hang@look_up"], waive={"ends": "known"}).expect.no_false_success()
"""


def test_a_run_that_the_harness_had_to_end_fails_a_test_that_overlooks_it(tmp_path):
    project = Project(tmp_path)
    project.write("test_it.py", TESTS)
    out = project.pytest("-rf").exits(1).out
    assert "2 failed, 3 passed" in out and "give it to `waive`" in out
    assert (
        "test_hangs - harness.CheckFailed: ends: " in out
        and "test_loops - harness.CheckFailed: " in out
        and "within_budget: " in out
    )
