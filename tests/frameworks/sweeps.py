"""Every framework's whole sweep. It is slow and meant to fail, so it runs only when this file is named.

The first command records every agent, and the second sweeps one:

    ci/test -n 0 tests/frameworks/sweeps.py --harness-record=all -k clean
    ci/test -n 0 tests/frameworks/sweeps.py --tb=no -k langgraph-default-plain
"""

import itertools
from pathlib import Path

import pytest

from evals.frameworks.till import TASK
from tests.frameworks.agents import FRAMEWORKS, module, tools, use_responses
from tests.frameworks.provider import TOGETHER, scripted

FOLDER = Path(__file__).parents[2] / ".harness" / "frameworks"
FORMS = ("plain", "streamed", "streamed_custom", "parallel", "responses", "responses_streamed")


def cases():
    for framework, agent, form in itertools.product(FRAMEWORKS, ("default", "fixed"), FORMS):
        if agent == "default" or "responses" not in form:  # The fixes read Chat Completions' finish reasons.
            name = f"{framework}-{agent}-{form}"
            marker = pytest.mark.replay(FOLDER / f"{name}.jsonl", **tools(framework, agent == "fixed"))
            yield pytest.param(framework, agent, form, id=name, marks=marker)


@pytest.mark.sweep
@pytest.mark.parametrize(("framework", "agent", "form"), list(cases()))
def test_sweep(replay, monkeypatch, framework, agent, form):
    ask = module(framework).ask_carefully if agent == "fixed" else module(framework).ask
    if "responses" in form:
        use_responses(framework, monkeypatch)
    with scripted("custom" if "custom" in form else "own"):
        replay.run(lambda: ask(TOGETHER if form == "parallel" else TASK, stream="streamed" in form))
