"""Decides which of a child's network calls go on, and fails the run for the others."""

import errno
import os
import socket
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from harness.core.text import clip
from harness.taps.inside.guard import allow_advice, state_of
from harness.taps.inside.hosts import is_system_socket
from harness.taps.inside.scope import Owner
from harness.taps.kernel import dns
from harness.taps.kernel.caller import Caller, Message, Peer, is_localhost
from harness.taps.kernel.datagrams import Sink
from harness.taps.kernel.own_servers import OwnServers
from harness.taps.kernel.seccomp import AF_NETLINK, FOREIGN_CALL, PausedCall

SWITCH_VARIABLE = "HARNESS_KERNEL_GUARD"
"""The environment variable that turns the guard off, if its value is "off"."""

_AF_PACKET = 17
_WEB_PORTS = (80, 443, 8443)
_MULTIPROCESSING_SOCKETS = ("*/pymp-*/listener-*", "*/pymp-*/sock-*")
"""Its helpers serve the whole interpreter, so they may be older than the run."""
_RESOLVER_SOCKETS = ("*/run/nscd/socket", "/run/systemd/resolve/*", "*/run/avahi-daemon/socket")
"""Daemons that would look up host names unseen. The C library does without them if they are missing."""
_DESKTOP_SOCKETS = ("*/dbus/system_bus_socket", "/run/user/*/bus", "*/tmp/.X11-unix/*", "/run/user/*/pulse/*")
"""Services that browsers and other programs try in passing. Trying one that is not running is no fault."""
_SWITCH_OFF = f"set {SWITCH_VARIABLE}=off to run it without the kernel guard"


