"""Makes a blocking read from the run's proxy a known wait, with the socket's timeout as its deadline."""

from __future__ import annotations

import _socket
import functools
from contextlib import closing
from typing import TYPE_CHECKING, Any

from ..patches import Patches
from ..scope import Owner
from .lookup import waiting_clock
from .waits import Readable, any_readable

if TYPE_CHECKING:
    from .run_clock import Clock


def install(patches: Patches) -> None:
    patches.when_imported("socket", lambda module: _hook_plain(patches, module))
    patches.when_imported("ssl", lambda module: _hook_tls(patches, module))


def leads_to_proxy(sock: Any, owner: Owner) -> bool:
    try:
        peer = _socket.socket.getpeername(sock)
    except OSError:
        return False
    return isinstance(peer, tuple) and peer[0] == "127.0.0.1" and owner.is_proxy(peer[1])


def _clock_for(sock: Any) -> Clock | None:
    clock = waiting_clock()
    return clock if clock and sock.gettimeout() != 0 and leads_to_proxy(sock, clock.owner) else None


def _await_bytes(clock: Clock, sock: Any, seconds: float | None, message: str) -> None:
    with closing(Readable(sock)) as readable:
        if not clock.wait(readable, seconds):
            raise _socket.timeout(message)


def _hook_plain(patches: Patches, module: Any) -> None:
    real_recv, real_recv_into = module.socket.recv, module.socket.recv_into

    def before_read(sock: Any, flags: int) -> None:
        clock = None if flags & ~(module.MSG_PEEK | module.MSG_WAITALL) else _clock_for(sock)
        if clock is not None and not any_readable([sock.fileno()]):
            _await_bytes(clock, sock, sock.gettimeout(), "timed out")

    @functools.wraps(real_recv)
    def recv(self: Any, size: int, flags: int = 0, /) -> Any:
        if size > 0:
            before_read(self, flags)
        return real_recv(self, size, flags)

    @functools.wraps(real_recv_into)
    def recv_into(self: Any, buffer: Any, nbytes: int = 0, flags: int = 0) -> Any:
        if 0 <= nbytes <= memoryview(buffer).nbytes > 0:
            before_read(self, flags)
        return real_recv_into(self, buffer, nbytes, flags)

    patches.set(module.socket, "recv", recv)
    patches.set(module.socket, "recv_into", recv_into)


def _hook_tls(patches: Patches, module: Any) -> None:
    real_read = module.SSLSocket.read

    @functools.wraps(real_read)
    def read(self: Any, len: int = 1024, buffer: Any = None) -> Any:
        clock = _clock_for(self)
        if clock is None:
            return real_read(self, len, buffer)
        timeout = self.gettimeout()
        began = clock.now()
        # A readable descriptor may hold only a session ticket or half a record: the read itself must tell.
        while True:
            self.settimeout(0)
            try:
                return real_read(self, len, buffer)
            except module.SSLWantReadError:
                pass
            except module.SSLWantWriteError:
                break
            finally:
                if self.fileno() >= 0:
                    self.settimeout(timeout)
            left = None if timeout is None else timeout - (clock.now() - began)
            _await_bytes(clock, self, left, "The read operation timed out")
        return real_read(self, len, buffer)

    patches.set(module.SSLSocket, "read", read)
