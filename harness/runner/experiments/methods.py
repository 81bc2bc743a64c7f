"""The methods of `Replay` that call a live model on purpose."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.core.errors import UsageError
from harness.engine.secrets.redaction import Redactor
from harness.runner.experiments.departures import edits_of
from harness.runner.experiments.figures import Trials
from harness.runner.host import Host
from harness.runner.options import Options
from harness.runner.run import Run
from harness.runner.trials import Check, TrialSet, apply, ceiling_of
from harness.store import cassettes

if TYPE_CHECKING:
    from harness.runner.forks import Fork

__tracebackhide__ = True

Agent = Callable[[], Any] | Sequence[str | os.PathLike[str]]


class Experiments(ABC):
    cassette: Path
    _host: Host
    _options: Options

    def fork(self, agent: Agent, *, at: int, to: str | os.PathLike[str], **options: Any) -> "Fork":
        """Replay the steps before `at`, go on live, and record it all as `to`.

        It takes the options of `run`, and `prompt`, `model`, `params`, `reply`, `calls`, `result` and
        `recorded_reads`.
        """
        from harness.runner.forks import forked, prepare

        rest, host = prepare(self.cassette, at, to, options, self._options, self._host, callable(agent))
        return forked(self._run(agent, rest, host), host)

    async def afork(self, agent: Agent, *, at: int, to: str | os.PathLike[str], **options: Any) -> "Fork":
        from harness.runner.forks import forked, prepare

        rest, host = prepare(self.cassette, at, to, options, self._options, self._host, callable(agent))
        return forked(await self._arun(agent, rest, host), host)

    def trials(self, agent: Agent, check: Check | None = None, *, n: int, **options: Any) -> Trials:
        """Run it `n` times with a live model and recorded tools, and raise if too few pass `check`.

        It takes the options of `run`, and `min_pass_rate`, `prompt`, `model` and `params`.
        """
        return self._tried(agent, check, n, options).gate()

    async def atrials(self, agent: Agent, check: Check | None = None, *, n: int, **options: Any) -> Trials:
        trials, rest, redact = self._trials(check, n, options)
        while trials.wants_more():
            with trials.judged(redact):
                apply(check, await self._arun(agent, rest, trials.hosted(self._host)))
        return trials.gate()

    def _tried(self, agent: Agent, check: Check | None, n: int, given: dict[str, Any]) -> TrialSet:
        trials, options, redact = self._trials(check, n, given)
        while trials.wants_more():
            with trials.judged(redact):
                apply(check, self._run(agent, options, trials.hosted(self._host)))
        return trials

    def _trials(
        self, check: Check | None, n: int, given: dict[str, Any]
    ) -> tuple[TrialSet, dict[str, Any], Callable[[str], str]]:
        rest = {"record": "none", **given}
        edits = edits_of(*(rest.pop(name, None) for name in ("prompt", "model", "params")))
        least = rest.pop("min_pass_rate", 1.0)
        options = self._options.with_(rest, "trials")
        if options.faults or self._host.scenario is not None or options.record != "none":
            raise UsageError("Trials take no faults and record nothing. Leave out `faults` and `record`.")
        if check is None and self.cassette.is_file() and cassettes.load_shared(self.cassette).outcome is None:
            raise UsageError(
                "The cassette stores no outcome, so a trial has nothing to be judged by. Give a check."
            )
        trials = TrialSet(n, ceiling_of(options.max_spend), least, edits)
        return trials, rest, Redactor(dict(os.environ), options.redact).text

    @abstractmethod
    def _run(self, agent: Agent, options: dict[str, Any], host: Host) -> Run: ...

    @abstractmethod
    async def _arun(self, agent: Agent, options: dict[str, Any], host: Host) -> Run: ...
