"""A call that failed its recording must not pass the next one, by being answered from the draft."""

import pytest

from harness import CheckFailed


def add_fee(order):
    order["cents"] += 100


def test_a_tool_that_changes_its_argument_fails_every_recording(tape):
    def task():
        add_fee(order := {"cents": 1250})
        return order

    for _ in range(2):
        with pytest.raises(CheckFailed, match="changes its argument 'order' in place"):
            tape.replay(task, reads=[add_fee], record="missing")
    assert not tape.path.exists()


def test_a_result_that_could_not_be_stored_is_asked_for_again(tape):
    results = [iter(["A3"]), ["A3"]]

    def orders():
        return results.pop(0)

    with pytest.raises(CheckFailed, match="cannot be stored"):
        tape.replay(lambda: list(orders()), reads=[orders], record="missing")
    assert tape.replay(lambda: list(orders()), reads=[orders], record="missing").output == ["A3"]
