"""An agent on Agno, with plain functions."""

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from shop import INSTRUCTIONS, get_order, refund


def ask(task):
    model = OpenAIChat(id="gpt-4o-mini")
    agent = Agent(model=model, instructions=INSTRUCTIONS, tools=[get_order, refund], telemetry=False)
    return agent.run(task).content
