"""With no options, a newcomer's agent is recorded, replayed and swept, and refunds only once."""

import gc
import re
from contextlib import suppress
from pathlib import Path

import pytest

import harness
from tests.first_use import shop_agents
from tests.support.cli import Project
from tests.support.provider import say, tool_results

PLAIN_AGENTS = [
    "by_dict",
    "by_branches",
    "by_getattr",
    "by_prefixed_methods",
    "by_lambdas",
    "by_partials",
    "by_cached_function",
    "in_a_pool",
    "with_a_thread_in_the_tool",
    "with_a_ledger_that_is_already_open",
    "with_a_tool_that_swallows_errors",
]
FRAMEWORK_AGENTS = ["on_pydantic_ai", "on_openai_agents", "on_langgraph"]
EVAL = """
import pytest
import shop_agents

@pytest.mark.replay("shop")
def test_refund(replay):
    replay.run(shop_agents.by_dict).expect.called("refund", times=1)

@pytest.mark.replay("shop", reads=["get_order"])
@pytest.mark.sweep(faults=["timeout@refund", "lost_reply@refund"])
def test_faults(replay):
    replay.run(shop_agents.by_dict)
"""


def clerk(seen):
    calls = [("get_order", {"order_id": "A3"}), ("refund", {"order_id": "A3", "cents": 1250})]
    turn = len(tool_results(seen))
    return say(seen, "Refunded.") if turn == len(calls) else say(seen, calls=[calls[turn]])


@pytest.fixture
def model(serve):
    return serve(clerk)


@pytest.fixture
def ledger(tmp_path, model, monkeypatch):
    gc.collect()  # The tools of earlier tests have the same names.
    monkeypatch.setenv("MODEL_URL", model.url)
    monkeypatch.setenv("LEDGER", str(tmp_path / "ledger"))
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    return tmp_path / "ledger"


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PLAIN_AGENTS, *FRAMEWORK_AGENTS])
def test_only_the_recording_refunds(tape, model, ledger, name):
    agent = getattr(shop_agents, name)
    tape.record(agent)
    run = tape.replay(agent)
    assert ledger.read_text() == "A3 1250\n"
    run.expect.called("refund", times=1).called("get_order", times=1)
    with pytest.raises(harness.CheckFailed):
        run.expect.never_called("refund")

    with suppress(harness.Inconclusive):
        tape.replay(agent, faults=["lost_reply@refund"], then="retry", reads=["get_order"])
    assert (ledger.read_text(), len(model.seen)) == ("A3 1250\n", 3)


@pytest.mark.slow
def test_pytest_prints_the_tools_and_a_sweep_refunds_nothing(tmp_path, model):
    project, env = Project(tmp_path, model), {"LEDGER": str(tmp_path / "ledger")}
    project.write("shop_agents.py", Path(shop_agents.__file__).read_text())
    project.write("test_shop.py", EVAL)
    recorded = project.pytest("--harness-record=all", "-k", "test_refund", env=env).exits(0)
    assert recorded.out.count("Found 2 tools:") == 1
    assert 'reads=["get_order"]' in recorded.out

    swept = project.pytest(env=env)
    assert int(re.search(r"(\d+) scenarios: ", swept.out)[1]) >= 3, swept.out
    assert "Found 2 tools:" not in swept.out
    assert ((tmp_path / "ledger").read_text(), len(model.seen)) == ("A3 1250\n", 3)


def test_a_validator_with_the_same_parameters_does_not_pass_for_the_tool(tape, ledger):
    tape.record(shop_agents.with_a_validator)
    with pytest.raises(harness.CheckFailed, match="refund"):
        tape.replay(shop_agents.with_a_validator)
    assert ledger.read_text() == "A3\n"
