"""The stored forms of format 1 that no fixture holds. Like the fixtures, they never change."""

import ipaddress
import json
import sys
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import PurePosixPath
from types import SimpleNamespace

import pytest

from harness.taps.functions import decode, encode, scalars
from tests.formats.accounts import FORMAT_1

AS_TEXT = {
    "date": (date.fromisoformat, "2025-03-01"),
    "decimal": (Decimal, "12.50"),
    "posix_path": (PurePosixPath, "/a/b"),
    "ipv4_interface": (ipaddress.IPv4Interface, "192.0.2.1/24"),
    "ipv4_network": (ipaddress.IPv4Network, "192.0.2.0/24"),
    "ipv6": (ipaddress.IPv6Address, "2001:db8::1"),
    "ipv6_interface": (ipaddress.IPv6Interface, "2001:db8::1/64"),
    "ipv6_network": (ipaddress.IPv6Network, "2001:db8::/64"),
}


@pytest.mark.parametrize("tag", AS_TEXT)
def test_a_value_has_its_stored_form(tag):
    cls, text = AS_TEXT[tag]
    stored = {"$type": tag, "value": text}
    assert encode(cls(text)) == stored
    assert repr(decode(stored)) == repr(cls(text))


@dataclass
class Array:
    """What the harness uses of numpy, which the tests do not install."""

    items: object
    dtype: SimpleNamespace
    shape: tuple = ()

    def tolist(self):
        return self.items

    def reshape(self, shape):
        return ndarray(self.items, self.dtype, tuple(shape))

    def __getitem__(self, _):
        return generic(self.items, self.dtype)


ndarray, generic = (type(name, (Array,), {"__module__": "numpy"}) for name in ("ndarray", "generic"))


def array(items, dtype):
    return Array(items, SimpleNamespace(str=dtype, kind=dtype[1]))


def test_an_array_and_a_number_of_numpys_have_their_stored_forms(monkeypatch):
    monkeypatch.setitem(sys.modules, "numpy", SimpleNamespace(array=array))
    for value, stored in (
        (array([[1, 2]], "<i4").reshape([1, 2]), {"value": [[1, 2]], "dtype": "<i4", "shape": [1, 2]}),
        (array(0.5, "<f4")[()], {"value": 0.5, "dtype": "<f4"}),
    ):
        assert encode(value) == {"$type": "numpy", **stored}
        assert decode({"$type": "numpy", **stored}) == value


def test_bytes_that_are_not_utf_8_may_be_stored_as_text():
    assert decode({"$type": "bytes", "value": "\udcffé"}) == b"\xff\xc3\xa9"


def test_the_tag_of_each_single_value_is_pinned():
    held = (FORMAT_1 / "cassettes/values.jsonl").read_text("utf-8")
    assert {tag for tag in scalars.TAGS if f'"$type":{json.dumps(tag)}' not in held} <= AS_TEXT.keys()
