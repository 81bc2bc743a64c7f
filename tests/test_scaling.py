"""Counts calls where ci/scaling measures time, so it can tell a quadratic loop at small sizes."""

import cProfile
import pstats
from datetime import UTC, datetime
from pathlib import Path

import harness
from ci.benchmarks import scaling
from harness.engine.matching.bindings import Bindings, BindingSet
from harness.engine.matching.volatile import Slot
from harness.runner.options import Options
from harness.runner.sweep import plan_sweep

SMALL, FACTOR = 25, 4
PACKAGE = str(Path(harness.__file__).parent)


def calls(work):
    profile = cProfile.Profile()
    profile.runcall(work)
    counts = pstats.Stats(profile).stats.items()
    # The clock polls as often as the machine's load makes it.
    return {
        place: n for place, (_, n, *_) in counts if place[0].startswith(PACKAGE) and "clock" not in place[0]
    }


def test_no_function_is_called_more_often_than_the_work_grows(tmp_path, monkeypatch, serve):
    monkeypatch.setenv("MODEL_URL", serve(scaling.respond).url)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text(scaling.PRICES)
    options = Options().with_({"reads": [scaling.look_up], "effects": [scaling.store]}, "the test")

    def measured(size):
        counts = {job: calls(scaling.prepare(job, size)) for job in ("record", "replay", "replay faulted")}
        counts["plan"] = calls(lambda: plan_sweep(tmp_path / "cassettes/long.jsonl", options, functions=True))
        return {(job, *place): n for job, some in counts.items() for place, n in some.items()}

    small, large = measured(SMALL), measured(SMALL * FACTOR)
    # A request is compared with up to 32 earlier ones, a limit that these sizes do not reach.
    steep = {
        place: (small.get(place), n)
        for place, n in large.items()
        if n > max(2 * FACTOR * small.get(place, 0), SMALL * FACTOR) and "deltas" not in place[1]
    }
    assert len(large) > 500
    assert steep == {}


def test_volatile_values_that_have_not_changed_are_not_looked_at_for_each_reply():
    class Counted(str):
        looks = 0

        def __ne__(self, other):
            Counted.looks += 1
            return str(self) != other

    bindings = Bindings(datetime.now(UTC), 0, datetime.now(UTC), 0)
    bindings.commit(BindingSet({Slot("port", "80"): "81", Slot("uuid", Counted("a")): "a"}))
    Counted.looks = 0
    assert (bindings.changed_ports(), Counted.looks) == (["80"], 0)
