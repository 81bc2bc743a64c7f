"""`Conversation`: one run that the test drives turn by turn.

The run's output is a list with an item for each turn, so a replay compares them all.

A sweep's later turns were written for a conversation that went well. So once a fault has made a turn fail,
the test's script no longer applies, and the conversation winds down:

1. The failed turn is returned, so that its `never_called` checks are applied.
2. The next turn runs up to its first model request. That shows whether the failure has corrupted the history.
3. The rest of the `with` block is skipped, and the run is judged on the turns up to the failed one.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, Protocol, Self

from harness.checks.scenario import judge
from harness.core.cassette import Outcome, Status
from harness.core.effects import unresolved_failures
from harness.core.errors import HarnessError, NotRun, UsageError
from harness.core.events import TurnBegan
from harness.core.exchange import Json
from harness.runner.app_server import ServerSpec
from harness.runner.conversation_driver import ConversationDriver
from harness.runner.drivers.base_session import AgentResult
from harness.runner.execute import finish, start
from harness.runner.modes import injects_faults, needs_clean_run_first, requested_faults, sweep_scenario
from harness.runner.request import RESTARTING_FAULTS, Agent, Ordinary, RunRequest, fault_name
from harness.runner.run import Run
from harness.runner.session import Session
from harness.runner.skipping import is_reading_a_reply
from harness.runner.spec import FinishedRun
from harness.runner.turn import Turn, TurnLog
from harness.taps.functions import describe
from harness.taps.inside.scope import OUTSIDE, RunEnded, entered

__tracebackhide__ = True

_AFTER_A_FAULT = (
    "A fault was injected in turn {}. If this line holds only when nothing fails, put it under "
    "`if not turn.faulted:`."
)


class _Runner(Protocol):
    latest_turn: TurnLog | None

    def request(self, agent: Agent, given: Mapping[str, Any]) -> RunRequest: ...

    def conclude(self, finished: FinishedRun) -> FinishedRun: ...


def conversation() -> None:
    """Stands for the agent in a conversation's request, and gives the run its name."""


class _Failed(dict[str, str]):
    """Stands for the output of a turn that raised."""


