"""Makes the processes that the agent starts join its run, and refuses those that cannot."""

from __future__ import annotations

import functools
import json
import os
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from . import audit as audit_hook
from . import pools
from .compat import cpython
from .guard import audit, describe_caller, guard_calls, guarded, refuse
from .patches import Patches
from .scope import OUTSIDE, Owner, Scope, current, entered, inherited
from .touch_detection import listings
from .touch_detection.origins import observation_of
from .touches import before_process

RUN_VARIABLE = "HARNESS_RUN"
"""The variable that holds the run's settings, as JSON."""
PASS_ON_VARIABLE = "HARNESS_PASS_ON"
"""The variable that lists the proxy variables, which a child passes on to its own children."""
UNGUARDED_VARIABLE = "HARNESS_UNGUARDED"
"""The variable that exempts a real MCP server, and whatever it starts, from the kernel guard."""
BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_NODE_PRELOAD = os.path.join(os.path.dirname(BOOT), "node", "preload.cjs")

_T = TypeVar("_T")

_ENV_POSITION = 10
"""The position of `env` among the arguments of `subprocess.Popen`."""
_POPEN_PARAMETERS = ("args", "bufsize", "executable", "stdin", "stdout", "stderr", "preexec_fn", "close_fds")
_STREAMS = {"stdin": "read", "stdout": "write", "stderr": "write"}


