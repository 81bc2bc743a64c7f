"""Tells whether a C library that no hook knows may have used the network while a tool ran.

A socket that such a library opens and closes leaves no trace in its process. So a library is suspected if
three things hold: its symbols show that it can send, Linux has seen its code run since the call began, and
the machine has counted a connection or a datagram that Python did not make.
"""

from __future__ import annotations

import functools
import mmap
import os
import re
import struct
import sys
from contextlib import suppress
from weakref import WeakSet

from .. import audit

_KNOWN = re.compile(
    # The C library, TLS and the interpreter connect only on behalf of another library.
    r"/(ld-|lib(c|nss_\w+|nsl|resolv|tirpc|ssl|crypto|gnutls|krb5\w*|ldap\w*|python3|uuid|systemd)[.-])[^/]*$"
    r"|/lib-dynload/|/cryptography/"
    # The guard sees the calls of these.
    r"|/(uvloop|grpc|psycopg\w*|asyncpg|MySQLdb|mariadb|pymssql|oracledb|confluent_kafka|(py)?zmq|curl_cffi"
    r"|pycurl|primp)[./]|/libpq[.-]"
)
_CODE = rb"(?m)^\S+ r.x. \S+ \S+ \S+ +(/.*\.so\b.*)\n"
_FILE_PAGES = b"3"
_MANY_PAGES = 64 * mmap.PAGESIZE
_SENDERS = frozenset({b"connect", b"sendto", b"sendmmsg"})
_ELF_HEADER = struct.Struct("<40xQ10xHH")
_ELF_SECTION = struct.Struct("<4xI16xQQI")
_ELF_SYMBOL = struct.Struct("<I2xH16x")
_ELF_64_BIT, _DYNAMIC_SYMBOLS = b"\x7fELF\x02\x01", 11
_hooked = [0]
"""How many times this process's Python sockets have connected."""
_running: WeakSet[NativeConnections] = WeakSet()


class NativeConnections:
    """Counts the traffic since it was made."""

    def __init__(self) -> None:
        audit.listen(["socket.connect"], _count)
        self._before = _counts()
        if not _running and _senders(len(sys.modules)):
            _forget_used_pages()
        _running.add(self)

    def suspicion(self) -> tuple[int, str] | None:
        """Return how many connections Python has not made, and a library that may have, if there is both."""
        _running.discard(self)
        connections, datagrams, hooked = (now - before for now, before in zip(_counts(), self._before))
        unexplained = connections - hooked if hooked else connections or min(datagrams, 1)
        library = _used_sender() if unexplained > 0 else None
        return None if library is None else (unexplained, library)


def _count(_event: str, _arguments: object) -> None:
    _hooked[0] += 1


def _counts() -> tuple[int, int, int]:
    fields: dict[str, str] = {}
    with suppress(OSError), open("/proc/net/snmp", "rb") as table:
        rows = [line.split() for line in table.read().decode().splitlines()]
        for names, values in zip(rows[::2], rows[1::2]):
            fields.update((names[0] + name, value) for name, value in zip(names, values))
    return int(fields.get("Tcp:ActiveOpens", 0)), int(fields.get("Udp:OutDatagrams", 0)), _hooked[0]


@functools.lru_cache(maxsize=1)
def _senders(_modules: int) -> list[bytes]:
    """Return the loaded libraries that can send unchecked. It looks again after each import."""
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        paths = sorted(set(re.findall(_CODE, maps.read())))
        return [path for path in paths if not _KNOWN.search(os.fsdecode(path)) and _can_send(path)]
    return []


def _forget_used_pages() -> None:
    with suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as control:
        control.write(_FILE_PAGES)
    # A processor marks a page as used only when it has not cached its address. Unmapping many clears that.
    with mmap.mmap(-1, _MANY_PAGES) as pages:
        pages[:] = bytes(_MANY_PAGES)


def _used_sender() -> str | None:
    """Return the name of one of `_senders` whose code has run, or may have."""
    senders, idle = _senders(len(sys.modules)), set()
    with suppress(OSError), open("/proc/self/smaps" if senders else os.devnull, "rb") as maps:
        sizes = re.findall(_CODE + rb"(?:.*\n)*?Referenced: +(\d+)", maps.read())
        idle = {path for path, _ in sizes} - {path for path, size in sizes if int(size)}
    used = (os.fsdecode(os.path.basename(path)) for path in senders if path not in idle)
    return next((re.split(r"[.-]", name)[0] for name in used), None)


@functools.cache
def _can_send(path: bytes) -> bool:
    """Return whether a shared library imports one of `_SENDERS`. If it cannot be read, it may."""
    with suppress(OSError, struct.error, LookupError), open(path, "rb") as library:

        def read(offset: int, size: int) -> bytes:
            library.seek(offset)
            return library.read(size)

        header = read(0, _ELF_HEADER.size)
        if not header.startswith(_ELF_64_BIT):
            return header.startswith(_ELF_64_BIT[:4])
        start, size, count = _ELF_HEADER.unpack(header)
        sections = [_ELF_SECTION.unpack_from(read(start + size * number, size)) for number in range(count)]
        _, offset, length, link = {section[0]: section for section in sections}[_DYNAMIC_SYMBOLS]
        names = read(*sections[link][1:3])
        imported = (name for name, section in _ELF_SYMBOL.iter_unpack(read(offset, length)) if not section)
        return any(names[name : names.find(b"\0", name)] in _SENDERS for name in imported)
    return True
