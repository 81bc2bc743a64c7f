"""The example agents by name, with the tools that each declares."""

import functools
import importlib

from evals.refund import shop
from harness import Effect

FRAMEWORKS = ("pydantic_ai", "openai_agents", "langgraph")


def module(framework):
    return importlib.import_module(f"evals.frameworks.on_{framework}")


def tools(framework, fixed=False):
    """The fixed agent's key is added inside its tool, so its effect is the shop's own function."""
    agent = module(framework)
    refund = Effect(shop.refund, key="idempotency_key") if fixed else agent.refund
    return {"reads": [agent.get_order], "effects": [refund]}


def use_responses(framework, monkeypatch):
    agent = module(framework)
    if framework == "pydantic_ai":
        monkeypatch.setattr(agent, "MODEL", "openai-responses:gpt-4o-mini")
    elif framework == "openai_agents":
        from agents import OpenAIResponsesModel

        monkeypatch.setattr(agent, "model", lambda client: OpenAIResponsesModel("gpt-4o-mini", client))
    else:
        monkeypatch.setattr(agent, "ChatOpenAI", functools.partial(agent.ChatOpenAI, use_responses_api=True))
