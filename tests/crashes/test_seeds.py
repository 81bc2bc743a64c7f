"""A key made from hash() changes with every process, unless the seed is fixed."""

import pytest

import harness
from harness.pytest_plugin.gates import hash_seed_warnings
from harness.runner.replay import runner_of


def mail():
    return "sent"


def pay(key):
    return "paid"


def by_hash():
    return [pay(hash("A3")), mail()]


def by_order():
    return [pay("A3"), mail()]


TOOLS = {"effects": [harness.Effect(pay, key="key"), harness.Effect(mail, idempotent=True)]}


def test_only_a_fixed_seed_is_warned_of_and_only_where_a_key_meets_a_restart(tape, monkeypatch):
    tape.record(by_order, **TOOLS)
    with harness.Replay(tape.path, **TOOLS) as replay:
        replay.run(by_order)
        with monkeypatch.context() as patched:
            patched.setenv("PYTHONHASHSEED", "0")
            assert not hash_seed_warnings(runner_of(replay).passed)
        replay.run(by_order, faults=["crash@pay"], resume=by_order).expect.no_duplicate_effects()
    for seed, is_fixed in [("0", True), ("random", False), ("", False)]:
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        assert bool(hash_seed_warnings(runner_of(replay).passed)) == is_fixed


def test_the_third_attempt_does_not_have_the_seed_of_the_first(tape):
    tape.record(by_hash, **TOOLS)
    run = tape.replay(
        by_hash, **TOOLS, faults=["crash@pay", "crash@mail"], resume=lambda: mail() and by_hash()
    )
    assert [effect.attempt for effect in run.effects if effect.target == "pay"] == [1, 3]
    with pytest.raises(harness.CheckFailed, match="idempotency keys differ"):
        run.expect.no_duplicate_effects()
