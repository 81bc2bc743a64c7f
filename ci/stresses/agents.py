"""The agents of the stress jobs. Each runs in the harness's process, or as `agents.py NAME JSON_ARGS`."""

import json
import random
import sys
import threading
import time
import urllib.request
from typing import Any

_TIMEOUT = 120


def _body(question: str, streamed: bool) -> dict[str, Any]:
    body = {"model": "scripted", "messages": [{"role": "user", "content": question}], "stream": streamed}
    return body | {"stream_options": {"include_usage": True}} if streamed else body


def _text(reply: str) -> str:
    if not reply.startswith("data: "):
        return str(json.loads(reply)["choices"][0]["message"]["content"])
    frames = [json.loads(line[6:]) for line in reply.splitlines() if line.startswith("data: {")]
    return "".join(choice["delta"].get("content") or "" for frame in frames for choice in frame["choices"])


def _client(kind: str = "Client") -> Any:
    import httpx2

    limits = httpx2.Limits(max_connections=None)
    return getattr(httpx2, kind)(limits=limits, timeout=_TIMEOUT, verify=False)


def ask(client: str, url: str, question: str, streamed: bool) -> str:
    """Ask the model a question. In process, httpx2 is intercepted directly and urllib uses the proxy."""
    url, body = f"{url}/v1/chat/completions", _body(question, streamed)
    if client == "httpx2":
        with _client() as http:
            return _text(http.post(url, json=body).raise_for_status().text)
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as reply:
        return _text(reply.read().decode())


def sequential(client: str, url: str, steps: int, log: str = "", linger: float = 0) -> list[str]:
    """Ask one question after another, streaming every second one. Append each answer to the file `log`."""
    answers = []
    try:
        for step in range(steps):
            answers.append(ask(client, url, f"q{step}", step % 2 == 1))
            if log:
                with open(log, "a") as file:
                    file.write(answers[-1] + "\n")
    finally:
        time.sleep(linger)
    return answers


def ignore_errors(client: str, url: str, steps: int) -> list[str]:
    """Ask one question after another and swallow every error, so that only the harness can fail the run."""
    answers = []
    for step in range(steps):
        try:
            answers.append(ask(client, url, f"q{step}", step % 2 == 1))
        except Exception:
            continue
    return answers


def concurrent(how: str, url: str, size: int, streamed: bool, seed: int) -> list[tuple[str, str]]:
    """Ask all questions at once, and return each with its answer. A tenth of the questions are identical."""
    questions = ["same" if number % 10 == 0 else f"q{number}" for number in range(size)]
    random.Random(seed).shuffle(questions)
    if how == "asyncio":
        import asyncio

        return sorted(asyncio.run(_in_tasks(url, questions, streamed)))
    return sorted(_in_threads(how, url, questions, streamed))


def _in_threads(how: str, url: str, questions: list[str], streamed: bool) -> list[tuple[str, str]]:
    from concurrent.futures import ThreadPoolExecutor

    barrier = threading.Barrier(len(questions), timeout=_TIMEOUT)

    def call(question: str) -> tuple[str, str]:
        barrier.wait()
        if how == "urllib":
            return question, ask(how, url, question, streamed)
        with client.stream("POST", f"{url}/v1/chat/completions", json=_body(question, streamed)) as reply:
            barrier.wait()  # Keep all the streams open at once, in a replay too.
            return question, _text(reply.read().decode())

    with _client() as client, ThreadPoolExecutor(len(questions)) as pool:
        return list(pool.map(call, questions))


async def _in_tasks(url: str, questions: list[str], streamed: bool) -> list[tuple[str, str]]:
    import asyncio

    barrier = asyncio.Barrier(len(questions))

    async def call(question: str) -> tuple[str, str]:
        body = _body(question, streamed)
        async with client.stream("POST", f"{url}/v1/chat/completions", json=body) as reply:
            await barrier.wait()
            return question, _text((await reply.aread()).decode())

    async with _client("AsyncClient") as client:
        return await asyncio.wait_for(asyncio.gather(*map(call, questions)), _TIMEOUT)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
