"""What `harness.capture` records, and that the request never suffers for it."""

import asyncio
import gzip
import json
import os
import queue
import random
import threading
import urllib.request

import aiohttp
import httpx
import pytest
import requests

import harness
from harness.store import cassettes
from harness.taps.passive import blocks, tape
from tests.capture.service import CLIENT, POOL, ask, request_for, streamed
from tests.support.cli import KEY, shout
from tests.support.provider import say, tool_results
from tests.support.server import Answer


@pytest.fixture(autouse=True)
def model(serve, monkeypatch, tmp_path):
    server = serve(shout)
    monkeypatch.setenv("MODEL_URL", server.url)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(blocks, "_warned_at", {})
    return server


@pytest.fixture
def written(tmp_path):
    def files():
        assert harness.capture.flush(120)
        return sorted((tmp_path / "out").glob("*.jsonl"))

    return files


def replayed(path, agent, **options):
    with harness.Replay(path, **options) as replay:
        return replay.run(agent)


def questions(path):
    return [step.request.body["messages"][0]["content"] for step in cassettes.load(path).trunk]


def with_urllib(url):
    with urllib.request.urlopen(url, b"question") as reply:
        body = reply.read()
    return gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body


def with_aiohttp(url):
    async def fetch():
        async with aiohttp.ClientSession() as session, session.post(url, data=b"question") as reply:
            return b"".join([line async for line in reply.content])

    return asyncio.run(fetch())


CLIENTS = {
    "httpx": lambda url: CLIENT.post(url, content=iter([b"ques", b"tion"])).content,
    "requests": lambda url: requests.post(url, data=iter([b"ques", b"tion"])).content,
    "urllib": with_urllib,
    "aiohttp": with_aiohttp,
}
ANSWERS = {
    "plain": Answer(b"one\ntwo"),
    "chunked": Answer(stream=[b"one\n", b"two"]),
    "gzip": Answer(gzip.compress(b"one\ntwo"), headers={"content-encoding": "gzip"}),
}


@pytest.mark.parametrize("answer", ANSWERS)
@pytest.mark.parametrize("client", CLIENTS)
def test_each_client_is_captured_and_replays(client, answer, serve, written):
    server = serve(lambda seen: ANSWERS[answer])

    def agent():
        return ask("hello"), CLIENTS[client](server.url + "/orders?id=1")

    with harness.capture("out"):
        assert agent() == ("HELLO", b"one\ntwo")
    (path,) = written()
    assert [step.ending for step in cassettes.load(path).trunk] == ["complete"] * 2
    assert replayed(path, agent).output == ("HELLO", b"one\ntwo")
    assert [seen.body for seen in server.seen] == [b"question"]


