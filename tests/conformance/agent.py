"""The conformance suite's agent for Python, as a callable or as `python agent.py CLIENT URL JOB`.

A job's `steps` are done in order, and each gives one result. A step is a prompt, "upload", or a list of
prompts to send at once. A prompt that begins with "stream" is streamed, and the job's `signal` file is made
when its first piece arrives. A step that raises gives {"error": the name of the exception's class}.

A client is a context manager that gives `ask(text, stream)`, which yields pieces of text, and `upload()`.
"""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

PATIENCE = 100
DATA = bytes(range(256))
CHAT, FILES = "/v1/chat/completions", "/v1/files"
JSON = {"content-type": "application/json"}


def chat(text, stream):
    return {"model": "scripted", "messages": [{"role": "user", "content": text}], "stream": stream}


def piece(line):
    """The text in one line of a chat stream, or in a whole reply."""
    line = (line.decode() if isinstance(line, bytes) else line).removeprefix("data: ")
    choices = json.loads(line)["choices"] if line.startswith("{") else []
    return "".join(
        (choice.get("delta") or choice.get("message") or {}).get("content") or "" for choice in choices
    )


def sdk_piece(chunk):
    return "".join(
        (getattr(choice, "delta", None) or choice.message).content or "" for choice in chunk.choices
    )


@contextmanager
def httpx(url):
    import httpx

    def ask(text, stream):
        with client.stream("POST", CHAT, json=chat(text, stream)) as reply:
            yield from map(piece, reply.raise_for_status().iter_lines())

    with httpx.Client(base_url=url, timeout=PATIENCE) as client:
        yield ask, lambda: client.post(FILES, files={"file": DATA}).json()["id"]


@asynccontextmanager
async def httpx2_async(url):
    import httpx2

    async def ask(text, stream):
        async with client.stream("POST", CHAT, json=chat(text, stream)) as reply:
            async for line in reply.raise_for_status().aiter_lines():
                yield piece(line)

    async def upload():
        return (await client.post(FILES, files={"file": DATA})).json()["id"]

    async with httpx2.AsyncClient(base_url=url, timeout=PATIENCE) as client:
        yield ask, upload


@contextmanager
def requests(url):
    import requests

    def ask(text, stream):
        with client.post(url + CHAT, json=chat(text, stream), stream=True, timeout=PATIENCE) as reply:
            reply.raise_for_status()
            yield from map(piece, reply.iter_lines())

    with requests.Session() as client:
        yield ask, lambda: client.post(url + FILES, files={"file": DATA}).json()["id"]


@contextmanager
def urllib3(url):
    import urllib3

    def ask(text, stream):
        reply = client.request("POST", url + CHAT, json=chat(text, stream), preload_content=False)
        if reply.status != 200:
            raise urllib3.exceptions.ResponseError(reply.read())
        yield from map(piece, reply)

    with urllib3.PoolManager(timeout=PATIENCE, retries=False, maxsize=8) as client:
        yield ask, lambda: client.request("POST", url + FILES, fields={"file": ("data", DATA)}).json()["id"]


@contextmanager
def urllib(url):
    from urllib.request import Request, build_opener

    def ask(text, stream):
        request = Request(url + CHAT, json.dumps(chat(text, stream)).encode(), JSON)
        with opener.open(request, timeout=PATIENCE) as reply:
            yield from map(piece, reply)

    opener = build_opener()
    yield ask, None


@asynccontextmanager
async def aiohttp(url):
    import aiohttp

    async def ask(text, stream):
        async with client.post(CHAT, json=chat(text, stream)) as reply:
            async for line in reply.content:
                yield piece(line)

    async def upload():
        form = aiohttp.FormData()
        form.add_field("file", DATA, filename="data")
        async with client.post(FILES, data=form) as reply:
            return (await reply.json())["id"]

    timeout = aiohttp.ClientTimeout(total=PATIENCE)
    async with aiohttp.ClientSession(url, timeout=timeout, raise_for_status=True) as client:
        yield ask, upload


@contextmanager
def openai(url):
    import openai

    def ask(text, stream):
        reply = client.chat.completions.create(**chat(text, stream))
        yield from map(sdk_piece, reply if stream else [reply])

    with openai.OpenAI(base_url=url + "/v1", api_key="dummy", max_retries=0, timeout=PATIENCE) as client:
        yield ask, lambda: client.files.create(file=("data", DATA), purpose="batch").id


