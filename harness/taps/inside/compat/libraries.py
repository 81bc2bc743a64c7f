"""The private names of third-party libraries, and the probes that check for them.

Nothing here imports a library. Each function is given a module that the agent has imported, or an object
that the agent is using.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
from collections.abc import Awaitable, Callable
from importlib.machinery import EXTENSION_SUFFIXES
from types import AsyncGeneratorType, FrameType, ModuleType
from typing import Any, NamedTuple, NoReturn

from ..patches import Patches
from . import cpython
from .probing import PYTHON, describe, explain, fail, require

TEST_RUNNER_PACKAGES = frozenset({"pytest", "_pytest", "pytest_timeout", "pluggy", "xdist", "execnet"})

_FOR_HTTP = "record and replay its requests"


def _has_submodule(package: Any, name: str) -> bool:
    """Return whether a package has the module with this full name, without importing it."""
    if name in sys.modules:
        return True
    paths = [os.path.join(folder, *name.split(".")[1:]) for folder in package.__path__]
    return any(os.path.exists(path + suffix) for path in paths for suffix in (".py", ".pyc", ""))


def _is_real_package(module: Any) -> bool:
    """Return False for a mock, a stub or a user's file that has the library's name."""
    return isinstance(getattr(module, "__path__", None), list)


# anyio


def is_cancel_scope_timer(timer: Any) -> bool:
    """Return whether an asyncio timer is the deadline of an anyio cancel scope."""
    callback = cpython.timer_callback(timer)
    is_method_of_scope = type(getattr(callback, "__self__", None)).__name__ == "CancelScope"
    return is_method_of_scope or getattr(callback, "__name__", "") == "_timeout"


# ssl


def has_tls(sock: Any) -> bool:
    """Return whether an `SSLSocket` encrypts what it sends."""
    return require(PYTHON, sock, "_sslobj", _FOR_HTTP) is not None


def drop_tls(sock: Any) -> None:
    """Make an `SSLSocket` send and receive plain bytes from now on."""
    sock._sslobj = None
    sock.write = sock.send
    sock.read = lambda size=1024, buffer=None: (
        sock.recv(size) if buffer is None else sock.recv_into(buffer, size)
    )


# urllib3


def makes_its_own_socket(connection: Any) -> bool:
    """Return whether a urllib3 connection's class overrides the way in which the socket is made."""
    make_socket = getattr(type(connection), "_new_conn", None)
    if make_socket is not None:
        return "urllib3" not in str(make_socket.__module__)
    base = getattr(sys.modules.get("urllib3.connection"), "HTTPConnection", None)
    if isinstance(base, type) and isinstance(connection, base):
        # The method has another name now. That matters only for a subclass, which might override it.
        is_subclass = not type(connection).__module__.startswith("urllib3.")
        if is_subclass:
            fail("urllib3", describe(base, "_new_conn"), _FOR_HTTP)
    return False


# aiohttp


def wrap_aiohttp_connection_factory(patches: Patches, module: Any, wrap: Callable[[Any], Any]) -> None:
    """Replace the `TCPConnector` method that opens a new connection with `wrap(method)`.

    If the method is missing, `probe_aiohttp_connector` refuses each request instead.
    """
    real_create = getattr(module.TCPConnector, "_create_connection", None)
    if real_create is not None:
        patches.set(module.TCPConnector, "_create_connection", wrap(real_create))


def probe_aiohttp_connector(connector: Any) -> None:
    """Fail the run unless this connector's next request can be sent through a tunnel."""
    for name in ("_create_connection", "_loop", "_factory"):
        require("aiohttp", connector, name, _FOR_HTTP)
    # `BaseConnector` has an abstract method of the same name, which would hide a rename in the subclass.
    tcp_connector = sys.modules["aiohttp.connector"].TCPConnector
    if "_create_connection" not in vars(tcp_connector):
        fail("aiohttp", describe(tcp_connector, "_create_connection"), _FOR_HTTP)


async def aiohttp_protocol_on(connector: Any, sock: Any) -> Any:
    """Return an aiohttp protocol object that talks over a connected socket."""
    _, protocol = await connector._loop.create_connection(connector._factory, sock=sock)
    return protocol


