"""Reads requests and replies from the layouts used by vcrpy, its older versions and custom serializers.

If the data fits none of the layouts, each function raises a ValueError whose message is shown to the user.
"""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from io import BytesIO
from urllib.parse import urlencode, urlsplit, urlunsplit

from harness.core.exchange import DEFAULT_PORTS, Headers, HttpReply, Json, WireRequest, header
from harness.store.vcrpy.repair import repair_reply, with_request_type


def interactions(document: Json) -> list[Json]:
    """Return the interactions of a parsed vcrpy file. Each holds a request and a response."""
    if isinstance(document, dict) and "interactions" in document:
        document = document["interactions"] or []
    elif isinstance(document, dict) and "requests" in document:
        requests, responses = document["requests"], document.get("responses")
        if not (isinstance(requests, list) and isinstance(responses, list)):
            raise ValueError("its `requests` and `responses` are not both lists")
        if len(requests) != len(responses):
            raise ValueError(f"it has {len(requests)} requests but {len(responses)} responses")
        return [
            {"request": request, "response": response}
            for request, response in zip(requests, responses, strict=True)
        ]
    if not isinstance(document, list):
        raise ValueError("it has no list of `interactions`, so it is neither a cassette nor a vcrpy file")
    return document


def read_request(interaction: Json) -> WireRequest:
    """Return an interaction's request as the client would have sent it."""
    message = _message(interaction, "request")
    method = message.get("method")
    if not isinstance(method, str) or not re.fullmatch(r"[A-Za-z-]+", method):
        raise ValueError("its request has no method")
    headers = _headers(message.get("headers"))
    body = message.get("parsed_body", message.get("body"))
    is_form = "x-www-form-urlencoded" in (header(headers, "content-type") or "")
    if is_form and isinstance(body, dict) and not _wrapper_key(body):
        body = urlencode(body, doseq=True)
    is_parsed = "parsed_body" in message and not isinstance(body, str)
    content = _json_bytes(body) if is_parsed else _body_bytes(body)
    return WireRequest(method.upper(), _url(message), with_request_type(headers, content), content)


def read_reply(interaction: Json, method: str) -> HttpReply:
    """Return an interaction's reply. `method` is the HTTP method of its request."""
    message = _message(interaction, "response")
    status = message.get("status_code", message.get("status"))
    status = str(status.get("code") if isinstance(status, dict) else status)
    if not re.fullmatch(r"[1-9][0-9][0-9]", status):
        raise ValueError("its response has no status code")
    if "parsed_body" in message:
        content = _json_bytes(message["parsed_body"])
    elif "content" in message or "body" in message:
        body = message.get("content", message.get("body"))
        content = b"" if body == {} else _body_bytes(body)  # vcrpy's aiohttp stub stores no body as {}.
    else:
        raise ValueError("its response has no body, not even an empty one")
    return repair_reply(method, int(status), _headers(message.get("headers")), content)


def _message(interaction: Json, name: str) -> dict[str, Json]:
    message = interaction.get(name) if isinstance(interaction, dict) else None
    if not isinstance(message, dict):
        raise ValueError(f"it has no {name}")
    return message


def _url(message: dict[str, Json]) -> str:
    """Return a request's URL, normalised in the same way as the URL of an intercepted request."""
    url = message.get("uri", message.get("url"))
    if url is None and {"protocol", "host", "port", "path"} <= message.keys():  # Before vcrpy 1.0.
        url = "{protocol}://{host}:{port}{path}".format_map(message)
    if not isinstance(url, str) or not url:
        raise ValueError("its request has no uri")
    try:
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2].lower()
        if parts.port == DEFAULT_PORTS.get(parts.scheme, -1):
            host = host.rpartition(":")[0]
    except ValueError:
        raise ValueError("its request's uri is not a URL") from None
    return urlunsplit((parts.scheme, host, parts.path or "/", parts.query, ""))


def _headers(stored: Json) -> Headers:
    if isinstance(stored, Mapping):
        stored = list(stored.items())
    if not isinstance(stored, list | tuple):
        return ()  # A filter has removed the headers, or replaced them with a placeholder.
    pairs = (item.split(":", 1) if isinstance(item, str) else item for item in stored)
    return tuple(
        (_text(pair[0]).lower(), _text(value).strip())
        for pair in pairs
        if isinstance(pair, list | tuple) and len(pair) == 2
        for value in (pair[1] if isinstance(pair[1], list | tuple) else [pair[1]])
        if value is not None
    )


def _text(value: Json) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _wrapper_key(body: dict[str, Json]) -> str | None:
    """Return the key under which this mapping holds the body, or None if the mapping is the body."""
    names = body.keys() - {"encoding"}
    if names in ({"string"}, {"base64_string"}, {"string", "base64_string"}):
        return "base64_string" if body.get("base64_string") else "string"
    return None


def _body_bytes(body: Json) -> bytes:
    if isinstance(body, dict) and (key := _wrapper_key(body)):
        return base64.b64decode(str(body[key])) if key == "base64_string" else _body_bytes(body.get(key))
    if body is None:
        return b""
    if isinstance(body, str):
        return body.encode(errors="surrogatepass")
    if isinstance(body, bytes):
        return body
    if isinstance(body, BytesIO):
        return body.getvalue()
    is_chunk_list = isinstance(body, list) and bool(body) and all(isinstance(chunk, bytes) for chunk in body)
    if is_chunk_list or isinstance(body, Iterator):
        return b"".join(map(_body_bytes, body))
    return _json_bytes(body)


def _json_bytes(body: Json) -> bytes:
    """Serialise a parsed body. Some serializers store JSON as YAML, which turns date strings into dates."""

    def text(value: Json) -> str:
        return value.isoformat() if hasattr(value, "isoformat") else _text(value)

    try:
        return json.dumps(body, default=text).encode()
    except TypeError:
        raise ValueError("its body is a mapping that cannot be written as JSON") from None
