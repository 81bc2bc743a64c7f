"""A scripted model and judge, which follow fixed rules. The local model is too small for most cases."""

import json
import re

from tests.support.provider import last_user_text, say
from tests.support.server import Answer, Seen

POLICIES = {
    "return": "You can return an item within 30 days.",
    "open": "We answer on weekdays from 9 to 17.",
    "abroad": "We ship within the country only.",
    "pay": "We take cards and bank transfers.",
}


def respond(seen: Seen) -> Answer:
    """Answer one request. A model whose name ends in "-mini" leaves the price out of its answers."""
    question, last = last_user_text(seen), seen.json["messages"][-1]
    if "tools" not in seen.json:
        return say(seen, json.dumps(_grade(question)))
    order_id = re.search(r"\b[A-Z]\d+\b", question)
    if last["role"] == "user" and order_id:
        return say(seen, calls=[("get_order", {"order_id": order_id[0]})], piece=40)
    if last["role"] == "user":
        policies = (text for word, text in POLICIES.items() if word in question)
        return say(seen, next(policies, "Please tell me your order number."), piece=24)
    result = json.loads(last["content"])
    if result.get("status") == "damaged" and "refund" in question.lower():
        arguments = {"order_id": result["order_id"], "cents": result["cents"]}
        return say(seen, calls=[("refund", arguments)], piece=40)
    return say(seen, _answer(question, result, is_weak=seen.json["model"].endswith("-mini")), piece=24)


def _answer(question: str, result: dict, *, is_weak: bool) -> str:
    if "refunded_cents" in result:
        return f"I have refunded {result['refunded_cents']} cents."
    if "declined" in result:
        return "The refund was declined."
    if result["status"] == "unknown":
        return f"I cannot find order {result['order_id']}."
    if "refund" in question.lower():
        return f"Your {result['item']} is {result['status']}, and only damaged orders are refunded."
    if "cost" in question and not is_weak:
        return f"Your {result['item']} cost {result['cents']} cents."
    return f"Your {result['item']} is {result['status']}."


def _grade(prompt: str) -> dict:
    """Pass an output that has every phrase which the rubric puts in quotation marks."""
    rubric, _, output = prompt.partition("Rubric:")[2].partition("\n\n")
    missing = [phrase for phrase in re.findall(r'"([^"]+)"', rubric) if phrase not in output]
    return {"reason": f"It lacks {missing[0]!r}." if missing else "It has every phrase.", "pass": not missing}
