"""Stores and rebuilds the requests, responses and errors of httpx, requests and urllib.

Tools return these objects, and the exceptions that tools raise carry them.
"""

import io
import sys
from collections.abc import Iterable
from typing import Any

from harness.core.exchange import Json
from harness.taps import compat
from harness.taps.compat import derives_from, package_of

from .classes import Unstorable, name_of
from .scalars import read_bytes, write_bytes

_HTTPX = ("httpx", "httpx2")
# The body is stored decoded, so its framing headers no longer apply. A cookie is a credential.
_OMITTED_HEADERS = frozenset({"content-encoding", "content-length", "transfer-encoding", "set-cookie"})


def handles(cls: type) -> bool:
    """Return whether a class is a URL, request or response class of httpx, httpx2 or requests."""
    if package_of(cls) in _HTTPX:
        return cls.__name__ in ("Request", "Response", "URL")
    return package_of(cls) == "requests" and cls.__name__ in ("PreparedRequest", "Response")


def write(value: Any, *, require_body: bool) -> Json:
    """Return the stored form of a URL, a request or a response.

    A response whose body has not been read is stored without it, or raises `Unstorable` if `require_body`.
    """
    cls = type(value)
    if cls.__name__ == "URL":
        return {"$type": name_of(cls), "value": str(value)}
    if cls.__name__ == "Response":
        return {"$type": name_of(cls), "fields": _write_response(value, require_body)}
    return {"$type": name_of(cls), "fields": _write_request(value)}


def _write_request(request: Any) -> dict[str, Json]:
    body = compat.http_internals(request).body or vars(request).get("body") or b""
    if isinstance(body, bytes):
        content = write_bytes(body)
    elif type(body) is str:
        content = {"value": body}
    else:  # Reading a file or an iterator would consume it.
        content = {"value": ""}
    return {**_write_request_line(request), "body": _tag_bytes(content)}


def _write_response(response: Any, require_body: bool) -> dict[str, Json]:
    body, request, encoding = compat.http_internals(response)
    if require_body and not isinstance(body, bytes):
        raise Unstorable(f"the body of a {name_of(type(response))} has not been read")
    return {
        "status_code": response.status_code,
        "reason": vars(response).get("reason") or getattr(response, "reason_phrase", None),
        "request": request and _write_request_line(request),
        "headers": _write_headers(response.headers.items()),
        "encoding": encoding,
        "body": _tag_bytes(write_bytes(body or b"")),
    }


def _tag_bytes(content: dict[str, Json]) -> Json:
    return {"$type": "bytes", **content}


def _write_request_line(request: Any) -> dict[str, Json]:
    """Return a request's method and URL. Its headers are left out because they hold the credentials."""
    return {"method": request.method, "url": str(request.url)}


def _write_headers(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {name: value for name, value in headers if name.lower() not in _OMITTED_HEADERS}


def read(cls: type, tagged: dict[str, Json]) -> Any:
    """Rebuild a URL, a request or a response from its stored form."""
    library = sys.modules[package_of(cls)]
    if cls.__name__ == "URL":
        return library.URL(tagged["value"])
    fields = tagged["fields"]
    if cls.__name__ == "Response":
        return _build_response(library, fields, read_bytes(fields["body"]))
    return _build_request(library, fields, read_bytes(fields["body"]))


def _build_request(library: Any, line: dict[str, Json], body: bytes = b"") -> Any:
    if library.__name__ in _HTTPX:
        return library.Request(line["method"], line["url"], content=body)
    request = library.PreparedRequest()
    request.method, request.url, request.body = line["method"], line["url"], body or None
    request.prepare_headers({})
    return request


def _build_response(library: Any, fields: dict[str, Json], body: bytes) -> Any:
    request = fields["request"] and _build_request(library, fields["request"])
    if library.__name__ in _HTTPX:
        response = library.Response(
            fields["status_code"],
            headers=[(name.encode(), value.encode()) for name, value in fields["headers"].items()],
            content=body,
            request=request,
            extensions={"reason_phrase": (fields["reason"] or "").encode()},
        )
    else:
        response = library.Response()
        response.status_code, response.reason = fields["status_code"], fields["reason"]
        response.request, response.url = request, request and request.url
        response.headers.update(fields["headers"])
        response.raw = io.BytesIO(body)
    if fields["encoding"]:
        response.encoding = fields["encoding"]
    return response


def fault_attributes(cls: type) -> dict[str, Any]:
    """Return the request and the response that a handler expects to find on an injected exception."""
    packages = {package_of(base) for base in cls.__mro__}
    names = [name for name in (*_HTTPX, "requests") if name in packages]
    if packages & {"openai", "anthropic"}:
        names = [name for name in reversed(_HTTPX) if name in sys.modules]
    if not names:
        return {}
    library, line = sys.modules[names[0]], {"method": "GET", "url": "https://fault.invalid/"}
    attributes = compat.request_attributes(names[0], _build_request(library, line))
    if names[0] != "requests" or derives_from(cls, "requests", "HTTPError"):
        status = getattr(cls, "status_code", None)
        if not isinstance(status, int):
            status = 500
        fields = {"status_code": status, "reason": None, "request": line, "headers": {}, "encoding": None}
        attributes |= {"response": _build_response(library, fields, b""), "status_code": status}
    return attributes


def is_urllib_error(cls: type) -> bool:
    """Return whether a class is urllib's `HTTPError`, which is both an exception and a response."""
    return derives_from(cls, "urllib", "HTTPError")


def write_urllib_error(error: Any) -> Json:
    """Return the stored state of an `HTTPError`, leaving its body readable for the agent."""
    try:
        body = error.fp.read()
    except Exception:  # It has no body, or the tool has closed it, or the connection broke.
        body = b""
    else:
        # The agent has yet to read the body, so give the error a fresh file. The error caches the methods
        # of the file that it wraps, and those must go first.
        cached = [name for name, item in vars(error).items() if callable(item) and hasattr(error.fp, name)]
        for name in cached:
            delattr(error, name)
        _set_up_urllib_error(error, error.filename, error.code, error.msg, error.hdrs, body)
    return {
        "url": error.filename,
        "code": error.code,
        "reason": str(error.msg),
        "headers": _write_headers(error.hdrs.items() if error.hdrs else ()),
        "body": _tag_bytes(write_bytes(body.encode() if isinstance(body, str) else body)),
    }


def read_urllib_error(error: BaseException, message: str, state: Json) -> None:
    """Fill in a new `HTTPError` from its stored state. An injected one has no state, and gets status 500."""
    from http.client import HTTPMessage

    if state is None:
        state = {"url": "", "code": 500, "reason": message, "headers": {}, "body": {"value": ""}}
    headers = HTTPMessage()
    for name, value in state["headers"].items():
        headers[name] = value
    _set_up_urllib_error(
        error, state["url"], state["code"], state["reason"], headers, read_bytes(state["body"])
    )


def _set_up_urllib_error(error: Any, url: str, code: int, reason: str, headers: Any, body: bytes) -> None:
    sys.modules["urllib.error"].HTTPError.__init__(error, url, code, reason, headers, io.BytesIO(body))
