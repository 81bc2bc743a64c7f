"""Agents as a newcomer writes them. Each refund appends a line to the file that LEDGER names."""

import asyncio
import functools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

QUESTION = "Refund order A3 if it is damaged."
PARAMETERS = {
    "get_order": {"order_id": {"type": "string"}},
    "refund": {"order_id": {"type": "string"}, "cents": {"type": "integer"}},
}
SCHEMAS = {
    name: {"type": "object", "properties": fields, "required": list(fields)}
    for name, fields in PARAMETERS.items()
}


def look_up(order_id):
    return f"{order_id} is damaged, and cost 1250 cents"


def pay_back(order_id, cents):
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(f"{order_id} {cents}\n")
    return "refunded"


def settings():
    return {"base_url": os.environ["MODEL_URL"] + "/v1", "api_key": "dummy", "max_retries": 0, "timeout": 600}


def openai_loop(dispatch):
    import openai

    tools = [
        {"type": "function", "function": {"name": name, "parameters": SCHEMAS[name]}} for name in SCHEMAS
    ]
    messages = [{"role": "user", "content": QUESTION}]
    with openai.OpenAI(**settings()) as client:
        for _ in range(6):
            reply = client.chat.completions.create(model="scripted", messages=messages, tools=tools)
            message = reply.choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message.model_dump(exclude_none=True))
            for call in message.tool_calls:
                result = dispatch(call.function.name, json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    raise RuntimeError("The agent took too many turns.")


def anthropic_loop(dispatch):
    import anthropic

    tools = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
    messages = [{"role": "user", "content": QUESTION}]
    with anthropic.Anthropic(**settings()) as client:
        for _ in range(6):
            reply = client.messages.create(model="scripted", max_tokens=99, messages=messages, tools=tools)
            calls = [block for block in reply.content if block.type == "tool_use"]
            if not calls:
                return reply.content[0].text
            results = [
                {
                    "type": "tool_result",
                    "tool_use_id": call.id,
                    "content": str(dispatch(call.name, call.input)),
                }
                for call in calls
            ]
            messages += [
                {"role": "assistant", "content": reply.content},
                {"role": "user", "content": results},
            ]
    raise RuntimeError("The agent took too many turns.")


def by_dict():
    functions = {"get_order": look_up, "refund": pay_back}
    return openai_loop(lambda name, arguments: functions[name](**arguments))


def by_branches():
    def dispatch(name, arguments):
        if name == "get_order":
            return look_up(arguments["order_id"])
        elif name == "refund":
            return pay_back(arguments["order_id"], arguments["cents"])
        return "There is no such tool."

    return anthropic_loop(dispatch)


def by_getattr():
    class Shop:
        def get_order(self, order_id):
            return look_up(order_id)

        @staticmethod
        def refund(order_id, cents):
            return pay_back(order_id, cents)

    shop = Shop()
    return anthropic_loop(lambda name, arguments: getattr(shop, name)(**arguments))


def by_prefixed_methods():
    class Shop:
        def tool_get_order(self, order_id):
            return look_up(order_id)

        def tool_refund(self, order_id, cents):
            return pay_back(order_id, cents)

    return openai_loop(lambda name, arguments: getattr(Shop(), f"tool_{name}")(**arguments))


def by_lambdas():
    handlers = {
        "get_order": lambda given: look_up(given["order_id"]),
        "refund": lambda given: pay_back(given["order_id"], given["cents"]),
    }
    return openai_loop(lambda name, arguments: handlers[name](arguments))


def by_partials():
    def call(function, **arguments):
        return function(**arguments)

    handlers = {"get_order": functools.partial(call, look_up), "refund": functools.partial(call, pay_back)}
    return anthropic_loop(lambda name, arguments: handlers[name](**arguments))


def by_cached_function():
    handlers = {"get_order": functools.cache(look_up), "refund": functools.cache(pay_back)}
    return openai_loop(lambda name, arguments: handlers[name](**arguments))


def in_a_pool():
    functions = {"get_order": look_up, "refund": pay_back}
    with ThreadPoolExecutor() as pool:
        return openai_loop(lambda name, arguments: pool.submit(functions[name], **arguments).result())


def with_a_thread_in_the_tool():
    async def refund(order_id, cents):
        return await asyncio.to_thread(pay_back, order_id, cents)

    def dispatch(name, arguments):
        return asyncio.run(refund(**arguments)) if name == "refund" else look_up(**arguments)

    return openai_loop(dispatch)


def with_a_ledger_that_is_already_open():
    with open(os.environ["LEDGER"], "a") as ledger:

        def refund(order_id, cents):
            print(order_id, cents, file=ledger)
            return "refunded"

        functions = {"get_order": look_up, "refund": refund}
        return openai_loop(lambda name, arguments: functions[name](**arguments))


def with_a_tool_that_swallows_errors():
    def refund(order_id, cents):
        with suppress(Exception):
            pay_back(order_id, cents)
        return "refunded"

    functions = {"get_order": look_up, "refund": refund}
    return openai_loop(lambda name, arguments: functions[name](**arguments))


def with_a_validator():
    def is_allowed(order_id, cents):
        return cents > 0

    def dispatch(name, arguments):
        if name == "get_order":
            return look_up(**arguments)
        if not is_allowed(**arguments):
            return "That is not allowed."
        with open(os.environ["LEDGER"], "a") as ledger:
            ledger.write(arguments["order_id"] + "\n")
        return "refunded"

    return openai_loop(dispatch)


def on_pydantic_ai():
    from openai import AsyncOpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(
        OpenAIChatModel("scripted", provider=OpenAIProvider(openai_client=AsyncOpenAI(**settings())))
    )

    @agent.tool_plain(name="get_order")
    def find(order_id: str) -> str:
        return look_up(order_id)

    @agent.tool_plain(name="refund")
    def give_back(order_id: str, cents: int) -> str:
        return pay_back(order_id, cents)

    return asyncio.run(agent.run(QUESTION)).output


def on_openai_agents():
    from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
    from openai import AsyncOpenAI

    @function_tool(name_override="get_order")
    def find(order_id: str) -> str:
        return look_up(order_id)

    @function_tool(name_override="refund")
    async def give_back(order_id: str, cents: int) -> str:
        return pay_back(order_id, cents)

    model = OpenAIChatCompletionsModel("scripted", AsyncOpenAI(**settings()))
    agent = Agent(name="clerk", model=model, tools=[find, give_back])
    return asyncio.run(Runner.run(agent, QUESTION, run_config=RunConfig(tracing_disabled=True))).final_output


def on_langgraph():
    from langchain.agents import create_agent
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    @tool("get_order")
    def find(order_id: str) -> str:
        """Look an order up."""
        return look_up(order_id)

    @tool("refund")
    def give_back(order_id: str, cents: int) -> str:
        """Refund an order."""
        return pay_back(order_id, cents)

    agent = create_agent(ChatOpenAI(model="scripted", **settings()), [find, give_back])
    return agent.invoke({"messages": [("user", QUESTION)]})["messages"][-1].content
