"""A test may return its framework's whole result, with all the ids and times in it."""

import pytest

from evals.frameworks.till import TASK, Till
from harness import CheckFailed
from tests.frameworks.agents import FRAMEWORKS, module

pytestmark = pytest.mark.slow


async def whole_result(framework, changed=False):
    agent = module(framework)
    if framework == "langgraph":
        result = await agent.build().ainvoke({"messages": [TASK]}, context=Till())
        result["messages"][-1].content += "!" * changed
    elif framework == "pydantic_ai":
        result = await agent.build().run(TASK, deps=Till())
        result.output += "!" * changed
    else:
        from agents import Runner
        from openai import AsyncOpenAI

        clerk = agent.build(AsyncOpenAI())
        result = await Runner.run(clerk, TASK, context=Till(), run_config=agent.NO_TRACING)
        result.final_output += "!" * changed
    return result


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_only_a_real_change_in_it_fails(bench, framework):
    bench.run(framework, None, "whole", lambda: whole_result(framework))
    with pytest.raises(CheckFailed, match="clean: The output differs"):
        bench.run(framework, None, "whole", lambda: whole_result(framework, changed=True))
