"""The run's clock also covers an agent that runs on a loop from before the run, as under `TestClient`."""

import asyncio
import time

import aiohttp
import openai
import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from harness import CheckFailed
from tests.support.provider import say

REQUEST = {"model": "scripted", "messages": [{"role": "user", "content": "hello"}]}


def create_app(url):
    async def ask(**options):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="dummy", **options) as client:
            return PlainTextResponse(
                (await client.chat.completions.create(**REQUEST)).choices[0].message.content
            )

    async def retries(request):
        return await ask()

    async def own_limit(request):
        try:
            return await asyncio.wait_for(ask(timeout=None), 300)
        except TimeoutError:
            return await ask()

    async def no_limit(request):
        return await ask(timeout=None)

    async def through_the_proxy(request):
        async with aiohttp.ClientSession() as session:
            for _ in range(2):
                try:
                    async with session.post(f"{url}/v1/chat/completions", json=REQUEST) as reply:
                        return PlainTextResponse((await reply.json())["choices"][0]["message"]["content"])
                except TimeoutError:
                    continue

    def blocking(request):
        with openai.OpenAI(base_url=f"{url}/v1", api_key="dummy") as client:
            return PlainTextResponse(client.chat.completions.create(**REQUEST).choices[0].message.content)

    endpoints = (retries, own_limit, no_limit, through_the_proxy, blocking)
    return Starlette(routes=[Route(f"/{endpoint.__name__}", endpoint) for endpoint in endpoints])


@pytest.fixture
def client(serve):
    with TestClient(create_app(serve(lambda seen: say(seen, "Hi")).url)) as client:
        yield client


def assert_on_real_time(client):
    async def lead():
        return asyncio.get_running_loop().time() - time.monotonic()

    assert abs(client.portal.call(lead)) < 60


@pytest.mark.parametrize("page", ["retries", "own_limit", "through_the_proxy", "blocking"])
def test_a_model_timeout_is_no_hang(tape, client, page):
    tape.record(lambda: client.get(page).text)
    for _ in range(2):
        run = tape.replay(lambda: client.get(page).text, faults="timeout@model")
        assert (run.status, run.output, len(run.exchanges)) == ("completed", "Hi", 2)
    assert_on_real_time(client)


def test_a_real_hang_is_one_and_leaves_the_client_usable(tape, client):
    tape.record(lambda: client.get("no_limit").text)
    with pytest.raises(CheckFailed, match="waits for ever on step 0"):
        tape.replay(lambda: client.get("no_limit").text, faults="hang@model").expect.ends()
    assert tape.replay(lambda: client.get("no_limit").text).output == "Hi"
