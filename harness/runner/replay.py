"""`Replay`, which users hold, and the `Runner` behind it, which the front ends use."""

import inspect
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

from harness.core.errors import CheckFailed, HarnessError, UnseenTool, UsageError
from harness.core.lazy import dataclass
from harness.core.text import clip
from harness.engine.discovery import unseen_advice
from harness.engine.secrets.redaction import Redactor
from harness.runner.drivers import commands
from harness.runner.execute import aexecute, execute, journal_if_refused
from harness.runner.forks import plan_fork
from harness.runner.frontend import Frontend, PythonFrontend, SharedState
from harness.runner.keywords import ReplayOptions, RunOptions
from harness.runner.modes import injects_faults, sweep_scenario, trial_request
from harness.runner.options import Options, project_options
from harness.runner.request import Agent, Ordinary, Purpose, RunRequest
from harness.runner.run import Fork, Run
from harness.runner.scenario_runs import Series
from harness.runner.spec import FinishedRun
from harness.runner.trials import Check, Trials, TrialSet, apply_check, plan_trials
from harness.runner.verdict import RunResult, can_be_expected, is_expected
from harness.store import journals
from harness.store.lines import temporary_folder, writing
from harness.store.project import cassette_path, find_root
from harness.taps.inside.scope import inherited

if TYPE_CHECKING:
    from harness.runner.conversation import Conversation
    from harness.runner.turn import TurnLog

__tracebackhide__ = True

Layer: TypeAlias = tuple[Mapping[str, Any], str]
"""Options, and where they were given, such as "The command line"."""

_IF_EXPECTED = (
    "If the test means this check to fail, catch its failure from `run.expect`, or give it to `waive` with "
    "a reason."
)


@dataclass(frozen=True, eq=False)
class OuterFlags:
    """The flags of the test runner inside which a user's own `Replay` is made. Its own options win."""

    options: Layer
    update: bool
    shared: SharedState


OUTER_FLAGS: list[OuterFlags] = []
"""The flags of each test runner that is running in this process, with the innermost last."""


class ModelChanges(RunOptions, total=False):
    """The options of `run`, and changes to make to the model's requests."""

    prompt: Mapping[str, str]
    """Each piece of text to replace in the prompt, with its replacement."""
    model: str | None
    """Another model of the same provider."""
    params: Mapping[str, Any]
    """Request parameters to set, such as {"temperature": 0.7}."""


class ForkOptions(ModelChanges, total=False):
    """The keyword arguments of `Replay.fork`."""

    reply: str | None
    """What the model says at the step of the fork, instead of its recorded reply."""
    calls: Sequence[tuple[str, Mapping[str, Any]]]
    """The tools that the model calls at that step, each with its arguments."""
    result: Any
    """What the tool returns at that step."""
    recorded_reads: bool
    """Whether later reads are replayed where the cassette has them."""


class TrialOptions(ModelChanges, total=False):
    """The keyword arguments of `Replay.trials`."""

    min_pass_rate: float
    """The share of trials that must pass. The default is 1."""


