"""Works out the cost of each model call from its token usage and a price."""

from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import NamedTuple

from harness.core.exchange import Ending, HttpReply, HttpRequest
from harness.core.journal import took_effect, total
from harness.core.prices import Price, cost, price_key
from harness.core.usage import Reading, Usage, usages
from harness.dialects.parsing import model_asked_for
from harness.dialects.providers import OLLAMA, billing_site


class _Offer(NamedTuple):
    """Everything that decides which price a call has."""

    key: str
    site: str
    region: str | None
    alias: str | None
    """The model's name in the request, if the reply has another."""

    def __str__(self) -> str:
        region = f" in {self.region}" if self.region else ""
        alias = f" as {self.alias}" if self.alias else ""
        return f"{self.key} at {self.site}{region}{alias}"


class Meter:
    """Prices the model calls of one run.

    A price comes from `chosen` (the user's `prices` option), then from `pinned` (the cassette), and then
    from `look_up` (the current price table), except that a live call prefers the table to the cassette. Only
    a run that makes live calls is given `look_up`.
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
        self._prices: dict[_Offer, Price | None] = {}

    @property
    def may_pay(self) -> bool:
        """Whether the run can make live calls."""
        return self._look_up is not None

    @property
    def used(self) -> dict[str, Price]:
        """The prices that have been used so far, which a recording stores in its cassette.

        A model that had several prices in the run, as at two hosts, is stored under a longer name for each.
        """
        used = {}
        for offer, price in self._prices.items():
            if price is not None:
                same_model = (other for other in self._prices if other.key == offer.key)
                is_only = all(self._prices[other] == price for other in same_model)
                used[offer.key if is_only else str(offer)] = price
        return used

    def cost(
        self,
        request: HttpRequest,
        reply: HttpReply | None,
        ending: Ending,
        reading: Reading,
        *,
        is_live: bool = False,
    ) -> Decimal | None:
        """Return a model call's cost in USD, or None if its usage or its price is unknown."""
        if not took_effect(reply, ending):
            return Decimal(0)
        if reading.reported_cost is not None:
            return reading.reported_cost
        requested_model = model_asked_for(request)

        def cost_of(usage: Usage) -> Decimal | None:
            alias = requested_model if usage.model == reading.usage.model else None
            if (offer := _offer(usage, request.url, alias)) is None:
                return None
            if offer not in self._prices:
                self._prices[offer] = self._find(offer, usage, request.url, is_live)
            return cost(usage, self._prices[offer])

        return total(map(cost_of, usages(reading))) if reading.sub_calls else cost_of(reading.usage)

    def expected_price(self, request: HttpRequest) -> Price | None:
        """Return the price of the model that a live request asks for, before its reply is known."""
        usage = Usage(model_asked_for(request))
        if (offer := _offer(usage, request.url, None)) is None:
            return None
        seen = (price for old, price in self._prices.items() if (old.alias, old.site) == offer[:2])
        return next(seen, None) or self._find(offer, usage, request.url, True)

    def _find(self, offer: _Offer, usage: Usage, url: str, is_live: bool) -> Price | None:
        names = [offer.key, usage.model, offer.alias]
        if offer.alias and usage.service_tier:
            names.insert(1, f"{offer.alias}@{usage.service_tier}")
        for name in filter(None, names):
            if name in self._chosen:
                return self._chosen[name]
        pinned = self._pinned.get(str(offer)) or self._pinned.get(offer.key)
        if self._look_up is None or (pinned and not is_live):
            return pinned
        # The cassette's price may be another host's, and a local model's is never an API's.
        return self._look_up(usage, url) or (None if offer.site == OLLAMA else pinned)


def _offer(usage: Usage, url: str, alias: str | None) -> _Offer | None:
    key = price_key(usage)
    if key is None:
        return None
    return _Offer(key, billing_site(url), usage.region, None if alias == usage.model else alias)
