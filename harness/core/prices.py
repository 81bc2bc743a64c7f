"""What a model charges, and what one call to it costs. All sums are in USD."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Context, Decimal, InvalidOperation
from typing import NamedTuple

from harness.core.errors import UsageError
from harness.core.exchange import Json
from harness.core.usage import Usage

_PER_MILLION = (
    "input",
    "output",
    "cache_read",
    "cache_write",
    "cache_write_1h",
    "input_audio",
    "output_audio",
)
_PER_THOUSAND = ("web_searches", "requests")
RATES = _PER_MILLION + _PER_THOUSAND
# The agent shares this thread, and may have set a precision that suits its own sums.
_EXACT = Context(prec=40)
_FORM = 'Write a price as {"input": 0.1, "output": 0.4}, in USD per million tokens.'
_TIER_FORM = (
    'Write them as [{"above": 200000, "input": 6, "output": 22.5}], where "above" counts input tokens.'
)


class Tier(NamedTuple):
    """Rates that replace the usual ones, for every token of a call whose input is long."""

    above: int
    rates: "Price"


@dataclass(frozen=True, slots=True)
class Price:
    """Per million tokens, but for `web_searches` and `requests`, which are per thousand."""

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

    def at(self, input_tokens: int) -> "Price":
        """The rates in force for a call with that much input."""
        price = self
        for tier in sorted(self.tiers, key=lambda tier: tier.above):
            if input_tokens > tier.above:
                price = replace(price, **_set_rates(tier.rates))
        return price

    def to_json(self) -> dict[str, Json]:
        data: dict[str, Json] = {name: str(rate) for name, rate in _set_rates(self).items()}
        if self.tiers:
            data["tiers"] = [{"above": tier.above, **tier.rates.to_json()} for tier in self.tiers]
        return data

    @classmethod
    def from_json(cls, mapping: Json) -> "Price":
        """Reads what `to_json` writes, and what a user writes in the `prices` option."""
        if not isinstance(mapping, Mapping):
            raise UsageError(f"{mapping!r} is not a price. {_FORM}")
        tiers = mapping.get("tiers", ())
        if not isinstance(tiers, list | tuple):
            raise UsageError(f"A price's 'tiers' must be a list, not {tiers!r}. {_TIER_FORM}")
        return cls(**_read_rates(mapping, but="tiers"), tiers=tuple(map(_read_tier, tiers)))


def rate_named(spelling: object) -> str | None:
    """The rate that goes by this name, here or in genai-prices."""
    for names, unit in ((_PER_MILLION, "mtok"), (_PER_THOUSAND, "kcount")):
        for name in names:
            if spelling in (name, f"{name}_{unit}"):
                return name
    return None


def price_key(usage: Usage) -> str | None:
    """The name under which this call's price is kept."""
    if not usage.model:
        return None
    return f"{usage.model}@{usage.service_tier}" if usage.service_tier else usage.model


def cost(usage: Usage, price: Price | None) -> Decimal | None:
    """None if the usage is unknown, or a rate that it needs."""
    if price is None or usage.input_tokens is None or usage.output_tokens is None:
        return None
    price = price.at(usage.input_tokens) if price.tiers else price
    read = usage.cache_read_tokens or 0
    written_1h = usage.cache_write_1h_tokens or 0
    written = max(usage.cache_write_tokens or 0, written_1h)
    heard = usage.input_audio_tokens or 0
    spoken = usage.output_audio_tokens or 0
    # Each row is a count and the rates that may apply to it, best first. Some hosts count one
    # token as both read and written, so the parts of a total can exceed it.
    charges = (
        (max(usage.input_tokens - read - written - heard, 0), price.input),
        (read, price.cache_read, price.input),
        (written - written_1h, price.cache_write, price.input),
        (written_1h, price.cache_write_1h, price.cache_write, price.input),
        (heard, price.input_audio, price.input),
        (max(usage.output_tokens - spoken, 0), price.output),
        (spoken, price.output_audio, price.output),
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


def _set_rates(price: Price) -> dict[str, Json]:
    return {name: rate for name in RATES if (rate := getattr(price, name)) is not None}


def _read_tier(tier: Json) -> Tier:
    above = tier.get("above") if isinstance(tier, Mapping) else None
    if type(above) is not int or above < 0:
        raise UsageError(f"{tier!r} in a price's 'tiers' has no whole number for 'above'. {_TIER_FORM}")
    return Tier(above, Price(**_read_rates(tier, but="above")))


def _read_rates(mapping: Mapping[str, Json], but: str) -> dict[str, Json]:
    rates = {}
    for spelling, value in mapping.items():
        if spelling == but:
            continue
        name = rate_named(spelling)
        if name is None:
            raise UsageError(f"A price has no field {spelling!r}; its rates are {', '.join(RATES)}. {_FORM}")
        if name in rates:
            raise UsageError(f"A price gives {name!r} twice, under two spellings. Keep one. {_FORM}")
        rates[name] = _read_rate(spelling, value)
    if not rates:
        raise UsageError(f"{dict(mapping)!r} names no rate. {_FORM} A free model's rates are 0.")
    return rates


def _read_rate(name: str, value: Json) -> Decimal:
    try:
        rate = Decimal(str(value))  # By way of text, so that 0.1 is exactly a tenth.
    except InvalidOperation:
        rate = Decimal("NaN")
    if not rate.is_finite() or not 0 <= rate <= 1_000_000_000:
        raise UsageError(f"A price's {name!r} must be a number from 0 to a billion, not {value!r}. {_FORM}")
    return rate
