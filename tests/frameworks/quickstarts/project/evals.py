"""The evals that a user would write for any of these agents. settings.json says which agent to run."""

import functools
import importlib
import json
import os
from pathlib import Path

import pytest

from harness import CheckFailed

SETTINGS = json.loads(Path("settings.json").read_text())
AGENT = SETTINGS["command"] or functools.partial(
    importlib.import_module(SETTINGS["module"]).ask, SETTINGS["task"]
)


@pytest.fixture(autouse=True)
def _each_body_has_run_only_in_the_recording():
    yield
    assert Path(os.environ["TRACE"]).read_text().split() == ["get_order", "refund"]


@pytest.mark.replay("refund")
def test_refund(replay):
    run = replay.run(AGENT)
    assert "receipt-5512" in run.output
    run.expect.called(SETTINGS["effect"], times=SETTINGS["times"])
    with pytest.raises(CheckFailed):
        run.expect.never_called(SETTINGS["effect"])
    # Those checks also accept a call that the model only asked for.
    assert [step.target for step in run.exchanges].count(SETTINGS["effect"]) == SETTINGS["times"]


@pytest.mark.replay("refund", reads=SETTINGS["reads"])
@pytest.mark.sweep(**SETTINGS["sweep"])
def test_faults(replay):
    replay.run(AGENT)
