"""What a restart costs, as the report shows it."""

import os
from functools import partial
from pathlib import Path

import pytest

from harness import CheckFailed
from harness.report.spend import summarise, table
from tests.crashes import refund_agent
from tests.support.cli import shout

PRICES = {"scripted": {"input": 10, "output": 50}}


def read_documents(checkpoints):
    file = Path(os.environ["HARNESS_SCRATCH"], "done")
    done = file.read_text().split() if checkpoints and file.exists() else []
    with file.open("a") as saved:
        for number in range(len(done), 500):
            done.append(refund_agent.ask([{"role": "user", "content": f"document{number + 1}"}])["content"])
            print(done[-1], file=saved, flush=True)
    return done


@pytest.mark.slow
def test_document_400_of_500_fails(tape, serve, monkeypatch):
    monkeypatch.setenv("MODEL_BASE_URL", serve(shout).url)
    durable, forgetful = partial(read_documents, True), partial(read_documents, False)
    tape.record(durable, prices=PRICES)
    saved, lost = (
        tape.replay(agent, faults=["crash@model#400"], resume=agent) for agent in (durable, forgetful)
    )
    lines = table({"with": [summarise(saved._journal)], "without": [summarise(lost._journal)]})
    assert "would-be spend    of it rework" in lines[0]
    assert lines[2].split()[:6] == ["with", "501", "0", "60,120", "$1.002", "$0.002"]
    assert lines[3].split()[:6] == ["without", "900", "0", "108,000", "$1.80", "$0.80"]
    saved.expect.recovers().no_rework()
    with pytest.raises(CheckFailed, match=r"398 model calls .* \$0\.796"):
        lost.expect.recovers().no_rework()
