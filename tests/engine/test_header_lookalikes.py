"""Headers that are named like noise, but that choose what a request does."""

import pytest

from harness.engine.matching.headers import compared_headers


@pytest.mark.parametrize(
    ("name", "value", "is_compared"),
    [
        ("x-payment-request-id", "pr_1", True),
        ("x-ms-client-request-id", "1", False),
        ("x-req-id", "1", False),
        ("x-effective-date", "2020-01-01T00:00:00Z", True),
        ("x-schedule-at", "1800000000", True),
        ("x-request-time", "1800000000", False),
        ("priority", "urgent", True),
        ("priority", "u=1, i", False),
    ],
)
def test_which_are_compared(name, value, is_compared):
    assert bool(compared_headers(((name, value),))) is is_compared
