"""An agent on Google's Agent Development Kit, with plain functions."""

from google.adk.agents import LlmAgent
from google.adk.runners import InMemoryRunner
from shop import INSTRUCTIONS, get_order, refund

desk = LlmAgent(name="desk", model="gemini-2.5-flash", instruction=INSTRUCTIONS, tools=[get_order, refund])


async def ask(task):
    events = await InMemoryRunner(agent=desk).run_debug(task, quiet=True)
    return events[-1].content.parts[0].text