class Policy:
    """The rules for one run. Only one thread may use it at a time."""

    def __init__(self, owner: Owner, live_hosts: Sequence[str], excuse: Callable[[str | None], bool]) -> None:
        self.own_servers = OwnServers(state_of(owner).servers)
        self.live_names = dns.LiveNames(live_hosts)
        self.sink = Sink()
        self._owner = owner
        self._excuse = excuse
        self._is_over = False
        self._resolvers: set[int] = set()
        """The sockets that are connected to a name server for the sake of `live` hosts."""
        self._unanswered: dict[str, Peer] = {}
        """Attempts on local addresses where nothing listened, by their message."""
        self._reported: set[str] = set()

    def answer(self, call: PausedCall) -> None:
        """Let a call go on, or end it with an error."""
        caller = Caller(call)
        try:
            error = self._decide(caller)
        except Exception as cause:  # The caller would otherwise wait for ever.
            error = self._after_failure(caller, cause)
        if error is None:
            call.proceed()
        else:
            call.finish(error)

    def check_sink(self) -> None:
        """Fail the run for the datagrams that have been diverted."""
        for program, peer, query in self.sink.drain():
            if query is not None:
                self._report_look_up(program, query)
            elif not self._is_ignored(peer):
                self._report(_blocked(program, "send a datagram to", peer))

    def finish(self) -> None:
        """Report what is outstanding. Processes that outlive the run are still blocked, but silently."""
        self.check_sink()
        for message, peer in self._unanswered.items():
            if not self.own_servers.has_had(peer):
                self._report(message)
        self._is_over = True

    def _decide(self, caller: Caller) -> int | None:
        """Return the call's error number, 0 if it has been dealt with, or None to let it go on."""
        name = caller.call.name
        if name == FOREIGN_CALL:
            if self._is_excused(caller, "opened a socket"):
                return None
            self._report(
                f"{clip(caller.program())} is a 32-bit program, whose sockets the harness cannot check. "
                f"Use a 64-bit build, or {_SWITCH_OFF}."
            )
            return errno.EACCES
        if name == "socket":  # Only for datagrams, and only a process whose sends can be read may have one.
            caller.require_access()
            return None
        if name == "connect":
            return self._on_connect(caller)
        if name == "bind":
            return self._on_bind(caller)
        if name == "listen":
            self.own_servers.add(caller.inode())
            return None
        is_plain_send = name == "sendto" and not caller.call.arguments[4]
        if (is_plain_send and not self._resolvers) or caller.sends_on_connected_stream():
            return None
        for message in caller.messages(with_payload=caller.protocol().startswith("UDP")):
            if error := self._on_send(caller, message):
                return error
        return None

    def _on_bind(self, caller: Caller) -> int | None:
        peer = caller.peer()
        if peer.family == _AF_PACKET:  # Once bound, such a socket sends with a plain `write`.
            return self._check(caller, "send raw packets to", peer)
        self.own_servers.add(caller.inode(), peer)
        return None

    def _on_connect(self, caller: Caller) -> int | None:
        peer = caller.peer()
        if peer.family == socket.AF_UNSPEC:  # This disconnects a socket.
            return None
        if not (peer.is_ip and caller.protocol().startswith("UDP")):
            return self._check(caller, "connect to", peer)
        inode = caller.inode()
        self.own_servers.add(inode)  # A server of the run may reply to it.
        self._resolvers.discard(inode)
        if (
            self._is_listed(peer)
            or self.own_servers.owner_of(peer, caller) == "run"
            or self._is_excused(caller, "looked up a host" if peer.port == dns.PORT else None)
        ):
            return None
        if self._is_needed_name_server(peer):
            self._resolvers.add(inode)
            return None
        if self._live_name(peer):
            return None
        self.check_sink()  # The replacement may get the port of a sender that has gone.
        self.sink.divert(caller, peer)
        return 0

    def _on_send(self, caller: Caller, message: Message) -> int | None:
        peer = message.peer
        if peer is None and caller.inode() not in self._resolvers:
            return None  # Its peer was checked when it was connected.
        self.own_servers.add(caller.inode())
        if peer is not None and (peer.port != dns.PORT or self._is_listed(peer)):
            return self._check(caller, "send a datagram to", peer)
        query = dns.parse_query(message.payload)
        if query is None:
            return self._check(caller, "send a datagram to", peer) if peer else errno.ECONNREFUSED
        live = [name for name in query.names() if self._owner.is_live(name, None)]
        for name in live:
            self.live_names.add(name)
        if live or self._is_excused(caller, "looked up a host"):
            return None
        self._report_look_up(caller.program(), query)
        return errno.ECONNREFUSED

    def _check(self, caller: Caller, action: str, peer: Peer) -> int | None:
        if self._is_listed(peer):
            self._note_unread_traffic(peer)
            return None
        if _matches(peer, _RESOLVER_SOCKETS):
            return None if self._is_excused(caller, None) else errno.ENOENT
        if (
            peer.family == AF_NETLINK
            or is_system_socket(peer.host)
            or _matches(peer, _MULTIPROCESSING_SOCKETS)
        ):
            return None
        receiver = self.own_servers.owner_of(peer, caller)
        if receiver == "run" or self._is_needed_name_server(peer):
            return None
        error = errno.ECONNREFUSED
        if peer.host.startswith("/") and not os.path.exists(peer.host):
            error = errno.ENOENT
        if receiver == "nobody" and _matches(peer, _DESKTOP_SOCKETS) and not os.path.exists(peer.host):
            return error
        if self._is_excused(caller, "opened a connection"):
            return None
        if name := self._live_name(peer):
            self._note_unread_traffic(peer._replace(host=name))
            return None
        if self._is_ignored(peer):
            return error
        if caller.protocol().startswith("TCP"):
            action = "connect to"  # TCP Fast Open connects with its first send.
        message = _blocked(caller.program(), action, peer)
        if receiver == "nobody":
            # It may be waiting for a server that the run is still starting, which only the end will show.
            self._unanswered[message] = peer
        else:
            self._report(message)
        return error

    def _after_failure(self, caller: Caller, cause: Exception) -> int | None:
        if not caller.call.is_waiting():
            return errno.EINTR
        name = caller.call.name
        if isinstance(cause, PermissionError):
            if name in ("bind", "listen") or (name.startswith("send") and not _may_name_a_host(caller)):
                return None  # A sandboxed helper, such as a browser's, talks to its parent with `sendmsg`.
            reason = "the system does not let the harness inspect that process, as with some daemons"
        elif isinstance(cause, OSError) and cause.errno == errno.EIO:
            return errno.EFAULT  # The program passed a bad pointer, which the kernel would refuse too.
        elif name != "socket" and not caller.has_socket():
            return errno.EBADF
        else:
            reason = f"of {cause!r}, which is a bug in replay-harness"
        if self._is_excused(caller, "opened a socket"):
            return None
        self._report(
            f"{clip(caller.program())} made a `{name}` call that was blocked unchecked, because "
            f"{reason}. Keep the program in the foreground, start it in a tool, or {_SWITCH_OFF}."
        )
        return errno.EACCES

    def _is_listed(self, peer: Peer) -> bool:
        if is_localhost(peer) and self._owner.is_proxy(peer.port or 0):
            return True
        return bool(peer.host) and self._owner.is_live(peer.host, peer.port)

    def _live_name(self, peer: Peer) -> str | None:
        if not peer.is_ip:
            return None
        return self.live_names.name_of(peer.host, lambda name: self._owner.is_live(name, peer.port))

    def _note_unread_traffic(self, peer: Peer) -> None:
        """A `live` web server that is reached past the proxy may be a model, whose bill is then unknown."""
        if peer.port in _WEB_PORTS and not (self._is_over or self._owner.is_proxy(peer.port)):
            self._owner.note_unread_traffic(str(peer))

    def _is_needed_name_server(self, peer: Peer) -> bool:
        return self.live_names.need_look_ups and peer.port == dns.PORT and dns.is_name_server(peer.host)

    def _is_ignored(self, peer: Peer) -> bool:
        return bool(peer.host) and self._owner.is_ignored(peer.host, peer.port)

    def _is_excused(self, caller: Caller, what: str | None) -> bool:
        return caller.is_unguarded() or (not self._is_over and self._excuse(what))

    def _report_look_up(self, program: str, query: dns.Query) -> None:
        names = query.names()
        if query.is_about_this_machine() or query.is_reverse():
            return
        if not any(self._owner.is_ignored(name, None) for name in names):
            self._report(_blocked(program, "look up", Peer(socket.AF_INET, clip(names[-1], 253))))

    def _report(self, message: str) -> None:
        if not self._is_over and message not in self._reported:
            self._reported.add(message)
            self._owner.refuse(message)


def _may_name_a_host(caller: Caller) -> bool:
    """Return whether a send whose memory cannot be read may go to a peer that has not been checked."""
    if caller.is_fast_open() or (caller.call.name == "sendto" and caller.call.arguments[4]):
        return True
    try:
        return not caller.protocol().startswith(("UNIX", "TCP", "NETLINK"))
    except OSError:
        return False  # It would have been refused a datagram socket.


def _matches(peer: Peer, patterns: Sequence[str]) -> bool:
    return peer.family == socket.AF_UNIX and any(fnmatchcase(peer.host, pattern) for pattern in patterns)


def _blocked(program: str, action: str, peer: Peer) -> str:
    start = f"{clip(program)} tried to {action} {peer}, which the harness can neither record nor replay."
    if not peer.host:
        return f"{start} Start the program in a tool, or {_SWITCH_OFF}."
    if peer.is_ip and action in ("connect to", "look up"):
        return (
            f"{start} If this is HTTP, the program ignores the proxy variables or has lost them: make it "
            f"honour HTTP_PROXY and HTTPS_PROXY. {allow_advice(str(peer))}"
        )
    return f"{start} {allow_advice(str(peer))}"
