"""Stores the standard library's scalar types, such as dates, decimals, paths and bytes, as readable text."""

import base64
import datetime as dt
import ipaddress
import pathlib
import re
import uuid
import zlib
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from harness.core.exchange import Json
from harness.core.placeholders import PLACEHOLDER

_DURATION = re.compile(r"(-?)P(\d+)DT(\d+)(?:\.(\d{6}))?S")


class _Scalar(NamedTuple):
    cls: type
    write: Callable[[Any], str]
    read: Callable[[str], Any]


def _write_duration(value: dt.timedelta) -> str:
    size = abs(value)
    fraction = f".{size.microseconds:06}" if size.microseconds else ""
    return f"{'-' if value.days < 0 else ''}P{size.days}DT{size.seconds}{fraction}S"


def _read_duration(text: str) -> dt.timedelta:
    match = _DURATION.fullmatch(text)
    if match is None:
        raise ValueError(f"{text!r} is not a duration such as P1DT30S")
    size = dt.timedelta(int(match[2]), int(match[3]), int(match[4] or 0))
    return -size if match[1] else size


def _read_fraction(text: str) -> Fraction:
    """Parse a fraction. `Fraction(text)` is avoided because it would compute every digit of 1e999999999."""
    return Fraction(*map(int, text.split("/")))


# The first match wins, so a subclass must come before its base.
_SCALARS = {
    "datetime": _Scalar(dt.datetime, lambda value: value.isoformat(), dt.datetime.fromisoformat),
    "date": _Scalar(dt.date, lambda value: value.isoformat(), dt.date.fromisoformat),
    "time": _Scalar(dt.time, lambda value: value.isoformat(), dt.time.fromisoformat),
    "timedelta": _Scalar(dt.timedelta, _write_duration, _read_duration),
    "decimal": _Scalar(Decimal, str, Decimal),
    "fraction": _Scalar(Fraction, str, _read_fraction),
    "complex": _Scalar(complex, str, complex),
    "uuid": _Scalar(uuid.UUID, str, uuid.UUID),
    "path": _Scalar(type(pathlib.Path()), str, pathlib.Path),
    "posix_path": _Scalar(pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    "windows_path": _Scalar(pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    "ipv4_interface": _Scalar(ipaddress.IPv4Interface, str, ipaddress.IPv4Interface),
    "ipv6_interface": _Scalar(ipaddress.IPv6Interface, str, ipaddress.IPv6Interface),
    "ipv4": _Scalar(ipaddress.IPv4Address, str, ipaddress.IPv4Address),
    "ipv6": _Scalar(ipaddress.IPv6Address, str, ipaddress.IPv6Address),
    "ipv4_network": _Scalar(ipaddress.IPv4Network, str, ipaddress.IPv4Network),
    "ipv6_network": _Scalar(ipaddress.IPv6Network, str, ipaddress.IPv6Network),
}
_READERS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "int": lambda text: int(text, 16),
    **{tag: scalar.read for tag, scalar in _SCALARS.items()},
}
# A redaction placeholder cannot be parsed as these types, so a redacted value is replayed as a dummy.
_DUMMIES: dict[str, Callable[[int], Any]] = {
    "datetime": lambda number: dt.datetime(2000, 1, 1) + dt.timedelta(seconds=number),
    "date": lambda number: dt.date(2000, 1, 1) + dt.timedelta(number % 1_000_000),
    "time": lambda number: (dt.datetime(2000, 1, 1) + dt.timedelta(microseconds=number)).time(),
    "timedelta": lambda number: dt.timedelta(seconds=number),
    "uuid": lambda number: uuid.UUID(int=number, version=4),
    "float": float,
    "int": int,
}
TAGS = frozenset({*_READERS, "bytes", "bytearray"})


def write(value: Any, *, subclasses: bool) -> Json:
    """Return the stored form of a scalar, or None for any other value.

    With `subclasses`, an instance of a subclass is stored as its base type.
    """
    cls = type(value)
    if cls in (bytes, bytearray):
        return {"$type": cls.__name__, **write_bytes(value)}
    # While freezegun is active, every date is an instance of its own subclass.
    subclasses = subclasses or cls.__module__ == "freezegun.api"
    for tag, scalar in _SCALARS.items():
        if cls is scalar.cls or (subclasses and issubclass(cls, scalar.cls)):
            return {"$type": tag, "value": scalar.write(value), **_zone_details(value)}
    return None


def read(tagged: dict[str, Json]) -> Any:
    """Rebuild a scalar whose tag is one of `TAGS`."""
    tag = tagged["$type"]
    if tag == "bytes":
        return read_bytes(tagged)
    if tag == "bytearray":
        return bytearray(read_bytes(tagged))
    text = tagged["value"]
    if PLACEHOLDER.search(text) and not tag.endswith("path"):
        value = (_DUMMIES.get(tag) or _SCALARS[tag].cls)(zlib.crc32(text.encode()))
    else:
        value = _READERS[tag](text)
    if "zone" in tagged:
        from zoneinfo import ZoneInfo

        value = value.replace(tzinfo=ZoneInfo(tagged["zone"]))
    if tagged.get("fold"):
        value = value.replace(fold=1)
    return value


def _zone_details(value: Any) -> dict[str, Json]:
    zone = getattr(value, "tzinfo", None)
    details = {"zone": getattr(zone, "key", None), "fold": getattr(value, "fold", 0)}
    return {name: detail for name, detail in details.items() if detail}


def write_bytes(value: bytes | bytearray) -> dict[str, Json]:
    """Return bytes as text where possible, so that redaction can search them, and otherwise as base64."""
    try:
        return {"value": value.decode()}
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def read_bytes(tagged: dict[str, Json]) -> bytes:
    """Return the bytes that `write_bytes` stored."""
    if PLACEHOLDER.search(tagged.get("base64", "")):
        # The value was redacted. The dummy is invalid UTF-8, like the original, and holds no placeholder,
        # so it is described in the same way as the original was.
        return b"\xff" + str.encode(tagged["base64"]).lower()
    if "base64" in tagged:
        return base64.b64decode(tagged["base64"], validate=True)
    return str.encode(tagged["value"], errors="surrogateescape")
