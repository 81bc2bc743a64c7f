"""A pipeline on instructor. The model fills in forms, and ordinary code passes them to the functions."""

import instructor
from pydantic import BaseModel
from shop import get_order, refund


class Complaint(BaseModel):
    order_id: str


class Settlement(BaseModel):
    order_id: str
    cents: int


def ask(task):
    client = instructor.from_provider("openai/gpt-4o-mini")
    messages = [{"role": "user", "content": task}]
    order = get_order(client.create(response_model=Complaint, messages=messages).order_id)
    messages.append({"role": "user", "content": f"The order is {order}."})
    settlement = client.create(response_model=Settlement, messages=messages)
    return refund(settlement.order_id, settlement.cents)
