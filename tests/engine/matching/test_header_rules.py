"""Which request headers are compared, and in what form."""

import pytest

from harness.engine.matching import headers
from harness.engine.matching.headers import PRESENT, compared_headers


@pytest.mark.parametrize(
    ("name", "value", "compared"),
    [
        ("x-shop", " Acme ", "Acme"),
        ("x-shop", "b,a", "b,a"),
        ("x-shop", "1750000000", "1750000000"),
        ("user-agent", "httpx", None),
        ("accept", "*/*", None),
        ("priority", "u=1, i", None),
        ("priority", "high", "high"),
        ("x-shop", "u=1, i", "u=1, i"),
        ("x-sent-at", "1750000000", None),
        ("x-timezone", "UTC", "UTC"),
        ("content-type", "Text/Plain; charset=UTF-8", "text/plain"),
        ("cookie", "b=2; _ga=7;a=1", "a=1; b=2"),
        ("cookie", "_ga=7", None),
        ("idempotency-key", "k1", PRESENT),
        ("accept", "b, a", "a, b"),
        ("anthropic-beta", "b,a", "a, b"),
        ("x-api-key", "k", "k"),
    ],
)
def test_a_header_is_compared_in_a_form_that_no_client_changes(name, value, compared):
    assert compared_headers((("x-b3-sampled", "1"), (name, value))).get(name) == compared


def test_a_repeated_header_keeps_every_value():
    assert compared_headers((("x-tag", "a"), ("x-tag", "b"))) == {"x-tag": "a, b"}


def test_a_content_type_means_nothing_without_a_body():
    assert compared_headers((("content-type", "text/plain"),), has_body=False) == {}


def test_any_credential_of_a_model_call_does_as_well():
    sent = (("x-api-key", "k"), ("x-title", "Shop"), ("x-shop", "Acme"))
    assert compared_headers(sent, is_model=True) == {"authorization": PRESENT, "x-shop": "Acme"}


@pytest.mark.parametrize(
    ("name", "role", "is_credential"),
    [
        ("host", "noise", False),
        ("x-shop", "plain", False),
        ("authorization", "credential", True),
        ("x-api-key", "credential", True),
        ("x-shop-token", "credential", True),
    ],
)
def test_a_name_gives_the_role(name, role, is_credential):
    headers.role_of_header.cache_clear()
    assert (headers.role_of_header(name), headers.is_credential(name)) == (role, is_credential)


def test_cookies_are_credentials_that_are_known_by_name():
    assert headers.is_credential("cookie")
    assert headers.cookie_names("a=1=2; b=3") == "a; b"


def test_sdks_set_their_own_versions():
    assert headers.is_set_by_sdks("anthropic-version") and not headers.is_set_by_sdks("x-shop")


@pytest.mark.parametrize(
    ("name", "recorded", "expected"),
    [
        ("cookie", None, True),
        ("x-tenant", None, True),
        ("x-shop-key", None, True),
        ("openai-organization", None, True),
        ("x-idempotency-id", None, True),
        ("x-shop", None, False),
        ("x-shop", "Acme", False),
        ("x-shop-project", None, True),
        ("x-shop", "REDACTED", True),
        ("x-shop", "Bearer __SECRET_1__", True),
        ("x-shop", "test-tenant", True),
    ],
)
def test_what_a_vcrpy_filter_may_have_changed(name, recorded, expected):
    assert headers.may_be_filtered(name, recorded) is expected
