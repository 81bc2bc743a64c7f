import asyncio
import contextlib
import inspect
import traceback
import typing

import pytest

from harness.taps.functions.generators import AsyncStepper
from harness.taps.inside.swap import shape_of, swap


@contextlib.contextmanager
def watched(function):
    calls = []

    def hook(original, args, kwargs):
        calls.append((args, kwargs))
        result = original(*args, **kwargs)
        return AsyncStepper(result) if shape_of(original) == "async generator" else result

    undo = swap(function, hook)
    try:
        yield calls
    finally:
        undo()


def everything(a: "int", /, b=2, *rest, c, d=4, **more) -> tuple:
    """Takes every kind of parameter."""
    return a, b, rest, c, d, more


async def coroutine(*, a):
    return a


def generator(a):
    yield a


async def async_generator(log):
    try:
        while True:
            try:
                log.append((yield len(log)))
            except KeyError:
                log.append("caught")
    finally:
        await asyncio.sleep(0)
        log.append("closed")


def looks(function):
    return (
        inspect.signature(function, eval_str=True),
        inspect.getsource(function),
        typing.get_type_hints(function),
        inspect.iscoroutinefunction(function),
        inspect.isgeneratorfunction(function),
        inspect.isasyncgenfunction(function),
        function.__doc__,
        dict(vars(function)),
        set(function.__globals__),
    )


@pytest.mark.parametrize("function", [everything, coroutine, generator, async_generator])
def test_it_looks_the_same_during_the_swap_and_is_the_same_after(function):
    code, before = function.__code__, looks(function)
    with watched(function):
        assert function.__code__ is not code
        assert looks(function) == before
    assert function.__code__ is code


def test_python_binds_the_arguments():
    with watched(everything) as calls:
        assert everything(1, c=3, a="again") == (1, 2, (), 3, 4, {"a": "again"})
        assert everything(1, 5, 6, c=3) == (1, 5, (6,), 3, 4, {})
    assert calls == [((1, 2), {"c": 3, "d": 4, "a": "again"}), ((1, 5, 6), {"c": 3, "d": 4})]


@pytest.mark.parametrize("function", [everything, coroutine, generator, async_generator])
def test_a_wrong_call_fails_at_once_in_the_usual_words(function):
    with pytest.raises(TypeError) as usual:
        function()
    with watched(function) as calls, pytest.raises(TypeError) as swapped:
        function()
    assert (str(swapped.value), calls) == (str(usual.value), [])


def test_closures_and_super_work():
    count = 0

    class Counting(dict):
        def get(self, __key):
            nonlocal count
            count += 1
            return super().get(__key)

    held = Counting(a=1).get
    with watched(Counting.get) as calls:
        assert held("a") == 1
        assert inspect.getclosurevars(Counting.get).nonlocals["count"] == 1
    assert len(calls) == 1


def test_a_traceback_shows_the_real_line():
    def failing():
        raise KeyError("here")

    with watched(failing), pytest.raises(KeyError) as info:
        failing()
    assert 'raise KeyError("here")' in "".join(traceback.format_exception(info.value))


def test_an_async_generator_is_sent_to_thrown_into_and_closed_once_at_shutdown():
    log, problems, kept = [], [], []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, problem: problems.append(problem))
        kept.append(stream := async_generator(log))
        return [await anext(stream), await stream.asend("sent"), await stream.athrow(KeyError())]

    with watched(async_generator):
        assert asyncio.run(main()) == [0, 1, 2]
    assert (log, problems) == (["sent", "caught", "closed"], [])
