"""Puts a price on each model call."""

from collections.abc import Callable, Mapping
from decimal import Decimal

from harness.core.exchange import Ending, HttpReply, HttpRequest
from harness.core.journal import took_effect, total
from harness.core.prices import Price, cost, price_key
from harness.core.usage import Reading, Usage, usages
from harness.dialects.reports import model_asked_for


class Meter:
    def __init__(
        self,
        chosen: Mapping[str, Price],
        pinned: Mapping[str, Price],
        look_up: Callable[[Usage, str], Price | None] | None = None,
    ) -> None:
        """The user's prices beat the cassette's. Only a recording consults today's table."""
        self._chosen = chosen
        self._pinned = pinned
        self._look_up = look_up
        self.used: dict[str, Price] = {}

    def cost(
        self, request: HttpRequest, reply: HttpReply | None, ending: Ending, reading: Reading
    ) -> Decimal | None:
        if not took_effect(reply, ending):
            return Decimal(0)
        if reading.reported_cost is not None:
            return reading.reported_cost
        if not reading.sub_calls and (price := self.used.get(price_key(reading.usage) or "")):
            return cost(reading.usage, price)
        asked_for = model_asked_for(request)
        return total(
            cost(
                usage,
                self._price(usage, request.url, asked_for if usage.model == reading.usage.model else None),
            )
            for usage in usages(reading)
        )

    def _price(self, usage: Usage, url: str, asked_for: object) -> Price | None:
        key = price_key(usage)
        if key is None or key in self.used:
            return self.used.get(key or "")
        names = (name for name in (key, usage.model, asked_for) if isinstance(name, str))
        price = next((self._chosen[name] for name in names if name in self._chosen), self._pinned.get(key))
        if price is None and self._look_up is not None:
            price = self._look_up(usage, url)
        if price is not None:
            self.used[key] = price
        return price
