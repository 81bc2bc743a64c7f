"""Lets a forked copy of the agent's process, such as an RQ job or a pool's worker, stay part of its run.

The copy inherits the taps, but its copy of the journal is useless. So the taps hold a `SwitchablePort`, which
in the copy is pointed at the control channel.
"""

import os
from typing import TYPE_CHECKING, Any, cast

from harness.taps.inside.scope import Owner
from harness.taps.late_imports import LateFinder
from harness.taps.port import Port
from harness.taps.tool_port import Finder, ToolPort

if TYPE_CHECKING:
    from harness.taps.inside.control import Control
    from harness.taps.remote_port import RemotePort


class SwitchablePort:
    """Forwards everything to `target`."""

    def __init__(self, owner: Owner, target: Port) -> None:
        self.owner = owner
        self.target = target
        self.tools = _SwitchableTools(self)
        self._remote: RemotePort | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)

    def listen(self, control: "Control", *, is_fork: bool, has_clock: bool) -> "RemotePort":
        """Return a port on the control channel, whose finders answer the run's searches in this process."""
        from harness.taps.inside.child_tools import ChildTools
        from harness.taps.remote_port import RemotePort

        if self._remote is None:  # Otherwise its `ChildTools` follows this process into the fork.
            self._remote = remote = RemotePort(self.owner, control, list(self.tools.finders.values()))
            if is_fork:
                self.target = remote
            tools = ChildTools(self.owner, control, lambda: remote, {}, has_clock=has_clock)
            tools.start(self.tools.searched() if is_fork else None)
        return self._remote

    def switch(self, control: "Control") -> None:
        """Forward to the control channel from now on. Call this in the copy."""
        self.target = self.listen(control, is_fork=True, has_clock=False)


class _SwitchableTools:
    """Forwards to the target's `ToolPort`, and remembers what a copy needs to go on searching."""

    def __init__(self, port: SwitchablePort) -> None:
        self.finders: dict[Finder, Finder] = {}
        """Each finder, with the wrapper under which it is registered."""
        self._port = port

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def searched(self) -> set[str]:
        """Return the names that this process has looked for."""
        finders = (finder for finder in self.finders.values() if isinstance(finder, LateFinder))
        return {name for finder in finders for name in finder.searched}

    def add_finder(self, finder: Finder, *, at_every_call: bool = False) -> None:
        late = finder if at_every_call else LateFinder(self._port.owner, cast("ToolPort", self), finder)
        self.finders[finder] = late
        self._target.add_finder(late, at_every_call=at_every_call)

    def remove_finder(self, finder: Finder) -> None:
        self._target.remove_finder(self.finders.pop(finder, finder))

    @property
    def _target(self) -> ToolPort:
        return self._port.target.tools


def release_proxy_sockets(port: int) -> None:
    """Give up the copy's share of the proxy's sockets, which would stay open after the proxy closed them."""
    from harness.taps.inside.compat.sockets import local_address

    placeholder = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        if local_address(descriptor) == ("127.0.0.1", port):
            # The number stays taken, because the socket object that has it may still close it.
            os.dup2(placeholder, descriptor, inheritable=False)
    os.close(placeholder)
