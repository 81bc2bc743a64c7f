"""The ceilings at which the harness ends a run."""

from decimal import Decimal

from harness.core.exchange import Kind
from harness.core.journal import Entry
from harness.core.prices import price_key
from harness.core.text import clip, count, dollars
from harness.core.usage import usages


class Ceilings:
    def __init__(self, max_spend: Decimal | None, max_calls: int | None) -> None:
        self._max_spend = max_spend
        self._max_calls = max_calls
        self._spend = Decimal(0)
        self._unknown: Entry | None = None
        self._pending: list[Entry] = []

    def add(self, entry: Entry) -> None:
        if entry.cost is not None:
            self._spend += entry.cost
        elif _is_pending(entry):  # The fetch that will report its cost must not be refused.
            self._pending.append(entry)
        elif self._unknown is None:
            self._unknown = entry

    def refuses(self, kind: Kind, calls_so_far: int) -> str | None:
        if self._max_calls is not None and calls_so_far >= self._max_calls:
            return (
                f"The agent went on past the ceiling of {count(self._max_calls, 'call')}. "
                "Look for a loop, or raise `max_calls`."
            )
        if kind != "model" or self._max_spend is None:
            return None
        if self._unknown is None and self._spend >= self._max_spend:
            return (
                f"{self._over('reached')} Further model calls were refused. Spend less, or raise `max_spend`."
            )
        return self._broken(self._unknown)

    def broken(self) -> str | None:
        """A call's cost is known only afterwards, so the last one can cross the ceiling."""
        return self._broken(self._unknown or next((one for one in self._pending if one.cost is None), None))

    def _broken(self, unknown: Entry | None) -> str | None:
        if self._max_spend is None:
            return None
        if unknown is not None:
            return f"The ceiling of {dollars(self._max_spend)} cannot be held: {why_unknown(unknown)}"
        if self._spend > self._max_spend:
            return f"{self._over('passed')} Spend less, or raise `max_spend`."
        return None

    def _over(self, verb: str) -> str:
        return f"The run's spend of {dollars(self._spend)} {verb} the ceiling of {dollars(self._max_spend)}."


def _is_pending(entry: Entry) -> bool:
    return bool(entry.reading and entry.reading.stored and entry.reading.stored.pending)


def why_unknown(entry: Entry) -> str:
    """Why a model call has no cost, and what to do about it."""
    assert entry.reading is not None
    for usage in usages(entry.reading):
        if usage.input_tokens is None or usage.output_tokens is None:
            return why_no_usage(entry)
    tools = [str(one.model) for one in entry.reading.sub_calls if one.input_tokens == 0]
    if tools:
        return (
            f"step {entry.index} used the provider's {tools[0]} tool, and its fee or the model's price is "
            f"unknown. Give the fee in USD per thousand uses: prices = {{{tools[0]} = {{requests = 2.5}}}}"
        )
    names = " or ".join(clip(price_key(usage) or "?") for usage in usages(entry.reading))
    return (
        f"the price of {names} (step {entry.index}) is unknown. Give it in `prices`, in USD per million "
        f'tokens: prices = {{"{clip(entry.reading.usage.model or "?")}" = {{input = 0.5, output = 2}}}}'
    )


def why_no_usage(entry: Entry) -> str:
    lead = f"the usage of the model call at step {entry.index} is unknown"
    body = getattr(entry.request, "body", None)
    if _is_pending(entry):
        return f"{lead}: it runs in the background, and the agent never fetched the finished response."
    if entry.ending != "complete":
        return f"{lead}, because it ended as {entry.ending}. Record a run in which it completes."
    if isinstance(body, dict) and body.get("stream") and "messages" in body:
        return f'{lead}. An OpenAI stream reports it only with stream_options={{"include_usage": True}}.'
    return f"{lead}: its reply reports none, or is in a format that the harness cannot read."
