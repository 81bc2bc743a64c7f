"""The network guard: refuses the traffic of a run that no tap would see.

An audit hook sees every connection that Python's sockets make. Patches cover what it sees too late
or not at all: a name given straight to `connect`, a send on a connected UDP socket, and uvloop.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NoReturn

from .compat import cpython
from .hosts import authority, canonical, is_address, is_loopback
from .patches import Patches
from .scope import Owner, current

# These packages carry other libraries' traffic, so naming them would not tell the user where to look.
_LOW_LEVEL_PACKAGES = frozenset(
    {"socket", "ssl", "asyncio", "selectors", "threading", "concurrent", "contextlib", "os", "importlib"}
    | {"anyio", "trio", "uvloop", "aiohappyeyeballs", "httpcore", "httpcore2", "runpy"}
    | {"harness", __name__.partition(".")[0]}
)
_UNSPECIFIED_HOSTS = ("", "0.0.0.0", "::")

_checks: dict[str, Callable[..., None]] = {}
_names_by_address: dict[str, frozenset[str]] = {}
"""The host names that have resolved to each address. They outlast the run, as clients' DNS caches do."""


class Refused(ConnectionRefusedError):
    """Raised in place of an action that the guard blocked. The run fails even if the agent catches it."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process loads this package under another name, so its parent could not unpickle this class.
        return ConnectionRefusedError, self.args


def install(patches: Patches) -> None:
    """Guard Python's sockets, asyncio's name look-ups and uvloop's connections."""
    audit(
        {
            "socket.connect": _on_connect,
            "socket.sendto": _on_send,
            "socket.sendmsg": _on_send,
            "socket.getaddrinfo": _on_look_up,
            "socket.gethostbyname": _on_look_up,
            "socket.gethostbyaddr": _on_reverse_look_up,
            "socket.getnameinfo": lambda owner, address: _on_reverse_look_up(owner, address[0]),
        }
    )
    patches.when_imported("socket", lambda module: _patch_sockets(patches, module))
    patches.when_imported("asyncio.base_events", lambda module: _patch_loop(patches, module.BaseEventLoop))
    patches.when_imported("uvloop", lambda module: _patch_uvloop(patches, module.Loop))


def audit(checks: Mapping[str, Callable[..., None]]) -> None:
    """Call `check(owner, *arguments)` on these audit events in guarded code, from now on."""
    if not _checks:
        sys.addaudithook(_audit_hook)  # Python has no way to remove one, so the process gets just one.
    _checks.update(checks)


def refuse(owner: Owner, message: str) -> NoReturn:
    """Fail the run with this message, and raise `Refused` in the agent."""
    owner.refuse(message)
    raise Refused(message)


def drop_if_ignored(owner: Owner, host: str, port: int | None) -> None:
    """Raise a connection error, without failing the run, if this host is listed under `ignore`.

    The harness can make up a reply only for HTTP. For any other protocol, an ignored host is simply down.
    """
    if owner.is_ignored(host, port):
        raise ConnectionRefusedError(f"{authority(host, port)} is listed under `ignore`, so nothing is sent.")


def describe_caller() -> str:
    """Return the calling library and the nearest line of the user's code, as the subject of a message."""
    library = ""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _LOW_LEVEL_PACKAGES:
            if not _is_installed(frame.f_code.co_filename):
                place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                return f"{library} (called from {place})" if library else f"The code at {place}"
            library = library or package
        frame = frame.f_back
    return library or "The agent"


def _is_installed(filename: str) -> bool:
    standard_library = os.path.dirname(functools.__file__) + os.sep
    return filename.startswith((standard_library, "<frozen")) or f"-packages{os.sep}" in filename


def _audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _checks:
        guarded(_checks[event], *arguments)


def guarded(check: Callable[..., None], *arguments: Any) -> None:
    """Call `check(owner, *arguments)` if this code belongs to a run and is not in a tool that really runs."""
    scope = current()
    if scope.owner is not None and not scope.unguarded:
        check(scope.owner, *arguments)


def guard_calls(patches: Patches, holder: Any, name: str, check: Callable[..., None]) -> None:
    """Make a function or method call `check(owner, args, kwargs)` first, whenever guarded code calls it."""
    real = getattr(holder, name)

    @functools.wraps(real)
    def checked(*args: Any, **kwargs: Any) -> Any:
        guarded(check, args, kwargs)
        return real(*args, **kwargs)

    patches.set(holder, name, checked)


def _on_connect(owner: Owner, sock: Any, address: Any) -> None:
    import socket

    if not _is_ip(sock):
        return
    # Connecting a UDP socket sends nothing; programs do it to learn their own address.
    # Its sends are checked instead, which is possible only on the class that we patch.
    if sock.type == socket.SOCK_DGRAM and isinstance(sock, socket.socket):
        return
    if not _is_making_socket_pair():
        _check_peer(owner, "connect to", address[0], address[1])


def _on_send(owner: Owner, sock: Any, address: Any = None) -> None:
    import socket

    if not _is_ip(sock) or (address is None and sock.type == socket.SOCK_STREAM):
        return
    try:
        address = address or sock.getpeername()
    except OSError:
        return  # It is not connected, so the send fails by itself.
    _check_peer(owner, "send a datagram to", address[0], address[1])


def _on_address(owner: Owner, sock: Any, address: Any) -> None:
    """Check a host name early. A socket resolves it before the audit event, and raises none on failure."""
    if _is_ip(sock) and isinstance(address, tuple) and len(address) > 1 and isinstance(address[1], int):
        _on_look_up(owner, address[0], address[1])


