"""A coding agent on mini-swe-agent, with the framework's own prompts, which describe the machine."""

import yaml
from minisweagent import package_dir
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

PROMPTS = yaml.safe_load(package_dir.joinpath("config/mini.yaml").read_text())["agent"]


def solve(task, folder):
    agent = DefaultAgent(
        LitellmModel(model_name="openai/gpt-4o-mini", cost_tracking="ignore_errors"),
        LocalEnvironment(cwd=str(folder)),
        system_template=PROMPTS["system_template"],
        instance_template=PROMPTS["instance_template"] + "\nThe code is in {{cwd}}.",
    )
    return agent.run(task)["submission"]
