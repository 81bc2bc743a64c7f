"""The kernel guard: keeps a run's child processes, in any language, from reaching past the proxy.

Each child starts under a seccomp filter, which its descendants inherit. The filter pauses every system call
that names a peer, and a thread of the harness decides whether the call goes on. This needs Linux 5.9, and no
privileges. Elsewhere, only the hooks in Python and Node children guard the network.

The parts, from the outside in:
    supervisor    `KernelGuard`: starts processes under the filter, and answers their paused calls.
    policy        Decides what to do with a paused call, and writes the messages.
    own_servers   Tells the sockets of the run's own processes from everyone else's.
    dns           Reads name look-ups, and works out which addresses belong to `live` hosts.
    datagrams     Catches what is sent on a connected UDP socket, which no system call names a peer for.
    caller        Reads a paused process's memory, sockets and environment.
    seccomp       The filter and the kernel's interface to it.
    observer      Notes the files and hosts that the processes of a really running tool reach.
    syscalls      The further calls that are paused for that.

The rules:

- A filter cannot be removed, so in this process only a thread that exists to start children ever has one.
- A call that cannot be understood is refused, and fails the run.
- The guard stops accidents and is no sandbox: a hostile program could change an address after it was read.
"""

from harness.taps.kernel.supervisor import KernelGuard, why_unavailable

__all__ = ["KernelGuard", "why_unavailable"]
