"""The network guard: refuses the traffic of a run that no tap would see.

This module decides what may be reached (`admit`), and checks name look-ups, datagrams, and the connections
that only an audit hook sees. `raw_sockets`, `native_clients` and `native_sockets` bring it the rest.

A peer may be reached if it is listed under `live`, if the run itself serves it, or from a tool that really
runs. In a discovered tool that is being recorded, reaching it marks the tool as one to answer from the
cassette.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from .audit import listen
from .compat import cpython
from .hosts import authority, canonical, is_address, is_loopback, is_path, is_system_socket, socket_path
from .patches import Patches
from .scope import Owner, Scope, current

# These packages carry other libraries' traffic, so naming them would not tell the user where to look.
_LOW_LEVEL_PACKAGES = frozenset(
    {"socket", "ssl", "asyncio", "selectors", "threading", "concurrent", "contextlib", "os", "importlib"}
    | {"anyio", "trio", "uvloop", "aiohappyeyeballs", "httpcore", "httpcore2", "runpy"}
    | {"harness", __name__.partition(".")[0]}
)
_UNSPECIFIED_HOSTS = ("", "0.0.0.0", "::")
_PLACEHOLDER_PREFIX = "239.254."
"""Placeholders are multicast addresses, to which the kernel never opens a TCP connection."""

_EXEMPT_SENDERS = frozenset(
    {"logging.handlers", "execnet", "pytest_rerunfailures", "debugpy", "_pydevd_bundle", "pydevd"}
    | {"ipykernel", "jupyter_client"}
)
"""Modules and packages whose own sockets carry logs, or serve the test runner, a debugger or a notebook."""
_HOUSEKEEPING = frozenset(
    {("asyncio", "_write_to_self"), ("psycopg_pool", "worker"), ("pymongo", "_check_server")}
)
"""Functions that wake an event loop, fill a pool or send a heartbeat, as (package, function)."""

_checks: dict[str, Callable[..., None]] = {}
_names_by_address: dict[str, frozenset[str]] = {}
"""The host names that have resolved to each address. They outlast the run, as clients' DNS caches do."""
_placeholders: dict[str, str] = {}
"""The host name for which each placeholder address stands."""


class RunState:
    """What the guard knows about one run."""

    def __init__(self) -> None:
        self.servers: set[int | str] = set()
        """The ports and paths on which the run's own code has listened."""
        self.unused_look_ups: dict[str, str] = {}
        """The failure for each name that got a placeholder, until a connection to that name is tried."""


_states: WeakKeyDictionary[Owner, RunState] = WeakKeyDictionary()


def state_of(owner: Owner) -> RunState:
    """Return what the guard knows about a run."""
    return _states.get(owner) or _states.setdefault(owner, RunState())


class Refused(ConnectionRefusedError):
    """Raised in place of an action that the guard blocked. The run fails even if the agent catches it."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process loads this package under another name, so its parent could not unpickle this class.
        return ConnectionRefusedError, self.args


def install(patches: Patches) -> None:
    """Guard name look-ups, datagrams, and connections that `raw_sockets` does not take over."""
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
    patches.when_imported("socket", lambda module: _patch_look_ups(patches, module))
    patches.when_imported("asyncio.base_events", lambda module: _patch_loop(patches, module.BaseEventLoop))
    patches.when_imported("uvloop", lambda module: _patch_loop(patches, module.Loop))


def audit(checks: Mapping[str, Callable[..., None]]) -> None:
    """Call `check(owner, *arguments)` on these audit events in guarded code, from now on."""
    _checks.update(checks)
    listen(checks, _on_audit_event)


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


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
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


def is_permitted(scope: Scope, host: str, port: int | None) -> bool:
    """Return whether code in this scope may really reach a host, or the Unix socket at a path."""
    owner = scope.owner
    if owner is None or scope.unguarded or is_live(owner, host, port):
        return True
    return scope.monitor is not None and not scope.monitor.blocks and not owner.is_ignored(host, port)


def is_internal(owner: Owner, host: str, port: int | None) -> bool:
    """Return whether a peer is the run's proxy, a server that the run started, or a system service."""
    servers = state_of(owner).servers
    if is_path(host):
        return host in servers or is_system_socket(host)
    if port is None or not (host in _UNSPECIFIED_HOSTS or is_loopback(host)):
        return False
    if owner.is_app(host, port):
        return True
    return port in servers or (canonical(host) == "localhost" and owner.is_proxy(port))


