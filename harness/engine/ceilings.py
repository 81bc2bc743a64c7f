"""Enforces the `max_spend` and `max_calls` options, and explains why a call's cost is unknown."""

from collections.abc import Callable
from decimal import Decimal
from typing import Protocol

from harness.core.exchange import Kind
from harness.core.journal import Entry
from harness.core.mcp import is_about_task, is_protocol
from harness.core.prices import price_key
from harness.core.text import clip, count, dollars
from harness.core.usage import usages

_SPEND_ADVICE = "Reduce the agent's spend, or raise `max_spend`."
# Polls of MCP tasks do not count as calls, up to a number that still ends an agent which polls for ever.
_FREE_POLLS = 10_000
# The usual ports of databases, caches, brokers, SSH and mail. Their traffic may be encrypted, but is free.
_NON_MODEL_PORTS = frozenset(
    {22, 25, 465, 587, 636, 993, 1433, 1521, 2484, 3306, 4222, 5432, 5671, 5672, 6333, 6334, 6379, 6380, 6432}
    | {7687, 8883, 9042, 9092, 9093, 9142, 9440, 11211, 19530, 26257, 27017}
)


class SharedBudget(Protocol):
    """A ceiling on what many runs pay together. `run` is any object that identifies one of them."""

    def remaining(self) -> Decimal:
        """Return how much of the ceiling has not been paid yet."""

    def refusal(self) -> str | None:
        """Return why nothing more may be paid, or None if there is money left."""

    def reserve(self, run: object, step: int, estimate: Decimal | None, *, must_fit: bool) -> bool:
        """Reserve for a call. With `must_fit`, return False if other runs' calls may use up the rest."""

    def pay(self, run: object, step: int, cost: Decimal | str) -> None:
        """Replace a call's reservation by its cost, or by the reason why that is unknown."""


class Ceilings:
    """Adds up a run's spend, and refuses calls once the run has reached one of its limits."""

    def __init__(self, max_spend: Decimal | None, max_calls: int | None) -> None:
        self.suite: SharedBudget | None = None
        """The ceiling of the whole test suite, if it has one. Only live calls count towards it."""
        self._max_spend = max_spend
        self._max_calls = max_calls
        self._spend = Decimal(0)
        self._first_unpriced: Entry | None = None
        self._task_requests = 0
        self._pending: list[Entry] = []
        self._unread_host: str | None = None

    def add(self, entry: Entry) -> None:
        """Count the cost of a call that has been answered."""
        if self.suite and entry.evidence == "live" and (entry.kind == "model" or entry.cost != 0):
            is_unknown = entry.cost is None and not is_pending(entry)
            cost = explain_unknown_cost(entry) if is_unknown else entry.cost or Decimal(0)
            self.suite.pay(self, entry.index, cost)
        self._task_requests += is_about_task(entry.request) and is_protocol(entry.request)
        if entry.cost is not None:
            self._spend += entry.cost
        elif is_pending(entry):  # A later fetch reports this call's cost, and must not be refused.
            self._pending.append(entry)
        elif self._first_unpriced is None:
            self._first_unpriced = entry

    def add_unread_traffic(self, host: str) -> None:
        """Count traffic that no tap could read, whose cost is therefore unknown."""
        self._unread_host = self._unread_host or host
        if self.suite:
            self.suite.pay(self, -1, explain_unread_traffic(host))

    def reason_to_refuse(self, kind: Kind, calls_so_far: int) -> str | None:
        """Return why the next call must be refused, or None if it may go ahead."""
        if reason := self._too_many_calls(calls_so_far):
            return reason
        return self.reason_not_to_spend() if kind == "model" else None

    def remaining(self) -> Decimal | None:
        """Return how much the run may still spend, or None if there is no limit."""
        return None if self._max_spend is None else self._max_spend - self._spend

    def reason_not_to_spend(self) -> str | None:
        """Return why no further model call may be made, or None if there is money left."""
        if self._max_spend is None:
            return None
        if self._unread_host is not None:
            return self._explain_unenforceable(explain_unread_traffic(self._unread_host))
        if self._first_unpriced is not None:
            return self._explain_unenforceable(explain_unknown_cost(self._first_unpriced))
        if self._spend >= self._max_spend:
            return (
                f"The run's spend of {dollars(self._spend)} reached the ceiling of "
                f"{dollars(self._max_spend)}, so further model calls were refused. {_SPEND_ADVICE}"
            )
        return None

    def violation(self) -> str | None:
        """Return a message if the finished run spent more than `max_spend`, or may have done so.

        A call's cost is known only afterwards, so the last call can exceed the ceiling without being refused.
        """
        if self._max_spend is None:
            return None
        if self._unread_host is not None:
            return self._explain_unenforceable(explain_unread_traffic(self._unread_host))
        unpriced = self._first_unpriced or next((call for call in self._pending if call.cost is None), None)
        if unpriced is not None:
            return self._explain_unenforceable(explain_unknown_cost(unpriced))
        if self._spend > self._max_spend:
            return (
                f"The run's spend of {dollars(self._spend)} exceeded the ceiling of "
                f"{dollars(self._max_spend)}. {_SPEND_ADVICE}"
            )
        return None

    def _too_many_calls(self, calls_so_far: int) -> str | None:
        if self._max_calls is None or calls_so_far - min(self._task_requests, _FREE_POLLS) < self._max_calls:
            return None
        return (
            f"The agent exceeded the ceiling of {count(self._max_calls, 'call')}. "
            "Check it for a loop, or raise `max_calls`."
        )

    def _explain_unenforceable(self, cause: str) -> str:
        return (
            f"The cost of a model call is unknown, so `max_spend` ({dollars(self._max_spend)}) cannot be "
            f"enforced: {cause}"
        )


