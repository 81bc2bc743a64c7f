from decimal import Decimal, localcontext

import pytest

from harness.core.errors import UsageError
from harness.core.prices import Price, cost, price_key
from harness.core.usage import Usage

PLAIN = Price.from_json({"input": 3, "output": 15})
MILLION = 1_000_000


def test_each_token_is_charged_once_at_its_own_rate():
    rates = {
        "cache_read": 0.3,
        "cache_write": 3.75,
        "cache_write_1h": 6,
        "input_audio": 40,
        "output_audio": 80,
    }
    price = Price.from_json(PLAIN.to_json() | rates | {"web_searches": 10, "requests": 5})
    usage = Usage("m", 1000, 100, 400, 300, 100, 50, 10, reasoning_tokens=60, web_searches=2)
    # 250 fresh, 400 read, 200 and 100 written, 50 audio in; 90 output, 10 audio out; 2 searches; 1 request.
    assert cost(usage, price) * MILLION == 750 + 120 + 750 + 600 + 2000 + 1350 + 800 + 20_000 + 5000


def test_a_missing_cache_or_audio_rate_falls_back():
    assert cost(Usage("m", 1000, 100, 400, 300, 100, 50, 10), PLAIN) == cost(Usage("m", 1000, 100), PLAIN)


def test_cache_counts_that_overlap_earn_no_refund():
    price = Price.from_json({"input": 3, "cache_read": 1, "cache_write": 1})
    assert cost(Usage("m", 100, 0, 90, 90), price) * MILLION == 180


@pytest.mark.parametrize(
    ("usage", "price"),
    [
        (Usage("m"), PLAIN),
        (Usage("m", 10), PLAIN),
        (Usage("m", None, 10), PLAIN),
        (Usage("m", 10, 10), None),
        (Usage("m", 10, 10), Price(input=Decimal(1))),
        (Usage("m", 10, 10, web_searches=1), PLAIN),
    ],
)
def test_unknown_is_not_free(usage, price):
    assert cost(usage, price) is None


def test_a_tier_reprices_the_whole_call():
    tiers = [{"above": 2000, "output": 30}, {"above": 1000, "input": 6}]
    price = Price.from_json(PLAIN.to_json() | {"tiers": tiers})
    costs = [cost(Usage("m", size, 1), price) * MILLION for size in (1000, 1001, 2001)]
    assert costs == [3000 + 15, 6006 + 15, 12006 + 30]
    assert Price.from_json(price.to_json()) == price


def test_the_agents_decimal_precision_does_not_matter():
    with localcontext(prec=2):
        assert cost(Usage("m", 12345, 0), PLAIN) == Decimal("0.037035")


def test_price_key():
    usages = [Usage(), Usage("m"), Usage("m", service_tier="flex")]
    assert [price_key(usage) for usage in usages] == [None, "m", "m@flex"]


def test_what_a_user_writes():
    price = Price.from_json({"input_mtok": 0.1, "output": "0.40", "cache_read": 0, "web_searches_kcount": 10})
    assert price.to_json() == {"input": "0.1", "output": "0.40", "cache_read": "0", "web_searches": "10"}


@pytest.mark.parametrize(
    ("written", "words"),
    [
        (0.1, "0.1 is not a price"),
        ({}, "names no rate"),
        ({"inptu": 1}, "no field 'inptu'"),
        ({"input": 1, "input_mtok": 1}, "'input' twice"),
        *[({"output": bad}, "'output' must be") for bad in (-1, "$3", True, None, [1], "nan", "1e99")],
        ({"input": 1, "tiers": 5}, "'tiers' must be a list"),
        ({"input": 1, "tiers": [{"input": 2}]}, "'above'"),
        ({"input": 1, "tiers": [{"above": 9, "input": "x"}]}, "'input' must be"),
    ],
)
def test_a_bad_price_names_the_field_and_shows_the_form(written, words):
    with pytest.raises(UsageError, match=words) as caught:
        Price.from_json(written)
    assert '"output": ' in str(caught.value)