def admit(scope: Scope, action: str, host: str, port: int | None, message: str | None = None) -> None:
    """Return if code in this scope may reach a peer with traffic that no tap records, and otherwise raise.

    `action` completes "tried to", as "connect to" does. `message` replaces the usual one.
    """
    owner, monitor = scope.owner, scope.monitor
    if monitor is not None and monitor.observation is not None and action != "look up":
        monitor.observation.on_peer(host, port)
    if owner is None or scope.unguarded or is_internal(owner, host, port):
        return
    # From Python 3.14 on, `multiprocessing` acknowledges each descriptor that a worker passes to it.
    if is_path(host) and _is_talking_to_itself(host):
        return
    permitted = is_permitted(scope, host, port)
    if (permitted and (monitor is None or monitor.blocks)) or is_exempt_caller():
        return
    if not permitted:
        drop_if_ignored(owner, host, port)
    if monitor is not None:
        monitor.touch(f"connected to {authority(host, port)}")  # This raises if the monitor blocks.
    else:
        refuse(owner, message or explain(action, host, port))


def explain(action: str, host: str, port: int | None, caller: str | None = None) -> str:
    """Return the failure for traffic to a peer, with the line that would allow it."""
    target = authority(host, port)
    caller = caller or describe_caller()
    if caller.startswith("websocket"):
        action = "open a WebSocket to"
    return (
        f"{caller} tried to {action} {target}, which the harness can neither record nor replay. "
        f"{allow_advice(target)} Or declare the function that makes the call in `reads` or `effects`."
    )


def allow_advice(target: str) -> str:
    """Return the sentence that says how to list a peer under `live`."""
    return (
        f'To really reach it in every run, replays included, add live=["{target}"] to the `live` option '
        "(or list it under `ignore`, if it is telemetry)."
    )


def is_exempt_caller() -> bool:
    """Return whether the traffic is a log's, a debugger's or a pool's own, and not the agent's work."""
    frame: FrameType | None = sys._getframe()
    sender = None
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if (package, frame.f_code.co_name) in _HOUSEKEEPING:
            return True
        if sender is None and package not in _LOW_LEVEL_PACKAGES and package != "zmq":
            sender = module
            if module in _EXEMPT_SENDERS or package in _EXEMPT_SENDERS:
                return True
        frame = frame.f_back
    return False


def is_live(owner: Owner, host: str, port: int | None) -> bool:
    """Return whether a host, or a name that has resolved to it, is listed under `live`."""
    return any(owner.is_live(name, port) for name in (host, *names_of(host)))


def names_of(address: str) -> frozenset[str]:
    """Return the host names that have resolved to an address."""
    return _names_by_address.get(canonical(address), frozenset())


def peer_of(sock: Any, address: Any) -> tuple[str, int | None] | None:
    """Return the host and port, or the path, that an address names. Return None if it names no peer."""
    import socket

    if sock.family in (socket.AF_INET, socket.AF_INET6):
        if isinstance(address, tuple) and len(address) > 1 and isinstance(address[1], int):
            return name_behind(address[0]), address[1]
    elif sock.family == getattr(socket, "AF_UNIX", None) and isinstance(address, (str, bytes)) and address:
        return socket_path(address), None
    return None


def name_behind(host: Any) -> str:
    """Return the host to which a connection is being made, given a name, an address or a placeholder."""
    text = _host_text(host)
    name = _placeholders.get(text)
    if name is None:
        return text
    owner = current().owner
    if owner is not None:
        state_of(owner).unused_look_ups.pop(name, None)
    return name


def port_number(port: Any) -> int:
    """Return 0 for a port that is missing or is given as a service name."""
    return int(port) if str(port).isdigit() else 0


def _on_connect(owner: Owner, sock: Any, address: Any) -> None:
    import socket

    # Connecting a UDP socket sends nothing; programs do it to learn their own address.
    # Its sends are checked instead, which is possible only on the class that we patch.
    if sock.type == socket.SOCK_DGRAM and isinstance(sock, socket.socket):
        return
    peer = peer_of(sock, address)
    if peer is not None and not _is_talking_to_itself(peer[0]):
        admit(current(), "connect to", *peer)


def _on_send(owner: Owner, sock: Any, address: Any = None) -> None:
    import socket

    if address is None and isinstance(sock, socket.socket):
        return  # `raw_sockets` has checked it.
    try:
        peer = peer_of(sock, address or sock.getpeername())
    except OSError:
        return  # It is not connected, so the send fails by itself.
    if peer is not None:
        admit(current(), "send a datagram to", *peer)


def check_name(host: str, port: int | None) -> None:
    """Check a host name early. A socket resolves it before the audit event, and raises none on failure."""
    if port is not None:
        guarded(_on_look_up, host, port)


def _on_look_up(owner: Owner, host: Any, port: Any = None, family: int = 0, kind: int = 0, *_: Any) -> None:
    name = _host_text(host)
    if _needs_no_resolver(name) or owner.is_live(name, None):
        return
    scope = current()
    # The connection that follows decides whether a tool has reached outside, since a tap may record it.
    if not (_is_for_a_connection(port, family, kind) and is_permitted(scope, name, port_number(port))):
        admit(scope, "look up", name, port_number(port) or None)


