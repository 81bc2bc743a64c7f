"""Refuses the clients that connect from native code, where neither a tap nor the guard would see them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from .guard import culprit, drop_if_ignored, guarded, refuse
from .patches import Patches
from .scope import Owner

_GRPC_METHODS = ("__call__", "with_call", "future")
_GRPC_TARGET = re.compile(r"(?:(?:dns|ipv4|ipv6):(?://[^/]*/)?)?(.*?)(?::(\d+))?")
_DECLARE = "declare the function that makes the call in `reads` or `effects`"

_targets: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""An asynchronous gRPC channel does not say where it leads."""


def install(patches: Patches) -> None:
    patches.when_imported("grpc._channel", lambda module: _patch_grpc(patches, module))
    patches.when_imported("grpc.aio._channel", lambda module: _patch_async_grpc(patches, module))
    patches.when_imported("litellm.rust_bridge.runtime", lambda module: _patch_litellm(patches, module))


def _check_first(patches: Patches, holder: Any, name: str, check: Callable[[Owner, Any], None]) -> None:
    """`check` gets the call's first argument."""
    real = getattr(holder, name, None) if name in vars(holder) else None
    if real is None:
        return

    @functools.wraps(real)
    def checked(first: Any, *args: Any, **kwargs: Any) -> Any:
        guarded(check, first)
        return real(first, *args, **kwargs)

    patches.set(holder, name, checked)


def _patch_calls(patches: Patches, module: Any, check: Callable[[Owner, Any], None]) -> None:
    """Each call is checked, since a channel may be older than the run."""
    for name, holder in list(vars(module).items()):
        if name.endswith("MultiCallable") and isinstance(holder, type):
            for method in _GRPC_METHODS:
                _check_first(patches, holder, method, check)


def _patch_grpc(patches: Patches, module: Any) -> None:
    def check(owner: Owner, holder: Any) -> None:
        target = getattr(holder, "_target", None)
        _check_grpc(owner, target.decode() if isinstance(target, bytes) else target)

    _patch_calls(patches, module, check)
    _check_first(patches, module.Channel, "subscribe", check)


def _patch_async_grpc(patches: Patches, module: Any) -> None:
    real_init = module.Channel.__init__

    @functools.wraps(real_init)
    def init(channel: Any, target: str, *args: Any, **kwargs: Any) -> None:
        _targets[channel] = target
        real_init(channel, target, *args, **kwargs)

    def check(owner: Owner, holder: Any) -> None:
        _check_grpc(owner, _targets.get(getattr(holder, "_references", [holder])[0]))

    patches.set(module.Channel, "__init__", init)
    _patch_calls(patches, module, check)
    _check_first(patches, module.Channel, "channel_ready", check)


def _check_grpc(owner: Owner, target: str | None) -> None:
    found = _GRPC_TARGET.fullmatch(target or "")
    if target is None or found is None:
        where, live = "on a channel that is older than the run", "open it in the run and list its host"
    elif target.startswith("unix") or owner.is_live(found[1], int(found[2] or 443)):
        return
    else:
        drop_if_ignored(owner, found[1], int(found[2] or 443))
        address = f"{found[1]}:{found[2] or 443}"
        where, live = f"to {address}", f'list "{address}"'
    refuse(
        owner,
        f"{culprit()} tried to speak gRPC {where}, which the harness can neither record nor replay. "
        f'Use the client\'s HTTP transport (often transport="rest"), {live} under `live`, or {_DECLARE}.',
    )


def _patch_litellm(patches: Patches, module: Any) -> None:
    def check(owner: Owner, context: Any) -> None:
        route = str(getattr(context.route, "value", context.route))
        if not route.startswith("token"):  # Counting tokens needs no network.
            refuse(
                owner,
                f"{culprit()} tried to send a call of its {route!r} route from Rust, which the harness can "
                f"neither record nor replay. Use litellm.completion or the provider's SDK, or {_DECLARE}.",
            )

    for name in ("_attempt_native", "_aattempt_native"):
        _check_first(patches, module, name, check)
