"""Guards the database drivers and other clients whose sockets belong to C code.

`DRIVERS` lists the calls of each library that may send something, and how to tell where to. Uses are checked
as well as connections, since a connection or a pool may be older than the run. Where a library does not say
which peer a call is for, its own name stands for the peer: `live=["pyodbc"]` allows all its calls.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple, Optional
from weakref import WeakKeyDictionary

from . import guard, native_sockets
from .compat import libraries
from .hosts import authority, is_path, socket_path
from .patches import Patches
from .scope import current

Peer = tuple[str, Optional[int]]
"""A host and a port, or the path of a Unix socket and None."""
_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]

_POSTGRES_FOLDERS = ("/var/run/postgresql", "/tmp")
_COROUTINE_FLAG = 0x80


class Calls(NamedTuple):
    """Some functions of a module, or some methods of one of its classes."""

    holder: str
    """The path of the class within the module, or "" for the module itself."""
    names: str
    """The names, separated by spaces. Those that the installed version lacks are skipped."""
    peers: Callable[[_Args, _Kwargs], Sequence[Peer] | None] = lambda args, kwargs: ()
    """Returns where a call goes: no peers if that is unknown, or None if it needs no check."""
    is_required: bool = False
    """Whether the run must fail if a name is missing."""


class Driver(NamedTuple):
    """A library whose traffic Python's sockets do not carry."""

    module: str
    calls: Sequence[Calls]
    speaks_http: bool = False


# Where each library's calls go


def _postgres_peer(host: str, port: Any) -> Peer:
    number = int(port or 5432)
    if not host:
        host = next(filter(os.path.isdir, _POSTGRES_FOLDERS), _POSTGRES_FOLDERS[-1])
    return (f"{host.rstrip('/')}/.s.PGSQL.{number}", None) if is_path(host) else (host, number)


def _postgres_peers(settings: Mapping[str, Any]) -> Sequence[Peer]:
    def values(name: str) -> list[str]:
        return str(settings.get(name) or os.environ.get(f"PG{name.upper()}", "")).split(",")

    hosts, ports = values("host") if any(values("host")) else values("hostaddr"), values("port")
    if any(values("service")) and not (any(hosts) and any(ports)):
        return ()
    return [_postgres_peer(host, ports[min(index, len(ports) - 1)]) for index, host in enumerate(hosts)]


def _psycopg_connect(args: _Args, kwargs: _Kwargs) -> Sequence[Peer]:
    return _postgres_peers(sys.modules["psycopg"].conninfo.conninfo_to_dict(*args[1:], **kwargs))


def _psycopg2_connect(args: _Args, kwargs: _Kwargs) -> Sequence[Peer]:
    return _postgres_peers(sys.modules["psycopg2"].extensions.parse_dsn(args[0]))


def _psycopg_use(args: _Args, kwargs: _Kwargs) -> Sequence[Peer] | None:
    connection: Any = getattr(args[0], "connection", args[0])
    return None if connection.closed else [_postgres_peer(connection.info.host, connection.info.port)]


def _asyncpg_use(args: _Args, kwargs: _Kwargs) -> Sequence[Peer]:
    address = libraries.asyncpg_address(args[0])
    return [(socket_path(address), None) if isinstance(address, str) else (address[0], address[1])]


def _mysql_connect(args: _Args, kwargs: _Kwargs) -> Sequence[Peer]:
    host = kwargs.get("host") or (args[1] if len(args) > 1 else "localhost")
    if host == "localhost":  # The client library takes this name to mean a Unix socket.
        peers = [(socket_path(kwargs["unix_socket"]), None)] if kwargs.get("unix_socket") else []
        return _remember(args[0], peers)
    return _remember(args[0], [(host, int(kwargs.get("port") or 3306))])


def _oracle_call(args: _Args, kwargs: _Kwargs) -> Sequence[Peer] | None:
    return None if sys.modules["oracledb"].is_thin_mode() else ()  # Thin mode uses Python's sockets.


def _zmq_connect(args: _Args, kwargs: _Kwargs) -> Sequence[Peer] | None:
    peer = _zmq_peer(args[1] if len(args) > 1 else kwargs["addr"])
    if peer is None:
        return None
    _remember(args[0], [*_peers_by_object.get(args[0], ()), peer])
    return [peer]


def _zmq_send(args: _Args, kwargs: _Kwargs) -> Sequence[Peer] | None:
    if args[0] in _peers_by_object:
        return _peers_by_object[args[0]]
    peer = _zmq_peer(args[0].last_endpoint.decode())
    owner = current().owner
    is_own_server = owner is not None and _zmq_servers.get(args[0]) is owner
    return None if peer is None or is_own_server else [peer]


def _zmq_bind(args: _Args, kwargs: _Kwargs) -> None:
    _zmq_servers[args[0]] = current().owner


