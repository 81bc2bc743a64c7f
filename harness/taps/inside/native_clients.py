"""Guards gRPC, litellm and the `drivers`, whose native code neither a tap nor the socket guard can see."""

from __future__ import annotations

import functools
import re
from typing import Any
from weakref import WeakKeyDictionary

from . import drivers, native_sockets
from .compat import libraries
from .guard import describe_caller, guard_calls, refuse
from .hosts import authority, socket_path
from .patches import Patches
from .scope import Owner, current

_GRPC_TARGET = r"(?:(?:dns|ipv4|ipv6):(?://[^/]*/)?)?(.*?)(?::(\d+))?"
_DECLARE_IT = "declare the function that makes the call in `reads` or `effects`"

_async_targets: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""The address of each asynchronous gRPC channel, which the channel itself does not keep."""


def install(patches: Patches) -> None:
    """Guard each library, now or when the agent imports it."""
    native_sockets.install(patches)
    drivers.install(patches)
    patches.when_imported("grpc", libraries.probe_grpc)
    patches.when_imported(libraries.GRPC_CHANNEL_MODULE, functools.partial(_patch_grpc, patches))
    patches.when_imported(libraries.GRPC_ASYNC_CHANNEL_MODULE, functools.partial(_patch_async_grpc, patches))
    patches.when_imported("litellm", libraries.probe_litellm)
    patches.when_imported(libraries.LITELLM_NATIVE_MODULE, functools.partial(_patch_litellm, patches))


def _patch_grpc(patches: Patches, module: Any) -> None:
    def check(args: tuple[Any, ...], _: object) -> None:
        _check_grpc(libraries.grpc_target(args[0]))

    # Every call is checked, not just the opening of a channel, since a channel may be older than the run.
    for cls, method in libraries.grpc_call_methods(module):
        drivers.check_calls(patches, "grpc", cls, method, check)
    drivers.check_calls(patches, "grpc", libraries.grpc_channel_class(module), "subscribe", check)


def _patch_async_grpc(patches: Patches, module: Any) -> None:
    channel_class = libraries.grpc_channel_class(module)
    real_init = channel_class.__init__

    @functools.wraps(real_init)
    def init(channel: Any, target: str, *args: Any, **kwargs: Any) -> None:
        _async_targets[channel] = target
        real_init(channel, target, *args, **kwargs)

    def check_call(args: tuple[Any, ...], _: object) -> None:
        _check_grpc(_async_targets.get(libraries.grpc_async_channel(args[0])))

    def check_channel(args: tuple[Any, ...], _: object) -> None:
        _check_grpc(_async_targets.get(args[0]))

    patches.set(channel_class, "__init__", init)
    for cls, method in libraries.grpc_call_methods(module):
        drivers.check_calls(patches, "grpc", cls, method, check_call)
    drivers.check_calls(patches, "grpc", channel_class, "channel_ready", check_channel)


def _check_grpc(target: str | None) -> None:
    peer = _grpc_peer(target)
    where = "on a channel that was opened before the run" if peer is None else f"to {authority(*peer)}"

    def explain(listed: str) -> str:
        return (
            f"{describe_caller()} tried to make a gRPC call {where}, which the harness can neither record "
            f'nor replay. Use the client\'s HTTP transport (often transport="rest"), add live=["{listed}"] '
            f"to the `live` option, or {_DECLARE_IT}."
        )

    drivers.check("grpc", [] if peer is None else [peer], may_be_a_model=True, explain=explain)


def _grpc_peer(target: str | None) -> drivers.Peer | None:
    if target is None:
        return None
    scheme, _, path = target.partition(":")
    if scheme == "unix-abstract":
        return f"@{path}", None
    if scheme == "unix":
        return socket_path(path.removeprefix("//")), None
    match = re.fullmatch(_GRPC_TARGET, target)
    return None if match is None else (match[1], int(match[2] or 443))


def _patch_litellm(patches: Patches, module: Any) -> None:
    for hook in libraries.litellm_hooks(module):
        guard_calls(patches, module, hook.name, functools.partial(_check_litellm, hook))


def _check_litellm(
    hook: libraries.LitellmHook, owner: Owner, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    route = libraries.litellm_route(args, kwargs)
    if route.startswith("token"):  # Counting tokens needs no network.
        return
    message = (
        f"{describe_caller()} tried to send a call on its {route!r} route from Rust, which the harness can "
        f"neither record nor replay. Use litellm.completion or the provider's SDK, or {_DECLARE_IT}."
    )
    if hook.problem is not None:
        message += f" {hook.problem}"
    monitor = current().monitor
    if monitor is None:
        refuse(owner, message)
    monitor.touch(f"connected to a model from litellm's {route!r} route")
    owner.note_unread_traffic("litellm")
