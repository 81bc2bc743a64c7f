"""Refuses the model calls that a test makes outside any run, which nothing would record or bill.

The other taps hand a request to a run. Here there is no run, and every other request must reach its server
untouched. So this looks at what a client writes to its connection, before TLS, and lets `recognise` decide.
That covers every HTTP/1.1 client that is written in Python. For HTTP/2, only the route is examined.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from harness.core.errors import CheckFailed
from harness.core.exchange import HttpRequest, header
from harness.dialects import recognise
from harness.taps.inside.guard import describe_caller
from harness.taps.inside.patches import Patches, acquire
from harness.taps.inside.scope import current, inherited

_POST = b"POST "
_HEAD = re.compile(rb"POST (\S+) HTTP/1\.[01]\r\n(.*?)\r\n\r\n", re.DOTALL)
_CHUNK_SIZE = re.compile(rb"[0-9a-fA-F]+\r\n")


@dataclass(frozen=True)
class _Head:
    """A request whose body has not been written yet."""

    request: HttpRequest
    held: bytes
    """Its bytes if they are being held back, so that a provider gets no part of a refused call."""


_heads: WeakKeyDictionary[Any, _Head] = WeakKeyDictionary()
_listeners: list[tuple[int, list[str]]] = []
"""For each open `refusing_model_calls` block, its process id and its messages."""


@contextmanager
def refusing_model_calls() -> Iterator[list[str]]:
    """Refuse model calls outside any run during the block. Yield a list that gets a message for each."""
    messages: list[str] = []
    release = acquire(_install)
    _listeners.append((os.getpid(), messages))
    try:
        yield messages
    finally:
        _listeners.pop()
        release()


def _install(patches: Patches) -> None:
    patches.when_imported("socket", partial(_patch_socket, patches))
    patches.when_imported("ssl", partial(_patch_ssl, patches))
    patches.when_imported("h2.connection", partial(_patch_http2, patches))


def _patch_socket(patches: Patches, module: Any) -> None:
    send_all = module.socket.sendall
    for method in ("send", "sendall"):
        _check_writes(patches, module.socket, method, send_all)
    real_sendmsg = getattr(module.socket, "sendmsg", None)
    if real_sendmsg is None:
        return

    @wraps(real_sendmsg)
    def sendmsg(sock: Any, buffers: Any, *args: Any) -> Any:
        buffers = list(buffers)
        if buffers and _needs_check(sock, buffers[0]):
            data = b"".join(buffers)
            if not _may_write(sock, data, send_all):
                return len(data)
        return real_sendmsg(sock, buffers, *args)

    patches.set(module.socket, "sendmsg", sendmsg)


def _patch_ssl(patches: Patches, module: Any) -> None:
    _check_writes(patches, module.SSLSocket, "send", module.SSLSocket.send)  # `sendall` calls this.
    _check_writes(patches, module.SSLObject, "write", module.SSLObject.write)


def _check_writes(patches: Patches, holder: Any, method: str, write_head: Callable[..., Any]) -> None:
    real = getattr(holder, method)

    @wraps(real)
    def write(connection: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if _needs_check(connection, data) and not _may_write(connection, bytes(data), write_head):
            return None if method == "sendall" else len(data)
        return real(connection, data, *args, **kwargs)

    patches.set(holder, method, write)


def _patch_http2(patches: Patches, module: Any) -> None:
    real = module.H2Connection.send_headers

    @wraps(real)
    def send_headers(connection: Any, stream_id: int, headers: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_outside_any_run():
            headers = list(headers)
            fields = tuple((_text(name).lower(), _text(value)) for name, value, *_ in headers)
            if header(fields, ":method") == "POST":
                url = f"https://{header(fields, ':authority')}{header(fields, ':path')}"
                _refuse_if_model_call(HttpRequest("POST", url, fields, "none", None))
        return real(connection, stream_id, headers, *args, **kwargs)

    patches.set(module.H2Connection, "send_headers", send_headers)


def _needs_check(connection: Any, data: Any) -> bool:
    if not isinstance(data, bytes | bytearray | memoryview):
        return False
    if _heads and connection in _heads:
        return True
    return data[: len(_POST)] == _POST and _is_outside_any_run()


def _is_outside_any_run() -> bool:
    """The harness's own work has a scope, and so does a thread that has outlived its run."""
    if inherited() is not None or current().owner is not None:
        return False
    return any(pid == os.getpid() for pid, _ in _listeners[-1:])


def _may_write(connection: Any, data: bytes, write_head: Callable[..., Any]) -> bool:
    """Raise if `data` is part of a model call. Return False if it is held back until the next write."""
    if not data:
        return True
    if (head := _heads.pop(connection, None)) is not None:
        _refuse_if_model_call(_with_body(head.request, data))
        if head.held:
            write_head(connection, head.held)
        return True
    found = _HEAD.match(data)
    if found is None:
        return True
    request, body = _parse_head(_text(found[1]), _text(found[2])), data[found.end() :]
    is_chunked = header(request.headers, "transfer-encoding") is not None
    if body or not (is_chunked or header(request.headers, "content-length") not in (None, "0")):
        _refuse_if_model_call(_with_body(request, body))
        return True
    # A client that sends `expect` waits for an answer to the head before it writes the body.
    must_hold = recognise(request) is not None and header(request.headers, "expect") is None
    _heads[connection] = _Head(request, data if must_hold else b"")
    return not must_hold


def _parse_head(target: str, lines: str) -> HttpRequest:
    fields = (line.partition(":") for line in lines.split("\r\n"))
    headers = tuple((name.lower(), value.strip()) for name, _, value in fields)
    url = f"http://{header(headers, 'host')}{target}" if target.startswith("/") else target
    return HttpRequest("POST", url, headers, "none", None)


def _with_body(request: HttpRequest, data: bytes) -> HttpRequest:
    """Add the body to a request. If `data` is only a part of a JSON body, the route alone must decide."""
    if header(request.headers, "transfer-encoding") and (size := _CHUNK_SIZE.match(data)):
        data = data[size.end() :][: int(size[0], 16)]
    try:
        return replace(request, form="json", body=json.loads(data))
    except (ValueError, RecursionError):
        if data and "json" in (header(request.headers, "content-type") or ""):
            return request
        return replace(request, form="text", body="")


def _refuse_if_model_call(request: HttpRequest) -> None:
    if _listeners and recognise(request) is not None:
        _refuse(request)


def _refuse(request: HttpRequest) -> NoReturn:
    # The query and the user name may hold a key, and there is no run to redact them.
    route = re.sub(r"^\w+://([^/]*@)?", "", request.url.partition("?")[0])
    message = (
        f"{describe_caller()} tried to call a model (POST {route}) outside any run. Nothing was sent, "
        "because every replay of this test would pay for that call.\n"
        "Make the call inside the function that you give to replay.run, so that it is recorded. Or give it "
        'a run of its own, as in harness.Replay("judge").run(lambda: judge(answer)), and record that once '
        'with record="all".'
    )
    for _, messages in _listeners[-1:]:
        messages.append(message)
    # A client that gets an OSError from a write may go on to wait for a reply, which would never come.
    raise CheckFailed(message)


def _text(value: bytes | str) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value
