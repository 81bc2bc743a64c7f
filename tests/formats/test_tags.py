"""The stored forms of format 1 that no fixture holds. Like the fixtures, they never change."""

import ipaddress
import json
from pathlib import PurePosixPath

import numpy as np
import pytest

from harness.taps.functions import decode, encode, scalars
from tests.formats.accounts import FORMAT_1

AS_TEXT = {
    "posix_path": (PurePosixPath, "/a/b"),
    "ipv4_interface": (ipaddress.IPv4Interface, "192.0.2.1/24"),
    "ipv4_network": (ipaddress.IPv4Network, "192.0.2.0/24"),
    "ipv6": (ipaddress.IPv6Address, "2001:db8::1"),
    "ipv6_interface": (ipaddress.IPv6Interface, "2001:db8::1/64"),
    "ipv6_network": (ipaddress.IPv6Network, "2001:db8::/64"),
}
FORMS = [
    *((cls(text), {"$type": tag, "value": text}) for tag, (cls, text) in AS_TEXT.items()),
    (np.array([[1, 2]], "<i4"), {"$type": "numpy", "value": [[1, 2]], "dtype": "<i4", "shape": [1, 2]}),
    (np.float32(0.5), {"$type": "numpy", "value": 0.5, "dtype": "<f4"}),
]


@pytest.mark.parametrize(("value", "stored"), FORMS, ids=[stored["$type"] for _, stored in FORMS])
def test_a_value_has_its_stored_form(value, stored):
    assert encode(value) == stored
    assert repr(decode(stored)) == repr(value)


def test_bytes_that_are_not_utf_8_may_be_stored_as_text():
    assert decode({"$type": "bytes", "value": "\udcffé"}) == b"\xff\xc3\xa9"


def test_the_tag_of_each_single_value_is_pinned():
    held = (FORMAT_1 / "cassettes/values.jsonl").read_text("utf-8")
    assert {tag for tag in scalars.TAGS if f'"$type":{json.dumps(tag)}' not in held} <= AS_TEXT.keys()
