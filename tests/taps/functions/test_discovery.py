"""Undeclared tools of every shape are found, recorded, and kept from acting in a replay."""

import asyncio
import functools
import gc
import json
import threading
from dataclasses import dataclass

import httpx
import pydantic
import pytest

import harness
from harness.core.tool_search import WantedTool
from harness.taps.functions.search import Match
from harness.taps.functions.search_cache import SearchCache
from harness.taps.functions.tool_objects import Body
from tests.support.provider import say, tool_results
from tests.support.server import Answer

ORDER = {"order_id": "A3", "cents": 1250}


@pytest.fixture(autouse=True)
def _no_tools_of_earlier_tests():
    gc.collect()


class Bench:
    """A model that asks for some tools in turn, an agent's loop, and a ledger that the tools write to."""

    def __init__(self, serve, tape, ledger):
        self.calls = []
        self._tape, self._ledger = tape, ledger
        self._url = serve(self._respond).url + "/v1/chat/completions"
        ledger.touch()

    def _respond(self, seen):
        done = len(tool_results(seen))
        return say(seen, "done", self.calls[done : done + 1])

    def write(self, line):
        with self._ledger.open("a") as file:
            file.write(f"{line}\n")
        return f"wrote {line}"

    @property
    def lines(self):
        return self._ledger.read_text().splitlines()

    def agent(self, dispatch):
        """Return an agent that runs each call with `dispatch(name, arguments)`, and returns the results."""
        schemas = {
            name: {"properties": {key: {} for key in given}, "required": [*given]}
            for name, given in self.calls
        }
        tools = [
            {"type": "function", "function": {"name": name, "parameters": schemas[name]}} for name in schemas
        ]

        def loop():
            messages, results = [{"role": "user", "content": "Go."}], []
            while True:
                body = {"model": "gpt-4o-mini", "messages": messages, "tools": tools}
                message = httpx.post(self._url, json=body, verify=False).json()["choices"][0]["message"]
                if not message.get("tool_calls"):
                    return results
                [call] = message["tool_calls"]
                result = dispatch(call["function"]["name"], json.loads(call["function"]["arguments"]))
                results.append(result if isinstance(result, str | list) else "something else")
                messages += [
                    message,
                    {"role": "tool", "tool_call_id": call["id"], "content": str(results[-1])},
                ]

        return loop

    def round_trip(self, dispatch, *calls, **options):
        """Record and replay, check that only the recording wrote, and return the replay's tool calls."""
        self.calls = list(calls)
        agent = self.agent(dispatch)
        recorded = self._tape.record(agent, **options)
        lines = self.lines
        replayed = self._tape.replay(agent, **options)
        assert (self.lines, replayed.output) == (lines, recorded.output)
        self.run = replayed
        return [
            (entry.target, entry.request.arguments)
            for entry in replayed.exchanges
            if entry.kind == "function"
        ]


@pytest.fixture
def bench(serve, tape, tmp_path):
    return Bench(serve, tape, tmp_path / "ledger")


def plain_function(write):
    def pay_back(order_id, cents):
        return write(order_id)

    return lambda name, arguments: pay_back(**arguments)


def coroutine(write):
    async def pay_back(order_id, cents):
        return write(order_id)

    return lambda name, arguments: asyncio.run(pay_back(**arguments))


def generator(write):
    def pay_back(order_id, cents):
        yield write(order_id)

    return lambda name, arguments: list(pay_back(**arguments))


def async_generator(write):
    async def pay_back(order_id, cents):
        yield write(order_id)

    async def collect(items):
        return [item async for item in items]

    return lambda name, arguments: asyncio.run(collect(pay_back(**arguments)))


def method(write):
    class Till:
        def pay_back(self, order_id, cents):
            return write(order_id)

    return lambda name, arguments: getattr(Till(), name)(**arguments)


def registry(write):
    def anything(order_id, cents):
        return write(order_id)

    tools = {"pay_back": anything}
    return lambda name, arguments: tools[name](**arguments)


def registry_of_dict_handlers(write):
    tools = {"pay_back": lambda arguments: write(arguments["order_id"])}
    return lambda name, arguments: tools[name](arguments)


def registry_of_lambdas_around_coroutines(write):
    async def anything(order, amount):
        return write(order)

    tools = {"pay_back": lambda order_id, cents: anything(order_id, cents)}
    return lambda name, arguments: asyncio.run(tools[name](**arguments))


def list_of_dicts(write):
    tools = [{"name": "pay_back", "handler": lambda order_id, cents: write(order_id)}]
    return lambda name, arguments: tools[0]["handler"](**arguments)


def object_with_slots_and_metadata(write):
    @dataclass(slots=True)
    class Spec:
        name: str

    @dataclass(slots=True)
    class Skill:
        spec: Spec
        work: object

    skill = Skill(Spec("Pay Back"), lambda order_id, cents: write(order_id))
    return lambda name, arguments: skill.work(**arguments)


