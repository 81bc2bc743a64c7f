"""What an agent sends or throws into a generator. It is input like any argument, so replay checks it."""

from typing import Any, NamedTuple

from harness.core.exchange import Json

from .classes import name_of
from .encoding import describe


class Prompt(NamedTuple):
    """How the agent resumed a generator. The default is a plain `next`."""

    sent: Any = None
    thrown: BaseException | None = None

    def described(self) -> Json:
        if self.thrown is not None:
            return {"thrown": name_of(type(self.thrown))}
        return None if self.sent is None else {"sent": describe(self.sent)}


def join(prompt: Json, value: Json) -> Json:
    """An item or a result, with the described prompt that it answered."""
    return value if prompt is None else {"$type": "answer", "to": prompt, "value": value}


def split(step: Json) -> tuple[Json, Json]:
    if isinstance(step, dict) and step.get("$type") == "answer":
        return step.get("to"), step.get("value")
    return None, step
