"""Refuses gRPC and litellm calls made from native code, which neither a tap nor the socket guard can see."""

from __future__ import annotations

import functools
import re
from typing import Any
from weakref import WeakKeyDictionary

from .compat import libraries
from .guard import describe_caller, drop_if_ignored, guard_calls, refuse
from .patches import Patches
from .scope import Owner

_GRPC_TARGET = re.compile(r"(?:(?:dns|ipv4|ipv6):(?://[^/]*/)?)?(.*?)(?::(\d+))?")
_DECLARE_IT = "declare the function that makes the call in `reads` or `effects`"

_async_targets: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""The address of each asynchronous gRPC channel, which the channel itself does not keep."""


def install(patches: Patches) -> None:
    """Guard gRPC and litellm, now or when the agent imports them."""
    patches.when_imported("grpc", libraries.probe_grpc)
    patches.when_imported(libraries.GRPC_CHANNEL_MODULE, functools.partial(_patch_grpc, patches))
    patches.when_imported(libraries.GRPC_ASYNC_CHANNEL_MODULE, functools.partial(_patch_async_grpc, patches))
    patches.when_imported("litellm", libraries.probe_litellm)
    patches.when_imported(libraries.LITELLM_NATIVE_MODULE, functools.partial(_patch_litellm, patches))


def _patch_grpc(patches: Patches, module: Any) -> None:
    def check(owner: Owner, args: tuple[Any, ...], _: object) -> None:
        _check_grpc(owner, libraries.grpc_target(args[0]))

    # Every call is checked, not just the opening of a channel, since a channel may be older than the run.
    for cls, method in libraries.grpc_call_methods(module):
        guard_calls(patches, cls, method, check)
    guard_calls(patches, libraries.grpc_channel_class(module), "subscribe", check)


def _patch_async_grpc(patches: Patches, module: Any) -> None:
    channel_class = libraries.grpc_channel_class(module)
    real_init = channel_class.__init__

    @functools.wraps(real_init)
    def init(channel: Any, target: str, *args: Any, **kwargs: Any) -> None:
        _async_targets[channel] = target
        real_init(channel, target, *args, **kwargs)

    def check_call(owner: Owner, args: tuple[Any, ...], _: object) -> None:
        _check_grpc(owner, _async_targets.get(libraries.grpc_async_channel(args[0])))

    def check_channel(owner: Owner, args: tuple[Any, ...], _: object) -> None:
        _check_grpc(owner, _async_targets.get(args[0]))

    patches.set(channel_class, "__init__", init)
    for cls, method in libraries.grpc_call_methods(module):
        guard_calls(patches, cls, method, check_call)
    guard_calls(patches, channel_class, "channel_ready", check_channel)


def _check_grpc(owner: Owner, target: str | None) -> None:
    match = _GRPC_TARGET.fullmatch(target or "")
    if target is None or match is None:
        where = "on a channel that was opened before the run"
        make_live = "open the channel in the run and list its host"
    else:
        host, port = match[1], int(match[2] or 443)
        if target.startswith("unix") or owner.is_live(host, port):
            return
        drop_if_ignored(owner, host, port)
        where = f"to {host}:{port}"
        make_live = f'list "{host}:{port}"'
    refuse(
        owner,
        f"{describe_caller()} tried to make a gRPC call {where}, which the harness can neither record nor "
        f'replay. Use the client\'s HTTP transport (often transport="rest"), {make_live} under `live`, '
        f"or {_DECLARE_IT}.",
    )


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
    refuse(owner, message)