def class_with_a_name_property(write):
    class PayBack:
        @property
        def name(self):
            return "pay_back"

        def execute(self, context, **arguments):
            return write(arguments["order_id"])

    tool = PayBack()
    return lambda name, arguments: tool.execute(threading.Event(), **arguments)


def schema_class_that_runs_itself(write):
    class pay_back(pydantic.BaseModel):
        order_id: str
        cents: int

        def run(self):
            return write(self.order_id)

    return lambda name, arguments: pay_back(**arguments).run()


def decorator_without_wraps(write):
    def logged(function):
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    tools = {"pay_back": logged(lambda order_id, cents: write(order_id))}
    other = logged(str)
    return lambda name, arguments: other(tools[name](**arguments))


def wrapper_of_the_same_name(write):
    class Till:
        def pay_back(self, order_id, cents):
            return write(order_id)

    def pay_back(order_id, cents):
        return Till().pay_back(order_id, cents)

    return lambda name, arguments: pay_back(**arguments)


def closure_that_is_made_for_each_call(write):
    def build(account):
        def pay_back(order_id, cents):
            return write(f"{order_id} {bool(account)}")

        return pay_back

    offered = build("first")
    return lambda name, arguments: offered and build("second")(**arguments)


def override_that_is_defined_later(write):
    class Gateway:
        def pay_back(self, order_id, cents):
            raise NotImplementedError

    def dispatch(name, arguments):
        class Bank(Gateway):
            def pay_back(self, order_id, cents):
                return write(order_id)

        return Bank().pay_back(**arguments)

    return dispatch


@pytest.mark.parametrize(
    "build",
    [
        plain_function,
        coroutine,
        generator,
        async_generator,
        method,
        registry,
        registry_of_dict_handlers,
        list_of_dicts,
        object_with_slots_and_metadata,
        class_with_a_name_property,
        schema_class_that_runs_itself,
        decorator_without_wraps,
        wrapper_of_the_same_name,
        closure_that_is_made_for_each_call,
        override_that_is_defined_later,
    ],
)
def test_a_tool_is_found_and_does_not_run_again(bench, build):
    assert bench.round_trip(build(bench.write), ("pay_back", ORDER)) == [("pay_back", ORDER)]
    assert len(bench.lines) == 1
    bench.run.expect.called("pay_back", times=1)


def test_a_lambda_gives_way_to_the_coroutine_that_it_returns(bench):
    calls = bench.round_trip(registry_of_lambdas_around_coroutines(bench.write), ("pay_back", ORDER))
    assert calls == [("pay_back", {"order": "A3", "amount": 1250})]


def test_inline_dispatch_is_found_by_its_parameters(bench):
    def settle(parcel_id, grams):
        return bench.write(parcel_id)

    def dispatch(name, arguments):
        return settle(arguments["parcel_id"], arguments["grams"])

    parcel = {"parcel_id": "P1", "grams": 3}
    assert bench.round_trip(dispatch, ("weigh", parcel)) == [("settle", parcel)]


def closures(write):
    def make(verb):
        return lambda door: write(f"{verb} {door}")

    return lambda: {name: make(name) for name in ("lock", "unlock")}


def partials(write):
    def act(verb, door):
        return write(f"{verb} {door}")

    return lambda: {name: functools.partial(act, name) for name in ("lock", "unlock")}


def defaults(write):
    return lambda: {name: lambda door, verb=name: write(f"{verb} {door}") for name in ("lock", "unlock")}


def instances(write):
    class Action:
        def __init__(self, name):
            self.name = name

        def __call__(self, door):
            return write(f"{self.name} {door}")

    return lambda: {name: Action(name) for name in ("lock", "unlock")}


@pytest.mark.parametrize("is_rebuilt", [False, True])
@pytest.mark.parametrize("shape", [closures, partials, defaults, instances])
def test_tools_that_share_their_code_stay_apart(bench, shape, is_rebuilt):
    build = shape(bench.write)
    tools = build()

    def dispatch(name, arguments):
        return (build() if is_rebuilt else tools)[name](**arguments)

    calls = bench.round_trip(dispatch, ("unlock", {"door": "front"}), ("lock", {"door": "front"}))
    assert [name for name, _ in calls] == ["unlock", "lock"]
    assert bench.lines == ["unlock front", "lock front"]


def test_functions_that_only_share_the_name_are_left_alone(bench):
    import re

    class Index:
        def search(self, haystack, needle, start):
            return needle in haystack[start:]

    def search(pattern):
        return bench.write(pattern)

    def dispatch(name, arguments):
        assert re.search("a", "a") and Index().search("a", "a", 0)
        return search(**arguments)

    assert bench.round_trip(dispatch, ("search", {"pattern": "a"})) == [("search", {"pattern": "a"})]


