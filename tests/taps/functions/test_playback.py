"""The order in which the tap performs a delivery, seen from a scripted port."""

import asyncio
import itertools
import threading

import pytest

from harness.core.errors import Mismatch
from harness.core.exchange import Delivery, FunctionReply, Raised
from harness.taps.functions import tap
from harness.taps.inside.scope import Owner, RunEnded, Scope, entered


class Script:
    """A fake port and its only call, which logs what the tap reports."""

    index = 0

    def __init__(self, delivery=None, instead=None):
        self.delivery, self.instead, self.buffered = delivery, instead, instead is not None
        self.log, self.items, self.reply = [], [], None

    def open(self, request, parent):
        return self

    @property
    def tools(self):
        return self

    def reached(self, step, report):
        pass

    def item(self, value):
        self.items.append(value)

    def result(self, value=None, error=None, *, generator=False):
        self.reply = FunctionReply(value, error, tuple(self.items) if generator else None)

    def finish(self, ending, detail=None):
        self.log.append(f"finish {ending}")
        return self.instead and self.instead(self.reply)

    def wait(self, seconds):
        self.log.append(f"wait {seconds}")
        if seconds is None:
            raise RunEnded

    async def await_(self, seconds):
        if seconds != 0:  # That only lets other tasks run.
            self.wait(seconds)

    def turn(self, step, point):
        return None

    def has_cancelled(self):
        return False

    def stop(self):
        self.log.append("stop")

    async def astop(self):
        self.stop()

    def holding(self):
        self.log.append("holding")

    def report(self, kind, message):
        self.log.append(kind)

    def delivered(self, ending):
        self.log.append(f"delivered {ending}")


@pytest.fixture
def tapped():
    owner = Owner()

    def tapped(function, script, **options):
        tap(owner, script, function, **options)
        return script.log

    with entered(Scope(owner)):
        yield tapped
    owner.close()


def look_up():
    return threading.Lock()


async def fetch():
    return "real"


def numbers():
    yield from range(3)


async def async_numbers():
    for number in range(3):
        yield number


def drain(function, log):
    async def drain_async():
        async for item in function():
            log.append(item)

    if function is async_numbers:
        asyncio.run(drain_async())
    else:
        for item in function():
            log.append(item)


def test_a_stop_comes_after_the_delay(tapped):
    log = tapped(look_up, Script(Delivery(FunctionReply([1]), delay=2, stop_at=0)))
    look_up().append("the agent's own")
    assert log == ["wait 2", "stop", "delivered complete"]
    assert look_up() == [1]


@pytest.mark.parametrize("function", [numbers, async_numbers])
def test_a_generator_stops_and_stalls_between_items(tapped, function):
    log = tapped(function, Script(Delivery(FunctionReply(items=("a", "b")), "stalled", delay=2, stop_at=1)))
    with pytest.raises(RunEnded):
        drain(function, log)
    assert log == ["wait 2", "a", "stop", "b", "holding", "wait None", "delivered stalled"]


def test_the_cancellation_that_a_stop_causes_is_reported(tapped):
    class Cancelling(Script):
        async def astop(self):
            raise asyncio.CancelledError

    log = tapped(fetch, Cancelling(Delivery(FunctionReply("stored"), stop_at=0)))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(fetch())
    assert log == ["delivered stalled"]


def test_a_buffered_result_is_kept_from_the_agent(tapped):
    lost = Delivery(FunctionReply(error=Raised("builtins:TimeoutError", "lost")))
    script = Script(instead=lambda _: lost)
    tapped(fetch, script)
    with pytest.raises(TimeoutError, match="lost"):
        asyncio.run(fetch())
    assert (script.reply.value, script.log) == ("real", ["finish complete", "delivered complete"])


@pytest.mark.parametrize("function", [numbers, async_numbers])
def test_a_buffered_generator_ends_before_its_first_item_is_delivered(tapped, function):
    log = tapped(function, Script(instead=lambda reply: Delivery(FunctionReply(items=reply.items[:2]))))
    drain(function, log)
    assert log == ["finish complete", 0, 1, "delivered complete"]


@pytest.mark.slow
def test_an_endless_generator_can_be_buffered(tapped):
    def endless():
        yield from itertools.count()

    log = tapped(endless, Script(instead=Delivery))
    assert next(endless()) == 0
    assert log == ["finish abandoned", "delivered abandoned"]


def test_a_delayed_live_tool_hands_over_its_real_object(tapped):
    log = tapped(look_up, Script(instead=lambda reply: Delivery(reply, delay=1)), live=True)
    assert not look_up().locked()
    assert log == ["finish complete", "wait 1", "delivered complete"]


def test_an_interrupt_passes_on(tapped):
    def interrupted():
        raise KeyboardInterrupt

    log = tapped(interrupted, Script())
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert log == ["finish abandoned"]


def test_a_function_that_has_become_a_generator_is_refused(tapped):
    log = tapped(numbers, Script(Delivery(FunctionReply([0, 1, 2]))))
    with pytest.raises(Mismatch, match="generator now"):
        next(numbers())
    assert log[0] == "unsupported"


def test_overlapping_runs_share_the_swap_and_get_their_own_calls():
    code, first, second = numbers.__code__, Owner(), Owner()
    for owner, item in ((first, "first"), (second, "second")):
        tap(owner, Script(Delivery(FunctionReply(items=(item,)))), numbers)

    def seen_by(owner):
        with entered(Scope(owner)):
            return list(numbers())

    assert [seen_by(first), seen_by(second), seen_by(Owner())] == [["first"], ["second"], [0, 1, 2]]
    first.close()
    assert seen_by(second) == ["second"]
    second.close()
    assert numbers.__code__ is code
