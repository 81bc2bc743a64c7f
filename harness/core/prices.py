"""Model prices, and the cost of one model call. All amounts are in USD."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Context, Decimal, InvalidOperation
from typing import NamedTuple

from harness.core.errors import UsageError
from harness.core.exchange import Json
from harness.core.lazy import dataclass
from harness.core.usage import Usage

TOKEN_RATES = (
    "input",
    "output",
    "cache_read",
    "cache_write",
    "cache_write_1h",
    "input_audio",
    "output_audio",
    "cache_write_12h",
    "cache_audio_read",
)
_PER_THOUSAND = ("web_searches", "requests")
RATES = TOKEN_RATES + _PER_THOUSAND
# The agent shares this thread, and may have changed its decimal precision.
_EXACT = Context(prec=40)
_PRICE_HINT = 'Write a price as {"input": 0.1, "output": 0.4}, in USD per million tokens.'
_TIER_HINT = (
    'Write them as [{"above": 200000, "input": 6, "output": 22.5}], where "above" counts input tokens.'
)


class Tier(NamedTuple):
    """Rates that replace the usual ones for every token of a call with more than `above` input tokens."""

    above: int
    rates: "Price"


@dataclass(frozen=True, slots=True)
class Price:
    """A model's rates. They are per million tokens, except `web_searches` and `requests` (per thousand)."""

    input: Decimal | None = None
    output: Decimal | None = None
    cache_read: Decimal | None = None
    cache_write: Decimal | None = None
    cache_write_1h: Decimal | None = None
    input_audio: Decimal | None = None
    output_audio: Decimal | None = None
    web_searches: Decimal | None = None
    requests: Decimal | None = None
    tiers: tuple[Tier, ...] = ()
    cache_write_12h: Decimal | None = None
    cache_audio_read: Decimal | None = None

    def at(self, input_tokens: int) -> "Price":
        """Return the rates that apply to a call with this many input tokens."""
        price = self
        for tier in sorted(self.tiers, key=lambda tier: tier.above):
            if input_tokens > tier.above:
                price = replace(price, **_defined_rates(tier.rates))
        return price

    def to_json(self) -> dict[str, Json]:
        """Return the price as JSON, with each rate as a string so that it stays exact."""
        data: dict[str, Json] = {name: str(rate) for name, rate in _defined_rates(self).items()}
        if self.tiers:
            data["tiers"] = [{"above": tier.above, **tier.rates.to_json()} for tier in self.tiers]
        return data

    @classmethod
    def from_json(cls, mapping: Json) -> "Price":
        """Parse the output of `to_json`, or a price that a user wrote in the `prices` option."""
        if not isinstance(mapping, Mapping):
            raise UsageError(f"{mapping!r} is not a price. {_PRICE_HINT}")
        tiers = mapping.get("tiers", ())
        if not isinstance(tiers, list | tuple):
            raise UsageError(f"A price's 'tiers' must be a list, not {tiers!r}. {_TIER_HINT}")
        return cls(**_read_rates(mapping, ignore="tiers"), tiers=tuple(map(_read_tier, tiers)))


def rate_named(spelling: object) -> str | None:
    """Return the `Price` field for a rate name, spelled our way or genai-prices' way. None if unknown."""
    for names, unit in ((TOKEN_RATES, "mtok"), (_PER_THOUSAND, "kcount")):
        for name in names:
            if spelling in (name, f"{name}_{unit}"):
                return name
    return None


def price_key(usage: Usage) -> str | None:
    """Return the key under which the price for this call is stored, or None if its model is unknown."""
    if not usage.model:
        return None
    return f"{usage.model}@{usage.service_tier}" if usage.service_tier else usage.model


def cost(usage: Usage, price: Price | None) -> Decimal | None:
    """Return the cost of one call, or None if its usage or a rate that it needs is unknown."""
    if price is None or usage.input_tokens is None or usage.output_tokens is None:
        return None
    price = price.at(usage.input_tokens) if price.tiers else price
    read = usage.cache_read_tokens or 0
    written_1h = usage.cache_write_1h_tokens or 0
    written_12h = usage.cache_write_12h_tokens or 0
    written = max(usage.cache_write_tokens or 0, written_1h + written_12h)
    # Cached audio is an ordinary cache read for a model that has no rates for audio.
    has_audio_rates = price.input_audio is not None or price.cache_audio_read is not None
    audio_read = min(usage.cache_read_audio_tokens or 0, read)
    audio_in = max((usage.input_audio_tokens or 0) - audio_read, 0)
    audio_read = audio_read if has_audio_rates else 0
    audio_out = usage.output_audio_tokens or 0
    # Each row is a count and the rates that may apply to it, in order of preference. Some hosts count one
    # token as both read and written, so the parts of a total can exceed it.
    charges = (
        (max(usage.input_tokens - read - written - audio_in, 0), price.input),
        (read - audio_read, price.cache_read, price.input),
        (audio_read, price.cache_audio_read),
        (written_12h, price.cache_write_12h),
        (written - written_1h - written_12h, price.cache_write, price.input),
        (written_1h, price.cache_write_1h, price.cache_write, price.input),
        (audio_in, price.input_audio, price.input),
        (max(usage.output_tokens - audio_out, 0), price.output),
        (audio_out, price.output_audio, price.output),
        ((usage.web_searches or 0) * 1000, price.web_searches),
        (1000, price.requests, Decimal(0)),
    )
    millionths = Decimal(0)
    for charge in charges:
        if not charge[0]:
            continue
        for rate in charge[1:]:
            if rate is not None:
                millionths = _EXACT.fma(charge[0], rate, millionths)
                break
        else:
            return None
    return _EXACT.divide(millionths, 1_000_000)


def _defined_rates(price: Price) -> dict[str, Json]:
    return {name: rate for name in RATES if (rate := getattr(price, name)) is not None}


def _read_tier(tier: Json) -> Tier:
    above = tier.get("above") if isinstance(tier, Mapping) else None
    if type(above) is not int or above < 0:
        raise UsageError(f"{tier!r} in a price's 'tiers' has no whole number for 'above'. {_TIER_HINT}")
    return Tier(above, Price(**_read_rates(tier, ignore="above")))


def _read_rates(mapping: Mapping[str, Json], ignore: str) -> dict[str, Json]:
    rates = {}
    for spelling, value in mapping.items():
        if spelling == ignore:
            continue
        name = rate_named(spelling)
        if name is None:
            raise UsageError(
                f"A price has no field {spelling!r}; its rates are {', '.join(RATES)}. {_PRICE_HINT}"
            )
        if name in rates:
            raise UsageError(f"A price gives {name!r} twice, under two spellings. Keep one. {_PRICE_HINT}")
        rates[name] = _read_rate(spelling, value)
    if not rates:
        raise UsageError(f"{dict(mapping)!r} names no rate. {_PRICE_HINT} A free model's rates are 0.")
    return rates


def _read_rate(name: str, value: Json) -> Decimal:
    try:
        rate = Decimal(str(value))  # Going through str keeps 0.1 exact.
    except InvalidOperation:
        rate = Decimal("NaN")
    if not rate.is_finite() or not 0 <= rate <= 1_000_000_000:
        raise UsageError(
            f"A price's {name!r} must be a number from 0 to a billion, not {value!r}. {_PRICE_HINT}"
        )
    return rate
