"""The HTTP clients' requests and responses, which tools return and which their exceptions carry."""

import io
import sys
from collections.abc import Iterable
from typing import Any

from harness.core.exchange import Json

from .classes import Unstorable, derives_from, name_of, package_of
from .scalars import read_bytes, write_bytes

_HTTPX = ("httpx", "httpx2")
# The body is stored decoded, and a cookie is a credential.
_OMITTED_HEADERS = frozenset({"content-encoding", "content-length", "transfer-encoding", "set-cookie"})


def handles(cls: type) -> bool:
    if package_of(cls) in _HTTPX:
        return cls.__name__ in ("Request", "Response", "URL")
    return package_of(cls) == "requests" and cls.__name__ in ("PreparedRequest", "Response")


def write(value: Any, *, require_body: bool) -> Json:
    """With `require_body`, a response whose body has not been read is refused instead of stored without it."""
    cls = type(value)
    if cls.__name__ == "URL":
        return {"$type": name_of(cls), "value": str(value)}
    held = vars(value)
    if cls.__name__ != "Response":
        body = held.get("_content") or held.get("body") or b""
        content = (
            write_bytes(body) if isinstance(body, bytes) else {"value": body if type(body) is str else ""}
        )
        return {"$type": name_of(cls), "fields": {**_write_request_line(value), "body": _tag_bytes(content)}}
    content = held.get("_content")
    if require_body and not isinstance(content, bytes):
        raise Unstorable(f"the body of a {name_of(cls)} has not been read")
    request = held.get("_request") or held.get("request")
    fields = {
        "status_code": value.status_code,
        "reason": held.get("reason") or getattr(value, "reason_phrase", None),
        "request": request and _write_request_line(request),
        "headers": _write_headers(value.headers.items()),
        "encoding": held.get("encoding") or held.get("_encoding"),
        "body": _tag_bytes(write_bytes(content or b"")),
    }
    return {"$type": name_of(cls), "fields": fields}


def _tag_bytes(content: dict[str, Json]) -> Json:
    return {"$type": "bytes", **content}


def _write_request_line(request: Any) -> dict[str, Json]:
    """Its headers are left out, because that is where the credentials are."""
    return {"method": request.method, "url": str(request.url)}


def _write_headers(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {name: value for name, value in headers if name.lower() not in _OMITTED_HEADERS}


def read(cls: type, tagged: dict[str, Json]) -> Any:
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
    """A request and a response for an injected exception, whose handlers will expect them."""
    packages = {package_of(base) for base in cls.__mro__}
    names = [name for name in (*_HTTPX, "requests") if name in packages]
    if packages & {"openai", "anthropic"}:
        names = [name for name in reversed(_HTTPX) if name in sys.modules]
    if not names:
        return {}
    library, line = sys.modules[names[0]], {"method": "GET", "url": "https://fault.invalid/"}
    attributes = {"request": _build_request(library, line), "_request": _build_request(library, line)}
    if names[0] != "requests" or derives_from(cls, "requests", "HTTPError"):
        status = code if isinstance(code := getattr(cls, "status_code", None), int) else 500
        fields = {"status_code": status, "reason": None, "request": line, "headers": {}, "encoding": None}
        attributes |= {"response": _build_response(library, fields, b""), "status_code": status}
    return attributes


def is_urllib_error(cls: type) -> bool:
    return derives_from(cls, "urllib", "HTTPError")


def write_urllib_error(error: Any) -> Json:
    try:
        body = error.fp.read()
    except Exception:  # It has no body, or the tool has closed it, or the connection broke.
        body = b""
    else:
        # The agent has yet to read it. The error caches the methods of the file that it wraps.
        for name in [
            name for name, item in vars(error).items() if callable(item) and hasattr(error.fp, name)
        ]:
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
