"""What every tap must do. Each feature is a column of the table in docs/clients.md."""

import json
from functools import cached_property

import pytest

import harness
from tests.conformance.remote import AT_ONCE, Remote
from tests.support.inspected import inspected

REORDERED = {"clean": "the test reverses the calls that overlap, and so their results"}


class Trial:
    """One tap's runs. The features share them, since each may cost a process."""

    def __init__(self, tap, folder, monkeypatch):
        self.tap = tap
        self.cassette = folder / "c.jsonl"
        self.remote = Remote(folder / "signal")
        self.prompts = [f"plain {number}" for number, _ in enumerate(tap.errors, 1)]
        self.steps = [*self.prompts, "plain", "stream this text", AT_ONCE, *["upload"] * tap.uploads]
        with tap.serving(self.remote, folder, monkeypatch) as self.address:
            self.recorded, self.results = self.run(self.steps, record="all")
        self.asked = list(self.remote.asked)

    def run(self, steps, **options):
        agent = self.tap.agent(self.address, {"steps": steps, "signal": str(self.remote.signal)})
        with inspected(self.cassette, **self.tap.options(self.address)) as replay:
            run = replay.run(agent, **options)
        return run, json.loads(run.output) if isinstance(run.output, str) else run.output

    @cached_property
    def replayed(self):
        """With the other side gone, and the calls that overlap sent in the opposite order."""
        return self.faulted if self.tap.starts_slowly else self.run(self._reordered(), waive=REORDERED)

    @cached_property
    def faulted(self):
        """Each of the first prompts meets one fault, and the agent goes on."""
        target = self.tap.target(self.address)
        faults = [f"{fault}@{target}#{number}" for number, fault in enumerate(self.tap.errors, 1)]
        return self.run(self._reordered(), faults=faults)

    def _reordered(self):
        return [step[::-1] if step is AT_ONCE else step for step in self.steps]

    def result(self, results, step):
        return results[self.steps.index(step)]


def record(trial):
    assert trial.results == [
        [prompt.upper() for prompt in step] if step is AT_ONCE else step.upper() for step in trial.steps
    ]
    assert sorted(trial.asked) == sorted([*AT_ONCE, *(step for step in trial.steps if step is not AT_ONCE)])
    assert trial.recorded.evidence == "live"


def replay(trial):
    run, results = trial.replayed
    assert trial.result(results, "plain") == "PLAIN"
    assert (run.evidence, run.billed, trial.remote.asked) == ("recorded", 0, trial.asked)
    assert len(run.exchanges) == len(trial.recorded.exchanges)
    if trial.tap.starts_slowly:
        return
    with pytest.raises(harness.Mismatch, match="changed"):  # Though the agent swallows every exception.
        trial.run(["plain changed"])


def streaming(trial):
    assert trial.remote.first_piece_arrived, "the tap held the stream back while recording"
    assert trial.result(trial.replayed[1], "stream this text") == "STREAM THIS TEXT"


def concurrency(trial):
    assert trial.remote.overlapped
    assert trial.result(trial.replayed[1], AT_ONCE) == [prompt.upper() for prompt in reversed(AT_ONCE)]


def uploads(trial):
    """Each client makes up a new boundary every time."""
    assert trial.result(trial.replayed[1], "upload") == "UPLOAD"


def faults(trial):
    names = [name() if callable(name) else name for name in trial.tap.errors.values()]
    errors = zip(names, trial.prompts, strict=True)
    expected = [{"error": name} if name else prompt.upper() for name, prompt in errors]
    assert trial.faulted[1][: len(expected) + 1] == [*expected, "PLAIN"]
    assert trial.remote.asked == trial.asked


FEATURES = [record, replay, streaming, concurrency, uploads, faults]


def features_of(tap):
    lacks = {uploads: not tap.uploads, faults: not tap.errors}
    return [feature for feature in FEATURES if not lacks.get(feature)]
