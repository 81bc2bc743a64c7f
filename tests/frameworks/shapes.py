"""The refund tool in each shape that the frameworks offer. Each function returns them by name."""

from typing import Annotated, Any

PAID = []


def pay(order_id, cents):
    PAID.append(cents)
    return f"Refunded {cents} for {order_id}"


def on_pydantic_ai():
    from pydantic_ai import RunContext, Tool, ToolReturn

    async def awaited(context: RunContext[Any], order_id: str, cents: int) -> str:
        return pay(order_id, cents)

    def rich(order_id: str, cents: int) -> ToolReturn:
        return ToolReturn(pay(order_id, cents), metadata={"cents": cents})

    def from_schema(**arguments: Any) -> str:
        return pay(**arguments)

    return {
        "async": Tool(awaited, name="refund"),
        "rich": Tool(rich, name="refund"),
        "by_hand": Tool.from_schema(from_schema, "refund", "", {"type": "object"}),
    }


def on_openai_agents():
    import json

    from agents import FunctionTool, RunContextWrapper, ToolOutputText, function_tool

    async def awaited(context: RunContextWrapper[Any], order_id: str, cents: int) -> str:
        return pay(order_id, cents)

    def rich(order_id: str, cents: int) -> ToolOutputText:
        return ToolOutputText(text=pay(order_id, cents))

    async def by_hand(context, arguments):
        return pay(**json.loads(arguments))

    return {
        "async": function_tool(awaited, name_override="refund"),
        "rich": function_tool(rich, name_override="refund"),
        "by_hand": FunctionTool("refund", "", {"type": "object"}, by_hand, strict_json_schema=False),
    }


def on_langgraph():
    from langchain.messages import ToolMessage
    from langchain.tools import BaseTool, InjectedState, InjectedToolCallId, ToolRuntime, tool
    from langchain_core.runnables import RunnableConfig
    from langgraph.types import Command

    async def awaited(order_id: str, cents: int, config: RunnableConfig) -> str:
        return pay(order_id, cents)

    def rich(order_id: str, cents: int, runtime: ToolRuntime[Any]) -> Command:
        message = ToolMessage(pay(order_id, cents), tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [message]})

    def injected(
        order_id: str,
        cents: int,
        state: Annotated[dict, InjectedState],
        call_id: Annotated[str, InjectedToolCallId],
    ) -> ToolMessage:
        return ToolMessage(pay(order_id, cents), tool_call_id=call_id)

    class ByHand(BaseTool):
        name: str = "refund"
        description: str = "Pay money back."

        def _run(self, order_id: str, cents: int, run_manager: Any = None) -> str:
            return pay(order_id, cents)

    made = tool("refund", description="Pay money back.")
    return {"async": made(awaited), "rich": made(rich), "injected": made(injected), "by_hand": ByHand()}
