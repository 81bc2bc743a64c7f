"""Reads and replaces the JSON body of a request that is about to be sent."""

import json
from dataclasses import replace

from harness.core.exchange import Json, WireRequest, header
from harness.dialects.values import parse

_FRAMING_HEADERS = ("content-length", "content-encoding", "transfer-encoding")
_BODY_SIGNATURES = ("x-amz-content-sha256", "x-content-sha256", "content-md5", "content-digest", "digest")


def json_body(wire: WireRequest) -> Json:
    """Return the parsed body, or None if it is compressed or is not JSON."""
    return None if header(wire.headers, "content-encoding") else parse(wire.content)


def with_json_body(wire: WireRequest, body: Json) -> WireRequest:
    """Return the request with another body, and with the headers that frame it."""
    content = json.dumps(body, separators=(",", ":")).encode()
    headers = [(name, value) for name, value in wire.headers if name not in _FRAMING_HEADERS]
    return replace(wire, headers=(*headers, ("content-length", str(len(content)))), content=content)


def is_signed(wire: WireRequest) -> bool:
    """Return whether a header vouches for the body, so that the server would reject a changed one."""
    is_aws = (header(wire.headers, "authorization") or "").startswith("AWS4-")
    return is_aws or any(name in _BODY_SIGNATURES for name, _ in wire.headers)
