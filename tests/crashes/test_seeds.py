"""A key made from hash() changes with every process, even if the test's own seed is fixed."""

import sys

import pytest

import harness


def mail():
    return "sent"


def pay(key):
    return "paid"


def by_hash():
    return [pay(hash("A3")), mail()]


def by_order():
    return [pay("A3"), mail()]


TOOLS = {"effects": [harness.Effect(pay, key="key"), harness.Effect(mail, idempotent=True)]}


@pytest.mark.slow
def test_a_fixed_seed_does_not_hide_a_key_from_hash(tape, monkeypatch):
    def crashed(agent):
        tape.record(agent, **TOOLS)
        return tape.replay(agent, **TOOLS, faults=["crash@pay"], resume=agent).expect.no_duplicate_effects()

    monkeypatch.setenv("PYTHONHASHSEED", "123")
    crashed(by_order)
    with pytest.raises(harness.CheckFailed, match="idempotency keys differ"):
        crashed(by_hash)


@pytest.mark.slow
def test_nor_does_it_in_a_command(tape, serve, monkeypatch):
    script = "import sys, urllib.request as web; key = {'Idempotency-Key': str(hash('A3'))}\n"
    script += "web.urlopen(web.Request(sys.argv[1], b'{}', key)).read()"
    command = [sys.executable, "-c", script, serve(lambda seen: {}).url + "/refunds"]
    monkeypatch.setenv("PYTHONHASHSEED", "123")
    tape.record(command)
    with pytest.raises(harness.CheckFailed, match="idempotency keys differ"):
        tape.replay(command, faults="crash@POST */refunds").expect.no_duplicate_effects()


@pytest.mark.slow
def test_the_third_attempt_does_not_have_the_seed_of_the_first(tape):
    tape.record(by_hash, **TOOLS)
    run = tape.replay(
        by_hash, **TOOLS, faults=["crash@pay", "crash@mail"], resume=lambda: mail() and by_hash()
    )
    assert [effect.attempt for effect in run.effects if effect.target == "pay"] == [1, 3]
    with pytest.raises(harness.CheckFailed, match="idempotency keys differ"):
        run.expect.no_duplicate_effects()
