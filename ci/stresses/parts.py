"""What the stress jobs share: a scripted model, and ways to look at what a recording has left."""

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
from tests.support.provider import last_user_text, say
from tests.support.server import Answer, Seen, Server

PATIENCE = 120


class Broken(Exception):
    """The harness did not keep a promise."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Broken(message)


def wait_until(condition: Callable[[], object], what: str, patience: float = PATIENCE) -> None:
    deadline = time.monotonic() + patience
    while not condition():
        require(time.monotonic() < deadline, f"Waited in vain for {what}.")
        time.sleep(0.0005)


class Model(Server):
    """Every answer names its question and is unique, so neither a mix-up nor a second call goes unseen."""

    def __init__(self, padding: int = 0, before: Callable[[], object] = lambda: None) -> None:
        self.said: list[str] = []

        def respond(seen: Seen) -> Answer:
            before()
            text = f"{last_user_text(seen)}={secrets.randbelow(10**12)}{' and so on' * (padding // 10)}"
            self.said.append(text)
            return say(seen, text, piece=max(4, padding // 4))

        super().__init__(respond)


def agent(name: str, *arguments: object, as_command: bool = False) -> Any:
    """One of agents.py, as `run` takes it."""
    if as_command:
        return [sys.executable, agents.__file__, name, json.dumps(arguments)]
    return partial(getattr(agents, name), *arguments)


def output_of(cassette: Path, task: Any, **options: Any) -> Any:
    """As JSON would give it, so that a callable's and a command's are alike."""
    from harness import Replay

    with Replay(cassette, **options) as replay:
        output = replay.run(task).output
    return json.loads(output if isinstance(output, str) else json.dumps(output))


def forks() -> Any:
    """Starts processes that have the harness imported already, which would take most of their time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ci.stresses.warm"])
    return context


def answers_in(path: Path) -> list[str]:
    """Of a cassette, a draft or a journal, each read as the harness reads it."""
    from harness.core.errors import FileError
    from harness.engine.readings import read
    from harness.store import cassettes, drafts, journals

    if not path.stat().st_size and (drafts.is_draft(path) or path.parent.name == "runs"):
        return []
    try:
        exchanges: Any = (
            journals.load(path).entries
            if path.parent.name == "runs"
            else cassettes.load(path, draft=drafts.is_draft(path)).trunk
        )
    except FileError as error:
        raise Broken(f"A file is damaged. {error}") from None
    readings = (read(one.kind, one.request, one.reply) for one in exchanges if one.reply)
    return [reading.text for reading in readings if reading]


def kept_for(cassette: Path) -> set[str]:
    """The answers in a cassette and its drafts."""
    return {answer for path in cassette.parent.glob(f"{cassette.name}*") for answer in answers_in(path)}
