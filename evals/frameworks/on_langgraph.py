"""A refund agent on LangGraph: `ask` uses the framework's defaults, and `ask_carefully` is fixed."""

import asyncio
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware, after_model
from langchain.tools import ToolRuntime, tool
from langchain_openai import ChatOpenAI

from evals.frameworks.till import TASK, CarefulTill, Till, Unfinished
from evals.refund import shop


@tool
def get_order(order_id: str) -> dict[str, Any]:
    """The order's item, condition and price."""
    return shop.get_order(order_id)


@tool
def refund(order_id: str, cents: int, runtime: ToolRuntime[Any]) -> dict[str, Any]:
    """Pay money back."""
    return runtime.context.refund(order_id, cents)


@after_model
def is_whole(state: Any, runtime: Any) -> None:
    """Reject an incomplete reply.

    By default, LangChain completes truncated arguments and runs the tool, and it ends the run if it cannot
    parse them.
    """
    reply = state["messages"][-1]
    reason = reply.response_metadata.get("finish_reason")
    if (
        reason not in ("stop", "tool_calls")
        or reply.invalid_tool_calls
        or not (reply.text or reply.tool_calls)
    ):
        raise Unfinished(f"The reply is cut short, empty or unreadable. Its finish reason is {reason!r}.")


def build(*middleware: Any, stream: bool = False, checkpointer: Any = None, **settings: Any) -> Any:
    model = ChatOpenAI(model="gpt-4o-mini", streaming=stream, **settings)
    return create_agent(model, [get_order, refund], middleware=middleware, checkpointer=checkpointer)


async def ask(task: str = TASK, *middleware: Any, stream: bool = False) -> str:
    state = await build(*middleware, stream=stream).ainvoke({"messages": [task]}, context=Till())
    return state["messages"][-1].text


async def ask_carefully(task: str = TASK, *middleware: Any, stream: bool = False) -> str:
    limit, till = ModelCallLimitMiddleware(run_limit=10, exit_behavior="error"), CarefulTill()
    graph = build(is_whole, limit, *middleware, stream=stream, timeout=120)
    try:
        state = await graph.ainvoke({"messages": [task]}, context=till)
        return state["messages"][-1].text
    finally:
        await asyncio.to_thread(till.close)