class Conversation:
    """A run with several turns, as `Replay.conversation` returns it. Use it in `with` or `async with`."""

    def __init__(
        self,
        runner: _Runner,
        options: Mapping[str, Any],
        server: Sequence[str | os.PathLike[str]] | None,
        ready: str | None,
        ready_timeout: float,
    ) -> None:
        if server is None and ready is not None:
            raise UsageError("`ready` needs `server`: the harness sees an app's calls only if it starts it.")
        self._runner = runner
        self._options = options
        self._server = None if server is None else ServerSpec.of(server, ready, ready_timeout)
        self._stack = ExitStack()
        self._session: Session | None = None
        self._run: Run | None = None
        self._turns: list[TurnLog] = []
        self._has_begun = self._is_in_turn = False
        self._is_derailed = False
        """Whether a sweep's fault has made the latest turn fail."""

    @property
    def url(self) -> str:
        """The address of the app that `server` starts, such as "http://127.0.0.1:8000"."""
        if self._server is None:
            raise UsageError(
                "This conversation starts no app, so it has no URL. Give it `server` and `ready`."
            )
        return self._server.url

    @property
    def run(self) -> Run:
        """The whole conversation, after its `with` block. Its output lists the outputs of the turns."""
        if self._run is None:
            raise UsageError("The conversation has not ended. Use `chat.run` after its `with` block.")
        return self._run

    def turn(self, action: Callable[[], Any]) -> Turn:
        """Call a function that takes no arguments, and return its output and the checks on its calls.

        If it returns an awaitable, that runs on one event loop which all the turns share.
        """
        with self._taking_turn(action) as log:
            log.result = self._driver.call(action)
        return self._turn_for(log)

    async def aturn(self, action: Callable[[], Any]) -> Turn:
        """Do what `turn` does, on the running event loop."""
        with self._taking_turn(action) as log:
            log.result = await self._driver.acall(action)
        return self._turn_for(log)

    def __enter__(self) -> Self:
        if self._has_begun:
            raise UsageError("A conversation runs once. Call replay.conversation() again for another.")
        self._has_begun = True
        self._asked = self._runner.request(conversation, self._options)
        self._session = session = self._stack.enter_context(start(_adapted(self._asked)))
        self._driver = ConversationDriver(session)
        if self._server is not None:
            session.may_skip = self._is_app_awaited
        try:
            self._driver.open(self._server)
        except BaseException as error:
            self._end(error)
            raise
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        self._end(error)
        return isinstance(error, RunEnded)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        try:
            await self._driver.let_tasks_run()
        finally:
            is_handled = self.__exit__(_type, error, _traceback)
        return is_handled

    @contextmanager
    def _taking_turn(self, action: object) -> Iterator[TurnLog]:
        session = self._session
        if session is None:
            raise UsageError("Take turns inside the block: `with replay.conversation() as chat:`.")
        if not callable(action):
            getattr(action, "close", lambda: None)()  # This avoids a warning about a coroutine.
            raise UsageError(
                "turn takes a callable with no arguments, as in chat.turn(lambda: agent.say('Yes')). "
                f"It was given a {type(action).__name__}."
            )
        if self._is_in_turn:
            raise UsageError("The previous turn has not ended. Take turns one after another.")
        if session.cut_short or session.stopper.has_stopped:
            raise RunEnded
        if self._turns:
            self._turns[-1].close()
        log = TurnLog(session, len(self._turns) + 1)
        session.pipeline.note(TurnBegan(session.now(), log.number))
        if self._is_derailed:
            session.begin_last_turn()
        else:
            self._turns.append(log)
        self._is_in_turn, self._runner.latest_turn = True, None
        try:
            yield log
        finally:
            self._is_in_turn = False

    def _turn_for(self, log: TurnLog) -> Turn:
        """Return a turn that has just ended, or raise what ends the conversation."""
        session, error, server = log.session, log.result.error, self._driver.server
        if isinstance(error, HarnessError) or _is_interrupt(error, session):
            raise error  # type: ignore[misc]
        if self._is_derailed:
            raise RunEnded
        with entered(OUTSIDE):
            stored_form = _Failed(error=type(error).__name__) if error else _comparable(log.result.output)
            log.value, log.described = stored_form, describe(stored_form)
        if session.cut_short or any(problem.kind != "ceiling" for problem in session.journal.problems):
            raise RunEnded  # The run's verdict names the cause, of which the turn's result is only a symptom.
        if server is not None and server.has_exited and not session.stopper.has_stopped:
            raise server.exit_error(f"in turn {log.number}")
        if error is not None and not any(turn.is_faulted for turn in self._turns):
            raise error
        if session.spec.mode.is_in_sweep and log.is_faulted:
            self._is_derailed = self._has_failed(log)
        self._runner.latest_turn = log
        return Turn(log)

    def _has_failed(self, log: TurnLog) -> bool:
        """Return whether a turn has raised, lost an effect, or answered differently after a failed call."""
        failures = unresolved_failures(log.entries)
        if log.result.error is not None or any(entry.call.change and not entry.applied for entry in failures):
            return True
        return bool(failures) and not self._has_clean_outputs(log.session)

    def _has_clean_outputs(self, session: Session) -> bool:
        """Return whether the turns so far have the outputs of the clean run."""
        stored = _stored_outputs(session)
        with entered(OUTSIDE):
            scrub = session.pipeline.parts.scrubber.json
            outputs = [*(scrub(turn.described) for turn in self._turns), *stored[len(self._turns) :]]
            baseline = session.spec.mode.baseline(
                session.now(), session.journal, Outcome("completed", outputs)
            )
        return bool(baseline.output == outputs)

    def _is_app_awaited(self) -> bool:
        """Return whether the app's clock may skip. An idle app's would race ahead and expire sessions."""
        session = self._session
        if session is None or not self._is_in_turn:
            return False
        if session.owner.is_clean_replay:
            return is_reading_a_reply(session.job.thread)
        return self._is_derailed or self._turns[-1].is_faulted

    def _end(self, error: BaseException | None) -> None:
        """Finish the run, and raise if it did not pass. `error` is what ended the `with` block."""
        session, server = self._session, self._driver.server
        assert session is not None
        self._runner.latest_turn = None
        with self._stack:
            if session.last_turn and session.last_turn.is_exhausted:
                if server is not None:
                    server.stop()
                session.cut_short = None
            result = self._result(session, error)
            self._driver.close(result)
            self._session = None
            finished = finish(session, result)
        finished = self._shown_to_sweep(finished)
        outputs = [turn.result.output for turn in self._turns]
        if error is not None and not isinstance(error, RunEnded):
            self._explain(error)
        try:
            finished = self._runner.conclude(replace(finished, output=outputs))
        except BaseException as failure:
            if failure is error:
                return
            raise failure.with_traceback(None) from None
        self._run = Run(finished)
        for turn in self._turns:
            turn.run = finished
        if error is None or isinstance(error, RunEnded):
            for turn in self._turns:
                turn.close()
                for judgement in turn.judgements:
                    judgement(finished)

    def _result(self, session: Session, error: BaseException | None) -> AgentResult:
        """Return what the conversation as a whole returned or raised."""
        turns, mode = self._turns, session.spec.mode
        last_error = turns[-1].result.error if turns else None
        if error is None and not turns:
            error = UsageError("The conversation took no turn. Call the agent with chat.turn(lambda: ...).")
        elif error is None or isinstance(error, RunEnded):
            error = last_error if any(turn.is_faulted for turn in turns) else None
        elif error is not last_error and isinstance(error, AssertionError):
            # A check of the test's own has failed. The run is whole if no turn was left out because of that,
            # and pytest decides for itself what becomes of a failed test's recording.
            is_left_to_pytest = mode.writes_cassette and self._asked.frontend.defers_storing
            if turns and (is_left_to_pytest or len(turns) == len(_stored_outputs(session))):
                error = last_error if mode.faults else None
        return AgentResult(
            [turn.value for turn in turns], error, described=[turn.described for turn in turns]
        )

    def _explain(self, error: BaseException) -> None:
        faulted = next((turn for turn in self._turns if turn.is_faulted), None)
        if faulted and sweep_scenario(self._asked.purpose) and type(error) is AssertionError:
            error.add_note(_AFTER_A_FAULT.format(faulted.number))
        server = self._driver.server
        log = server.log() if server is not None and isinstance(error, Exception) else []
        if log and log[-1] not in str(error):
            error.add_note("\n".join(["The app's log ends with:", *log]))

    def _shown_to_sweep(self, finished: FinishedRun) -> FinishedRun:
        """Tell a sweep of its scenario. A run that recorded or updated stands for the `clean` scenario."""
        sweep, result, options = sweep_scenario(self._asked.purpose), finished.result, finished.spec.options
        if sweep is None:
            return finished
        if result.journal.judged is None and result.error is None:
            judged = judge(
                result.journal, options.checks, options.waive, options.max_tries, options.allow_rework
            )
            result = replace(result, journal=replace(result.journal, judged=judged))
        if sweep.on_result(result):  # Its findings are all accepted, so the test goes on.
            return replace(finished, result=replace(result, verdict="pass", error=None))
        return finished


