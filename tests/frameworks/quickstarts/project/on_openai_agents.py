"""An agent on the OpenAI Agents SDK, with decorated functions."""

import shop
from agents import Agent, RunConfig, Runner, function_tool

TOOLS = [function_tool(shop.get_order), function_tool(shop.refund)]
desk = Agent(name="Help desk", model="gpt-4o-mini", instructions=shop.INSTRUCTIONS, tools=TOOLS)


async def ask(task):
    config = RunConfig(tracing_disabled=True)
    return (await Runner.run(desk, task, run_config=config)).final_output
