"""The tap as a whole, through the public API."""

import asyncio
import contextlib
import dataclasses
import datetime as dt
import functools
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Effect, Replay
from harness.core.errors import Mismatch, UsageError

ran = []


@pytest.fixture(autouse=True)
def _forget_what_ran():
    ran.clear()


@pytest.fixture
def play(tmp_path):
    def play(task, **options):
        with Replay(tmp_path / "c.jsonl", **options) as replay:
            return replay.run(task)

    return play


@pytest.fixture
def both(play):
    """Records, then replays. Checks that the outputs agree and that no tool's body ran in replay."""

    def both(task, **options):
        recorded = play(task, record="all", **options)
        assert ran
        ran.clear()
        replayed = play(task, **options)
        assert (replayed.output, ran) == (recorded.output, [])
        return replayed

    return both


@dataclasses.dataclass
class Order:
    id: str
    placed: dt.date
    lines: list


class Declined(Exception):
    def __init__(self, order, code):
        super().__init__(f"{order} was declined")
        self.code = code


def get_order(order_id, full=False):
    ran.append(order_id)
    return Order(order_id, dt.date(2026, 1, 2), [b"mug"])


async def refund(order_id, db=None, **details):
    ran.append(order_id)
    await asyncio.sleep(0)
    if order_id == "B1":
        raise Declined(order_id, 402)
    return {"refunded": details}


def pages(count):
    ran.append("pages")
    for number in range(count):
        yield get_order(f"P{number}").id
    return "no more"


async def stream(count):
    ran.append("stream")
    for number in range(count):
        await asyncio.sleep(0)
        yield (number,)
    raise Declined("the rest", 500)


def haggle():
    ran.append("haggle")
    offer = yield "name a price"
    try:
        yield offer + 1
    except KeyError:
        yield "caught"


def test_a_function_is_replayed_through_a_reference_taken_earlier(both):
    held, code = {"get": get_order}, get_order.__code__
    run = both(lambda: held["get"]("A3"), reads=[get_order])
    assert run.output == Order("A3", dt.date(2026, 1, 2), [b"mug"])
    assert run.exchanges[0].request.arguments == {"order_id": "A3", "full": False}
    assert get_order.__code__ is code


def test_calls_match_by_meaning_and_other_arguments_miss(play):
    play(lambda: get_order("A3"), reads=[get_order], record="all")
    assert play(lambda: get_order(full=False, order_id="A3"), reads=[get_order]).output.id == "A3"
    with pytest.raises(Mismatch):
        play(lambda: get_order("A4"), reads=[get_order])
    assert ran == ["A3"]


def test_a_wrong_call_is_no_exchange(both):
    def task():
        with pytest.raises(TypeError, match="order_id"):
            get_order()
        return get_order("A3").id

    assert len(both(task, reads=[get_order]).exchanges) == 1


def test_a_coroutine_returns_and_raises_without_its_skipped_argument(both):
    async def task():
        assert inspect.iscoroutinefunction(refund)
        with pytest.raises(Declined, match="B1 was declined") as info:
            await refund("B1")
        return info.value.code, await refund("A3", {"differs": len(ran)}, cents=1250)

    run = both(task, effects=[Effect(refund, skip=["db"])])
    assert run.output == (402, {"refunded": {"cents": 1250}})
    assert run.exchanges[1].request.arguments == {"order_id": "A3", "cents": 1250}


def test_methods_local_classes_and_framework_contexts(both):
    context = type("RunContext", (), {"__module__": "pydantic_ai.tools"})

    @dataclasses.dataclass(frozen=True)
    class Stock:
        count: int

    class Shop:
        def stock(self, ctx, sku, config: "RunnableConfig"):  # noqa: F821
            ran.append(sku)
            return Stock(3)

    run = both(lambda: Shop().stock(context(), "mug", {"differs": len(ran)}), reads=[Shop().stock])
    assert (run.output, run.exchanges[0].request.arguments) == (Stock(3), {"sku": "mug"})


def test_the_agents_own_retry_decorator_still_runs(both):
    def retrying(function):
        @functools.wraps(function)
        def wrapper():
            with contextlib.suppress(TimeoutError):
                return function()
            return function()

        return wrapper

    @retrying
    def flaky():
        ran.append("try")
        if len(ran) == 1:
            raise TimeoutError("slow")
        return "fine"

    assert len(both(flaky, reads=[flaky]).exchanges) == 2


@functools.cache
def rate(currency):
    ran.append(currency)
    return 2


def test_a_cache_neither_hides_calls_nor_keeps_replayed_values(both):
    rate("EUR")
    assert len(both(lambda: rate("EUR") + rate("EUR"), reads=[rate]).exchanges) == 1
    assert rate.cache_info().currsize == 0


def test_a_secret_in_a_typed_result_is_redacted_and_the_type_survives(play, tmp_path):
    secret = "-".join(["open", "sesame", "0123456789"])

    def log_in():
        return {"password": secret.encode(), "token": Order(secret, dt.date(2026, 1, 2), [])}

    def task():
        return [type(item).__name__ for item in log_in().values()]

    play(task, reads=[log_in], record="all")
    assert secret not in (tmp_path / "c.jsonl").read_text()
    assert play(task, reads=[log_in]).output == ["bytes", "Order"]


