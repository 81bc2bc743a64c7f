"""A cassette as a vcrpy file."""

import base64
import json
from collections import defaultdict
from typing import Literal, NamedTuple
from urllib.parse import urlencode

from harness.core.cassette import Cassette
from harness.core.errors import UsageError
from harness.core.exchange import Headers, HttpReply, HttpRequest, Json, header
from harness.engine.multipart import boundary_in


class Exported(NamedTuple):
    text: str
    written: int
    not_http: int
    unfinished: int
    """Left out too, since vcrpy would replay half a reply as a whole one."""


def export(cassette: Cassette, form: Literal["yaml", "json"]) -> Exported:
    from vcr.request import Request
    from vcr.serialize import serialize
    from vcr.serializers import jsonserializer, yamlserializer

    requests, replies, not_http = [], [], 0
    for exchange in cassette.trunk:
        request, reply = exchange.request, exchange.reply
        if not isinstance(request, HttpRequest) or exchange.kind == "mcp":
            not_http += 1
        elif isinstance(reply, HttpReply) and exchange.ending == "complete":
            requests.append(Request(request.method, request.url, _body(request), _by_name(request.headers)))
            replies.append(_response(reply))
    try:
        serializer = jsonserializer if form == "json" else yamlserializer
        text = serialize({"requests": requests, "responses": replies}, serializer)
    except UnicodeEncodeError:
        raise UsageError(
            "A URL or a header holds half of a surrogate pair, which YAML cannot. Export to a .json file."
        ) from None
    except TypeError:
        raise UsageError("vcrpy's JSON files cannot hold a binary body. Export to a .yaml file.") from None
    return Exported(text, len(replies), not_http, len(cassette.trunk) - len(replies) - not_http)


def _response(reply: HttpReply) -> dict[str, Json]:
    from http.client import responses

    headers = _by_name(reply.headers)
    if not reply.streamed:
        headers.setdefault("content-length", [str(len(reply.body))])
    status = {"code": reply.status, "message": responses.get(reply.status, "")}
    return {"status": status, "headers": headers, "body": {"string": reply.body}}


def _by_name(headers: Headers) -> dict[str, list[str]]:
    named = defaultdict(list)
    for name, value in headers:
        named[name].append(value)
    return dict(named)


def _body(request: HttpRequest) -> bytes | None:
    if request.form == "none":
        return None
    if request.form == "json":
        return json.dumps(request.body).encode()
    if request.form == "form":
        return urlencode(request.body, doseq=True).encode()
    if request.form != "multipart":
        return _opaque({request.form: request.body})
    boundary = b"--" + (boundary_in(header(request.headers, "content-type") or "") or b"boundary")
    parts = ("\r\n".join(["", *part["headers"], "", ""]).encode() + _opaque(part) for part in request.body)
    return b"".join(boundary + part + b"\r\n" for part in parts) + boundary + b"--\r\n"


def _opaque(part: dict[str, Json]) -> bytes:
    return base64.b64decode(part["base64"]) if "base64" in part else str(part["text"]).encode()
