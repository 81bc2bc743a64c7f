"""Adds to the price table what it leaves out: regional premiums, some fees, and where it does not apply.

The figures are those of litellm's price file and of the table's own comments. Tests compare them with both.
"""

import re
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from urllib.parse import urlsplit

from harness.core.lazy import lazy_regex
from harness.core.prices import TOKEN_RATES, Price, Tier
from harness.core.usage import Usage
from harness.dialects.providers import vertex_location

_REGIONAL_PREMIUM = Decimal("1.1")
# Each provider charges for regional processing only from some generation of its models on.
_PREMIUM_ON_VERTEX = lazy_regex(
    r"claude-(?!3|(sonnet|opus)-4(-[01]|-\d{8}|$)|4-(sonnet|opus))"
    r"|gemini-(3\.1-flash-(lite|image)|3\.[5-9]-flash|[4-9])(?!.*-(tts|live))"
)
_PREMIUM_AT_OPENAI = lazy_regex(r"gpt-(5\.[4-9]|[6-9]|realtime-2\.[1-9])")
_REGIONAL_OPENAI_HOSTS = ("eu.api.openai.com", "us.api.openai.com")
# These models search on every call, and their usage does not say so. The fees are per thousand calls.
_SEARCH_FEES = (
    (lazy_regex(r"gpt-4o(-mini)?-search-preview"), Decimal(25)),
    (lazy_regex(r"gpt-5-search-api"), Decimal(10)),
)
_HAS_LONG_CACHE = lazy_regex(r"gpt-(5\.6|6(\.[12])?)(-|$)")
_BEFORE_REROUTING = datetime(2026, 11, 30, tzinfo=UTC)
_OPEN_WEIGHTS = lazy_regex(
    r"[-_:.x]\d+(\.\d+)?b\b|:latest$|gguf|gpt-oss|gemma|llama|deepseek-[rv]\d", re.IGNORECASE
)


def is_open_weights(name: str) -> bool:
    """Return whether anyone can serve this model, so that its name alone says nothing of its price."""
    return _OPEN_WEIGHTS.search(name) is not None


def price_date(comments: str, url: str, when: datetime) -> datetime:
    """Return the date whose rates apply.

    The table has one entry for the Gemini API and Vertex AI. The Gemini API now routes some old models to
    newer ones and bills those, while Vertex AI still serves them at the old rates.
    """
    if "rerouting" in comments and vertex_location(url):
        return min(when, _BEFORE_REROUTING)
    return when


def corrected(price: Price, model: str, comments: str, usage: Usage, url: str) -> Price | None:
    """Return the table's price for the model with that id as it applies to a call, or None if it may not."""
    for pattern, fee in _SEARCH_FEES:
        if pattern.search(model) and price.requests is None and not usage.web_searches:
            price = replace(price, requests=fee)
    # Where the table gives the 12-hour rate as twice the input rate, the two sources disagree.
    if _HAS_LONG_CACHE.match(model) and "12-hour rate (2x input)" not in comments:
        price = _with_long_cache(price)
    if usage.region not in (None, "us"):
        return None
    return _scaled(price, _REGIONAL_PREMIUM) if usage.region or _has_premium(model, usage, url) else price


def _has_premium(model: str, usage: Usage, url: str) -> bool:
    if vertex_location(url) not in (None, "global"):
        # A preview has no premium, and may share its entry in the table with a model that has.
        return bool(_PREMIUM_ON_VERTEX.match(model)) and "-preview" not in (usage.model or "")
    return urlsplit(url).hostname in _REGIONAL_OPENAI_HOSTS and _PREMIUM_AT_OPENAI.match(model) is not None


def _with_long_cache(price: Price) -> Price:
    tiers = tuple(Tier(tier.above, _with_long_cache(tier.rates)) for tier in price.tiers)
    return replace(price, cache_write_12h=price.cache_write and 2 * price.cache_write, tiers=tiers)


def _scaled(price: Price, factor: Decimal) -> Price:
    """Return the price with its token rates multiplied. Fees for searches have no premium."""
    rates = {name: rate * factor for name in TOKEN_RATES if (rate := getattr(price, name)) is not None}
    tiers = tuple(Tier(tier.above, _scaled(tier.rates, factor)) for tier in price.tiers)
    return replace(price, **rates, tiers=tiers)