def _adapted(request: RunRequest) -> RunRequest:
    """Return a request that one pass through the `with` block can satisfy, or refuse it."""
    options, faults = request.options, requested_faults(request)
    if outcome := options.outcome:
        options = options.replace(outcome=lambda outputs: _first_bad_status(outcome, outputs))
    for name in map(fault_name, faults):
        if name in RESTARTING_FAULTS:
            raise UsageError(
                f"`{name}` starts the agent again, and the harness cannot start a `with` block again. Put "
                "the turns in a function, and give that to replay.run."
            )
    if not injects_faults(request) or not needs_clean_run_first(request):
        return replace(request, options=options)
    if not faults:
        return replace(request, options=options.replace(faults=()), purpose=Ordinary())
    if not request.cassette.exists():
        raise NotRun(
            "A conversation is recorded without faults. Record it in a test that has none, and give both "
            'tests the same cassette: @pytest.mark.replay("NAME").'
        )
    return replace(request, options=options.replace(record="none"))


def _first_bad_status(outcome: Callable[[Any], Status], outputs: list[Any]) -> Status:
    statuses = (outcome(output) for output in outputs if not isinstance(output, _Failed))
    return next((status for status in statuses if status != "completed"), "completed")


def _stored_outputs(session: Session) -> list[Json]:
    cassette = session.spec.mode.cassette
    stored = cassette.outcome.output if cassette and cassette.outcome else None
    return stored if isinstance(stored, list) else []


def _is_interrupt(error: BaseException | None, session: Session) -> bool:
    """Return whether this comes from the user or the test runner, and not from the agent or a fault."""
    if error is None or isinstance(error, Exception | SystemExit | BaseExceptionGroup | RunEnded):
        return False
    return isinstance(error, KeyboardInterrupt) or not (session.cut_short or session.stopper.has_cancelled)


def _comparable(output: Any) -> Any:
    """Reduce an HTTP response to its status and body. Its port and headers change from run to run."""
    package = type(output).__module__.partition(".")[0]
    if package not in ("httpx", "httpx2", "requests") or type(output).__name__ != "Response":
        return output
    if not getattr(output, "is_closed", True):
        raise UsageError(
            "The turn returned a response that it has not read, so the app may still be working. Read the "
            "stream inside the turn, and return its lines."
        )
    with suppress(RuntimeError):  # A stream was closed without its body being kept.
        with suppress(ValueError):
            return {"status": output.status_code, "body": json.loads(output.text)}
        return {"status": output.status_code, "body": output.text}
    return {"status": output.status_code}
