"""A code-writing agent on smolagents. Its requests offer no tools, and its replies ask for none."""

from shop import trace
from smolagents import CodeAgent, OpenAIModel, Tool, tool


@tool
def get_order(order_id: str) -> str:
    """Return an order's article, condition and price.

    Args:
        order_id: Which order.
    """
    trace("get_order")
    return "teapot-9, cracked, 1250 cents"


class PayBack(Tool):
    name = "refund"
    description = "Give the customer their money back."
    inputs = {  # noqa: RUF012
        "order_id": {"type": "string", "description": "Which order."},
        "cents": {"type": "integer", "description": "How much."},
    }
    output_type = "string"

    def forward(self, order_id, cents):
        trace("refund")
        return "Paid with receipt-5512."


def ask(task):
    return CodeAgent(tools=[get_order, PayBack()], model=OpenAIModel("gpt-4o-mini"), verbosity_level=0).run(
        task
    )