# httpcore and httpcore2

_HTTPCORE_SOCKET_BACKENDS = ("SyncBackend", "AutoBackend", "AnyIOBackend", "TrioBackend")


def wrap_httpcore_connect(patches: Patches, connection_class: Any, wrap: Callable[[Any], Any]) -> bool:
    """Replace the method that opens a connection's stream with `wrap(method)`. Return whether it exists."""
    real_connect = getattr(connection_class, "_connect", None)
    if real_connect is None:
        return False
    patches.set(connection_class, "_connect", wrap(real_connect))
    return True


def fail_httpcore_connect(library: str, connection: Any) -> NoReturn:
    """Fail the run for a request that needs a tunnel, after `wrap_httpcore_connect` returned False."""
    fail(library, describe(connection, "_connect"), _FOR_HTTP)


def httpcore_backend(library: str, connection: Any) -> Any:
    """Return the network backend with which a connection opens its stream."""
    return require(library, connection, "_network_backend", _FOR_HTTP)


def is_http1_over_tcp(library: str, connection: Any) -> bool:
    """Return whether an httpcore connection can speak HTTP/1.1, over a real TCP socket."""
    return (
        require(library, connection, "_uds", _FOR_HTTP) is None
        and require(library, connection, "_http1", _FOR_HTTP)
        and type(httpcore_backend(library, connection)).__name__ in _HTTPCORE_SOCKET_BACKENDS
    )


# Caches of model replies


def cache_part(module: Any, holder: Any, name: str) -> Any:
    """Return a class or a method of a framework's cache. Fail the run if it is gone."""
    return require(module.__name__.partition(".")[0], holder, name, "keep its cache from answering a run")


# Drivers with C cores

_FOR_DRIVERS = "keep it from reaching a real server"


def driver_function(library: str, holder: Any, name: str) -> Any:
    """Return a driver's function or method as its class or module stores it. Fail the run if it is gone."""
    require(library, holder, name, _FOR_DRIVERS)
    namespaces = map(vars, getattr(holder, "__mro__", [holder]))
    return next(namespace[name] for namespace in namespaces if name in namespace)


PSYCOPG_BEFORE_CONNECT = "_get_connection_params"
"""The class method that `connect` calls first. `psycopg.connect` itself is bound when psycopg is imported."""
PYCURL_CORE_MODULE = "pycurl._pycurl"
"""The module with pycurl's real classes. pytest-recording replaces `pycurl` itself with a wrapper."""
PSYCOPG2_CONNECT = "_connect"
"""The function that `psycopg2.connect` calls, whatever name that was imported under."""


def asyncpg_address(connection: Any) -> Any:
    """Return the (host, port) or the path to which an asyncpg connection leads, or None if it is unknown."""
    return getattr(connection, "_addr", None)


# gRPC

GRPC_CHANNEL_MODULE = "grpc._channel"
GRPC_ASYNC_CHANNEL_MODULE = "grpc.aio._channel"

_FOR_GRPC = "keep gRPC calls from reaching a real server"
_GRPC_CALL_KINDS = ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream")
_GRPC_CALL_METHODS = ("__call__", "with_call", "future")


def probe_grpc(package: Any) -> None:
    """Fail the run if the modules that the gRPC guard waits for do not exist."""
    if not _is_real_package(package) or not isinstance(getattr(package, "Channel", None), type):
        return
    modules = [GRPC_CHANNEL_MODULE]
    if _has_submodule(package, "grpc.aio"):
        modules.append(GRPC_ASYNC_CHANNEL_MODULE)
    for name in modules:
        if not _has_submodule(package, name):
            fail("grpc", f"the module `{name}`", _FOR_GRPC)


def grpc_channel_class(module: Any) -> Any:
    """Return the channel class of one of gRPC's two channel modules."""
    return require("grpc", module, "Channel", _FOR_GRPC)


