"""An agent on pydantic-ai, with a tool that takes the run's context and one that does not."""

from pydantic_ai import Agent, RunContext
from shop import INSTRUCTIONS, get_order, trace


async def ask(task):
    agent = Agent("openai:gpt-4o-mini", instructions=INSTRUCTIONS, tools=[get_order])

    @agent.tool
    async def refund(context: RunContext, order_id: str, cents: int) -> str:
        """Give the customer their money back."""
        trace("refund")
        return "Paid with receipt-5512."

    return (await agent.run(task)).output