def test_threads_each_get_their_own_answer(both):
    def task():
        with ThreadPoolExecutor(8) as pool:
            return [order.id for order in pool.map(get_order, "abcdefghijkl")]

    assert both(task, reads=[get_order]).output == list("abcdefghijkl")


def test_only_a_generators_own_calls_are_its_children(play, both):
    def task():
        def relay():
            yield (yield from pages(2))

        return [get_order(f"after {page}").id for page in relay()]

    recorded = play(task, reads=[pages, get_order], record="all")
    parents = {item.request.arguments.get("order_id"): item.parent for item in recorded.exchanges}
    assert (parents["P0"], parents["P1"], parents["after P0"]) == (0, 0, None)
    assert both(task, reads=[pages, get_order]).output == ["after P0", "after P1", "after no more"]


def test_an_async_generator_yields_and_then_raises(both):
    async def task():
        items = []
        with pytest.raises(Declined):
            async for item in stream(2):
                items.append(item)
        return items

    assert both(task, reads=[stream]).output == [(0,), (1,)]


def test_a_generator_left_early_cannot_be_read_further(play, both):
    def take(count):
        with contextlib.closing(pages(5)) as source:
            return [next(source) for _ in range(count)]

    assert both(lambda: take(2), reads=[pages]).exchanges[0].ending == "abandoned"
    with pytest.raises(Mismatch):
        play(lambda: take(3), reads=[pages])


def test_an_async_generator_closed_early_is_abandoned(both):
    async def task():
        async with contextlib.aclosing(stream(5)) as source:
            return await anext(source)

    assert both(task, reads=[stream]).exchanges[0].ending == "abandoned"


def test_what_is_sent_into_a_generator_must_match(play, both):
    def task(offer):
        with contextlib.closing(haggle()) as talk:
            return [next(talk), talk.send(offer), talk.throw(KeyError())]

    assert both(lambda: task(10), reads=[haggle]).output == ["name a price", 11, "caught"]
    with pytest.raises(AssertionError, match="12"):
        play(lambda: task(12), reads=[haggle])


def test_a_context_manager_keeps_its_protocol(both):
    @contextlib.contextmanager
    def reserved(sku):
        ran.append(sku)
        yield f"hold on {sku}"

    def task():
        with pytest.raises(KeyError), reserved("cup"):
            raise KeyError("the agent's own")
        with reserved("mug") as hold:
            return hold

    assert both(task, reads=[reserved]).output == "hold on mug"


def test_a_cancelled_call_stalls_again(both):
    async def slow():
        ran.append("slow")
        await asyncio.Event().wait()

    async def task():
        try:
            await asyncio.wait_for(slow(), 0.05)
        except TimeoutError:
            return "gave up"

    assert both(task, reads=[slow]).exchanges[0].ending == "stalled"


def test_an_unstorable_result_reaches_the_agent_and_fails_the_recording(play):
    lock, got = threading.Lock(), []

    def connect():
        return lock

    with pytest.raises(AssertionError, match="cannot be stored"):
        play(lambda: got.append(connect()), reads=[connect], record="all")
    assert got == [lock]


def test_a_plain_function_that_returns_a_coroutine_is_refused(play):
    def start():
        return asyncio.sleep(0)

    with pytest.raises(AssertionError, match="async def"):
        play(start, reads=[start], record="all")


def add_line(lines):
    lines.append("mug")
    return threading.Lock() if "lock" in lines else None


def test_changing_an_argument_in_place_is_refused(play):
    with pytest.raises(AssertionError, match="changes its argument 'lines'"):
        play(lambda: add_line([]), reads=[add_line], record="all")


def test_a_live_tool_may_change_arguments_and_return_anything(play):
    def task():
        lines = ["lock"]
        return add_line(lines).locked(), lines

    play(task, live=[add_line], record="all")
    assert play(task, live=[add_line]).output == (False, ["lock", "mug"])


def test_a_changed_class_fails_the_run_even_if_the_agent_swallows_it(play, monkeypatch):
    def task():
        with contextlib.suppress(Exception):
            get_order("A3")
        return "done"

    play(task, reads=[get_order], record="all")
    changed = dataclasses.make_dataclass("Order", ["id", "placed", "lines", "tax"])
    changed.__module__ = Order.__module__
    monkeypatch.setitem(globals(), "Order", changed)
    with pytest.raises(AssertionError, match="new: tax"):
        play(task, reads=[get_order])


def test_tools_that_a_cassette_could_not_tell_apart_are_refused(play):
    twins = [lambda: 1, lambda: 2]
    with pytest.raises(UsageError, match="both named"):
        play(twins[0], reads=twins, record="all")


def test_skipping_an_unknown_parameter_is_refused(play):
    with pytest.raises(UsageError, match="order_id, full"):
        play(lambda: None, effects=[Effect(get_order, skip=["db"])], record="all")