def grpc_call_methods(module: Any) -> list[tuple[type, str]]:
    """Return each method that starts a call in one of gRPC's two channel modules, as (class, name).

    The classes are found by their public base classes, so their own names do not matter.
    """
    if not isinstance(module, ModuleType):  # A test has put a mock in its place.
        return []
    classes = [
        cls
        for cls in list(vars(module).values())
        if isinstance(cls, type) and cls.__module__ == module.__name__
    ]
    methods = []
    for kind in _GRPC_CALL_KINDS:
        base = f"{kind}MultiCallable"
        found = [cls for cls in classes if any(parent.__name__ == base for parent in cls.__mro__)]
        if not found:
            fail("grpc", f"a `{base}` class in `{module.__name__}`", _FOR_GRPC)
        methods += [(cls, name) for cls in found for name in _GRPC_CALL_METHODS if hasattr(cls, name)]
    return methods


def grpc_target(channel_or_call: Any) -> str:
    """Return the address of a synchronous channel, or of one of its callables."""
    target = require("grpc", channel_or_call, "_target", _FOR_GRPC)
    return target.decode() if isinstance(target, bytes) else str(target)


def grpc_async_channel(call: Any) -> Any:
    """Return the channel to which an asynchronous callable belongs."""
    return require("grpc", call, "_references", _FOR_GRPC)[0]


# litellm

LITELLM_NATIVE_MODULE = "litellm.rust_bridge.runtime"

_FOR_LITELLM = "keep calls made from Rust from reaching a real server"
_LITELLM_HOOKS = (("_attempt_native", "run", "attempt"), ("_aattempt_native", "arun", "aattempt"))
"""Each private function that starts a native call, the public one above it, and the public one below it."""


class LitellmHook(NamedTuple):
    """A function of `LITELLM_NATIVE_MODULE` through which native calls pass."""

    name: str
    problem: str | None
    """Set if this is a fallback. It is the message that says which private function is missing."""


def probe_litellm(package: Any) -> None:
    """Fail the run if litellm has native code, but not the module that the guard waits for."""
    if _is_real_package(package) and not _has_submodule(package, LITELLM_NATIVE_MODULE):
        _fail_if_litellm_is_native(f"the module `{LITELLM_NATIVE_MODULE}`")


def litellm_hooks(module: Any) -> list[LitellmHook]:
    """Return the functions to guard. Fail the run if native calls could get past them."""
    hooks = []
    for private, entry_point, fallback in _LITELLM_HOOKS:
        missing = describe(module, private)
        if hasattr(module, private):
            hooks.append(LitellmHook(private, None))
        elif _calls(module, entry_point, fallback):
            hooks.append(LitellmHook(fallback, explain("litellm", missing, _FOR_LITELLM)))
        else:
            _fail_if_litellm_is_native(missing)
    return hooks