def install(patches: Patches) -> None:
    """Patch every way of starting a process, so that the child gets the run's environment."""
    pools.install(patches)
    audit_hook.listen(listings.EVENTS, listings.announce)
    _patch_system(patches)
    _patch_exec(patches)
    for name in ("posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            _patch_posix_spawn(patches, name)
    patches.when_imported("subprocess", lambda module: _patch_popen(patches, module.Popen))
    patches.when_imported("multiprocessing.util", lambda module: _patch_spawn(patches, module))
    patches.when_imported("multiprocessing.popen_spawn_posix", cpython.probe_spawn)
    for name, patch in (
        ("multiprocessing.context", _patch_start_methods),
        ("loky.backend.fork_exec", _patch_loky),
        ("joblib.externals.loky.backend.fork_exec", _patch_loky),
        ("multiprocessing.forkserver", _guard_fork_server),
        ("concurrent.interpreters", _guard_interpreters),
        ("concurrent.futures.interpreter", _guard_interpreter_pools),
    ):
        patches.when_imported(name, functools.partial(patch, patches))
    for name in ("subprocess_exec", "subprocess_shell"):
        patches.when_imported("uvloop", functools.partial(_patch_uvloop, patches, name))
    # The patches make their real calls outside the run, so these events mean that a patch was bypassed.
    events = ("os.system", "os.posix_spawn", "os.exec")
    audit({event: functools.partial(_refuse_unpatched_call, event) for event in events})


def forked(owner: Owner) -> bool:
    """Return whether this process is a forked copy of the one in which the run began."""
    return owner.pid != os.getpid()


def hooked_environment(
    base: Mapping[str, str], proxy_variables: Mapping[str, str], settings: Mapping[str, Any]
) -> dict[str, str]:
    """Return `base` plus the proxy variables and those that make a Python or Node child load the hooks.

    Whatever an outer run left in `base` is replaced, so the inner run wins.
    """
    environment = {**base, **proxy_variables}
    environment.pop(UNGUARDED_VARIABLE, None)
    path = environment.get("PYTHONPATH")
    entries = [entry for entry in path.split(os.pathsep) if entry != BOOT] if path else []
    environment["PYTHONPATH"] = os.pathsep.join([BOOT, *entries])
    preload = f"--require {json.dumps(_NODE_PRELOAD, ensure_ascii=False)}"
    if preload not in (options := environment.get("NODE_OPTIONS", "")):
        environment["NODE_OPTIONS"] = f"{preload} {options}".rstrip()
    environment[RUN_VARIABLE] = json.dumps(settings)
    environment[PASS_ON_VARIABLE] = ",".join(proxy_variables)
    return environment


def kernel_guard(scope: Scope) -> Any:
    """Return the `KernelGuard` for the processes that code in this scope starts, or None.

    A process that a really running tool starts is that tool's business, so it has none.
    """
    if scope.owner is None or scope.unguarded or (scope.monitor is not None and not scope.monitor.blocks):
        return None
    return scope.owner.kernel_guard


def observing_guard(scope: Scope) -> Any:
    """Return the `KernelGuard` that observes the processes of the tool that is running, or None."""
    observation = observation_of(scope)
    if scope.owner is None or observation is None or observation.needs_privileges:
        return None
    return scope.owner.kernel_guard


def launch(scope: Scope, start: Callable[[], _T]) -> _T:
    """Call `start`, which starts a process, under the run's kernel guard or its observer."""
    guard = kernel_guard(scope)
    chosen = guard or observing_guard(scope)
    with entered(OUTSIDE):
        if chosen is None:
            return start()
        result: _T = chosen.launch(start, is_guarded=guard is not None)
        return result


def _environment(
    owner: Owner,
    scope: Scope,
    given: Mapping[Any, Any] | None,
    command: object = None,
    streams: Collection[tuple[Any, str]] = (),
    *,
    inherits: bool = False,
) -> dict[str, str]:
    if owner.closed:
        refuse(
            owner,
            f"{describe_caller()} tried to start a process after its run had ended. "
            "Make the agent wait for its threads and tasks, or stop them, before it returns.",
        )
    before_process(scope)
    if (observation := observation_of(scope)) is not None:
        observation.on_process(command, streams)
        if inherits:
            observation.on_inheritance()
    if scope.monitor is not None and not scope.monitor.blocks:
        scope = scope._replace(unguarded=True, monitor=None)
    source = os.environ if given is None else given  # An empty mapping does not mean "inherit".
    base = {os.fsdecode(name): os.fsdecode(value) for name, value in source.items()}
    with entered(OUTSIDE):
        return owner.child_environment(base, scope)


def _refuse_unpatched_call(event: str, owner: Owner, *_: Any) -> None:
    refuse(
        owner,
        f"{describe_caller()} tried to start a process with a reference to {event} that was taken before "
        "the run, so the harness could not follow it. Use `subprocess`, call the function "
        "through `os`, or declare the function that starts the process in `reads` or `effects`.",
    )


def _patch_popen(patches: Patches, popen_class: Any) -> None:
    real_init = popen_class.__init__

    @functools.wraps(real_init)
    def init(process: Any, *args: Any, **kwargs: Any) -> None:
        scope = current()
        if scope.owner is None:
            real_init(process, *args, **kwargs)
            return
        given = {**dict(zip(_POPEN_PARAMETERS, args)), **kwargs}
        streams = [(given.get(name), use) for name, use in _STREAMS.items()]
        streams += [(descriptor, "write") for descriptor in given.get("pass_fds", ())]
        is_positional = len(args) > _ENV_POSITION
        base = args[_ENV_POSITION] if is_positional else kwargs.get("env")
        inherits = not given.get("close_fds", True)
        environment = _environment(scope.owner, scope, base, given.get("args"), streams, inherits=inherits)
        if is_positional:
            args = (*args[:_ENV_POSITION], environment, *args[_ENV_POSITION + 1 :])
        else:
            kwargs["env"] = environment
        children = scope.owner.children

        def start() -> None:
            real_init(process, *args, **kwargs)
            children.append(process)  # Here, because the calling thread may be interrupted while it waits.

        launch(scope, start)

    patches.set(popen_class, "__init__", init)


def _patch_uvloop(patches: Patches, name: str, module: Any) -> None:
    """Patch uvloop, which starts processes in C, with no `Popen` and no audit event."""
    real_start = getattr(module.Loop, name)

    @functools.wraps(real_start)
    async def start(loop: Any, *args: Any, **kwargs: Any) -> Any:
        scope = current()
        if scope.owner is not None:
            kwargs["env"] = _environment(scope.owner, scope, kwargs.get("env"), args[1:])
            if (kernel_guard(scope) or observing_guard(scope)) and kwargs.get("preexec_fn") is None:
                kwargs["preexec_fn"] = lambda: None  # This makes uvloop fork, which the kernel guard follows.
        return await real_start(loop, *args, **kwargs)

    patches.set(module.Loop, name, start)


def _patch_system(patches: Patches) -> None:
    real_system = os.system

    @functools.wraps(real_system)
    def system(command: Any) -> int:
        if current().owner is None:
            return real_system(command)
        import subprocess

        # `os.system` takes no environment, and changing `os.environ` would affect other threads.
        code = subprocess.call(os.fsdecode(command), shell=True, close_fds=False, restore_signals=False)
        if os.name == "nt":
            return code
        return code << 8 if code >= 0 else -code  # Convert the return code to a wait status.

    patches.set(os, "system", system)


def _patch_posix_spawn(patches: Patches, name: str) -> None:
    real_spawn = getattr(os, name)

    @functools.wraps(real_spawn)
    def spawn(path: Any, argv: Any, env: Any, /, **kwargs: Any) -> Any:
        scope = current()
        if scope.owner is None:
            return real_spawn(path, argv, env, **kwargs)
        actions = kwargs["file_actions"] = list(kwargs.get("file_actions") or ())
        streams = [
            (action[1], "write" if action[2] else "read")
            for action in actions
            if action[0] == os.POSIX_SPAWN_DUP2
        ]
        environment = _environment(scope.owner, scope, env, argv, streams, inherits=True)
        return launch(scope, lambda: real_spawn(path, argv, environment, **kwargs))

    patches.set(os, name, spawn)


def _patch_exec(patches: Patches) -> None:
    """Patch `execv` and `execve`. The other exec functions, `os.spawn*` and `pty.spawn` all call these."""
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
        # The resource tracker and the fork server start here too, but they serve the whole interpreter.
        if scope.owner is None or cpython.SPAWN_WORKER_FLAG not in args:
            return real_spawn(path, args, passfds)
        import subprocess

        environment = _environment(scope.owner, scope, None)
        worker = launch(
            scope,
            lambda: subprocess.Popen(
                args, executable=path, env=environment, pass_fds=passfds, restore_signals=False
            ),
        )
        worker.returncode = 0  # multiprocessing collects the exit status, so this object must not.
        return worker.pid

    patches.set(module, "spawnv_passfds", spawnv_passfds)


def _patch_loky(patches: Patches, module: Any) -> None:
    """Patch the pool behind joblib, which starts its workers with no `Popen`."""
    real_fork_exec = module.fork_exec

    @functools.wraps(real_fork_exec)
    def fork_exec(command: Any, keep_fds: Any, env: Any = None) -> Any:
        scope = current()
        if scope.owner is None:
            return real_fork_exec(command, keep_fds, env=env)
        environment = _environment(scope.owner, scope, {**os.environ, **(env or {})})
        return launch(scope, lambda: real_fork_exec(command, keep_fds, env=environment))

    patches.set(module, "fork_exec", fork_exec)


def _patch_start_methods(patches: Patches, context: Any) -> None:
    """Inside a run, start "forkserver" workers (the default from Python 3.14 on) as "spawn" does.

    A fork server serves the whole interpreter and keeps the environment with which it started, so its
    children could not join the current run. To the worker, the two methods differ only in that the modules
    given to `set_forkserver_preload` are not imported in advance.
    """
    cpython.spawn_instead_of_fork_server(patches, context, lambda: current().owner is not None)


def _guard_fork_server(patches: Patches, module: Any) -> None:
    """Refuse any request that still reaches the fork server."""

    def check(owner: Owner, *_: Any) -> None:
        cpython.probe_fork_server_hook()
        refuse(
            owner,
            f"{describe_caller()} tried to get a process directly from a fork server, so the harness could "
            'not follow it. Use `multiprocessing.Process` or the "spawn" start method.',
        )

    guard_calls(patches, module, "connect_to_new_process", check)


def _guard_interpreters(patches: Patches, module: Any) -> None:
    """Refuse Python 3.14's subinterpreters, which share neither patches nor audit hooks with this one."""

    def check(owner: Owner, *_: Any) -> None:
        # The tasks of an InterpreterPoolExecutor were checked when they were submitted.
        if inherited() is not None or not cpython.is_pool_worker(threading.current_thread()):
            _refuse_interpreter(owner)

    for method in ("exec", "call", "call_in_thread"):
        guard_calls(patches, module.Interpreter, method, check)


def _guard_interpreter_pools(patches: Patches, module: Any) -> None:
    real_submit = vars(module.InterpreterPoolExecutor).get("submit")

    def submit(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        guarded(_refuse_interpreter)
        if real_submit is not None:
            return real_submit(pool, *args, **kwargs)
        # The inherited method is looked up each time, since `threads` patches and restores it.
        return super(module.InterpreterPoolExecutor, pool).submit(*args, **kwargs)

    patches.set(module.InterpreterPoolExecutor, "submit", submit)


def _refuse_interpreter(owner: Owner) -> None:
    refuse(
        owner,
        f"{describe_caller()} tried to run code in a subinterpreter, where the harness could not see what it "
        "does. Use a thread or a process, or declare the function that does this in `reads` or `effects`.",
    )
