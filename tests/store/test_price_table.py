import re
import subprocess
import sys
from dataclasses import asdict, replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, partial

import genai_prices
import pytest
from genai_prices.data import providers
from genai_prices.data_snapshot import DataSnapshot, set_custom_snapshot
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.prices import Price, cost
from harness.core.usage import Usage
from harness.store.price_table import look_up, table_version

WHEN = datetime(2026, 11, 1, 12, tzinfo=UTC)
OPENAI = "https://api.openai.com/v1/chat/completions"
ANTHROPIC = "https://api.anthropic.com/v1/messages"
OPENROUTER = "https://openrouter.ai/api/v1/chat/completions"
LOCAL = "http://127.0.0.1:8080/v1/chat/completions"
# The table knows hosts by patterns. Most are a plain URL, and these stand for the rest.
SAMPLE_URLS = {
    "anthropic": ANTHROPIC,
    "aws": "https://bedrock-runtime.us-east-1.amazonaws.com/",
    "azure": "https://x.openai.azure.com/",
    "cloudflare": "https://api.cloudflare.com/client/v4/accounts/x/ai/",
    "cohere": "https://api.cohere.com/",
    "databricks": "https://x.azuredatabricks.net/serving-endpoints/",
    "google": "https://generativelanguage.googleapis.com/",
    "minimax": "https://api.minimax.io/",
    "modal": "https://x.modal.run/",
    "openrouter": OPENROUTER,
}


def url_of(provider):
    return SAMPLE_URLS.get(provider.id) or provider.api_pattern.replace("\\", "").replace("(?:/|$)", "/")


@cache
def priced():
    """Every (model, URL) in the table that gets a price."""
    names = [(model.id, url_of(provider)) for provider in providers for model in provider.models]
    found = [
        (name, url) for name, url in names if (price := look_up(Usage(name), url, WHEN)) and price.output
    ]
    assert len(found) > 0.75 * len(names)
    # The table lacks the fee of OpenAI's search models, which tests/money checks.
    return [(name, url) for name, url in found if not re.search("gpt-.*-search-(preview|api)", name)]


def theirs(usage, url, when, context=None):
    counts = {name: value for name, value in asdict(usage).items() if isinstance(value, int)}
    calculate = partial(genai_prices.calc_price, genai_request_timestamp=when, price_context=context)
    try:
        return calculate(genai_prices.Usage(**counts), usage.model, provider_api_url=url).total_price
    except LookupError:  # A few entries do not answer to their own id.
        return calculate(genai_prices.Usage(**counts), usage.model).total_price


def test_every_model_costs_what_genai_prices_says():
    for name, url in priced():
        price = look_up(Usage(name), url, WHEN)
        assert Price.from_json(price.to_json()) == price
        edges = [tier.above + step for tier in price.tiers for step in (0, 1)]
        for size in (5000, *edges):
            usage = Usage(name, size, 700, 1100, 500, 200, web_searches=3 if price.web_searches else None)
            assert cost(usage, price) == theirs(usage, url, WHEN), name


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.integers(0, 10**6),
    st.lists(st.integers(0, 200_000), min_size=6, max_size=6),
    st.datetimes(datetime(2025, 1, 1), datetime(2027, 6, 1), timezones=st.just(UTC)),
    st.booleans(),
)
def test_any_usage_at_any_time_costs_what_genai_prices_says(pick, counts, when, audio):
    name, url = priced()[pick % len(priced())]
    fresh, read, written, written_1h, output, spoken = counts
    usage = Usage(name, fresh + read + written + written_1h, output + spoken)
    if audio:  # Not with a cache as well, where genai-prices asks how the two overlap.
        usage = replace(usage, input_audio_tokens=read, output_audio_tokens=spoken)
    else:
        usage = replace(
            usage,
            cache_read_tokens=read,
            cache_write_tokens=written + written_1h,
            cache_write_1h_tokens=written_1h,
        )
    assert cost(usage, look_up(usage, url, when)) == theirs(usage, url, when)


def test_every_service_tier_costs_what_genai_prices_says():
    compared = set()
    for provider in providers:
        url = url_of(provider)
        for model in provider.models:
            for variant in model.price_variants or ():
                usage = Usage(model.id, 300_000, 700, 1100, service_tier=next(iter(variant.when.values())))
                if (ours := cost(usage, look_up(usage, url, WHEN))) is not None:
                    assert ours == theirs(usage, url, WHEN, variant.when), model.id
                    compared.update(variant.when.items())
    assert compared >= {("service_tier", "flex"), ("service_tier", "priority"), ("speed", "fast")}


def test_the_date_decides():
    before, after = (look_up(Usage("o3"), OPENAI, datetime(2025, 6, day, tzinfo=UTC)) for day in (9, 10))
    assert (before.input, after.input) == (10, 2)


@pytest.mark.parametrize(("profile", "rate"), [("us", "3.3"), ("global", "3")])
def test_bedrocks_route_decides_the_price_behind_any_host(profile, rate):
    url = f"https://gateway.example/model/{profile}.anthropic.claude-sonnet-4-5-20250929-v1%3A0/invoke"
    assert look_up(Usage("claude-sonnet-4-5-20250929"), url, WHEN).input == Decimal(rate)


def test_a_model_behind_an_unknown_host_is_found_by_name():
    assert look_up(Usage("gpt-4o-2024-08-06"), LOCAL, WHEN).input == Decimal("2.5")


@pytest.mark.parametrize(
    ("usage", "url"),
    [
        (Usage(), OPENAI),
        (Usage("scripted"), LOCAL),
        (Usage("gpt-4o", service_tier="scale"), OPENAI),
        (Usage("gpt-5", service_tier="priority"), "https://x.openai.azure.com/"),
        (Usage("qwen-3-coder-480b"), "https://api.cerebras.ai/v1"),
        (Usage("whisper-1"), OPENAI),
        (Usage("gemini-2.5-flash-image"), LOCAL),
    ],
    ids=[
        "no name",
        "not listed",
        "tier not listed",
        "reseller's tier",
        "no rates",
        "by the hour",
        "image tokens",
    ],
)
def test_unknown(usage, url):
    assert look_up(usage, url, WHEN) is None


def test_a_model_that_is_listed_as_free_costs_nothing():
    router = next(provider for provider in providers if provider.id == "openrouter")
    usage = Usage(next(model.id for model in router.models if model.id.endswith(":free")), 100, 100)
    assert cost(usage, look_up(usage, OPENROUTER, WHEN)) == 0


def test_the_agents_own_table_is_not_used():
    set_custom_snapshot(DataSnapshot([], from_auto_update=True))
    try:
        assert look_up(Usage("gpt-4o"), OPENAI, WHEN) is not None
    finally:
        set_custom_snapshot(None)


def test_the_table_is_not_loaded_until_a_price_is_needed():
    code = (
        "import sys, harness.store.price_table as t; print(t.table_version(), 'genai_prices' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True).strip() == f"{table_version()} False"
    )
    assert table_version() == f"genai-prices {genai_prices.__version__}"