def litellm_route(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Return the name of the route, such as "messages", from the arguments of a `LitellmHook`."""
    context = args[0] if args else kwargs.get("context")
    route = require("litellm", context, "route", _FOR_LITELLM)
    return str(getattr(route, "value", route))


def _calls(module: Any, caller: str, callee: str) -> bool:
    """Return whether one of a module's functions calls another, directly or through a third."""

    def names_in(function: str) -> tuple[str, ...]:
        code = getattr(vars(module).get(function), "__code__", None)
        return () if code is None else tuple(code.co_names)

    functions = (caller, *names_in(caller))
    return hasattr(module, callee) and any(callee in names_in(function) for function in functions)


def _fail_if_litellm_is_native(missing: str) -> None:
    """A version of litellm with no compiled code has no native route, so it needs no guard."""
    if any(map(_has_extension_module, sys.modules["litellm"].__path__)):
        fail("litellm", missing, _FOR_LITELLM)


@functools.cache
def _has_extension_module(folder: str) -> bool:
    suffixes = tuple(EXTENSION_SUFFIXES)
    return any(name.endswith(suffixes) for _, _, names in os.walk(folder) for name in names)


# The MCP SDK

MCP_STDIO = "mcp.client.stdio"
MCP_MEMORY = "mcp.shared.memory"
MCP_SSE = "mcp.client.sse"
MCP_HTTP = "mcp.client.streamable_http"

_MCP_CREATE_PROCESS = "_create_platform_compatible_process"
_MCP_TERMINATE_PROCESS = "_terminate_process_tree"
_MCP_STDIO_NAMES = (_MCP_CREATE_PROCESS, _MCP_TERMINATE_PROCESS, "SessionMessage")
_FOR_MCP = "tell whether an MCP call would really run in a replay"

_AsyncFunction = Callable[..., Awaitable[Any]]


class McpTransport(NamedTuple):
    """What carries an MCP session's messages."""

    module: str | None
    """One of the `MCP_*` module names, or None for a transport that is not the SDK's."""
    url: str = ""
    process: Any = None
    """The server's process, for stdio."""


def can_tap_mcp_stdio(module: Any) -> bool:
    """Return whether the SDK's stdio client has the names that the tap patches."""
    return all(hasattr(module, name) for name in _MCP_STDIO_NAMES)


def explain_untapped_mcp_stdio(module: Any) -> str:
    """Return why the stdio client tried to start a real server."""
    missing = next((name for name in _MCP_STDIO_NAMES if not hasattr(module, name)), None)
    if missing is None:
        return explain("mcp", f"a stdio client that calls `{_MCP_CREATE_PROCESS}`", "tap it")
    return explain("mcp", describe(module, missing), "tap its stdio client")


def wrap_mcp_process_functions(
    patches: Patches,
    module: Any,
    wrap_create: Callable[[_AsyncFunction], _AsyncFunction],
    wrap_terminate: Callable[[_AsyncFunction], _AsyncFunction],
) -> None:
    """Wrap the functions with which the stdio client starts and stops its server."""
    patches.set(module, _MCP_CREATE_PROCESS, wrap_create(getattr(module, _MCP_CREATE_PROCESS)))
    patches.set(module, _MCP_TERMINATE_PROCESS, wrap_terminate(getattr(module, _MCP_TERMINATE_PROCESS)))


def mcp_transport(session: Any) -> McpTransport:
    """Find a client session's transport. Fail the run if the SDK's internals are not as expected."""
    holder = getattr(session, "_dispatcher", session)  # Version 1 of the SDK has no dispatchers.
    if type(holder).__name__ == "DirectDispatcher":
        return McpTransport(MCP_MEMORY)
    if not hasattr(holder, "_write_stream"):
        if holder is session:
            fail("mcp", "`ClientSession._dispatcher` or `ClientSession._write_stream`", _FOR_MCP)
        if type(holder).__module__.startswith("mcp."):
            fail("mcp", describe(holder, "_write_stream"), _FOR_MCP)
        return McpTransport(None)
    frame = _mcp_transport_frame(holder._write_stream)
    if frame is None:
        return McpTransport(None)

    module, variables = frame.f_globals["__name__"], frame.f_locals
    needed = {MCP_STDIO: "process", MCP_SSE: "url", MCP_HTTP: "client"}.get(module)
    if needed is not None and needed not in variables:
        fail("mcp", f"the variable `{needed}` in `{module}.{frame.f_code.co_name}`", _FOR_MCP)
    if _calls_an_asgi_app(variables.get("client")):
        module = MCP_MEMORY
    return McpTransport(module, str(variables.get("url")), variables.get("process"))


def _mcp_transport_frame(stream: Any) -> FrameType | None:
    """A transport is an async generator that holds the session's stream, suspended while it is open."""
    generators = cpython.open_async_generators()
    if generators is None:  # Only asyncio's own loop keeps a list.
        generators = gc.get_objects()
    for generator in generators:
        frame = generator.ag_frame if type(generator) is AsyncGeneratorType else None
        if frame is None or frame.f_globals.get("__name__") not in (MCP_STDIO, MCP_MEMORY, MCP_SSE, MCP_HTTP):
            continue
        if any(value is stream for value in frame.f_locals.values()):
            return frame
    return None


def _calls_an_asgi_app(client: Any) -> bool:
    """Return whether an HTTP client calls an application in this process instead of using the network."""
    library = type(client).__module__.partition(".")[0]
    if library in ("httpx", "httpx2"):
        require(library, client, "_transport", _FOR_MCP)
    return type(getattr(client, "_transport", None)).__name__.endswith("ASGITransport")
