"""A service with one shared client, whose routes call the model in each way that services do."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import httpx
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

import harness

CLIENT, ASYNC_CLIENT = httpx.Client(timeout=120), httpx.AsyncClient(timeout=120)
POOL = ThreadPoolExecutor(4)


def request_for(text, **more):
    body = {"model": "scripted", "messages": [{"role": "user", "content": text}], **more}
    return {"url": os.environ["MODEL_URL"] + "/v1/chat/completions", "json": body}


def ask(text):
    return CLIENT.post(**request_for(text)).json()["choices"][0]["message"]["content"]


async def in_tasks(who):
    replies = await asyncio.gather(*(ASYNC_CLIENT.post(**request_for(f"{who} {n}")) for n in "ab"))
    return " ".join(reply.json()["choices"][0]["message"]["content"] for reply in replies)


def in_pool(who):
    return " ".join(POOL.map(ask, [f"{who} a", f"{who} b"]))


def streamed(who):
    for part in "ab":
        with CLIENT.stream("POST", **request_for(f"{who} {part}", stream=True)) as reply:
            yield from reply.iter_text()


async def tasks_route(request):
    async with harness.capture(to=os.environ["CAPTURED"], name=request.url.path):
        return PlainTextResponse(await in_tasks(request.path_params["who"]))


def pool_route(request):
    with harness.capture(to=os.environ["CAPTURED"], name=request.url.path):
        return PlainTextResponse(in_pool(request.path_params["who"]))


def stream_route(request):
    def body():
        with harness.capture(to=os.environ["CAPTURED"], name=request.url.path):
            yield from streamed(request.path_params["who"])

    return StreamingResponse(body())


ROUTES = {"tasks": tasks_route, "pool": pool_route, "stream": stream_route}
app = Starlette(routes=[Route(f"/{name}/{{who}}", route) for name, route in ROUTES.items()])
