"""Whether a request leaves the model no choice but to call a tool, in any dialect's words."""

from harness.core.exchange import Json
from harness.dialects.values import mapping


def forces_a_call(settings: Json) -> bool:
    request = mapping(settings)
    choice, config = request.get("tool_choice"), mapping(request.get("toolConfig"))
    kind = choice.get("mode", choice.get("type")) if isinstance(choice, dict) else choice
    return (
        kind not in (None, "auto", "none", "allowed_tools")
        or mapping(mapping(choice).get("allowed_tools")).get("mode") == "required"
        or bool({"any", "tool"} & mapping(config.get("toolChoice")).keys())
        or mapping(config.get("functionCallingConfig")).get("mode") == "ANY"
    )
