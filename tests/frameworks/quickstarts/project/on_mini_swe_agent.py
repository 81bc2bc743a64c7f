"""mini-swe-agent, whose only tool runs the model's commands in a shell."""

from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel
from shop import INSTRUCTIONS


def ask(task):
    model = LitellmModel(model_name="openai/gpt-4o-mini", cost_tracking="ignore_errors")
    agent = DefaultAgent(
        model, LocalEnvironment(), system_template=INSTRUCTIONS, instance_template="{{task}}"
    )
    return agent.run(task)["submission"]
