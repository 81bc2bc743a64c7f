"""What cannot be inferred about particular frameworks, as data. Any other framework needs no entry here."""

from typing import NamedTuple


class ToolClass(NamedTuple):
    """A class whose instances are tools even if no request names them, because the prompt describes them."""

    module: str
    name: str
    is_usually_offered: bool = False
    """Whether requests normally do name these tools. One that none names is reported once it is called."""
    call_methods: tuple[str, ...] = ()
    """The methods that call the tool, if a cached reply can ask for it before any request is sent."""


TOOL_CLASSES = (
    ToolClass("smolagents.tools", "Tool"),
    ToolClass("dspy", "Tool", call_methods=("__call__", "acall")),
    ToolClass("crewai.tools", "BaseTool", is_usually_offered=True),
    ToolClass("langchain_core.tools.base", "BaseTool", is_usually_offered=True),
    ToolClass("llama_index.core.tools.types", "BaseTool", is_usually_offered=True),
    ToolClass("haystack.tools.tool", "Tool", is_usually_offered=True),
    ToolClass("autogen_core.tools", "BaseTool", is_usually_offered=True),
    ToolClass("qwen_agent.tools.base", "BaseTool", is_usually_offered=True),
)


class Executor(NamedTuple):
    """A tool that is a method of an object which the agent holds, and that has no name in the code."""

    module: str
    name: str
    attribute: str
    method: str
    tool: str
    """The name that the model sees."""


EXECUTORS = (Executor("minisweagent.agents.default", "DefaultAgent", "env", "execute", "bash"),)

CONTROL_TOOLS = {
    "smolagents": ("final_answer",),
    "dspy": ("finish", "submit"),
    "llama_index": ("handoff",),
    "google": ("transfer_to_agent", "exit_loop", "set_model_response"),
}
"""By package: the tools with which the framework itself ends a run or passes it to another agent."""


class Description(NamedTuple):
    """A class whose instances describe an output or a handoff, and run nothing."""

    package: str
    name: str
    condition: tuple[str, str] | None = None
    """An attribute and the value that it must have."""


DESCRIPTIONS = (
    Description("pydantic_ai", "ToolDefinition", ("kind", "output")),
    Description("agents", "Handoff"),
    Description("autogen_agentchat", "Handoff"),
    Description("langchain", "OutputToolBinding"),
)