def test_a_servers_handler_of_the_same_name_is_not_the_tool(bench, serve):
    class Shop:
        def restock(self, item):
            return Answer({"result": bench.write(item)})

    url = serve(lambda seen: Shop().restock(seen.json["item"])).url

    def restock(item):
        return httpx.post(url, json={"item": item}, verify=False).json()["result"]

    calls = bench.round_trip(lambda name, arguments: restock(**arguments), ("restock", {"item": "lamp"}))
    assert calls == [("restock", {"item": "lamp"})]


def test_the_search_runs_none_of_the_users_code(bench):
    ran = []

    class Meta(type):
        def __getattribute__(cls, name):
            ran.append(name)
            return super().__getattribute__(name)

        def __hash__(cls):
            ran.append("hash")
            return 0

    class Lazy(metaclass=Meta):
        name = __dict__ = __class__ = func = property(lambda self: ran.append("property"))

        def __getattr__(self, name):
            ran.append(name)

        def __call__(self): ...

    class Named:
        name = "pay_back"
        description = func = property(lambda self: ran.append("property"))

    objects = [Lazy(), Named(), {"pay_back": Lazy()}, {"name": "pay_back", "func": Lazy()}]
    objects[1].metadata = Lazy()
    ran.clear()
    bench.round_trip(plain_function(bench.write), ("pay_back", ORDER))
    assert ran == []


def test_frozen_objects_are_searched_too(bench):
    dispatch = plain_function(bench.write)
    gc.freeze()
    try:
        assert bench.round_trip(dispatch, ("pay_back", ORDER)) == [("pay_back", ORDER)]
    finally:
        gc.unfreeze()


def test_a_tool_that_only_computes_runs_again_and_may_return_anything(bench):
    locks = []

    def make_lock(label):
        locks.append(threading.Lock())
        return locks[-1]

    def dispatch(name, arguments):
        return str(make_lock(**arguments) is locks[-1])

    bench.round_trip(dispatch, ("make_lock", {"label": "a"}))
    assert (bench.run.output, len(locks)) == (["True"], 2)


@pytest.mark.parametrize("labels", [["writes"], ["computes", "writes"]])
def test_a_tool_that_reaches_outside_must_return_data(bench, labels):
    def open_till(label):
        if label == "writes":
            bench.write(label)
        return threading.Lock() if label == labels[0] else "data"

    with pytest.raises(harness.CheckFailed, match="open_till returns cannot be stored"):
        calls = [("open_till", {"label": label}) for label in labels]
        bench.round_trip(lambda name, arguments: open_till(**arguments), *calls)


def test_work_that_a_plain_function_puts_off_is_watched(bench):
    async def later(label):
        return bench.write(label)

    def postpone(label):
        return later(label)

    with pytest.raises(harness.CheckFailed, match="Declare the `async def` function"):
        bench.round_trip(
            lambda name, arguments: asyncio.run(postpone(**arguments)), ("postpone", {"label": "a"})
        )


def test_a_declared_function_is_not_discovered_again(bench):
    def settle(order_id, cents):
        return bench.write(order_id)

    tools = {"pay_back": settle}
    calls = bench.round_trip(
        lambda name, arguments: tools[name](**arguments), ("pay_back", ORDER), effects=[settle]
    )
    assert calls == [("settle", ORDER)]


def test_a_helper_that_the_scripted_model_calls_is_not_the_tool(bench, monkeypatch):
    def pay_back(order_id, cents):
        return "a helper"

    real_say = say
    monkeypatch.setitem(globals(), "say", lambda *given: pay_back("A3", 1) and real_say(*given))
    assert bench.round_trip(registry(bench.write), ("pay_back", ORDER)) == [("pay_back", ORDER)]


def test_a_closure_that_the_running_agent_defines_again_is_intercepted(bench, tape):
    bench.calls = [("pay_back", ORDER)]
    tools = {}
    ask = bench.agent(lambda name, arguments: tools["current"](**arguments))

    def agent():
        for _ in range(2):

            def pay_back(order_id, cents):
                return bench.write(order_id)

            tools["current"] = pay_back
            ask()

    tape.round_trip(agent).expect.called("pay_back", times=2)
    assert len(bench.lines) == 2


def test_a_series_of_runs_shares_a_search_until_the_code_is_loaded_again(monkeypatch):
    match = Match(WantedTool("instances"), [Body(instances, {})])
    SearchCache.of("sweep").put((), [match])
    assert SearchCache.of("sweep").get(()) == [match]
    monkeypatch.setitem(globals(), "instances", lambda: None)
    assert SearchCache.of("sweep").get(()) is None
    SearchCache.of(None).put((), [match])
    assert SearchCache.of(None).get(()) is None


def test_a_function_that_another_test_left_behind_does_not_hide_the_tool(bench):
    left_behind = plain_function(None)
    calls = bench.round_trip(registry_of_dict_handlers(bench.write), ("pay_back", ORDER))
    assert left_behind and calls == [("pay_back", ORDER)]
