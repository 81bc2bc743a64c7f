"""What the support agent tells the model: its instructions, its tools and a worked example."""

from typing import Any

INSTRUCTIONS = "Look up the order before you answer. Refund an order only if it is damaged."


def _tool(name: str, description: str, **types: str) -> dict[str, Any]:
    properties = {field: {"type": kind} for field, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [
    _tool("get_order", "Look up an order.", order_id="string"),
    _tool("refund", "Refund a damaged order.", order_id="string", cents="integer"),
]


def opening() -> list[Any]:
    """Return the messages with which every conversation begins."""
    function = {"name": "get_order", "arguments": '{"order_id": "X8"}'}
    return [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": "Where is order X8?"},
        {"role": "assistant", "tool_calls": [{"id": "example", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "example", "content": '{"item": "mug", "status": "packed"}'},
        {"role": "assistant", "content": "Your mug is packed."},
    ]
