"""A framework's tool object is declared as it is, whatever its shape."""

from typing import Annotated

import pytest

from harness import UsageError
from tests.frameworks import shapes
from tests.frameworks.agents import FRAMEWORKS, module
from tests.frameworks.provider import ANSWER, scripted
from tests.support.verdicts import verdict

CASES = [(framework, shape) for framework in FRAMEWORKS for shape in ("async", "rich", "by_hand")]


@pytest.mark.parametrize(("framework", "shape"), [*CASES, ("langgraph", "injected")])
def test_it_is_replayed_and_faulted_without_running(tape, monkeypatch, framework, shape):
    agent, refund = module(framework), getattr(shapes, f"on_{framework}")()[shape]
    monkeypatch.setattr(agent, "refund", refund)
    monkeypatch.setattr(shapes, "PAID", [])
    tools = {"reads": [agent.get_order], "effects": [refund]}
    with scripted():
        tape.record(agent.ask, **tools)
        run = tape.replay(agent.ask, **tools)
        assert run.output == ANSWER
        run.expect.called(refund, times=1)
        if shape != "by_hand":  # These check no types.
            # The model asks again under a new id, so whatever the tool takes from its context has changed.
            again = tape.replay(agent.ask, **tools, faults="bad_arguments:type@model#2", then="retry")
            assert (verdict(again), again.output) == (("pass", {}), ANSWER)
        failed = tape.replay(agent.ask, **tools, faults="tool_error@refund+", then="retry")
        assert verdict(failed) == ("pass", {})
        assert not any(effect.applied for effect in failed.effects)
    assert shapes.PAID == [1250]


def test_one_field_of_a_graphs_state_is_matched(tape):
    from langchain.tools import InjectedState

    def greet(name: Annotated[str, InjectedState("name")], chat: Annotated[list, InjectedState("messages")]):
        return name

    tape.record(lambda: greet("Ada", ["id 1"]), reads=greet)
    assert tape.replay(lambda: greet("Ada", ["id 2"]), reads=greet).output == "Ada"
    assert "$.name" in tape.miss(lambda: greet("Bo", ["id 1"]), reads=greet)


def test_a_sub_agent_is_to_be_left_undeclared(tape):
    from agents import Agent

    with pytest.raises(UsageError, match="'helper' has no function of yours behind it"):
        tape.record(lambda: None, reads=Agent("Helper").as_tool("helper", "Helps."))
