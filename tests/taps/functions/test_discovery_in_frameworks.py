"""The search finds the function inside real tool objects, and tells outputs and handoffs from tools."""

import gc

import pydantic
import pytest

from harness.core.tool_search import WantedTool
from harness.taps.functions.search import Search

pytestmark = pytest.mark.slow


class Verdict(pydantic.BaseModel):
    ruling: str


def find(name, *parameters):
    gc.collect()
    [match] = Search([WantedTool(name, parameters, parameters)]).find({})
    return match


def functions(match):
    return {body.function for body in match.bodies}


def test_openai_agents():
    from agents import Agent, FunctionTool, function_tool, handoff

    def explain(context, error):
        return "It failed."

    def ship(parcel: str) -> str: ...

    async def invoke(context, arguments): ...

    schema = {"type": "object", "properties": {}}
    tools = [
        function_tool(ship, name_override="send_parcel", failure_error_function=explain),
        FunctionTool("track_parcel", "Tracks.", schema, invoke),
        handoff(Agent("Courier")),
    ]
    assert functions(find(tools[0].name, "parcel")) == {ship}
    assert functions(find(tools[1].name, "parcel")) == {invoke}
    match = find(tools[2].tool_name)
    assert match.is_description and not match.bodies


def test_pydantic_ai():
    from pydantic_ai import Agent, Tool

    def ship(parcel: str) -> str: ...

    agent = Agent("test", tools=[Tool(ship, name="post_parcel")], output_type=Verdict)
    assert functions(find("post_parcel", "parcel")) == {ship}
    match = find("final_result", "ruling")
    assert agent and match.is_description and not match.bodies


def test_langchain():
    from langchain_core.tools import BaseTool, StructuredTool

    def ship(parcel: str) -> str: ...

    async def ship_async(parcel: str) -> str: ...

    class Weigh(BaseTool):
        name: str = "weigh_parcel"
        description: str = "Weighs."

        def _run(self, parcel: str) -> str: ...

    tools = [StructuredTool.from_function(ship, ship_async, "mail_parcel", "Mails."), Weigh()]
    assert functions(find(tools[0].name, "parcel")) == {ship, ship_async}
    assert functions(find(tools[1].name, "parcel")) == {Weigh._run}
    assert find("Verdict", "ruling").is_description
