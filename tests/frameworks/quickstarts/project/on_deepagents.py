"""An agent on deepagents, with plain functions beside the framework's own tools."""

from deepagents import create_deep_agent
from shop import INSTRUCTIONS, get_order, refund


def ask(task):
    graph = create_deep_agent("anthropic:claude-sonnet-4-5", [get_order, refund], system_prompt=INSTRUCTIONS)
    return graph.invoke({"messages": [("user", task)]})["messages"][-1].text