def test_the_request_is_sent_unchanged_and_stored_without_secrets(model, written, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    before = dict(os.environ), random.getstate()

    def agent():
        request = request_for(f"{KEY} opensesame", stream=True)
        return CLIENT.post(**request, headers={"authorization": f"Bearer {KEY}"}).status_code

    agent()
    with harness.capture("out", redact=["opensesame"]):
        agent()
        assert (dict(os.environ), random.getstate()) == before
    assert model.seen[0] == model.seen[1]
    text = written()[0].read_text()
    assert KEY not in text
    assert "opensesame" not in text


@pytest.mark.slow
def test_the_streams_of_the_official_sdks_replay_without_a_key(model, written, monkeypatch):
    import anthropic
    import openai

    async def agent():
        question = {"model": "scripted", "messages": [{"role": "user", "content": "hello"}]}
        with anthropic.Anthropic(base_url=model.url).messages.stream(**question, max_tokens=9) as stream:
            text = stream.get_final_text()
        async with openai.AsyncOpenAI(base_url=model.url + "/v1") as client:
            chunks = await client.chat.completions.create(**question, stream=True)
            return text, "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    with monkeypatch.context() as environment:
        environment.setenv("OPENAI_API_KEY", KEY)
        environment.setenv("ANTHROPIC_API_KEY", KEY + "2")
        with harness.capture("out"):
            output = asyncio.run(agent())
        (path,) = written()
    assert KEY not in path.read_text()
    assert replayed(path, agent).output == output == ("HELLO", "HELLO")
    assert len(model.seen) == 2


def test_only_a_sample_is_written(written):
    shared = {share: harness.capture("out", share, name=str(share)) for share in (0, 0.5)}
    for block in [*shared.values()] * 25:
        with block:
            ask("hello")
    tasks = [cassettes.peek(path).task for path in written()]
    assert set(tasks) == {"0.5"}
    assert len(tasks) < 25


def test_a_request_that_raises_keeps_its_exception_and_its_cassette(written):
    with pytest.raises(KeyError), harness.capture("out"):
        raise KeyError(ask("hello"))
    assert cassettes.peek(written()[0]).note == "The request raised KeyError."


def test_a_stream_is_followed_past_the_block(written):
    with harness.capture("out"):
        reply = CLIENT.send(CLIENT.build_request("POST", **request_for("hello", stream=True)), stream=True)
    body = reply.read()
    assert cassettes.load(written()[0]).trunk[0].reply.body == body


def test_generators_that_take_turns_in_one_thread_stay_apart(written):
    def respond(who, sample):
        with harness.capture("out", sample):
            yield from streamed(who)

    responses = [respond("one", 1), respond("unsampled", 0), respond("two", 1)]
    while responses:
        responses = [response for response in responses if next(response, None) is not None]
    assert list(map(questions, written())) == [["one a", "one b"], ["two a", "two b"]]


@pytest.mark.parametrize("in_pool", [False, True])
def test_a_worker_that_one_request_starts_does_not_bring_in_the_others(in_pool, written, caplog):
    jobs, answers = queue.Queue(), queue.Queue()
    jobs.put("another customer")

    def work():
        while (job := jobs.get()) is not None:
            answers.put(ask(job))

    with harness.capture("out"):
        if in_pool:
            wait = POOL.submit(work).result
        else:
            (worker := threading.Thread(target=work)).start()
            wait = worker.join
        answers.get()
        (own := threading.Thread(target=ask, args=["mine"])).start()
        own.join()
    paths = written()
    jobs.put(None)
    wait()
    assert list(map(questions, paths)) == [["mine"]]
    assert "outlived its request" in caplog.text


def test_nor_do_the_tasks_that_such_a_worker_starts(written):
    async def call(question):
        return await asyncio.to_thread(ask, question)

    async def work(jobs):
        while True:
            await asyncio.create_task(call(await jobs.get()))
            jobs.task_done()

    async def serve():
        jobs = asyncio.Queue()
        jobs.put_nowait("another customer")
        async with harness.capture("out"):
            worker = asyncio.create_task(work(jobs))
            await jobs.join()
            await asyncio.gather(call("mine"))
        paths = await asyncio.to_thread(written)
        worker.cancel()
        return paths

    assert list(map(questions, asyncio.run(serve()))) == [["mine"]]


def broken(*args, **kwargs):
    raise ZeroDivisionError(KEY)


@pytest.mark.parametrize(
    ("arguments", "patch", "message"),
    [
        ({"to": "file/out"}, None, "Cannot write"),
        ({"to": None}, None, "Give the path of a folder"),
        ({"sample": "1%"}, None, "Give a number from 0 to 1"),
        ({"tools": [len]}, None, "cannot be a tool"),
        ({}, ("harness.taps.passive.tape.MAX_REQUEST_BYTES", 17_000), "Move large transfers"),
        ({}, ("harness.taps.passive.tape.MAX_TOTAL_BYTES", 0), "Lower `sample`"),
        ({}, ("harness.taps.passive.tape.Tape.add", broken), "ZeroDivisionError"),
        ({}, ("harness.taps.passive.clients.decode_headers", broken), "ZeroDivisionError"),
        ({}, ("harness.engine.pipeline.Pipeline.open", broken), "ZeroDivisionError"),
    ],
)
def test_a_problem_is_logged_and_costs_only_the_cassette(
    arguments, patch, message, written, tmp_path, monkeypatch, caplog
):
    (tmp_path / "file").touch()
    if patch:
        monkeypatch.setattr(*patch)
    with harness.capture(**{"to": "out"} | arguments):
        assert ask("hello") == "HELLO"
    assert written() == []
    assert message in caplog.text
    assert KEY not in caplog.text
    assert tape._memory.add(0) == 0


def test_a_disk_that_hangs_holds_up_no_request(written, monkeypatch):
    disk, fsync = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: disk.wait(120) and fsync(file))
    for _ in range(3):
        with harness.capture("out"):
            ask("hello")
    assert not harness.capture.flush(0.01)
    disk.set()
    assert len(written()) == 3


