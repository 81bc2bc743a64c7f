"""What the refund agent tells the model: its tools, its instructions and two worked examples."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict


class GetOrder(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    order_id: str


class Refund(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    order_id: str
    cents: int


ARGUMENTS: dict[str, type[GetOrder | Refund]] = {"get_order": GetOrder, "refund": Refund}


def _tool(name: str, description: str, **types: str) -> dict[str, Any]:
    # Written out, not derived from the classes above, so that a new pydantic cannot change the prompt.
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


def _request(order_id: str) -> dict[str, Any]:
    return {"role": "user", "content": f"Look up order {order_id}. Refund it only if it is damaged."}


def _step(name: str, arguments: dict[str, Any], result: dict[str, Any]) -> list[dict[str, Any]]:
    call_id = f"example_{name}_{arguments['order_id']}"
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": json.dumps(result)},
    ]


def opening(order_id: str) -> list[Any]:
    """Return the messages that begin the conversation about one order."""
    vase = {"order_id": "X7", "item": "vase", "condition": "damaged", "cents": 900}
    rug = {"order_id": "X8", "item": "rug", "condition": "good", "cents": 5600}
    return [
        _request("X8"),
        *_step("get_order", {"order_id": "X8"}, rug),
        {"role": "assistant", "content": "Good condition, no refund."},
        _request("X7"),
        *_step("get_order", {"order_id": "X7"}, vase),
        *_step("refund", {"order_id": "X7", "cents": 900}, {"order_id": "X7", "refunded_cents": 900}),
        {"role": "assistant", "content": "Refunded 900 cents."},
        _request(order_id),
    ]
