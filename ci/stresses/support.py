"""Helpers for the stress jobs: a scripted model, and functions that read what a recording left on disk."""

import json
import multiprocessing
import secrets
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ci.stresses import agents
from tests.support.inspected import inspected
from tests.support.provider import last_user_text, say
from tests.support.server import Answer, Seen, Server

TIMEOUT = 120


class StressFailure(Exception):
    """The harness broke one of the guarantees that a stress job checks."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise StressFailure(message)


def wait_until(condition: Callable[[], object], what: str, timeout: float = TIMEOUT) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        require(time.monotonic() < deadline, f"Timed out waiting for {what}.")
        time.sleep(0.0005)


class Model(Server):
    """A model whose answers are unique and name their question, so mix-ups and repeated calls show."""

    def __init__(self, padding: int = 0, before: Callable[[], object] = lambda: None) -> None:
        self.answers: list[str] = []

        def respond(seen: Seen) -> Answer:
            before()
            text = f"{last_user_text(seen)}={secrets.randbelow(10**12)}{' and so on' * (padding // 10)}"
            self.answers.append(text)
            return say(seen, text, piece=max(4, padding // 4))

        super().__init__(respond)


def agent(name: str, *arguments: object, as_command: bool = False) -> Any:
    """Return an agent from agents.py, as a callable or a command for `Replay.run`."""
    if as_command:
        return [sys.executable, agents.__file__, name, json.dumps(arguments)]
    return partial(getattr(agents, name), *arguments)


def output_of(cassette: Path, task: Any, **options: Any) -> Any:
    """Run a task and return its output as parsed JSON, so that callables and commands give equal values."""

    with inspected(cassette, **options) as replay:
        output = replay.run(task).output
    return json.loads(output if isinstance(output, str) else json.dumps(output))


def fork_server() -> Any:
    """Return a multiprocessing context whose processes start with the slow imports already done."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ci.stresses.preload"])
    return context


def answers_in(path: Path) -> list[str]:
    """Return the model's answers in a cassette, a draft or a journal, read with the harness's own loaders."""
    from harness.core.errors import FileError
    from harness.engine.model_calls import read
    from harness.store import cassettes, drafts, journals

    if not path.stat().st_size and (drafts.is_draft(path) or path.parent.name == "runs"):
        return []
    try:
        if path.parent.name == "runs":
            exchanges: Any = journals.load(path).entries
        else:
            exchanges = cassettes.load(path, draft=drafts.is_draft(path)).trunk
    except FileError as error:
        raise StressFailure(f"A file is damaged. {error}") from None
    readings = (
        read(exchange.kind, exchange.request, exchange.reply) for exchange in exchanges if exchange.reply
    )
    return [reading.text for reading in readings if reading]


def saved_answers(cassette: Path) -> set[str]:
    """Return the answers in a cassette and in its drafts."""
    return {answer for path in cassette.parent.glob(f"{cassette.name}*") for answer in answers_in(path)}
