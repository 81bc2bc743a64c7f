"""An agent on Strands, with decorated functions."""

import shop
from strands import Agent, tool
from strands.models.openai import OpenAIModel

TOOLS = [tool(shop.get_order), tool(shop.refund)]


def ask(task):
    model = OpenAIModel(model_id="gpt-4o-mini")
    return str(Agent(model=model, system_prompt=shop.INSTRUCTIONS, tools=TOOLS, callback_handler=None)(task))
