"""LangChain's agent on LangGraph, with decorated functions."""

import shop
from langchain.agents import create_agent
from langchain.tools import tool

TOOLS = [tool(shop.get_order), tool(shop.refund)]


def ask(task):
    graph = create_agent("openai:gpt-4o-mini", TOOLS, system_prompt=shop.INSTRUCTIONS)
    return graph.invoke({"messages": [("user", task)]})["messages"][-1].text