def _zmq_peer(endpoint: str) -> Peer | None:
    scheme, _, address = endpoint.partition("://")
    if scheme in ("", "inproc"):
        return None
    if scheme == "ipc":
        return (address if address.startswith("@") else socket_path(address)), None
    host, _, port = address.rpartition(":")
    peer = host.strip("[]"), int(port)
    owner = current().owner
    for server, server_owner in list(_zmq_servers.items()):
        if server_owner is owner and not server.closed and server.last_endpoint.decode() == endpoint:
            return None
    return peer


def _curl_option(args: _Args, kwargs: _Kwargs) -> None:
    from urllib.parse import urlsplit

    # Setting an option sends nothing. A URL that cannot be read is an unknown peer.
    with suppress(Exception):
        curl, option, value = args
        if option == _CURLOPT_URL:
            _remember(curl, ())
            url = urlsplit(os.fsdecode(value))
            port = url.port or {"http": 80, "ws": 80, "https": 443, "wss": 443}[url.scheme]
            _remember(curl, [(url.hostname or "", port)])


_CURLOPT_URL = 10002
_peers_by_object: WeakKeyDictionary[Any, Sequence[Peer]] = WeakKeyDictionary()
"""Where a connection or a handle leads, for the libraries that do not say so afterwards."""
_zmq_servers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""The run that bound each ZeroMQ socket."""


def _remember(connection: Any, peers: Sequence[Peer]) -> Sequence[Peer]:
    _peers_by_object[connection] = peers
    return peers


def _remembered(args: _Args, kwargs: _Kwargs) -> Sequence[Peer]:
    return _peers_by_object.get(getattr(args[0], "connection", args[0]), ())


def _remembered_handle(args: _Args, kwargs: _Kwargs) -> Sequence[Peer]:
    return _peers_by_object.get(args[1], ())


_EXECUTE = "execute executemany callproc"
_ORACLE_EXECUTE = f"{_EXECUTE} callfunc parse"
_KAFKA_ADMIN = (
    "create_topics delete_topics create_partitions alter_configs incremental_alter_configs create_acls "
    "delete_acls delete_consumer_groups alter_consumer_group_offsets alter_user_scram_credentials "
    "delete_records elect_leaders list_topics"
)
_PYCURL = (
    Calls("Curl", "setopt", _curl_option),
    Calls("Curl", "perform perform_rb perform_rs send ws_send", _remembered),
    Calls("CurlMulti", "add_handle", _remembered_handle),
)

DRIVERS = (
    Driver(
        "psycopg",
        [
            Calls("Connection", libraries.PSYCOPG_BEFORE_CONNECT, _psycopg_connect, is_required=True),
            Calls("AsyncConnection", libraries.PSYCOPG_BEFORE_CONNECT, _psycopg_connect, is_required=True),
            Calls("Connection", "wait", _psycopg_use, is_required=True),
            Calls("AsyncConnection", "wait", _psycopg_use, is_required=True),
        ],
    ),
    Driver(
        "psycopg2",
        [
            Calls("", libraries.PSYCOPG2_CONNECT, _psycopg2_connect, is_required=True),
            Calls("extensions.cursor", f"{_EXECUTE} copy_from copy_to copy_expert", _psycopg_use),
            Calls("extensions.connection", "commit tpc_prepare tpc_commit lobject", _psycopg_use),
        ],
    ),
    Driver(
        "asyncpg",  # Under uvloop, nothing else sees what it sends.
        [
            Calls(
                "Connection",
                "execute executemany fetch fetchval fetchrow fetchmany prepare cursor copy_from_table "
                "copy_from_query copy_to_table copy_records_to_table",
                _asyncpg_use,
            )
        ],
    ),
    Driver(
        "MySQLdb.connections",
        [Calls("Connection", "__init__", _mysql_connect), Calls("Connection", "query commit", _remembered)],
    ),
    Driver(
        "mariadb",
        [
            Calls("Connection", "__init__", _mysql_connect),
            Calls("Connection", "commit", _remembered),
            Calls("Cursor", _EXECUTE, _remembered),
        ],
    ),
    Driver("_mysql_connector", [Calls("MySQL", "connect query commit stmt_prepare")]),
    Driver(
        "pyodbc",
        [Calls("", "connect"), Calls("Connection", "cursor execute commit"), Calls("Cursor", _EXECUTE)],
    ),
    Driver(
        "pymssql",
        [
            Calls("", "connect"),
            Calls("_mssql", "connect"),
            Calls("Connection", "commit bulk_copy"),
            Calls("Cursor", _EXECUTE),
        ],
    ),
    Driver(
        "oracledb",
        [
            Calls("Connection", "__init__ commit", _oracle_call),
            Calls("AsyncConnection", "__init__ commit", _oracle_call),
            Calls("ConnectionPool", "__init__", _oracle_call),
            Calls("Cursor", _ORACLE_EXECUTE, _oracle_call),
            Calls("AsyncCursor", _ORACLE_EXECUTE, _oracle_call),
        ],
    ),
    Driver(
        "confluent_kafka",
        [
            Calls("Producer", "produce produce_batch commit_transaction list_topics"),
            Calls("Consumer", "subscribe assign poll consume commit list_topics"),
        ],
    ),
    Driver("confluent_kafka.admin", [Calls("AdminClient", _KAFKA_ADMIN)]),
    Driver(
        "zmq",
        [
            Calls("Socket", "bind", _zmq_bind),
            Calls("Socket", "connect", _zmq_connect),
            Calls("Socket", "send", _zmq_send),
        ],
    ),
    Driver("pycurl", _PYCURL, speaks_http=True),
    Driver(libraries.PYCURL_CORE_MODULE, _PYCURL, speaks_http=True),
    Driver(
        "curl_cffi",
        [
            Calls("Curl", "setopt", _curl_option),
            Calls("Curl", "perform ws_send", _remembered),
            Calls("AsyncCurl", "add_handle", _remembered_handle),
        ],
        speaks_http=True,
    ),
    Driver(
        "primp",
        [Calls("Client", "request get head options delete post put patch")],
        speaks_http=True,
    ),
)


def install(patches: Patches) -> None:
    """Guard each driver, now or when the agent imports it."""
    for driver in DRIVERS:
        patches.when_imported(driver.module, functools.partial(_patch, patches, driver))


def check(
    library: str,
    peers: Sequence[Peer],
    *,
    may_be_a_model: bool = False,
    explain: Callable[[str], str] | None = None,
) -> None:
    """Return if the executing code may reach these peers through a library, and otherwise raise.

    `explain` makes the failure's message from what would have to be listed under `live`.
    """
    scope = current()
    owner = scope.owner
    is_by_name = not peers or (owner is not None and owner.is_live(library, None))
    for host, port in [(library, None)] if is_by_name else peers:
        message = None
        if not guard.is_permitted(scope, host, port):
            if explain is not None:
                message = explain(authority(host, port))
            elif is_by_name:
                message = guard.explain("reach a server through", library, None)
        guard.admit(scope, "connect to", host, port, message)
        if may_be_a_model and owner is not None and not guard.is_internal(owner, host, port):
            owner.note_unread_traffic(authority(host, port))
    if not peers:
        native_sockets.explain_all()
    for host, port in peers:
        native_sockets.explain(port or host)


def check_calls(
    patches: Patches, library: str, holder: Any, name: str, before: Callable[[_Args, _Kwargs], None]
) -> None:
    """Make a function, a method or a class method call `before(args, kwargs)` first, even if it is C code."""
    stored = libraries.driver_function(library, holder, name)
    real = stored.__func__ if isinstance(stored, classmethod) else stored

    @functools.wraps(real)
    def checked(*args: Any, **kwargs: Any) -> Any:
        before(args, kwargs)
        return real(*args, **kwargs)

    @functools.wraps(real)
    async def checked_coroutine(*args: Any, **kwargs: Any) -> Any:
        before(args, kwargs)
        return await real(*args, **kwargs)

    is_coroutine = getattr(getattr(real, "__code__", None), "co_flags", 0) & _COROUTINE_FLAG
    wrapper: Any = checked_coroutine if is_coroutine else checked
    if isinstance(stored, classmethod):
        wrapper = classmethod(wrapper)
    try:
        patches.set(holder, name, wrapper)
    except TypeError:  # The class is written in C and is immutable.
        from .compat import builtin_types

        builtin_types.set_attribute(patches, holder, name, wrapper)


def _patch(patches: Patches, driver: Driver, module: Any) -> None:
    if not isinstance(module, ModuleType) or getattr(module, "__file__", None) is None:
        return  # A test has put a mock in its place.
    library = driver.module.partition(".")[0]
    for calls in driver.calls:
        holder: Any = module
        for part in filter(None, calls.holder.split(".")):
            holder = getattr(holder, part) if calls.is_required else getattr(holder, part, None)
        if not isinstance(holder, (type, ModuleType)):
            continue
        before = functools.partial(_before_call, library, driver, calls)
        for name in calls.names.split():
            if calls.is_required or hasattr(holder, name):
                check_calls(patches, library, holder, name, before)


def _before_call(library: str, driver: Driver, calls: Calls, args: _Args, kwargs: _Kwargs) -> None:
    peers: Sequence[Peer] | None = ()
    with suppress(Exception):  # The arguments are wrong or of a new form, so the peer is unknown.
        peers = calls.peers(args, kwargs)
    if peers is not None and not (driver.speaks_http and _has_proxy_variables()):
        check(library, peers, may_be_a_model=driver.speaks_http)


def _has_proxy_variables() -> bool:
    """Return whether the environment sends native HTTP clients to the run's proxy, as a child's does."""
    owner = current().owner
    ports = [os.environ.get(name, "").rpartition("@127.0.0.1:")[2] for name in ("http_proxy", "https_proxy")]
    is_proxied = owner is not None and all(owner.is_proxy(guard.port_number(port)) for port in ports)
    return is_proxied and not os.environ.get("no_proxy")
