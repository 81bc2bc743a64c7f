"""Gives the processes that a run's agent starts the environment that leads to the run."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from typing import Any

from .guard import audit, culprit, refuse
from .patches import Patches
from .scope import OUTSIDE, Owner, Scope, current, entered

RUN_VARIABLE = "HARNESS_RUN"
"""The run's settings, as JSON."""
PASS_ON_VARIABLE = "HARNESS_PASS_ON"
"""The names of the proxy's variables, which a Python child gives to its own children."""
BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_NODE_PRELOAD = os.path.join(os.path.dirname(BOOT), "node", "preload.cjs")

_ENV_POSITION = 10
"""Of `env` among the arguments of `subprocess.Popen`."""


def install(patches: Patches) -> None:
    _patch_system(patches)
    _patch_exec(patches)
    for name in ("posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            _patch_posix_spawn(patches, name)
    patches.when_imported("subprocess", lambda module: _patch_popen(patches, module.Popen))
    patches.when_imported("multiprocessing.util", lambda module: _patch_spawn(patches, module))
    patches.when_imported(
        "multiprocessing.popen_forkserver", lambda module: _patch_forkserver(patches, module.Popen)
    )
    for name in ("subprocess_exec", "subprocess_shell"):
        patches.when_imported("uvloop", functools.partial(_patch_uvloop, patches, name))
    # The patches make their real calls outside the run, so these fire only for what slipped past.
    audit({event: functools.partial(_on_slip, event) for event in ("os.system", "os.posix_spawn", "os.exec")})


def forked(owner: Owner) -> bool:
    """Whether this process is a forked copy of the one in which the run began."""
    return owner.made_in != os.getpid()


def hooked_environment(
    base: Mapping[str, str], proxy_variables: Mapping[str, str], settings: Mapping[str, Any]
) -> dict[str, str]:
    """`base`, with the proxy's variables and what makes a Python or Node child load its hooks.

    Whatever an outer run left in `base` is replaced, so the inner run wins.
    """
    environment = {**base, **proxy_variables}
    path = environment.get("PYTHONPATH")
    entries = [entry for entry in path.split(os.pathsep) if entry != BOOT] if path else []
    environment["PYTHONPATH"] = os.pathsep.join([BOOT, *entries])
    preload = f"--require {json.dumps(_NODE_PRELOAD, ensure_ascii=False)}"
    if preload not in (options := environment.get("NODE_OPTIONS", "")):
        environment["NODE_OPTIONS"] = f"{preload} {options}".rstrip()
    environment[RUN_VARIABLE] = json.dumps(settings)
    environment[PASS_ON_VARIABLE] = ",".join(proxy_variables)
    return environment


def _environment(owner: Owner, scope: Scope, given: Mapping[Any, Any] | None) -> dict[str, str]:
    if owner.closed:
        refuse(
            owner,
            f"{culprit()} tried to start a process after its run had ended. "
            "Make the agent wait for its threads and tasks, or stop them, before it returns.",
        )
    source = os.environ if given is None else given  # An empty one is meant to be empty.
    base = {os.fsdecode(name): os.fsdecode(value) for name, value in source.items()}
    with entered(OUTSIDE):
        environment = owner.child_environment(base, scope)
    if owner.replayed and not scope.unguarded:
        settings = {**json.loads(environment[RUN_VARIABLE]), "replayed": sorted(owner.replayed)}
        environment[RUN_VARIABLE] = json.dumps(settings)
    return environment


def _on_slip(event: str, owner: Owner, *_: Any) -> None:
    refuse(
        owner,
        f"{culprit()} tried to start a process with a reference to {event} that is older than the run, "
        "so the harness could not follow it. Use `subprocess`, call the function through `os`, "
        "or declare the function that starts the process in `reads` or `effects`.",
    )


def _patch_popen(patches: Patches, popen_class: Any) -> None:
    real_init = popen_class.__init__

    @functools.wraps(real_init)
    def init(process: Any, *args: Any, **kwargs: Any) -> None:
        scope = current()
        if scope.owner is None:
            real_init(process, *args, **kwargs)
            return
        if len(args) > _ENV_POSITION:
            environment = _environment(scope.owner, scope, args[_ENV_POSITION])
            args = (*args[:_ENV_POSITION], environment, *args[_ENV_POSITION + 1 :])
        else:
            kwargs["env"] = _environment(scope.owner, scope, kwargs.get("env"))
        with entered(OUTSIDE):
            real_init(process, *args, **kwargs)
        scope.owner.children.append(process)

    patches.set(popen_class, "__init__", init)


def _patch_uvloop(patches: Patches, name: str, module: Any) -> None:
    """It starts processes in C, with no `Popen` and no audit event."""
    real_start = getattr(module.Loop, name)

    @functools.wraps(real_start)
    async def start(loop: Any, *args: Any, **kwargs: Any) -> Any:
        scope = current()
        if scope.owner is not None:
            kwargs["env"] = _environment(scope.owner, scope, kwargs.get("env"))
        return await real_start(loop, *args, **kwargs)

    patches.set(module.Loop, name, start)


def _patch_system(patches: Patches) -> None:
    real_system = os.system

    @functools.wraps(real_system)
    def system(command: Any) -> int:
        if current().owner is None:
            return real_system(command)
        import subprocess

        # The real one takes no environment, and changing this process's would reach other threads.
        code = subprocess.call(os.fsdecode(command), shell=True, close_fds=False, restore_signals=False)
        if os.name == "nt":
            return code
        return code << 8 if code >= 0 else -code  # A wait status.

    patches.set(os, "system", system)


def _patch_posix_spawn(patches: Patches, name: str) -> None:
    real_spawn = getattr(os, name)

    @functools.wraps(real_spawn)
    def spawn(path: Any, argv: Any, env: Any, /, **kwargs: Any) -> Any:
        scope = current()
        if scope.owner is None:
            return real_spawn(path, argv, env, **kwargs)
        environment = _environment(scope.owner, scope, env)
        with entered(OUTSIDE):
            return real_spawn(path, argv, environment, **kwargs)

    patches.set(os, name, spawn)


def _patch_exec(patches: Patches) -> None:
    """The rest of the exec family, `os.spawn*` and `pty.spawn` all end in these two."""
    real_execv, real_execve = os.execv, os.execve

    @functools.wraps(real_execve)
    def execve(path: Any, argv: Any, env: Any) -> Any:
        scope = current()
        if scope.owner is None:
            return real_execve(path, argv, env)
        environment = _environment(scope.owner, scope, env)
        with entered(OUTSIDE):
            return real_execve(path, argv, environment)

    @functools.wraps(real_execv)
    def execv(path: Any, argv: Any, /) -> Any:
        return real_execv(path, argv) if current().owner is None else execve(path, argv, os.environ)

    patches.set(os, "execv", execv)
    patches.set(os, "execve", execve)


def _patch_spawn(patches: Patches, module: Any) -> None:
    real_spawn = module.spawnv_passfds

    @functools.wraps(real_spawn)
    def spawnv_passfds(path: Any, args: Any, passfds: Any) -> Any:
        scope = current()
        # The other process that is started here, the resource tracker, serves the whole interpreter.
        if scope.owner is None or "--multiprocessing-fork" not in args:
            return real_spawn(path, args, passfds)
        import subprocess

        environment = _environment(scope.owner, scope, None)
        with entered(OUTSIDE):
            worker = subprocess.Popen(
                args, executable=path, env=environment, pass_fds=passfds, restore_signals=False
            )
        worker.returncode = 0  # multiprocessing collects the exit status, so this object must never.
        return worker.pid

    patches.set(module, "spawnv_passfds", spawnv_passfds)


def _patch_forkserver(patches: Patches, popen_class: Any) -> None:
    real_launch = popen_class._launch

    @functools.wraps(real_launch)
    def launch(popen: Any, process: Any) -> Any:
        scope = current()
        if scope.owner is None or scope.unguarded:
            return real_launch(popen, process)
        # A fork server has this process's own environment, which leads to the run only in a child.
        if _environment(scope.owner, scope, None).get(RUN_VARIABLE) != os.environ.get(RUN_VARIABLE):
            refuse(
                scope.owner,
                f"{culprit()} tried to start a worker from a fork server, which outlives the run, so the "
                'harness could not follow it. Use the "spawn" start method, or run the agent as a command.',
            )
        return real_launch(popen, process)

    patches.set(popen_class, "_launch", launch)