def test_a_failed_call_replays_as_it_failed(model, written):
    model.close()

    def agent():
        with pytest.raises(httpx.ConnectError) as failure:
            ask("hello")
        return str(failure.value)

    with harness.capture("out"):
        message = agent()
    assert replayed(written()[0], agent, allow_no_model=True).output == message


def refund(order):
    with open("ledger", "a") as ledger:
        ledger.write(order)
    return {"refunded": order}


def clerk():
    request = request_for(
        "refund A3",
        tools=[{"type": "function", "function": {"name": "refund", "parameters": {"type": "object"}}}],
    )
    while (message := CLIENT.post(**request).json()["choices"][0]["message"]).get("tool_calls"):
        (call,) = message["tool_calls"]
        result = json.dumps(refund(**json.loads(call["function"]["arguments"])))
        request["json"]["messages"] += [
            message,
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
    return message["content"]


def refunding(seen):
    return say(seen, "done") if tool_results(seen) else say(seen, calls=[("refund", {"order": "A3"})])


@pytest.mark.parametrize("effects", [[refund], []], ids=["declared", "undeclared"])
@pytest.mark.parametrize("tools", [[refund], []], ids=["told", "untold"])
def test_a_replay_never_repeats_an_effect(tools, effects, serve, written, monkeypatch, tmp_path):
    monkeypatch.setenv("MODEL_URL", serve(refunding).url)
    code = refund.__code__
    with harness.capture("out", tools=tools):
        clerk()
    assert refund.__code__ is code
    if tools or effects:
        replayed(written()[0], clerk, effects=effects).expect.called("refund", times=1)
    else:
        with pytest.raises(harness.CheckFailed, match="was not told of"):
            replayed(written()[0], clerk)
    assert (tmp_path / "ledger").read_text() == "A3"


def test_tools_of_every_shape_are_captured_with_the_calls_inside_them(written):
    async def coroutine(text):
        return await asyncio.to_thread(ask, text)

    def generator(text):
        yield from text

    async def async_generator(text):
        yield text

    def failing(text):
        raise KeyError(text)

    async def agent():
        with pytest.raises(KeyError):
            failing(ask("a"))
        return await coroutine("b"), list(generator("cd")), [item async for item in async_generator("e")]

    tools = [coroutine, generator, async_generator, failing]
    with harness.capture("out", tools=tools):
        output = asyncio.run(agent())
    (path,) = written()
    assert [step.parent for step in cassettes.load(path).trunk] == [None, None, None, 2, None, None]
    assert replayed(path, agent, reads=tools).output == output == ("B", ["c", "d"], ["e"])


def test_a_tool_that_cannot_be_stored_still_runs(written, caplog):
    def double(numbers):
        return [2 * number for number in numbers]

    with harness.capture("out", tools=[double]):
        assert double(number for number in (1, 2)) == [2, 4]
    assert written() == []
    assert "cannot be recorded" in caplog.text


def test_a_service_under_test_captures_nothing(written):
    def agent():
        with harness.capture("out"):
            return ask("hello")

    assert (
        replayed("own", agent, record="all", prices={"scripted": {"input": 1, "output": 1}}).output == "HELLO"
    )
    assert written() == []
