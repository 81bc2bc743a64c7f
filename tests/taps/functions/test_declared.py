"""A declaration covers every function that is the same tool, and no other."""

import functools
import types

import pytest

from harness.core.errors import UsageError
from harness.taps.functions import resolve

PAID = []


@pytest.fixture(autouse=True)
def _nothing_paid():
    PAID.clear()


class Gateway:
    def send(self, order):
        PAID.append("base")


class Bank(Gateway):
    def send(self, order):
        super().send(order)
        PAID.append(order)


def build(account):
    def send(order):
        PAID.append((account, order))

    return send


def late_subclass():
    class Card(Gateway):
        def send(self, order):
            PAID.append(order)

    Card().send("A3")


EARLIER = build("earlier")


@pytest.mark.parametrize(
    ("declared", "agent"),
    [
        (Gateway.send, lambda: Bank().send("A3")),
        (Gateway.send, late_subclass),
        (Gateway().send, lambda: Gateway().send("A3")),
        (build("first"), lambda: build("second")("A3")),
        (build("first"), lambda: EARLIER("A3")),
    ],
)
def test_overrides_and_closures_from_the_same_factory_are_the_tool(tape, declared, agent):
    tape.record(agent, effects=[declared])
    assert PAID
    PAID.clear()
    tape.replay(agent, effects=[declared]).expect.called(declared, times=1)
    assert PAID == []


def test_everything_is_restored_and_a_closure_from_a_run_works_in_the_next(tape):
    before, made = build.__code__, []
    tape.record(lambda: (made.append(build("kept")), EARLIER("A3")), effects=[EARLIER])
    assert build.__code__ is before and "__init_subclass__" not in vars(Gateway)
    made[0]("outside")
    tape.round_trip(lambda: made[0]("inside"), effects=[EARLIER])
    assert PAID[1:] == [("kept", "outside"), ("kept", "inside")]


def test_other_wrappers_of_one_decorator_are_not_the_tool(tape):
    def logged(function):
        def wrapper(*args):
            return function(*args)

        return wrapper

    declared, other = logged(lambda: "declared"), logged(lambda: PAID.append("other"))
    tape.round_trip(lambda: (declared(), other()), effects=[declared]).expect.called(declared, times=1)
    assert PAID == ["other", "other"]


def test_closures_that_their_factory_names_are_different_tools(tape):
    def named(name):
        function = build(name)
        function.__name__ = function.__qualname__ = name
        return function

    lock = named("lock")
    run = tape.round_trip(lambda: (named("lock")("front"), named("audit")("front")), effects=[lock])
    run.expect.called(lock, times=1)
    assert PAID == [("lock", "front"), ("audit", "front"), ("audit", "front")]


def test_the_function_is_found_behind_a_tool_class_and_its_instance():
    class Pay:
        name = "pay"

        def _run(self, order): ...

        def run(self, order):
            return self._run(order)

    assert resolve(Pay) is resolve(Pay()) is Pay._run


@pytest.mark.parametrize(
    "tools",
    [
        [functools.partial(EARLIER, "A1"), functools.partial(EARLIER, "A2")],
        [types.SimpleNamespace(name=name, func=EARLIER) for name in ("pay", "repay")],
        [Gateway().send, Gateway().send],
    ],
)
def test_two_tools_with_one_function_are_refused(tape, tools):
    with pytest.raises(UsageError, match="are both the function"):
        tape.record(lambda: None, reads=tools[:1], effects=tools[1:])
