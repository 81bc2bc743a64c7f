"""Winds down the turn that follows a failed one in a sweep.

That turn's first model request is journalled, so that the checks can read its history. No recording says what
a model would make of it, so it gets an error, and the journal hears of no later call. The agent is left to
return by itself: unwinding it would also end an event loop that it shares, such as a `TestClient`'s.
"""

import json

from harness.core.errors import CheckFailed
from harness.core.events import Attempted, Event
from harness.core.exchange import Chunk, Delivery, FunctionRequest, HttpReply, WireRequest
from harness.taps.call import Call, UnrecordedCall

_MESSAGE = "The harness has ended this conversation, because a fault made an earlier turn fail."
_BODY = json.dumps({"type": "error", "error": {"type": "harness_ended", "message": _MESSAGE}}).encode()
_REPLY = HttpReply(400, (("content-type", "application/json"),), (Chunk(0, _BODY),))
_MAX_REFUSALS = 20


class LastRequest(Exception):
    """Takes a model request out of the pipeline as soon as it is in the journal."""


class LastTurn:
    """Refuses the calls of the turn that follows a failed one, from its first model request on."""

    def __init__(self) -> None:
        self.refusals = 0

    @property
    def is_exhausted(self) -> bool:
        """Whether the agent keeps trying, and so has to be unwound after all."""
        return self.refusals > _MAX_REFUSALS

    def follow(self, event: Event) -> None:
        """Raise `LastRequest` at a model request."""
        if isinstance(event, Attempted) and event.kind == "model":
            raise LastRequest

    def refuse(self, request: WireRequest | FunctionRequest) -> Call:
        """Return a call that fails in a way that no SDK retries. A function call raises instead."""
        self.refusals += 1
        if isinstance(request, FunctionRequest):
            raise CheckFailed(_MESSAGE)
        return UnrecordedCall(Delivery(_REPLY))
