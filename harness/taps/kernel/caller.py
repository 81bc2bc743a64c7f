"""Reads the memory, the sockets and the environment of a process whose system call is paused."""

import json
import os
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from harness.taps.inside.hosts import authority, canonical
from harness.taps.inside.processes import RUN_VARIABLE, UNGUARDED_VARIABLE
from harness.taps.kernel.seccomp import PausedCall

_MAX_ADDRESS = 128
_MAX_PAYLOAD = 512
_PAGE_SIZE = 4096
_MAX_MESSAGES = 1024
_MESSAGE_HEADER = struct.Struct("=QI4xQQ")
"""The start of `struct msghdr`: the address, its length, the buffers and their number."""
_MESSAGE_SIZE = 64
_FLAGS_POSITION = {"sendto": 3, "sendmsg": 2, "sendmmsg": 3}
_MSG_FASTOPEN = 0x20000000


class Peer(NamedTuple):
    """The address in a system call."""

    family: int
    host: str = ""
    """An IP address, or the absolute path of a Unix socket. An abstract socket's name starts with "@"."""
    port: int | None = None

    @property
    def is_ip(self) -> bool:
        """Whether this is an IPv4 or IPv6 address."""
        return self.family in (socket.AF_INET, socket.AF_INET6)

    def __str__(self) -> str:
        if not self.is_ip:
            return self.host or f"an address of family {self.family}"
        host = self.host
        if host == "::1":  # A client tries both spellings of "localhost", and either one matches both.
            host = "127.0.0.1"
        return authority(host, self.port or None)


class Message(NamedTuple):
    """A message that a call is about to send."""

    peer: Peer | None
    """None if it goes wherever the socket is connected to."""
    payload: bytes


