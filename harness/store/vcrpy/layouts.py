"""The layouts in which vcrpy, its older versions and its users' serializers keep an exchange.

Each function raises ValueError, with words for the user, where the data is in none of them.
"""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from io import BytesIO
from urllib.parse import urlencode, urlsplit, urlunsplit

from harness.core.exchange import Headers, HttpReply, Json, WireRequest, header
from harness.store.vcrpy.repair import restored_reply, with_request_type

_DEFAULT_PORTS = {"http": 80, "https": 443}


def interactions(document: Json) -> list[Json]:
    if isinstance(document, dict) and "interactions" in document:
        document = document["interactions"] or []
    elif isinstance(document, dict) and "requests" in document:
        requests, responses = document["requests"], document.get("responses")
        if not (isinstance(requests, list) and isinstance(responses, list)):
            raise ValueError("its `requests` and `responses` are not both lists")
        if len(requests) != len(responses):
            raise ValueError(f"it has {len(requests)} requests but {len(responses)} responses")
        return [{"request": one, "response": other} for one, other in zip(requests, responses, strict=True)]
    if not isinstance(document, list):
        raise ValueError("it has no list of `interactions`, so it is neither a cassette nor a vcrpy file")
    return document


def request_of(interaction: Json) -> WireRequest:
    message = _part(interaction, "request")
    method = message.get("method")
    if not isinstance(method, str) or not re.fullmatch(r"[A-Za-z-]+", method):
        raise ValueError("its request has no method")
    headers = _headers(message.get("headers"))
    body = message.get("parsed_body", message.get("body"))
    if isinstance(body, dict) and "x-www-form-urlencoded" in (header(headers, "content-type") or ""):
        body = body if _wrapper(body) else urlencode(body, doseq=True)
    content = _dumped(body) if "parsed_body" in message and not isinstance(body, str) else _bytes(body)
    return WireRequest(method.upper(), _url(message), with_request_type(headers, content), content)


def reply_of(interaction: Json, method: str) -> HttpReply:
    message = _part(interaction, "response")
    status = message.get("status_code", message.get("status"))
    status = str(status.get("code") if isinstance(status, dict) else status)
    if not re.fullmatch(r"[1-9][0-9][0-9]", status):
        raise ValueError("its response has no status code")
    if "parsed_body" in message:
        content = _dumped(message["parsed_body"])
    elif "content" in message or "body" in message:
        body = message.get("content", message.get("body"))
        content = b"" if body == {} else _bytes(body)  # The aiohttp stub's way of saying that there is none.
    else:
        raise ValueError("its response has no body, not even an empty one")
    return restored_reply(method, int(status), _headers(message.get("headers")), content)


def _part(interaction: Json, name: str) -> dict[str, Json]:
    message = interaction.get(name) if isinstance(interaction, dict) else None
    if not isinstance(message, dict):
        raise ValueError(f"it has no {name}")
    return message


def _url(message: dict[str, Json]) -> str:
    """As a tap would spell it."""
    url = message.get("uri", message.get("url"))
    if url is None and {"protocol", "host", "port", "path"} <= message.keys():  # Before vcrpy 1.0.
        url = "{protocol}://{host}:{port}{path}".format_map(message)
    if not isinstance(url, str) or not url:
        raise ValueError("its request has no uri")
    try:
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2].lower()
        host = host.rpartition(":")[0] if parts.port == _DEFAULT_PORTS.get(parts.scheme, -1) else host
    except ValueError:
        raise ValueError("its request's uri is not a URL") from None
    return urlunsplit((parts.scheme, host, parts.path or "/", parts.query, ""))


def _headers(given: Json) -> Headers:
    if isinstance(given, Mapping):
        given = list(given.items())
    if not isinstance(given, list | tuple):
        return ()  # Filtered out, or replaced by a word.
    pairs = (item.split(":", 1) if isinstance(item, str) else item for item in given)
    return tuple(
        (_text(pair[0]).lower(), _text(value).strip())
        for pair in pairs
        if isinstance(pair, list | tuple) and len(pair) == 2
        for value in (pair[1] if isinstance(pair[1], list | tuple) else [pair[1]])
        if value is not None
    )


def _text(value: Json) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _wrapper(body: dict[str, Json]) -> str | None:
    """The key under which this mapping holds the body, unless it is the body itself."""
    names = body.keys() - {"encoding"}
    if names in ({"string"}, {"base64_string"}, {"string", "base64_string"}):
        return "base64_string" if body.get("base64_string") else "string"
    return None


def _bytes(body: Json) -> bytes:
    if isinstance(body, dict) and (key := _wrapper(body)):
        return base64.b64decode(str(body[key])) if key == "base64_string" else _bytes(body.get(key))
    if body is None:
        return b""
    if isinstance(body, str):
        return body.encode(errors="surrogatepass")
    if isinstance(body, bytes):
        return body
    if isinstance(body, BytesIO):
        return body.getvalue()
    is_pieces = isinstance(body, list) and bool(body) and all(isinstance(one, bytes) for one in body)
    return b"".join(map(_bytes, body)) if is_pieces or isinstance(body, Iterator) else _dumped(body)


def _dumped(body: Json) -> bytes:
    """Some serializers keep JSON as YAML, which reads a bare date as one."""

    def text(value: Json) -> str:
        return value.isoformat() if hasattr(value, "isoformat") else _text(value)

    try:
        return json.dumps(body, default=text).encode()
    except TypeError:
        raise ValueError("its body is a mapping that JSON cannot hold") from None
