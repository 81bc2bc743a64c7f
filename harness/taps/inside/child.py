"""Joins a Python child process to its run. boot/sitecustomize.py calls this before the child's own code."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from . import guard, mcp_sdk, processes, reroute, threads
from .child_tools import ChildTools, Tap
from .control import Control
from .hosts import host_matches
from .processes import PASS_ON_VARIABLE, RUN_VARIABLE, hooked_environment
from .scope import Job, Owner, Scope, adopt_job


class ChildOwner(Owner):
    """Represents a run that lives in another process. It stays open until this process exits."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__()
        self.settings: dict[str, Any] = json.loads(environment[RUN_VARIABLE])
        self.app_port = self.settings.get("app_port")
        self.control = Control(*self.proxy_address())
        # Copy the variables now, because the agent may change its environment.
        names = environment.get(PASS_ON_VARIABLE, "").split(",")
        self._proxy_variables = {name: environment[name] for name in names if name in environment}
        self._own_variables = {name: environment[name] for name in environment if name.startswith("HARNESS_")}

    def is_live(self, host: str, port: int | None) -> bool:
        return any(host_matches(pattern, host, port) for pattern in self.settings.get("live", ()))

    def is_ignored(self, host: str, port: int | None) -> bool:
        return any(host_matches(pattern, host, port) for pattern in self.settings.get("ignore", ()))

    def refuse(self, message: str) -> None:
        try:
            self.control.ask({"op": "refuse", "message": message})
        except OSError:
            print(f"harness: this process has outlived its run. {message}", file=sys.stderr)

    def note_unread_traffic(self, target: str) -> None:
        with suppress(OSError):  # The run has ended.
            self.control.ask({"op": "unread", "target": target})

    def intend(self, message: dict[str, Any]) -> dict[str, Any]:
        return self.control.ask(message)

    def unresolved_request(self) -> str | None:
        return self.control.unresolved_request()

    def proxy_address(self) -> tuple[int, str]:
        return self.settings["port"], self.settings["token"]

    def is_proxy(self, port: int) -> bool:
        return port == self.proxy_address()[0]

    def child_environment(self, base: Mapping[str, str], scope: Scope) -> dict[str, str]:
        if RUN_VARIABLE in base and self.settings["token"] not in base[RUN_VARIABLE]:
            return dict(base)  # This process has started a run of its own, and the inner run wins.
        # Only the top process may be declared hung, since a parent may have a timeout on its child.
        settings = {**self.settings, "parent": scope.parent, "unguarded": scope.unguarded, "may_hang": False}
        if settings.get("clean"):
            settings["clock"] = False  # Skipping a child's sleep would keep such a timeout from expiring.
        # The proxy URL's user name says which tool a client such as curl is working for.
        old, new = (_proxy_user(parent) for parent in (self.settings.get("parent"), scope.parent))
        variables = {name: value.replace(old, new) for name, value in self._proxy_variables.items()}
        return hooked_environment({**self._own_variables, **base}, variables, settings)


def _proxy_user(parent: int | None) -> str:
    return "//harness:" if parent is None else f"//harness-{parent}:"


def _hide_traceback_after_miss(control: Control) -> None:
    """A miss ends a run with Ctrl-C, or by closing its connections. That traceback would bury the miss."""
    print_traceback = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if issubclass(kind, (KeyboardInterrupt, ConnectionError)):
            with suppress(OSError):  # A process that has outlived its run has to say so.
                if control.ask({"op": "missed"}).get("missed"):
                    return
        print_traceback(kind, error, traceback)

    sys.excepthook = excepthook


def start() -> ChildOwner:
    """Join the run that the environment names, for the rest of this process's life."""
    import atexit

    owner = ChildOwner(os.environ)
    atexit.register(owner.control.close)
    _hide_traceback_after_miss(owner.control)
    owner.open()
    for installer in (threads.install, guard.install, reroute.install, processes.install):
        owner.install(installer)
    owner.install(reroute.install_for_httpcore)
    owner.install(mcp_sdk.install)
    if owner.settings.get("watch"):
        from . import write_hooks

        owner.watch = owner.settings["watch"]
        owner.install(write_hooks.install)
    if owner.settings.get("clock"):
        from . import clock

        owner.install(clock.install)
        control = clock.RemoteRunControl(owner.control.ask)
        owner.clock = clock.Clock(
            owner, control, owner.settings["may_hang"], is_clean=owner.settings["clean"]
        )
    scope = Scope(owner, owner.settings.get("parent"), owner.settings.get("unguarded", False))
    adopt_job(scope, Job("MainThread"))
    load_tap = functools.partial(_load_tap, owner)
    declared = owner.settings.get("declared", {})
    ChildTools(owner, owner.control, load_tap, declared, has_clock=owner.clock is not None).start()
    return owner


def _load_tap(owner: ChildOwner) -> Tap | None:
    """Load the function tap and tool discovery, or return None if this Python is too old for them."""
    from . import private_import, touches

    if not private_import.CAN_LOAD:
        return None
    owner.install(touches.install)
    tap: Tap = private_import.load("harness.taps.remote_port").install(owner, owner.control)
    return tap
