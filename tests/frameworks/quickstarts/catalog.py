"""The frameworks that `ci/frameworks` runs, and the support table of docs/frameworks.md.

To write the table again: python -m tests.frameworks.quickstarts.catalog
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.frameworks.quickstarts import model

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
NODE = ROOT / "tests" / "conformance" / "node"
PAGE = ROOT / "docs" / "frameworks.md"
_TABLE = re.compile(r"^\| Framework \| Version .*?\n(?!\|)", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Framework:
    name: str
    """The test's id. A Python agent is in project/on_NAME.py."""
    title: str
    package: str
    environment: str
    """A name in environments/, or `main` or `node` for the packages that the other tests use."""
    tools: str
    """How the agent's tools are found."""
    script: Callable = model.tool_calls
    command: tuple[str, ...] = ()
    """What starts the agent, before the task. Without it, the agent runs in the test's process."""
    reads: tuple[str, ...] = ("get_order",)
    effect: str = "refund"
    times: int = 1
    """How often the agent calls `effect`."""

    @property
    def version(self):
        """The version of the package that is pinned for this environment."""
        if self.environment == "node":
            return json.loads((NODE / "package.json").read_text())["dependencies"][self.package]
        pins = HERE / "environments" / f"{self.environment}.txt"
        if self.environment == "main":
            pins = ROOT / "constraints.txt"
        return re.search(rf"^{re.escape(self.package)}==(\S+)", pins.read_text(), re.MULTILINE)[1]


# The slowest come first, so that parallel workers finish together.
FRAMEWORKS = [
    Framework("crewai", "CrewAI", "crewai", "crewai", "By name: `@tool`, a `BaseTool` subclass"),
    Framework(
        "mini_swe_agent",
        "mini-swe-agent",
        "mini-swe-agent",
        "common",
        "`bash` is the environment's `execute`",
        script=model.shell_commands,
        reads=(),
        effect="bash",
        times=3,
    ),
    Framework(
        "llm",
        "`llm --functions`",
        "llm",
        "common",
        "By name, in the child: functions",
        command=("llm", "--model", "gpt-4o-mini", "--functions", "shop.py"),
    ),
    Framework("dspy", "DSPy", "dspy", "common", "By name: functions", script=model.dspy_calls),
    Framework("deepagents", "deepagents", "deepagents", "common", "By name: functions"),
    Framework("google_adk", "Google ADK", "google-adk", "common", "By name: functions"),
    Framework(
        "llamaindex", "LlamaIndex", "llama-index-core", "common", "By name: a function, a `FunctionTool`"
    ),
    Framework("agno", "Agno", "agno", "common", "By name: functions"),
    Framework("strands", "Strands Agents", "strands-agents", "common", "By name: `@tool`"),
    Framework(
        "smolagents",
        "smolagents `ToolCallingAgent`",
        "smolagents",
        "common",
        "By name: `@tool`",
        script=model.smolagents_calls,
    ),
    Framework(
        "smolagents_code",
        "smolagents `CodeAgent`",
        "smolagents",
        "common",
        "By class: `@tool`, a `Tool` subclass",
        script=model.smolagents_code,
    ),
    Framework(
        "instructor",
        "instructor",
        "instructor",
        "common",
        "By parameters: functions that get a response model's fields",
        script=model.forms,
    ),
    Framework("pydantic_ai", "pydantic-ai", "pydantic-ai-slim", "main", "By name: a function, `@agent.tool`"),
    Framework("openai_agents", "OpenAI Agents SDK", "openai-agents", "main", "By name: `@function_tool`"),
    Framework("langgraph", "LangGraph", "langgraph", "main", "By name: `@tool`"),
    Framework(
        "vercel_ai",
        "Vercel AI SDK",
        "ai",
        "node",
        "By name, in Node: `tool()`",
        command=("node", "on_vercel_ai.mjs"),
    ),
    Framework(
        "openai_agents_js",
        "OpenAI Agents SDK for JavaScript",
        "@openai/agents",
        "node",
        "By name, in Node: `tool()`",
        command=("node", "on_openai_agents.mjs"),
    ),
]


def table():
    rows = [["Framework", "Version", "How its tools are found", "What is checked"], ["---"] * 4]
    for framework in sorted(FRAMEWORKS, key=lambda framework: framework.title.strip("`").lower()):
        how = "as a command" if framework.command else "in process"
        version = f"{framework.package} {framework.version}"
        rows.append([framework.title, version, framework.tools, f"Record, replay and sweep, {how}"])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def documented():
    return _TABLE.search(PAGE.read_text(encoding="utf-8"))[0]


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").replace(documented(), table()), encoding="utf-8")
