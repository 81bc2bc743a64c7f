"""A refund agent on the OpenAI Agents SDK: `ask` uses the SDK's defaults, and `ask_carefully` is fixed."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from agents import Agent, Model, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
from agents.tool_context import ToolContext
from openai import AsyncOpenAI

from evals.frameworks.till import TASK, CarefulTill, Till, Unfinished
from evals.refund import shop

NO_TRACING = RunConfig(tracing_disabled=True)


@function_tool
def get_order(order_id: str) -> dict[str, Any]:
    """The order's item, condition and price."""
    return shop.get_order(order_id)


@function_tool
def refund(context: ToolContext[Till], order_id: str, cents: int) -> dict[str, Any]:
    """Pay money back."""
    return context.context.refund(order_id, cents)


def model(client: AsyncOpenAI) -> Model:
    return OpenAIChatCompletionsModel("gpt-4o-mini", client)


def build(client: AsyncOpenAI) -> Agent[Till]:
    return Agent("Clerk", model=model(client), tools=[get_order, refund])


async def converse(client: AsyncOpenAI, till: Till, task: str, stream: bool) -> str:
    async with client:
        if not stream:
            return (await Runner.run(build(client), task, context=till, run_config=NO_TRACING)).final_output
        result = Runner.run_streamed(build(client), task, context=till, run_config=NO_TRACING)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def ask(task: str = TASK, *, stream: bool = False) -> str:
    return await converse(AsyncOpenAI(), Till(), task, stream)


async def ask_carefully(task: str = TASK, *, stream: bool = False) -> str:
    client, till = AsyncOpenAI(), CarefulTill()
    insist_on_whole_replies(client)
    try:
        return await converse(client, till, task, stream)
    finally:
        await asyncio.to_thread(till.close)


def insist_on_whole_replies(client: AsyncOpenAI) -> None:
    """Patch the client to check each reply's finish reason, which the Agents SDK does not expose."""
    create = client.chat.completions.create

    def check(reasons: list[str | None]) -> None:
        if not {"stop", "tool_calls"} & set(reasons):
            raise Unfinished("The model did not finish its reply.")

    async def checked_stream(chunks: Any) -> AsyncIterator[Any]:
        reasons = []
        async with chunks:
            async for chunk in chunks:
                reasons += [choice.finish_reason for choice in chunk.choices]
                yield chunk
        check(reasons)

    async def checked(**request: Any) -> Any:
        reply = await create(**request)
        if request.get("stream"):
            return checked_stream(reply)
        check([choice.finish_reason for choice in reply.choices])
        return reply

    client.chat.completions.create = checked
