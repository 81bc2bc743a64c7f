"""A refund agent on pydantic-ai: `ask` uses the framework's defaults, and `ask_carefully` is fixed."""

import asyncio
from collections.abc import AsyncIterable
from typing import Any

from pydantic_ai import Agent, RunContext, Tool

from evals.frameworks.till import TASK, CarefulTill, Till, Unfinished
from evals.refund import shop

MODEL = "openai-chat:gpt-4o-mini"


@Tool
def get_order(order_id: str) -> dict[str, Any]:
    """The order's item, condition and price."""
    return shop.get_order(order_id)


@Tool
def refund(context: RunContext[Till], order_id: str, cents: int) -> dict[str, Any]:
    """Pay money back."""
    return context.deps.refund(order_id, cents)


def build() -> Agent[Till, str]:
    return Agent(MODEL, deps_type=Till, tools=[get_order, refund])


async def show(context: RunContext[Till], events: AsyncIterable[Any]) -> None:
    """Discard the events. Passing any handler makes the framework stream every reply."""
    async for _ in events:
        pass


async def ask(task: str = TASK, *, stream: bool = False) -> str:
    result = await build().run(task, deps=Till(), event_stream_handler=show if stream else None)
    return result.output


async def ask_carefully(task: str = TASK, *, stream: bool = False) -> str:
    agent, till = build(), CarefulTill()

    @agent.output_validator
    def is_whole(context: RunContext[Till], output: str) -> str:
        reply = context.messages[-1]
        # Use the provider's own value, because `reply.finish_reason` may be the framework's guess.
        reason = (reply.provider_details or {}).get("finish_reason")
        if reason not in ("stop", "completed"):
            raise Unfinished(f"The reply's finish reason is {reason!r}.")
        return output

    try:
        result = await agent.run(task, deps=till, event_stream_handler=show if stream else None)
        return result.output
    finally:
        await asyncio.to_thread(till.close)
