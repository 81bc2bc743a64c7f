"""An iterator that the agent returns is read inside the run, so that its calls are recorded too."""

import asyncio
import itertools

import httpx
import openai
import pytest

import harness
from tests.engine.agents import chat, parrot


@pytest.fixture
def server(serve):
    return serve(lambda seen: "refunded" if seen.path == "/refunds" else parrot(seen))


def generator(server):
    yield chat(server, "plan")
    yield httpx.post(server.url + "/refunds").text


async def async_generator(server):
    for item in generator(server):
        await asyncio.sleep(0)
        yield item


async def returns_a_generator(server):
    return generator(server)


async def returns_an_async_generator(server):
    return async_generator(server)


def lazy_map(server):
    return map(str, generator(server))


@pytest.mark.parametrize(
    "agent", [generator, async_generator, returns_a_generator, returns_an_async_generator, lazy_map]
)
def test_reading_the_output_of_a_replay_sends_nothing(tape, server, agent):
    run = tape.round_trip(lambda: agent(server))
    assert list(run.output) == ["You said: plan", "refunded"]
    run.expect.called("POST */refunds", times=1)
    assert len(server.seen) == 2


@pytest.mark.parametrize("client", [openai.OpenAI, openai.AsyncOpenAI])
def test_a_stream_of_the_sdk_is_read_to_its_end(tape, server, client):
    def agent():
        completions = client(base_url=server.url + "/v1", api_key="unused").chat.completions
        return completions.create(model="scripted", messages=[{"role": "user", "content": "hi"}], stream=True)

    chunks = tape.round_trip(agent).output
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "You said: hi"


def test_an_error_in_the_generator_fails_the_run(tape, server):
    def agent():
        yield chat(server, "plan")
        raise KeyError("late")

    with pytest.raises(KeyError, match="late"):
        tape.record(agent)


def test_an_endless_iterator_is_refused(tape, server):
    with pytest.raises(harness.UsageError, match="may never end"):
        tape.record(lambda: itertools.repeat(chat(server, "plan")))