class Replay:
    """A cassette and its options, from which runs are made.

    `cassette` is a name in the project's cassette folder, or a path. The options add to those in
    [tool.harness]. With `update`, a replay stores its outcome instead of being compared with the stored one.
    """

    def __init__(
        self, cassette: str | os.PathLike[str], *, update: bool = False, **options: Unpack[ReplayOptions]
    ) -> None:
        here = Path.cwd()
        frontend = PythonFrontend(root=find_root(here), base=here, updates_outcomes=update)
        layers: list[Layer] = [(options, "Replay")]
        if OUTER_FLAGS:
            outer = OUTER_FLAGS[-1]
            layers.insert(0, outer.options)
            frontend.updates_outcomes |= outer.update
            if "record" not in options:
                frontend.shared = outer.shared
        self._runner = Runner.open(cassette, frontend, layers)
        remove_old_runs(frontend.root)  # Now, since this object may never be closed.

    @property
    def cassette(self) -> Path:
        """The cassette's path."""
        return self._runner.cassette

    @property
    def scratch(self) -> Path:
        """A fresh folder for the current or latest run. Before any run, it is the first run's folder."""
        return self._runner.scratch

    def run(self, agent: Agent, **options: Unpack[RunOptions]) -> Run:
        """Run a callable with no arguments, or a command given as a list of words.

        Raises CheckFailed if the run does not pass, or the agent's own exception if no fault caused it. In a
        pytest test or a `with` block, a built-in check that fails after a fault is raised at the end instead,
        unless the test has caught that failure from `run.expect`.
        """
        return Run(self._runner.run(agent, options, replay=self))

    async def arun(self, agent: Agent, **options: Unpack[RunOptions]) -> Run:
        """Do what `run` does, on the running event loop."""
        return Run(await self._runner.arun(agent, options, replay=self))

    def conversation(
        self,
        *,
        server: Sequence[str | os.PathLike[str]] | None = None,
        ready: str | None = None,
        ready_timeout: float = 60,
        **options: Unpack[RunOptions],
    ) -> "Conversation":
        """Return a run with several turns, for use in `with` or `async with`.

        `server` is the command of a web app to start for it, and `ready` a URL that answers once the app is
        up. In both, "{port}" stands for a free port.
        """
        from harness.runner.conversation import Conversation

        return Conversation(self._runner, options, server, ready, ready_timeout)

    def fork(
        self, agent: Agent, *, at: int, to: str | os.PathLike[str], **options: Unpack[ForkOptions]
    ) -> Fork:
        """Replay the steps before `at`, continue with a live model, and record the whole run as `to`."""
        run_options, purpose = self._runner.plan_fork(agent, at, to, options)
        return Fork(self._runner.run(agent, run_options, purpose))

    async def afork(
        self, agent: Agent, *, at: int, to: str | os.PathLike[str], **options: Unpack[ForkOptions]
    ) -> Fork:
        """Do what `fork` does, on the running event loop."""
        run_options, purpose = self._runner.plan_fork(agent, at, to, options)
        return Fork(await self._runner.arun(agent, run_options, purpose))

    def trials(
        self, agent: Agent, check: Check | None = None, *, n: int, **options: Unpack[TrialOptions]
    ) -> Trials:
        """Run the agent `n` times with a live model and recorded tools, and raise if too few pass `check`."""
        return self._runner.run_trials(agent, check, n, options).require_pass_rate()

    async def atrials(
        self, agent: Agent, check: Check | None = None, *, n: int, **options: Unpack[TrialOptions]
    ) -> Trials:
        """Do what `trials` does, on the running event loop."""
        return (await self._runner.arun_trials(agent, check, n, options)).require_pass_rate()

    def judging(self) -> AbstractContextManager[None]:
        """Treat the calls in a `with` block as those of a judge of the latest run or turn.

        They are stored in that run's cassette and replayed, but are counted apart and never faulted.
        """
        from harness.runner.judging import judging

        if (turn := self._runner.latest_turn) is not None:
            return judging(turn.finished(), turn.session.pipeline.note)
        if (scope := inherited()) is not None and scope.owner is not None:
            raise UsageError(
                "A judge needs a run or a turn that has ended. Use replay.judging() after it, and not inside "
                "the agent."
            )
        return judging(self._runner.passed[-1] if self._runner.passed else None)

    def close(self) -> None:
        """Remove the scratch folders. Raises CheckFailed for an unnoticed failure or a late call."""
        self._runner.close()

    def __enter__(self) -> Self:
        self._runner.defers_failures = True
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception | KeyboardInterrupt):
            self._runner.drop_deferred_failures()
        self.close()


