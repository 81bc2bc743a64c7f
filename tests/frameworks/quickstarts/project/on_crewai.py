"""A crew of one, with a decorated function and a subclass of BaseTool."""

from crewai import Agent, Crew, Task
from crewai.tools import BaseTool, tool
from shop import INSTRUCTIONS, trace


@tool("get_order")
def look_up(order_id: str) -> str:
    """Return an order's article, condition and price."""
    trace("get_order")
    return "teapot-9, cracked, 1250 cents"


class PayBack(BaseTool):
    name: str = "refund"
    description: str = "Give the customer their money back."

    def _run(self, order_id: str, cents: int) -> str:
        trace("refund")
        return "Paid with receipt-5512."


def ask(task):
    agent = Agent(
        role="Help desk",
        goal="Settle complaints",
        backstory=INSTRUCTIONS,
        tools=[look_up, PayBack()],
        llm="gpt-4o-mini",
    )
    work = Task(description=task, expected_output="A reply to the customer.", agent=agent)
    return Crew(agents=[agent], tasks=[work]).kickoff().raw
