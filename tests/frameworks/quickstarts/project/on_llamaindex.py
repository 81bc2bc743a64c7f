"""An agent on LlamaIndex, with a plain function and a FunctionTool around a coroutine function."""

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.tools import FunctionTool
from llama_index.llms.openai import OpenAI
from shop import INSTRUCTIONS, get_order, trace


async def pay_back(order_id: str, cents: int) -> str:
    """Give the customer their money back."""
    trace("refund")
    return "Paid with receipt-5512."


async def ask(task):
    tools = [get_order, FunctionTool.from_defaults(async_fn=pay_back, name="refund")]
    agent = FunctionAgent(llm=OpenAI("gpt-4o-mini"), system_prompt=INSTRUCTIONS, tools=tools)
    return (await agent.run(user_msg=task)).response.content