def _on_reverse_look_up(owner: Owner, host: Any) -> None:
    name = _host_text(host)
    if not _is_this_machine(name):
        admit(current(), "look up", name, None)


def _needs_no_resolver(name: str) -> bool:
    return is_address(name) or _is_this_machine(name)


def _is_for_a_connection(port: Any, family: int, kind: int) -> bool:
    import socket

    return bool(port_number(port)) and kind == socket.SOCK_STREAM and family in (0, socket.AF_INET)


def _placeholder(host: Any, port: Any = None, family: int = 0, kind: int = 0, *_: Any) -> list[Any] | None:
    """Return a made-up result for a look-up that may not be made, but may lead to an HTTP request.

    A connection to the placeholder becomes a tunnel to the proxy. If none follows, the run fails.
    """
    import socket

    scope, name = current(), _host_text(host)
    owner, number = scope.owner, port_number(port)
    if owner is None or owner.closed or not _is_for_a_connection(port, family, kind):
        return None
    if _needs_no_resolver(name) or is_permitted(scope, name, number) or owner.is_ignored(name, number):
        return None
    if is_exempt_caller():
        return None
    address = _placeholder_address(name)
    state_of(owner).unused_look_ups[name] = explain("look up", name, number)
    return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (address, number))]


def _placeholder_address(name: str) -> str:
    index = 0
    while True:
        index += 1
        address = f"{_PLACEHOLDER_PREFIX}{index // 256}.{index % 256}"
        if _placeholders.setdefault(address, name) == name:
            return address


def _is_this_machine(host: str) -> bool:
    import socket

    if host in _UNSPECIFIED_HOSTS or is_loopback(host):
        return True
    own_name = canonical(socket.gethostname())
    return canonical(host) == own_name or own_name in names_of(host)


def _is_talking_to_itself(host: str) -> bool:
    """Return whether a connection makes a socket pair, or leads to a helper process of `multiprocessing`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    if frame is None:
        return False
    if is_path(host):
        return frame.f_globals.get("__package__") == "multiprocessing"
    return cpython.is_socketpair_fallback(frame)


def _host_text(host: Any) -> str:
    return host.decode("latin-1") if isinstance(host, (bytes, bytearray)) else str(host or "")


def _remember_addresses(host: Any, addresses: list[Any]) -> None:
    name = canonical(_host_text(host))
    if name and not is_address(name):
        for address in (canonical(_host_text(address)) for address in addresses):
            _names_by_address[address] = names_of(address) | {name}


def _note_failed_look_up(host: Any, port: Any = None, *_: Any) -> None:
    """Tell a tool's monitor, since no connection will follow."""
    scope, name = current(), _host_text(host)
    if scope.monitor is not None and not scope.monitor.blocks and not _needs_no_resolver(name):
        admit(scope, "look up", name, port_number(port) or None)


def _patch_look_ups(patches: Patches, module: Any) -> None:
    def remember_results(function: str, addresses: Callable[[Any], list[Any]]) -> None:
        real = getattr(module, function)

        @functools.wraps(real)
        def look_up(host: Any) -> Any:
            found = real(host)
            _remember_addresses(host, addresses(found))
            return found

        patches.set(module, function, look_up)

    # Patching the C function also covers `from socket import getaddrinfo`.
    resolver = cpython.resolver_module(module)
    real_getaddrinfo = resolver.getaddrinfo

    @functools.wraps(real_getaddrinfo)
    def getaddrinfo(host: Any, *args: Any, **kwargs: Any) -> Any:
        found = _placeholder(host, *args)
        if found is None:
            try:
                found = real_getaddrinfo(host, *args, **kwargs)
            except module.gaierror:
                _note_failed_look_up(host, *args)
                raise
            _remember_addresses(host, [entry[4][0] for entry in found])
        return found

    patches.set(resolver, "getaddrinfo", getaddrinfo)
    remember_results("gethostbyname", lambda found: [found])
    remember_results("gethostbyname_ex", lambda found: list(found[2]))


def _patch_loop(patches: Patches, loop_class: Any) -> None:
    """Check look-ups in the calling task. The loop does them on a thread whose stack hides the caller."""
    real = loop_class.getaddrinfo

    @functools.wraps(real)
    async def getaddrinfo(loop: Any, host: Any, port: Any, **kwargs: Any) -> Any:
        query = host, port, kwargs.get("family", 0), kwargs.get("type", 0)
        found = _placeholder(*query)
        if found is None:
            guarded(_on_look_up, *query)
            found = await real(loop, host, port, **kwargs)
            _remember_addresses(host, [entry[4][0] for entry in found])
        return found

    patches.set(loop_class, "getaddrinfo", getaddrinfo)
