"""A tool-calling agent on smolagents, with decorated functions."""

import shop
from smolagents import OpenAIModel, ToolCallingAgent, tool


def ask(task):
    tools = [tool(shop.get_order), tool(shop.refund)]
    return ToolCallingAgent(tools=tools, model=OpenAIModel("gpt-4o-mini"), verbosity_level=0).run(task)
