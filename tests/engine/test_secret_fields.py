"""Fields whose names are short or ambiguous. All the credentials are made up."""

import json

import pytest

from tests.engine.test_secret_forms import HEX, MIXED, http, scrubber


@pytest.mark.parametrize(
    ("value", "secret"),
    [
        ({"pat": MIXED}, MIXED),
        ({"githubPat": HEX}, HEX),
        ({"tokens": [MIXED, HEX]}, HEX),
        ({"refresh_tokens": [MIXED]}, MIXED),
        ({"totp_seed": "PLUMTREELANTERNS"}, "PLUMTREELANTERNS"),
        ({"mfaSeed": "PLUMTREELANTERNS"}, "PLUMTREELANTERNS"),
    ],
)
def test_a_credential_in_a_field_is_redacted(value, secret):
    for form in (value, json.dumps(value), str(value)):
        assert secret not in str(scrubber().json([form]))
    assert secret.encode() not in scrubber().reply(http(json.dumps(value).encode())).body


@pytest.mark.parametrize(
    "value",
    [
        {"pat": "[a-z]+", "path": MIXED, "compat": MIXED, "seed": MIXED},
        {"tokens": ["The", " undersecretary", "undersecretary", "##ization", "2024", "<|endoftext|>"]},
        {"tokens": [101, 2023], "max_tokens": 5},
    ],
)
def test_a_lookalike_is_kept(value):
    assert scrubber().json([value, json.dumps(value)]) == [value, json.dumps(value)]


def test_different_tokens_stay_comparable():
    assert scrubber().json({"tokens": [MIXED]}) != scrubber().json({"tokens": [HEX]})