class Caller:
    """The thread that made a paused call. Any method may raise `OSError`, since the thread can be killed."""

    def __init__(self, call: PausedCall) -> None:
        self.call = call
        self.folder = f"/proc/{call.thread}"
        self.descriptor = call.arguments[0] & 0xFFFFFFFF
        self._socket_path = f"{self.folder}/fd/{self.descriptor}"

    def inode(self) -> int:
        """Return the number that identifies the call's socket."""
        return os.stat(self._socket_path).st_ino

    def has_socket(self) -> bool:
        """Return whether the call's descriptor is a socket."""
        try:
            return stat.S_ISSOCK(os.stat(self._socket_path).st_mode)
        except OSError:
            return False

    def require_access(self) -> None:
        """Raise `PermissionError` if the system does not let this process read the caller's memory."""
        self.read(0, 0)

    def protocol(self) -> str:
        """Return the kernel's name for the protocol of the call's socket, such as "TCP" or "UDPv6"."""
        return os.getxattr(self._socket_path, "system.sockprotoname").rstrip(b"\0").decode()

    def descriptor_flags(self) -> int:
        """Return the socket's flags, such as O_NONBLOCK and O_CLOEXEC."""
        return int(_field(f"{self.folder}/fdinfo/{self.descriptor}", "flags"), 8)

    def is_fast_open(self) -> bool:
        """Return whether this is a send that also makes a TCP connection."""
        return bool(self.call.arguments[_FLAGS_POSITION[self.call.name]] & _MSG_FASTOPEN)

    def sends_on_connected_stream(self) -> bool:
        """Return whether this is a send whose address, if it has one, the kernel does not use."""
        return not self.is_fast_open() and self.protocol() in ("TCP", "TCPv6", "UNIX-STREAM")

    def peer(self) -> Peer:
        """Return the address that was given to `connect` or `bind`."""
        return self._read_peer(*self.call.arguments[1:3])

    def messages(self, *, with_payload: bool) -> Iterator[Message]:
        """Yield what a `sendto`, `sendmsg` or `sendmmsg` would send. A payload is cut short if it is long."""
        _, pointer, size, _, address, address_size = self.call.arguments
        if self.call.name == "sendto":
            payload = self.read(pointer, min(size, _MAX_PAYLOAD)) if with_payload else b""
            yield Message(self._read_destination(address, address_size), payload)
            return
        for index in range(min(size & 0xFFFFFFFF, _MAX_MESSAGES) if self.call.name == "sendmmsg" else 1):
            header = self.read(pointer + index * _MESSAGE_SIZE, _MESSAGE_HEADER.size)
            address, address_size, buffers, buffer_count = _MESSAGE_HEADER.unpack(header)
            payload = b""
            if with_payload and buffer_count:
                start, length = struct.unpack("=QQ", self.read(buffers, 16))
                payload = self.read(start, min(length, _MAX_PAYLOAD))
            yield Message(self._read_destination(address, address_size), payload)

    def program(self) -> str:
        """Return the names of the program and its script. Other arguments may hold secrets or local paths."""
        with suppress(OSError):
            words = os.fsdecode(Path(self.folder, "cmdline").read_bytes()).split("\0")
            scripts = [word for word in words[1:2] if os.path.isfile(os.path.join(self.folder, "cwd", word))]
            if words[0]:
                return " ".join(PurePath(word).name for word in (words[0].split(" -")[0], *scripts))
        return "A child process"

    def is_unguarded(self) -> bool:
        """Return whether the process is a real MCP server, or was started by a tool that really runs.

        A hook in a child says so in the environment. The nearest ancestor that has such a variable decides.
        """
        pid = self.call.thread
        with suppress(OSError, ValueError):
            while pid not in (0, 1, os.getpid()):
                entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
                environment = {name: value for name, _, value in (entry.partition("=") for entry in entries)}
                if UNGUARDED_VARIABLE in environment:
                    return True
                if RUN_VARIABLE in environment:
                    return bool(json.loads(environment[RUN_VARIABLE]).get("unguarded"))
                pid = int(_field(f"/proc/{pid}/status", "PPid"))
        return False

    def socket_file(self) -> str | None:
        """Return the path of the Unix socket that a call names, as it was given, or None if it names none."""
        _, pointer, size, _, address, address_size = self.call.arguments
        if self.call.name == "sendto":
            pointer, size = address, address_size
        elif self.call.name.startswith("send"):
            pointer, size, _, _ = _MESSAGE_HEADER.unpack(self.read(pointer, _MESSAGE_HEADER.size))
        data = self.read(pointer, min(size & 0xFFFFFFFF, _MAX_ADDRESS))
        if data[:2] != struct.pack("=H", socket.AF_UNIX):
            return None
        return os.fsdecode(data[2:].partition(b"\0")[0]) or None

    def text(self, pointer: int) -> str:
        """Return the C string at an address."""
        data = b""
        while b"\0" not in data and (chunk := self.read(pointer + len(data), _PAGE_SIZE)):
            data += chunk
        return os.fsdecode(data.partition(b"\0")[0])

    def texts(self, pointer: int) -> list[str]:
        """Return the strings of an array that ends with a null pointer, as an environment does."""
        texts: list[str] = []
        while pointer and (address := int.from_bytes(self.read(pointer + 8 * len(texts), 8), "little")):
            texts.append(self.text(address))
        return texts

    def read(self, pointer: int, size: int) -> bytes:
        """Return bytes of the caller's memory. There are fewer if its mapping ends sooner."""
        memory = os.open(f"{self.folder}/mem", os.O_RDONLY)
        try:
            # The top byte of a pointer may be a tag, which the processor ignores.
            return os.pread(memory, size, pointer & (1 << 56) - 1)
        finally:
            os.close(memory)

    def _read_destination(self, pointer: int, size: int) -> Peer | None:
        if not pointer or not size & 0xFFFFFFFF:
            return None
        return self._read_peer(pointer, size, default_family=socket.AF_INET)  # As UDP does.

    def _read_peer(self, pointer: int, size: int, default_family: int = socket.AF_UNSPEC) -> Peer:
        data = self.read(pointer, min(size & 0xFFFFFFFF, _MAX_ADDRESS))
        padded = data.ljust(_MAX_ADDRESS, b"\0")
        family = struct.unpack_from("=H", padded)[0] or default_family
        port = int.from_bytes(padded[2:4], "big")
        if family == socket.AF_INET:
            return Peer(family, ip_text(padded[4:8]), port)
        if family == socket.AF_INET6:
            return Peer(family, ip_text(padded[8:24]), port)
        if family == socket.AF_UNIX:
            return Peer(family, _unix_name(data[2:], self.folder))
        return Peer(family)


def ip_text(packed: bytes) -> str:
    """Return an IP address as text. An IPv4 address that is mapped into IPv6 comes back as IPv4."""
    if len(packed) == 4 or packed.startswith(bytes(10) + b"\xff\xff"):
        return socket.inet_ntoa(packed[-4:])
    return socket.inet_ntop(socket.AF_INET6, packed)


def _unix_name(raw: bytes, process_folder: str) -> str:
    """Return the `Peer.host` of a Unix socket's address, as the process with this /proc folder means it."""
    if raw[:1] in (b"", b"\0"):
        return os.fsdecode(raw.rstrip(b"\0").replace(b"\0", b"@"))
    path = os.fsdecode(raw.partition(b"\0")[0])
    if path.startswith("/proc/self/"):
        path = path.replace("/proc/self", process_folder, 1)
    return os.path.realpath(os.path.join(process_folder, "cwd", path))


def is_localhost(peer: Peer) -> bool:
    """Return whether a connection to this address arrives at 127.0.0.1 or ::1."""
    return peer.is_ip and canonical(peer.host) in ("localhost", "0.0.0.0", "::")


def _field(path: str, name: str) -> str:
    """Return a value from one of the files in /proc that have a "name: value" on each line."""
    lines = Path(path).read_text("latin-1").splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(f"{name}:")), "")
