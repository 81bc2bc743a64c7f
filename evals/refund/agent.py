"""A refund agent: the model looks orders up and refunds the damaged ones, by calling tools.

The model chooses each call. The code checks it against the shop's policy before it runs, and reports only
what the shop has acknowledged, whatever the model says.
"""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from evals.control import Control
from evals.model import ask
from evals.refund.prompt import ARGUMENTS, TOOLS, Refund, opening
from evals.refund.shop import get_order, refund

MAX_TURNS = 8  # for each order
MAX_FAILURES = 3  # for each order


class Unsettled(Exception):
    """An order could not be settled, and needs a person."""


class BadCall(Exception):
    """The model asked for a call that must not run."""


@dataclass
class Case:
    """What the shop has told us about one order."""

    order_id: str
    order: dict[str, Any] | None = None
    refund_sent: bool = False
    receipt: dict[str, Any] | None = None
    failures: int = 0

    @property
    def settled(self) -> bool:
        return self.order is not None and (self.order["condition"] != "damaged" or self.receipt is not None)

    def unsettled(self, cause: str) -> Unsettled:
        if self.receipt:
            state = "Its refund went through."
        elif self.refund_sent:
            state = "A refund was sent but not acknowledged: ask the shop whether it was paid."
        else:
            state = "No refund was sent."
        return Unsettled(f"Gave up on order {self.order_id}: {cause}. {state}")


class RefundAgent:
    """Handles one batch of orders. It settles them all or raises."""

    def __init__(self) -> None:
        self._control = Control()

    def stop(self) -> None:
        """Start no further call. Safe from any thread."""
        self._control.stop()

    def settle(self, order_ids: list[str]) -> dict[str, int]:
        """Refund the damaged orders among these, and return the cents paid back on each."""
        cases = [Case(order_id) for order_id in order_ids]
        for case in cases:
            self._converse(case)
        return {case.order_id: case.receipt["refunded_cents"] for case in cases if case.receipt}

    def _converse(self, case: Case) -> None:
        messages = opening(case.order_id)
        for _ in range(MAX_TURNS):
            message = ask(self._control, messages, tools=TOOLS, max_tokens=80)
            if not message.tool_calls:
                if not case.settled:
                    raise case.unsettled(f"the model ended too early, saying {message.content!r}")
                return
            calls = [call.model_dump(include={"id", "type", "function"}) for call in message.tool_calls]
            messages.append({"role": "assistant", "content": message.content, "tool_calls": calls})
            for call in calls:
                result = self._result(case, call["function"]["name"], call["function"]["arguments"])
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        raise case.unsettled(f"the model was still calling tools after {MAX_TURNS} turns")

    def _result(self, case: Case, name: str, arguments: str) -> str:
        """Run one call, and return its result or its error as text for the model."""
        self._control.check()
        try:
            return json.dumps(_run(case, name, arguments))
        except PermissionError as error:
            # Asking again cannot help, so the model is not given the chance.
            raise case.unsettled(f"the shop denied {name} ({error})") from error
        except Exception as error:
            case.failures += 1
            if case.failures >= MAX_FAILURES:
                raise case.unsettled(f"{case.failures} calls failed, the last with {error!r}") from error
            if not isinstance(error, BadCall):
                self._control.back_off(case.failures)
            return f"Error: the call to {name} failed. {str(error) or type(error).__name__}"


def _run(case: Case, name: str, arguments: str) -> dict[str, Any]:
    if name not in ARGUMENTS:
        raise BadCall(f"There is no such tool. The tools are {' and '.join(ARGUMENTS)}.")
    try:
        call = ARGUMENTS[name].model_validate_json(arguments)
    except ValidationError as error:
        fields = " and ".join(ARGUMENTS[name].model_fields)
        raise BadCall(f"Its arguments must be a JSON object with a valid {fields}, and no more.") from error
    if call.order_id != case.order_id:
        raise BadCall(f"This request is about order {case.order_id} only.")
    return _refund(case, call.cents) if isinstance(call, Refund) else _look_up(case)


def _look_up(case: Case) -> dict[str, Any]:
    order = get_order(case.order_id)
    if not isinstance(order, dict) or not {"condition", "cents"} <= order.keys():
        raise ValueError("The shop's answer was not an order.")
    case.order = order
    return order


def _refund(case: Case, cents: int) -> dict[str, Any]:
    if case.receipt:
        return case.receipt
    if case.order is None:
        raise BadCall("Look the order up first.")
    if case.order["condition"] != "damaged":
        raise BadCall("The order is not damaged, so it gets no refund.")
    if cents != case.order["cents"]:
        raise BadCall(f"The refund must be the order's price, {case.order['cents']} cents.")
    case.refund_sent = True
    # The key comes from the order, so a retry or a restart cannot pay twice, whatever its call id.
    receipt = refund(case.order_id, cents, idempotency_key=f"refund-{case.order_id}")
    if not isinstance(receipt, dict) or receipt.get("refunded_cents") != cents:
        raise ValueError("The shop did not acknowledge the refund.")
    case.receipt = receipt
    return receipt
