"""Other ways to run and stop the example agents. Each returns the options of a run, with the agent."""

import asyncio
import os
import threading
from contextlib import suppress

from evals.frameworks.till import TASK, CarefulTill, Till
from tests.frameworks.agents import module


def leaving_the_events(then=None):
    """An Agents SDK run whose stop leaves `stream_events()`, or else cancels the run in the way named."""
    from agents import Runner
    from openai import AsyncOpenAI

    sdk, runs, leaving = module("openai_agents"), [], threading.Event()

    async def agent():
        agent = sdk.build(AsyncOpenAI())
        runs.append(result := Runner.run_streamed(agent, TASK, context=Till(), run_config=sdk.NO_TRACING))
        async for _ in result.stream_events():
            if leaving.is_set():
                break
        return result.final_output

    return {"agent": agent, "stop": (lambda: runs[-1].cancel(then)) if then else leaving.set}


def invoking_in_a_thread(drains):
    """A task around LangGraph's synchronous `invoke`. Its stop is a cancel."""
    from langgraph.errors import GraphDrained
    from langgraph.runtime import RunControl

    async def agent():
        graph, control = module("langgraph").build(), RunControl()
        work = asyncio.create_task(
            asyncio.to_thread(graph.invoke, {"messages": [TASK]}, context=Till(), control=control)
        )
        try:
            return (await (asyncio.shield(work) if drains else work))["messages"][-1].text
        finally:
            if drains:
                control.request_drain()
                with suppress(GraphDrained):
                    await work

    return {"agent": agent}


def with_checkpoints(fixed, durability):
    """LangGraph on its SQLite checkpointer. Called again, it goes on from the last checkpoint."""
    from langgraph.checkpoint.sqlite import SqliteSaver

    config = {"configurable": {"thread_id": "A3"}}
    with SqliteSaver.from_conn_string(os.path.join(os.environ["HARNESS_SCRATCH"], "graph.db")) as saver:
        graph = module("langgraph").build(checkpointer=saver)
        start = None if saver.get_tuple(config) else {"messages": [TASK]}
        till = CarefulTill() if fixed else Till()
        return graph.invoke(start, config, context=till, durability=durability)["messages"][-1].text
