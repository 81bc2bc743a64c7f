"""`Replay`: a cassette and its options, from which runs are made."""

import inspect
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from harness.core.errors import CheckFailed, HarnessError, UsageError
from harness.core.events import Problem
from harness.runner import callables, commands
from harness.runner.host import Host
from harness.runner.lifecycle import begin, finish
from harness.runner.options import Options
from harness.runner.project import cassette_path, find_root, settings
from harness.runner.result import Result
from harness.runner.run import Run
from harness.runner.session import Session
from harness.store.journals import forget_old, state_folder
from harness.store.lines import temporary_folder, writing

__tracebackhide__ = True

Agent = Callable[[], Any] | Sequence[str | os.PathLike[str]]


class Replay:
    """Replays or records one cassette, given by name or by path. The options are those of [tool.harness]."""

    def __init__(self, cassette: str | os.PathLike[str], **options: Any) -> None:
        here = Path.cwd()
        self._set_up(cassette, Host(find_root(here), here), [(options, "Replay")])

    @classmethod
    def _hosted(
        cls, cassette: str | os.PathLike[str], host: Host, layers: list[tuple[dict[str, Any], str]]
    ) -> Self:
        replay = cls.__new__(cls)
        replay._set_up(cassette, host, layers)
        return replay

    def _set_up(
        self, cassette: str | os.PathLike[str], host: Host, layers: list[tuple[dict[str, Any], str]]
    ) -> None:
        self._host = host
        self._options = Options().with_(settings(host.root) or {}, "[tool.harness] in pyproject.toml")
        for given, where in layers:
            self._options = self._options.with_(given, where)
        self.cassette = cassette_path(cassette, host.root / self._options.cassettes, host.base)
        self._problems: list[list[Problem]] = []  # A finished run's list still grows, if it leaves threads.
        self._asked_to_run = False
        self._folders: list[Path] = []
        self._scratch_used = True
        self._tidy = weakref.finalize(self, _remove, self._folders, os.getpid())

    @property
    def scratch(self) -> Path:
        """The folder of the run that is going on or came last; before any run, the first one's."""
        return self._folders[-1] if self._folders else self._fresh_scratch()

    def run(self, agent: Agent, **options: Any) -> Run:
        """Run a callable with no arguments, or a command given as a list of words."""
        try:
            with self._session(agent, options) as session:
                if callable(agent):
                    result = callables.call(session, agent)
                else:
                    result = commands.start(session, commands.checked(agent), self._host.streams)
                return self._finish(session, result)
        except HarnessError as error:
            raise error.with_traceback(None) from None  # Its message says it all.

    async def arun(self, agent: Agent, **options: Any) -> Run:
        """`run`, on the event loop that is running."""
        import asyncio

        if not callable(agent):
            return await asyncio.to_thread(self.run, agent, **options)
        with self._session(agent, options) as session:
            return self._finish(session, await callables.acall(session, agent))

    def close(self) -> None:
        """Remove the scratch folders. Raises if a finished run's threads have made calls since."""
        self._tidy()
        if self._host.name != "pytest":
            forget_old(state_folder(self._host.root) / "runs")
            late = [one.message for problems in self._problems for one in problems if one.kind == "late"]
            if late:
                raise CheckFailed(late[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _finish(self, session: Session, result: Result) -> Run:
        run = finish(session, result, self._host)
        self._problems.append(session.journal.problems)
        return run

    @contextmanager
    def _session(self, agent: object, given: dict[str, Any]) -> Iterator[Session]:
        self._asked_to_run = True
        if "cassettes" in given:
            raise UsageError(
                "`cassettes` cannot change for one run. Give it to Replay, or in [tool.harness]."
            )
        options = self._options.with_(given, "run")
        task = _task_name(agent)
        scratch = self._fresh_scratch() if self._scratch_used else self.scratch
        self._scratch_used = True
        with begin(self.cassette, options, self._host, task, scratch, functions=callable(agent)) as session:
            yield session

    def _fresh_scratch(self) -> Path:
        with writing(temporary_folder()):
            self._folders.append(Path(tempfile.mkdtemp(prefix="harness-")).resolve())
        self._scratch_used = False
        return self._folders[-1]


def _task_name(agent: object) -> str:
    if callable(agent):
        return str(getattr(agent, "__qualname__", type(agent).__qualname__))
    if isinstance(agent, list | tuple):
        return commands.task_name(commands.checked(agent))
    if inspect.iscoroutine(agent):
        agent.close()
    raise UsageError(
        "run takes a callable with no arguments, as in run(lambda: ask('...')), or a command as a list of "
        f"words, as in run(['python', 'agent.py']). It was given a {type(agent).__name__}."
    )


def _remove(folders: list[Path], made_in: int) -> None:
    if os.getpid() == made_in:  # A forked copy must not take them from its parent.
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
