"""Looks up model prices in the table that ships with genai-prices. It never uses the network."""

from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, Any

from harness.core.prices import Price, Tier, rate_named
from harness.core.usage import Usage
from harness.dialects.parsing import bedrock_model
from harness.dialects.providers import is_ollama
from harness.store.price_corrections import corrected, is_open_weights, price_date

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo, ModelPrice, Provider

# This is safe to ignore, because a search of stored files is counted as a sub-call.
_IGNORED_RATES = ("storage_searches_kcount",)
# The table's names for what `Usage` calls a service tier.
_TIER_SELECTORS = ("service_tier", "speed", "processing")


@cache
def table_version() -> str:
    """Return the name and version of the price table, for a cassette's header."""
    from importlib.metadata import version

    return f"genai-prices {version('genai-prices')}"


def look_up(usage: Usage, url: str, when: datetime) -> Price | None:
    """Return the model's price at that time, or None if the table cannot price the whole call."""
    if not usage.model or is_ollama(url) or (found := _find_model(usage.model, url)) is None:
        return None
    provider, model = found
    comments = model.price_comments or ""
    when = price_date(comments, url, when)
    context = None
    if usage.service_tier:
        context = _tier_context(provider, model, usage.service_tier, when)
        if context is None:
            return None
    price = _price(model, model.get_prices(when, context))
    return price and corrected(price, model.id, comments, usage, url)


@cache
def _table() -> "DataSnapshot":
    from genai_prices.data import providers
    from genai_prices.data_snapshot import DataSnapshot

    # Build our own snapshot. The agent under test may have replaced the library's shared one with a download.
    return DataSnapshot(providers, from_auto_update=False)


def _find_model(name: str, url: str) -> "tuple[Provider, ModelInfo] | None":
    if (bedrock_name := bedrock_model(url)) is not None:
        # Only the URL's path says whether the profile is global or regional, so use it whatever the host is.
        for spelling in (bedrock_name, name):
            with suppress(LookupError):
                return _table().find_provider_model(spelling, None, "aws", None)
    name = name.removeprefix("models/")
    # A gateway's URL does not identify the provider, but the name of a model that only its maker serves does.
    for api_url in (url,) if is_open_weights(name) else (url, None):
        with suppress(LookupError):
            return _table().find_provider_model(name, None, None, api_url)
    return None


def _tier_context(
    provider: "Provider", model: "ModelInfo", tier: str, when: datetime
) -> dict[str, str] | None:
    """Return the context that selects a service tier's rates, or None if the table has none for it."""
    if not any(model is candidate for candidate in provider.models):
        return None  # A reseller's entry borrows the maker's standard rates, but not its tiers.
    for variant in model.price_variants or ():
        is_active = variant.constraint is None or variant.constraint.active(when)
        if is_active and any(variant.when == {selector: tier} for selector in _TIER_SELECTORS):
            return variant.when
    return None


def _price(model: "ModelInfo", entry: "ModelPrice") -> Price | None:
    from genai_prices.types import TieredPrices

    rates: dict[str, Any] = {}
    tiers: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    for spelling, rate in vars(entry).items():
        if rate is None or spelling in _IGNORED_RATES:
            continue
        name = rate_named(spelling)
        if name is None:
            return None  # It bills for something that `Usage` does not count, such as images or pages.
        if isinstance(rate, TieredPrices):
            rates[name] = rate.base
            for tier in rate.tiers:
                tiers[tier.start][name] = tier.price
        else:
            rates[name] = rate
    if not rates and _is_free(model):
        return Price(input=Decimal(0), output=Decimal(0))
    if "input" not in rates and "output" not in rates:
        return None
    return Price(**rates, tiers=tuple(Tier(above, Price(**tiers[above])) for above in sorted(tiers)))


def _is_free(model: "ModelInfo") -> bool:
    """Return whether a model is marked as free. Models with an unknown price have no rates either."""
    return (
        model.id.endswith(":free")
        or "(free)" in (model.name or "").lower()
        or "free of charge" in (model.price_comments or "").lower()
    )
