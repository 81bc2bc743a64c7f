"""Exports a cassette as a vcrpy file."""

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
    """The text of an exported file, with counts of the exchanges that were written and left out."""

    text: str
    written: int
    not_http: int
    """Function and MCP calls, which vcrpy cannot replay."""
    unfinished: int
    """Exchanges with an incomplete reply, which vcrpy would replay as if it were complete."""


def export(cassette: Cassette, form: Literal["yaml", "json"]) -> Exported:
    """Convert the complete HTTP exchanges of a cassette's trunk to vcrpy's YAML or JSON."""
    from vcr.request import Request
    from vcr.serialize import serialize
    from vcr.serializers import jsonserializer, yamlserializer

    requests, replies, not_http = [], [], 0
    for exchange in cassette.trunk:
        request, reply = exchange.request, exchange.reply
        if not isinstance(request, HttpRequest) or exchange.kind == "mcp":
            not_http += 1
        elif isinstance(reply, HttpReply) and exchange.ending == "complete":
            requests.append(
                Request(request.method, request.url, _request_body(request), _group_headers(request.headers))
            )
            replies.append(_response(reply))
    try:
        serializer = jsonserializer if form == "json" else yamlserializer
        text = serialize({"requests": requests, "responses": replies}, serializer)
    except UnicodeEncodeError:
        raise UsageError(
            "A URL or a header contains half of a surrogate pair, which YAML cannot store. "
            "Export to a .json file."
        ) from None
    except TypeError:
        raise UsageError("vcrpy's JSON files cannot hold a binary body. Export to a .yaml file.") from None
    return Exported(text, len(replies), not_http, len(cassette.trunk) - len(replies) - not_http)


def _response(reply: HttpReply) -> dict[str, Json]:
    from http.client import responses

    headers = _group_headers(reply.headers)
    if not reply.streamed:
        headers.setdefault("content-length", [str(len(reply.body))])
    status = {"code": reply.status, "message": responses.get(reply.status, "")}
    return {"status": status, "headers": headers, "body": {"string": reply.body}}


def _group_headers(headers: Headers) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for name, value in headers:
        grouped[name].append(value)
    return dict(grouped)


def _request_body(request: HttpRequest) -> bytes | None:
    if request.form == "none":
        return None
    if request.form == "json":
        return json.dumps(request.body).encode()
    if request.form == "form":
        return urlencode(request.body, doseq=True).encode()
    if request.form != "multipart":
        return _raw_bytes({request.form: request.body})
    boundary = b"--" + (boundary_in(header(request.headers, "content-type") or "") or b"boundary")
    parts = ("\r\n".join(["", *part["headers"], "", ""]).encode() + _raw_bytes(part) for part in request.body)
    return b"".join(boundary + part + b"\r\n" for part in parts) + boundary + b"--\r\n"


def _raw_bytes(part: dict[str, Json]) -> bytes:
    return base64.b64decode(part["base64"]) if "base64" in part else str(part["text"]).encode()
