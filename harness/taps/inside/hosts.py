"""Matches hosts against the patterns of the `live` and `ignore` options."""

from __future__ import annotations

import os
from functools import lru_cache

_THIS_MACHINE = "localhost"
_SYSTEM_SOCKETS = (
    "/dev/log",
    "/run/syslog",
    "/run/systemd/journal/",
    "/run/systemd/userdb/",
    "/run/systemd/resolve/",
    "/run/nscd/",
    "/var/lib/sss/pipes/nss",
    "/run/nslcd/",
    "/run/avahi-daemon/",
)


def host_matches(pattern: str, host: str, port: int | None) -> bool:
    """Return whether a host matches a pattern. `port` is None for a name look-up.

    A pattern looks like "host", "host:port", "*.example.com" or "[::1]:5432". A Unix socket is named by
    its path, which may hold wildcards, or by "@name" if it is in Linux's abstract namespace.
    """
    if is_path(pattern) or is_path(host):
        return is_path(pattern) and is_path(host) and _path_matches(pattern, host)
    return _name_matches(pattern, host, port)


@lru_cache(maxsize=256)
def _name_matches(pattern: str, host: str, port: int | None) -> bool:
    wanted_host, wanted_port = _split(pattern.strip())
    if wanted_port is not None and port is not None and wanted_port.lstrip("0") != str(port):
        return False
    if wanted_port is not None and not wanted_port.isdigit():
        return False
    wanted_host, host = canonical(wanted_host), canonical(host)
    if wanted_host.startswith("*."):
        return host.endswith(wanted_host[1:])
    return bool(host) and host == wanted_host


def is_path(host: str) -> bool:
    """Return whether a host or a pattern names a Unix socket."""
    return host.startswith(("/", "./", "../", "@"))


def socket_path(address: str | bytes) -> str:
    """Return a Unix socket's address as a pattern would give it."""
    path = os.fsdecode(address if isinstance(address, str) else bytes(address))
    return "@" + path[1:].rstrip("\0") if path.startswith("\0") else os.path.abspath(path)


def is_system_socket(path: str) -> bool:
    """Return whether a Unix socket belongs to the system's log or its name services."""
    return path.replace("/var/run/", "/run/", 1).startswith(_SYSTEM_SOCKETS)


def is_loopback(host: str) -> bool:
    """Return whether a host is "localhost" or a loopback address."""
    host = canonical(host)
    return host == _THIS_MACHINE or (host.startswith("127.") and _is_ipv4(host))


def is_address(host: str) -> bool:
    """Return whether a host is an IP address, which needs no look-up."""
    return ":" in host or _is_ipv4(host)


def canonical(host: str) -> str:
    """Return a normalised spelling of a host, for comparisons."""
    host = host.lower().strip("[]").rstrip(".")
    if ":" in host:
        host = _canonical_ipv6(host)
    return _THIS_MACHINE if host in ("127.0.0.1", "::1") else host


def authority(host: str, port: int | None) -> str:
    """Return a host and port as they are written in a URL or a pattern."""
    if ":" in host and not host.startswith("[") and not is_path(host):
        host = f"[{host}]"
    return host if port is None else f"{host}:{port}"


def _path_matches(pattern: str, path: str) -> bool:
    from fnmatch import fnmatchcase

    pattern, path = (name if name.startswith("@") else os.path.realpath(name) for name in (pattern, path))
    return path == pattern or fnmatchcase(path, pattern)


def _split(pattern: str) -> tuple[str, str | None]:
    host, _, port = pattern.rpartition(":")
    if pattern.count(":") == 1 or host.endswith("]"):
        return host, port
    return pattern, None


def _is_ipv4(host: str) -> bool:
    parts = host.split(".")
    return len(parts) == 4 and all(part.isascii() and part.isdigit() and int(part) < 256 for part in parts)


def _canonical_ipv6(host: str) -> str:
    import ipaddress

    try:
        address = ipaddress.IPv6Address(host)
    except ValueError:
        return host
    return str(address.ipv4_mapped or address)