@contextmanager
def anthropic(url):
    import anthropic

    def ask(text, stream):
        reply = client.messages.create(**chat(text, stream), max_tokens=50)
        if stream:
            yield from (event.delta.text for event in reply if event.type == "content_block_delta")
        else:
            yield reply.content[0].text

    with anthropic.Anthropic(base_url=url, api_key="dummy", max_retries=0, timeout=PATIENCE) as client:
        yield ask, None


@contextmanager
def boto3(url):
    import boto3
    from botocore.config import Config

    def ask(text, stream):
        request = {"modelId": "scripted", "messages": [{"role": "user", "content": [{"text": text}]}]}
        if stream:
            for event in client.converse_stream(**request)["stream"]:
                yield event.get("contentBlockDelta", {}).get("delta", {}).get("text")
        else:
            yield client.converse(**request)["output"]["message"]["content"][0]["text"]

    config = Config(read_timeout=PATIENCE, retries={"total_max_attempts": 1})
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, config=config, **keys)
    yield ask, None
    client.close()


def _genai(url):
    from google import genai

    return genai.Client(api_key="dummy", http_options={"base_url": url, "timeout": PATIENCE * 1000})


@contextmanager
def genai(url):
    def ask(text, stream):
        if stream:
            yield from (
                chunk.text for chunk in models.generate_content_stream(model="scripted", contents=text)
            )
        else:
            yield models.generate_content(model="scripted", contents=text).text

    with _genai(url) as client:
        models = client.models
        yield ask, None


@asynccontextmanager
async def genai_async(url):
    async def ask(text, stream):
        if stream:
            async for chunk in await client.aio.models.generate_content_stream(
                model="scripted", contents=text
            ):
                yield chunk.text
        else:
            yield (await client.aio.models.generate_content(model="scripted", contents=text)).text

    client = _genai(url)
    yield ask, None
    await client.aio.aclose()


def _for_litellm(url, text, stream):
    import litellm

    litellm.suppress_debug_info = True
    options = {"api_base": url + "/v1", "api_key": "dummy", "max_retries": 0, "timeout": PATIENCE}
    return litellm, {**chat(text, stream), "model": "openai/scripted", **options}


@contextmanager
def litellm(url):
    def ask(text, stream):
        litellm, request = _for_litellm(url, text, stream)
        reply = litellm.completion(**request)
        yield from map(sdk_piece, reply if stream else [reply])

    yield ask, None


@asynccontextmanager
async def litellm_async(url):
    async def ask(text, stream):
        litellm, request = _for_litellm(url, text, stream)
        reply = await litellm.acompletion(**request)
        if stream:
            async for chunk in reply:
                yield sdk_piece(chunk)
        else:
            yield sdk_piece(reply)

    yield ask, None


def work(name, url, job):
    client = globals()[name](url)
    if hasattr(client, "__aenter__"):
        return asyncio.run(work_async(client, job))
    with client as (ask, upload):
        return [perform(step, ask, upload, job) for step in job["steps"]]


def perform(step, ask, upload, job):
    if isinstance(step, list):
        with ThreadPoolExecutor(len(step)) as pool:
            return list(pool.map(lambda prompt: perform(prompt, ask, upload, job), step))
    try:
        if step == "upload":
            return upload()
        return "".join(_arrived(text, step, job) for text in ask(step, step.startswith("stream")))
    except Exception as error:
        return {"error": type(error).__name__}


async def work_async(client, job):
    async def perform(step):
        if isinstance(step, list):
            return await asyncio.gather(*map(perform, step))
        try:
            if step == "upload":
                return await upload()
            return "".join([_arrived(text, step, job) async for text in ask(step, step.startswith("stream"))])
        except Exception as error:
            return {"error": type(error).__name__}

    async with client as (ask, upload):
        return [await perform(step) for step in job["steps"]]


def _arrived(text, step, job):
    if text and step.startswith("stream"):
        Path(job["signal"]).touch()
    return text or ""


if __name__ == "__main__":
    print(json.dumps(work(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))))