def _on_look_up(owner: Owner, host: Any, port: Any = None, *_: Any) -> None:
    name = _host_text(host)
    if not (is_address(name) or _is_this_machine(name) or owner.is_live(name, None)):
        _refuse_host(owner, "look up", name, _port_number(port) or None)


def _on_reverse_look_up(owner: Owner, host: Any) -> None:
    name = _host_text(host)
    if not (_is_this_machine(name) or _is_live(owner, name, None)):
        _refuse_host(owner, "look up", name, None)


def _check_peer(owner: Owner, action: str, host: Any, port: int) -> None:
    name = _host_text(host)
    if not ((canonical(name) == "localhost" and owner.is_proxy(port)) or _is_live(owner, name, port)):
        _refuse_host(owner, action, name, port)


def _refuse_host(owner: Owner, action: str, host: str, port: int | None) -> NoReturn:
    target = authority(host, port)
    drop_if_ignored(owner, host, port)
    caller = describe_caller()
    if caller.startswith("websocket"):
        action = "open a WebSocket to"
    refuse(
        owner,
        f"{caller} tried to {action} {target}, which the harness can neither record nor replay. "
        f'List "{target}" under `live` (or `ignore`, if it is telemetry), '
        "declare the function that makes the call in `reads` or `effects`, "
        "or use a client that the harness taps (httpx, httpx2, aiohttp, requests, urllib3 or urllib).",
    )


def _is_live(owner: Owner, host: str, port: int | None) -> bool:
    return any(owner.is_live(name, port) for name in (host, *_names_by_address.get(canonical(host), ())))


def _is_ip(sock: Any) -> bool:
    import socket

    return sock.family in (socket.AF_INET, socket.AF_INET6)


def _is_this_machine(host: str) -> bool:
    import socket

    if host in _UNSPECIFIED_HOSTS or is_loopback(host):
        return True
    own_name = canonical(socket.gethostname())
    return canonical(host) == own_name or own_name in _names_by_address.get(canonical(host), ())


def _is_making_socket_pair() -> bool:
    """Where the system has no socket pairs, Python makes one by connecting to itself."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame is not None and cpython.is_socketpair_fallback(frame)


def _port_number(port: Any) -> int:
    """Return 0 for a port that is missing or is given as a service name."""
    return int(port) if str(port).isdigit() else 0


def _host_text(host: Any) -> str:
    return host.decode("latin-1") if isinstance(host, (bytes, bytearray)) else str(host or "")


def _remember_addresses(host: Any, addresses: list[Any]) -> None:
    name = canonical(_host_text(host))
    if name and not is_address(name):
        for address in (canonical(_host_text(address)) for address in addresses):
            _names_by_address[address] = _names_by_address.get(address, frozenset()) | {name}


def _patch_sockets(patches: Patches, module: Any) -> None:
    def check_before(method: str, check: Callable[[Owner, Any, tuple[Any, ...]], None]) -> None:
        real = getattr(module.socket, method, None)
        if real is None:
            return

        @functools.wraps(real)
        def checked(sock: Any, *args: Any, **kwargs: Any) -> Any:
            if args:
                guarded(check, sock, args)
            return real(sock, *args, **kwargs)

        patches.set(module.socket, method, checked)

    def remember_results(target: Any, function: str, addresses: Callable[[Any], list[Any]]) -> None:
        real = getattr(target, function)

        @functools.wraps(real)
        def look_up(host: Any, *args: Any, **kwargs: Any) -> Any:
            found = real(host, *args, **kwargs)
            _remember_addresses(host, addresses(found))
            return found

        patches.set(target, function, look_up)

    for method in ("connect", "connect_ex", "sendto", "sendmsg"):
        check_before(method, lambda owner, sock, args: _on_address(owner, sock, args[-1]))
    for method in ("send", "sendall"):
        check_before(method, lambda owner, sock, args: _on_send(owner, sock))
    # Patching the C function also covers `from socket import getaddrinfo`.
    remember_results(
        cpython.resolver_module(module), "getaddrinfo", lambda found: [entry[4][0] for entry in found]
    )
    remember_results(module, "gethostbyname", lambda found: [found])
    remember_results(module, "gethostbyname_ex", lambda found: list(found[2]))


def _patch_loop(patches: Patches, loop_class: Any) -> None:
    """Check look-ups in the calling task. The loop does them on a thread whose stack hides the caller."""
    real = loop_class.getaddrinfo

    @functools.wraps(real)
    async def getaddrinfo(loop: Any, host: Any, port: Any, **kwargs: Any) -> Any:
        guarded(_on_look_up, host, port)
        found = await real(loop, host, port, **kwargs)
        _remember_addresses(host, [entry[4][0] for entry in found])
        return found

    patches.set(loop_class, "getaddrinfo", getaddrinfo)


def _patch_uvloop(patches: Patches, loop_class: Any) -> None:
    """Check uvloop's connections, which are made in C and raise no audit event."""
    _patch_loop(patches, loop_class)
    real = loop_class.create_connection

    @functools.wraps(real)
    async def create_connection(
        loop: Any, protocol_factory: Any, host: Any = None, port: Any = None, **kwargs: Any
    ) -> Any:
        if host is not None:
            guarded(_check_peer, "connect to", host, _port_number(port))
        return await real(loop, protocol_factory, host, port, **kwargs)

    patches.set(loop_class, "create_connection", create_connection)
