"""`Replay`: a cassette and its options, from which runs are made."""

import inspect
import os
import shutil
import tempfile
import weakref
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

from harness.core.errors import CheckFailed, HarnessError, UsageError
from harness.runner.crashes import memories
from harness.runner.crashes.restarts import Restarts
from harness.runner.driving import callables, commands
from harness.runner.driving.result import Result
from harness.runner.experiments.methods import Agent, Experiments
from harness.runner.host import Host
from harness.runner.housekeeping import forget_old
from harness.runner.lifecycle import begin, finish
from harness.runner.options import Options, project_options
from harness.runner.plan import Plan
from harness.runner.run import Run
from harness.runner.scenarios.series import Order, Series
from harness.runner.session import Session
from harness.runner.unheard import unheard, warn_if_unheard
from harness.runner.unstarted import starting
from harness.store.lines import temporary_folder, writing
from harness.store.project import cassette_path, find_root

__tracebackhide__ = True


class Replay(Experiments):
    """Replays or records one cassette, given by name or by path. The options are those of [tool.harness]."""

    def __init__(self, cassette: str | os.PathLike[str], **options: Any) -> None:
        here = Path.cwd()
        host = Host(find_root(here), here)
        path, settled = resolved(cassette, host.root, here, [(options, "Replay")])
        self._set_up(path, host, settled)
        forget_old(host.root)  # Now, since it may never be closed.

    @classmethod
    def _hosted(
        cls, cassette: str | os.PathLike[str], host: Host, layers: list[tuple[dict[str, Any], str]]
    ) -> Self:
        replay = cls.__new__(cls)
        path, options = resolved(cassette, host.root, host.base, layers)
        replay._set_up(path, host, options)
        return replay

    def _under(self, host: Host) -> Self:
        """The same cassette and options, with folders of its own."""
        replay = self.__new__(type(self))
        replay._set_up(self.cassette, host, self._options)
        return replay

    def _set_up(self, cassette: Path, host: Host, options: Options) -> None:
        self.cassette = cassette
        self._host = host
        self._options = options
        self._finished: list[tuple[Run, Plan]] = []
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
        return self._run(agent, options, self._host)

    async def arun(self, agent: Agent, **options: Any) -> Run:
        """`run`, on the event loop that is running."""
        return await self._arun(agent, options, self._host)

    def _run(self, agent: Agent, options: dict[str, Any], host: Host) -> Run:
        try:
            with self._series(agent, options, host) as series, Restarts(agent, series, self) as restarts:
                for order in series:
                    with order.judged(), self._session(agent, order) as session:
                        if restarts.cover(session):
                            result = restarts.run(session)
                        elif callable(agent):
                            with memories.noticed(agent, order.host.patches()):
                                result = callables.call(session, agent)
                        else:
                            result = commands.start(session, commands.checked(agent), order.host.streams)
                        order.run = self._finish(session, result, order.host)
                return series.run()
        except HarnessError as error:
            raise error.with_traceback(None) from None  # Its message says it all.

    async def _arun(self, agent: Agent, options: dict[str, Any], host: Host) -> Run:
        import asyncio

        if not callable(agent):
            return await asyncio.to_thread(self._run, agent, options, host)
        with self._series(agent, options, host) as series, Restarts(agent, series, self) as restarts:
            for order in series:
                with order.judged(), self._session(agent, order) as session:
                    if restarts.cover(session):
                        result = await restarts.arun(session)
                    else:
                        with memories.noticed(agent, order.host.patches()):
                            result = await callables.acall(session, agent)
                    order.run = self._finish(session, result, order.host)
            return series.run()

    def close(self) -> None:
        """Remove the scratch folders. Raises if a finished run's threads have made calls since."""
        self._tidy()
        if self._host.name != "pytest":
            problems = (one for run, _ in self._finished for one in run._journal.problems)
            if late := next((one for one in problems if one.kind == "late"), None):
                raise CheckFailed(late.message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _finish(self, session: Session, result: Result, host: Host) -> Run:
        run = finish(session, result, host)
        self._finished.append((run, session.plan))
        if host.name == "python" and unheard(run._journal, run._heard):
            weakref.finalize(run, warn_if_unheard, run._journal, run._heard)
        return run

    def _series(self, agent: object, given: dict[str, Any], host: Host) -> Series:
        self._asked_to_run = True
        if "cassettes" in given:
            raise UsageError(
                "`cassettes` cannot change for one run. Give it to Replay, or in [tool.harness]."
            )
        if "faults" in given and self._host.scenario is not None:
            raise UsageError(
                "A sweep chooses the faults itself. To narrow it, give them to its marker: "
                'sweep(faults=["timeout"]).'
            )
        options = self._options.with_(given, "run")
        if host.cannot_record and options.record != "none":
            raise UsageError(host.cannot_record)
        with starting(self._host.root, self.cassette, self._host.task or "", options):
            _task_name(agent)
        scratch = self._fresh_scratch() if self._scratch_used else self.scratch
        self._scratch_used = True
        return Series(self.cassette, options, host, scratch)

    def _session(self, agent: object, order: Order) -> AbstractContextManager[Session]:
        task = _task_name(agent)
        return begin(self.cassette, order.options, order.host, task, order.scratch, functions=callable(agent))

    def _fresh_scratch(self) -> Path:
        with writing(temporary_folder()):
            self._folders.append(Path(tempfile.mkdtemp(prefix="harness-")).resolve())
        self._scratch_used = False
        return self._folders[-1]


def resolved(
    cassette: str | os.PathLike[str], root: Path, base: Path, layers: list[tuple[dict[str, Any], str]]
) -> tuple[Path, Options]:
    """Each layer holds options, and words for where they were given."""
    options = project_options(root)
    for given, where in layers:
        options = options.with_(given, where)
    return cassette_path(cassette, root / options.cassettes, base), options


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
            try:
                folder.rmdir()  # Most are never used.
            except OSError:
                shutil.rmtree(folder, ignore_errors=True)