class Runner:
    """Makes runs of one cassette for a front end, and raises the error of each run that does not pass."""

    def __init__(
        self, cassette: Path, options: Options, frontend: Frontend, purpose: Purpose | None = None
    ) -> None:
        self.cassette = cassette
        self.options = options
        self.frontend = frontend
        self.purpose = purpose or Ordinary()
        self.passed: list[FinishedRun] = []
        """The runs that were returned to the caller, in order."""
        self.redactors: list[Redactor] = []
        """The redactor of every run, passed or not, which knows the secrets that the run has seen."""
        self.latest_turn: TurnLog | None = None
        """While a conversation is between two turns, the one that has just ended."""
        self.was_used = False
        self.defers_failures = False
        """Whether `raise_deferred_failure` is sure to be called, so that a test may first look at a run."""
        self._deferred: list[RunResult] = []
        self._folders: list[Path] = []
        self._to_reset: list[FinishedRun] = []
        self._folder_locks = ExitStack()
        self._is_scratch_used = True
        self._remove_folders = weakref.finalize(self, _remove_folders, self._folders, os.getpid())

    @classmethod
    def open(
        cls,
        cassette: str | os.PathLike[str],
        frontend: Frontend,
        layers: Sequence[Layer],
        purpose: Purpose | None = None,
    ) -> Self:
        """Return a runner for a cassette's name or path, with `layers` on top of the project's options."""
        return cls(*resolve(cassette, frontend.root, frontend.base, layers), frontend, purpose)

    @property
    def scratch(self) -> Path:
        """The folder of the current or latest run."""
        return self._folders[-1] if self._folders else self._new_scratch()

    def run(
        self, agent: Agent, given: Mapping[str, Any], purpose: Purpose | None = None, *, replay: object = None
    ) -> FinishedRun:
        """Make a run with these extra options. `replay` is the `Replay` that the agent may refer to."""
        try:
            request = self.request(agent, given, purpose)
            if not injects_faults(request):
                return self.conclude(execute(request))
            with Series(request, self._report, replay) as series:
                for step in series:
                    with step.running():
                        step.finished = execute(step.request, series.launcher)
            return self._returned(series.finished)
        except HarnessError as error:
            raise error.with_traceback(None) from None  # The message says everything that the user needs.

    async def arun(
        self, agent: Agent, given: Mapping[str, Any], purpose: Purpose | None = None, *, replay: object = None
    ) -> FinishedRun:
        """Do what `run` does, on the running event loop."""
        import asyncio

        if not callable(agent):
            return await asyncio.to_thread(self.run, agent, given, purpose, replay=replay)
        request = self.request(agent, given, purpose)
        if not injects_faults(request):
            return self.conclude(await aexecute(request))
        with Series(request, self._report, replay) as series:
            for step in series:
                with step.running():
                    step.finished = await aexecute(step.request, series.launcher)
        return self._returned(series.finished)

    def request(self, agent: Agent, given: Mapping[str, Any], purpose: Purpose | None = None) -> RunRequest:
        """Describe a run with these extra options, or refuse it."""
        self.was_used = True
        purpose, frontend = purpose or self.purpose, self.frontend
        sweep = sweep_scenario(purpose)
        if trial_request(purpose) is not None:
            self._reset_workspaces()
        if "cassettes" in given:
            raise UsageError(
                "`cassettes` cannot change for one run. Give it to Replay, or in [tool.harness]."
            )
        if "faults" in given and sweep is not None:
            raise UsageError(
                "A sweep chooses the faults itself. To narrow it, give them to its marker: "
                'sweep(faults=["timeout"]).'
            )
        options = self.options.with_(given, "run")
        if options.record != "none":
            frontend.check_can_record()
        if sweep is not None:
            sweep.check_options(options)
        with journal_if_refused(frontend.root, self.cassette, frontend.task or "", options):
            agent_name = _agent_name(agent)
        scratch = self._new_scratch() if self._is_scratch_used else self.scratch
        self._is_scratch_used = True
        if sweep is not None and options.watch and frontend.name == "pytest":
            self._lock_watched_folders(options, scratch)
        task = frontend.task or agent_name
        return RunRequest(
            agent, task, self.cassette, options, purpose, frontend, scratch, frontend.shows_output
        )

    def conclude(self, finished: FinishedRun) -> FinishedRun:
        """Report a run to the front end, and raise its error if it did not pass."""
        self._report(finished)
        return self._returned(finished)

    def plan_fork(
        self, agent: Agent, at: int, to: str | os.PathLike[str], given: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Purpose]:
        """Return the options and the purpose to give to `run` for a fork."""
        is_in_sweep = sweep_scenario(self.purpose) is not None
        return plan_fork(
            self.cassette,
            at,
            to,
            given,
            self.options,
            self.frontend,
            callable(agent),
            is_in_sweep=is_in_sweep,
        )

    def run_trials(self, agent: Agent, check: Check | None, n: int, given: Mapping[str, Any]) -> TrialSet:
        """Run up to `n` trials. The pass rate is not enforced here."""
        trials, options = self._plan_trials(check, n, given)
        while trials.wants_more():
            with trials.trial():
                purpose = trials.request(trial_request(self.purpose))
                apply_check(check, Run(self.run(agent, options, purpose)))
        return trials

    async def arun_trials(
        self, agent: Agent, check: Check | None, n: int, given: Mapping[str, Any]
    ) -> TrialSet:
        """Do what `run_trials` does, on the running event loop."""
        trials, options = self._plan_trials(check, n, given)
        while trials.wants_more():
            with trials.trial():
                purpose = trials.request(trial_request(self.purpose))
                apply_check(check, Run(await self.arun(agent, options, purpose)))
        return trials

    def close(self) -> None:
        """Remove the scratch folders, and let the front end make its last checks."""
        self.defers_failures = False
        with self._folder_locks:
            self._reset_workspaces()
        self._remove_folders()
        self.frontend.closed([finished.result for finished in self.passed])
        self.raise_deferred_failure()

    def raise_deferred_failure(self) -> None:
        """Raise the failure of the first returned run that failed in a way that the test did not expect."""
        deferred, self._deferred = self._deferred, []
        for finished in self.passed:
            for workspace in finished.spec.workspaces:
                workspace.end_test()
        for result in deferred:
            if not is_expected(result):
                raise type(result.error or CheckFailed())(f"{result.error}\n{_IF_EXPECTED}")

    def drop_deferred_failures(self) -> None:
        """Forget the failures of returned runs, because the test is failing anyway."""
        self._deferred.clear()
        for finished in self.passed:
            for workspace in finished.spec.workspaces:
                workspace.git.misled_reader(is_last=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _plan_trials(
        self, check: Check | None, n: int, given: Mapping[str, Any]
    ) -> tuple[TrialSet, dict[str, Any]]:
        is_in_sweep = sweep_scenario(self.purpose) is not None
        return plan_trials(self.cassette, self.options, check, n, given, is_in_sweep=is_in_sweep)

    def _returned(self, finished: FinishedRun | None) -> FinishedRun:
        assert finished is not None
        result, spec = finished.result, finished.spec
        if result.error is None:
            return finished
        if not self.defers_failures or spec.mode.is_in_sweep or not can_be_expected(result, spec.options):
            raise result.error
        self._deferred.append(result)
        self.passed.append(finished)
        return finished

    def _report(self, finished: FinishedRun) -> None:
        self.redactors.append(finished.scrubber.redactor)
        is_trial = trial_request(finished.spec.mode.request.purpose) is not None
        if finished.spec.workspaces and (is_trial or sweep_scenario(self.purpose)):
            self._to_reset.append(finished)
        if finished.result.error is None:
            self.passed.append(finished)
        self.frontend.run_finished(finished.result)
        found = finished.result.journal.tools_found
        for name in found.unseen if found else ():
            cause = f"The tool {clip(name)} ran with nothing intercepting it, so a replay will fail."
            warnings.warn(f"{cause} {unseen_advice(name)}", UnseenTool, stacklevel=1)

    def _lock_watched_folders(self, options: Options, scratch: Path) -> None:
        """Keep other xdist workers out of the watched folders until this scenario has put them back."""
        from harness.state.folder_locks import locked
        from harness.state.watches import WatchPaths, folder_paths

        paths = folder_paths(options.watch, WatchPaths(self.frontend.root, scratch))
        self._folder_locks.enter_context(locked(path for _, path in paths))

    def _reset_workspaces(self) -> None:
        """Undo what scenarios and trials did to a workspace, since the next one must find the same files."""
        while self._to_reset:
            self._to_reset.pop().reset_workspace()

    def _new_scratch(self) -> Path:
        with writing(temporary_folder()):
            self._folders.append(Path(tempfile.mkdtemp(prefix="harness-")).resolve())
        self._is_scratch_used = False
        return self._folders[-1]


def replay_for(runner: Runner) -> Replay:
    """Return a `Replay` through which a user can make this runner's runs."""
    replay = Replay.__new__(Replay)
    replay._runner = runner
    return replay


def runner_of(replay: Replay) -> Runner:
    """Return the runner behind a `Replay`."""
    return replay._runner


def resolve(
    cassette: str | os.PathLike[str], root: Path, base: Path, layers: Sequence[Layer]
) -> tuple[Path, Options]:
    """Return the cassette's path, and the project's options with each layer on top."""
    options = project_options(root)
    for given, where in layers:
        options = options.with_(given, where)
    return cassette_path(cassette, root / options.cassettes, base), options


def remove_old_runs(root: Path) -> None:
    """Delete old journals and snapshots, so that `.harness` does not grow without limit."""
    # A read-only checkout has that folder elsewhere. For any other project, do not create it just for this.
    if os.access(root, os.W_OK) and not (root / ".harness").is_dir():
        return
    folder = journals.state_folder(root)
    journals.remove_old(folder / "runs")
    if (folder / "state").is_dir():
        from harness.state import retention
        from harness.state.copies import Copies

        retention.remove_old(Copies(folder / "state"))


def _agent_name(agent: object) -> str:
    if callable(agent):
        return str(getattr(agent, "__qualname__", type(agent).__qualname__))
    if isinstance(agent, list | tuple):
        return commands.task_name(commands.validate(agent))
    if inspect.iscoroutine(agent):
        agent.close()
    raise UsageError(
        "run takes a callable with no arguments, as in run(lambda: ask('...')), or a command as a list of "
        f"words, as in run(['python', 'agent.py']). It was given a {type(agent).__name__}."
    )


def _remove_folders(folders: list[Path], owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # A forked child must not delete its parent's folders.
        return
    for folder in folders:
        try:
            folder.rmdir()  # Most are never used, and this is the quickest way.
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