class PaidCeilings(Ceilings):
    """The ceilings of a fork or a trial. Replayed calls are free, so only live calls count as spend."""

    def add(self, entry: Entry) -> None:
        """Count the cost of a call if it was live."""
        if entry.evidence == "live":
            super().add(entry)


class SharedCeilings(Ceilings):
    """The ceilings of a run that pays from a budget which it shares with other runs.

    `spent` returns what they have all paid so far, and `refusal` why they may pay no more.
    """

    def __init__(
        self,
        limit: Decimal | None,
        max_calls: int | None,
        spent: Callable[[], Decimal | None],
        refusal: Callable[[Decimal | None], str | None],
    ) -> None:
        super().__init__(None, max_calls)
        self._limit = limit
        self._spent = spent
        self._refusal = refusal

    def reason_to_refuse(self, kind: Kind, calls_so_far: int) -> str | None:
        """Enforce only `max_calls`, because a replayed call is free even once the budget is used up."""
        return self._too_many_calls(calls_so_far)

    def remaining(self) -> Decimal | None:
        return None if self._limit is None else self._limit - (self._spent() or 0)

    def reason_not_to_spend(self) -> str | None:
        return self._refusal(self._limit)


def may_be_a_model(target: str) -> bool:
    """Return whether a model could be served at "host:port", to judge by the port."""
    port = target.rpartition(":")[2]
    return not (port.isdecimal() and int(port) in _NON_MODEL_PORTS)


def explain_unread_traffic(host: str) -> str:
    """Say why traffic to a host makes the cost unknown. The text is meant to follow a colon."""
    return (
        f"the harness could not read the traffic to {clip(host)}, which may have been model calls. "
        "Reach that host over HTTP/1.1 with a client that the harness taps, or remove the limit."
    )


def explain_unknown_cost(entry: Entry) -> str:
    """Say why a model call's cost is unknown and how to fix that. The text is meant to follow a colon."""
    if entry.reading is None:
        return (
            f"step {entry.index}, {clip(entry.target)}, went to a model provider, which may charge for it, "
            "and the harness cannot read its cost. Make that call outside the run, or remove the limit."
        )
    for usage in usages(entry.reading):
        if usage.input_tokens is None or usage.output_tokens is None:
            return explain_missing_usage(entry)
    tools = [str(usage.model) for usage in entry.reading.sub_calls if usage.input_tokens == 0]
    if tools:
        return (
            f"step {entry.index} used the provider's {tools[0]} tool, and its fee or the model's price is "
            f"unknown. Give the fee in USD per thousand uses: prices = {{{tools[0]} = {{requests = 2.5}}}}"
        )
    names = " or ".join(clip(price_key(usage) or "?") for usage in usages(entry.reading))
    usage, rates = entry.reading.usage, "input = 0.5, output = 2"
    if usage.cache_write_12h_tokens:
        rates += ", cache_write_12h = 1.25"
    if usage.cache_read_audio_tokens:
        rates += ", cache_audio_read = 0.1"
    return (
        f"the price of {names} (step {entry.index}) is unknown. Give it in `prices`, in USD per million "
        f'tokens: prices = {{"{clip(usage.model or "?")}" = {{{rates}}}}}'
    )


def explain_missing_usage(entry: Entry) -> str:
    """Say why a model call has no token counts. The text is meant to follow a colon."""
    problem = f"the usage of the model call at step {entry.index} is unknown"
    body = getattr(entry.request, "body", None)
    if is_pending(entry):
        return f"{problem}: it runs in the background, and the agent never fetched the finished response."
    if entry.ending != "complete":
        return f"{problem}, because it ended as {entry.ending}. Record a run in which it completes."
    if isinstance(body, dict) and body.get("stream") and "messages" in body:
        return (
            f"{problem}: its stream has none. Record it again, since a recording asks the host for the usage "
            'with stream_options={"include_usage": True}. If the host still reports none, do not stream.'
        )
    return f"{problem}: its reply reports none, or is in a format that the harness cannot read."


def is_pending(entry: Entry) -> bool:
    """Return whether the call started a background response that had not finished yet."""
    return bool(entry.reading and entry.reading.stored and entry.reading.stored.pending)
