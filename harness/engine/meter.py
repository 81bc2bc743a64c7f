"""Works out the cost of each model call from its token usage and a price."""

from collections.abc import Callable, Mapping
from decimal import Decimal

from harness.core.exchange import Ending, HttpReply, HttpRequest
from harness.core.journal import took_effect, total
from harness.core.prices import Price, cost, price_key
from harness.core.usage import Reading, Usage, usages
from harness.dialects.parsing import model_asked_for


class Meter:
    """Prices the model calls of one run.

    A price comes from `chosen` (the user's `prices` option), then from `pinned` (the cassette), and then
    from `look_up` (the current price table). Only a run that makes live calls is given `look_up`.
    """

    def __init__(
        self,
        chosen: Mapping[str, Price],
        pinned: Mapping[str, Price],
        look_up: Callable[[Usage, str], Price | None] | None = None,
    ) -> None:
        self._chosen = chosen
        self._pinned = pinned
        self._look_up = look_up
        self.used: dict[str, Price] = {}
        """The prices that have been used so far, which a recording stores in its cassette."""

    def cost(
        self, request: HttpRequest, reply: HttpReply | None, ending: Ending, reading: Reading
    ) -> Decimal | None:
        """Return a model call's cost in USD, or None if its usage or its price is unknown."""
        if not took_effect(reply, ending):
            return Decimal(0)
        if reading.reported_cost is not None:
            return reading.reported_cost
        if not reading.sub_calls and (price := self.used.get(price_key(reading.usage) or "")):
            return cost(reading.usage, price)
        requested_model = model_asked_for(request)

        def cost_of(usage: Usage) -> Decimal | None:
            alias = requested_model if usage.model == reading.usage.model else None
            return cost(usage, self._price(usage, request.url, alias))

        return total(map(cost_of, usages(reading)))

    def _price(self, usage: Usage, url: str, alias: object) -> Price | None:
        """Find the price for `usage`. The user may also have given it under the requested name, `alias`."""
        key = price_key(usage)
        if key is None or key in self.used:
            return self.used.get(key or "")
        names = (name for name in (key, usage.model, alias) if isinstance(name, str))
        price = next((self._chosen[name] for name in names if name in self._chosen), self._pinned.get(key))
        if price is None and self._look_up is not None:
            price = self._look_up(usage, url)
        if price is not None:
            self.used[key] = price
        return price
