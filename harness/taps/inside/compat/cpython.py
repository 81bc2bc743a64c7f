"""CPython's private attributes, function names and opcodes, and the probes that check for them.

Most accessors here do no checking of their own, because the clock calls them often. The `probe_*`
functions check for them when the hooks are installed, or when the module in question is imported.
"""

from __future__ import annotations

import _socket
import _thread
import functools
import sys
import threading
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..patches import Patches
from .probing import PYTHON, fail, require, require_used

_FOR_CLOCK = "skip the agent's waits"
_FOR_THREADS = "follow the agent's threads"
_FOR_TOOLS = "see what a tool does"
_FOR_PROCESSES = "follow the agent's worker processes"

# Functions that the clock recognises in a stack, as (module, function).
CONDITION_OR_EVENT_WAIT = ("threading", "wait")
THREAD_START = ("threading", "start")
INTERPRETER_SHUTDOWN = ("threading", "_shutdown")
POOL_WORKER = ("concurrent.futures.thread", "_worker")
POOL_SUPERVISOR = ("multiprocessing.pool", "_wait_for_updates")
QUEUE_GET = ("queue", "get")
LOOP_RUN_FOREVER = ("asyncio.base_events", "run_forever")
SERVE_FOREVER = ("socketserver", "serve_forever")
FUTURES_MODULE = "concurrent.futures._base"

# Variables that the clock reads from those functions' frames.
WAIT_TIMEOUT_VARIABLE = "timeout"
SERVER_SELECTOR_VARIABLE = "selector"


# Threads and thread pools

allocate_lock = _thread.allocate_lock
start_unlisted_thread = _thread.start_new_thread
"""Starts a thread that `threading.enumerate` does not list."""


def thread_target(thread: threading.Thread) -> Callable[..., Any] | None:
    """Return the `target` that a thread was given, or None if it had none or has finished."""
    return getattr(thread, "_target", None)


def is_pool_worker(thread: threading.Thread) -> bool:
    """Return whether a thread is a worker of a `ThreadPoolExecutor`."""
    return getattr(thread_target(thread), "__module__", None) == POOL_WORKER[0]


def is_interpreter_pool(pool: Any) -> bool:
    """Return whether a `ThreadPoolExecutor` runs its tasks in subinterpreters, as one can from 3.14 on."""
    module = sys.modules.get("concurrent.futures.interpreter")
    return isinstance(pool, getattr(module, "InterpreterPoolExecutor", ()))


def pool_size(pool: Any) -> int:
    """Return the most threads that a `ThreadPoolExecutor` will use."""
    size: int = pool._max_workers
    return size


def threads_by_ident() -> dict[int, threading.Thread]:
    """Return the live threads. Unlike `threading.enumerate`, this takes no lock that the agent may hold."""
    return dict(vars(threading)["_active"])


def has_finished(thread: threading.Thread) -> bool:
    """Return whether joining a thread is about to succeed. This takes no lock."""
    if thread is threading.main_thread():
        return bool(vars(threading)["_SHUTTING_DOWN"])
    return vars(threading)["_active"].get(thread.ident) is not thread


def holds_condition(condition: Any) -> bool:
    """Return whether this thread holds a `threading.Condition`'s lock."""
    return bool(condition._is_owned())


def waiters_of(condition: Any) -> Any:
    """Return a condition's queue of waiters. `notify` calls `release` on each and removes it."""
    return condition._waiters


def release_condition(condition: Any) -> Any:
    """Release a condition's lock, however often it was acquired. Return what `restore_condition` needs."""
    return condition._release_save()


def restore_condition(condition: Any, state: Any) -> None:
    """Acquire a condition's lock again after `release_condition`."""
    condition._acquire_restore(state)


def event_has_waiters(event: threading.Event) -> bool:
    """Return whether a thread is waiting on an event and has not been notified."""
    return bool(vars(event)["_cond"]._waiters)


@functools.cache
def probe_threads() -> None:
    """Check what `thread_target` needs."""
    # This avoids making a Thread, which would use up a number in the default names of the agent's threads.
    require_used(PYTHON, threading.Thread, ("_target",), _FOR_THREADS)


def wrap_queue(
    patches: Patches,
    queue_class: Any,
    before_put: Callable[[Any, Any], Any],
    before_get: Callable[[Any, FrameType | None], None],
    after_get: Callable[[Any, Any, FrameType | None], None],
) -> None:
    """Hook a queue's storage methods, which run under its lock. The frames are those that call `get`.

    Unlike a patch of `get`, this reaches a thread that is waiting in it already.
    """
    real_put, real_get, real_size = (
        require(PYTHON, queue_class, name, _FOR_THREADS) for name in ("_put", "_get", "_qsize")
    )

    def get(queue: Any) -> Any:
        value = real_get(queue)
        after_get(queue, value, sys._getframe(1).f_back)
        return value

    def size(queue: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name == QUEUE_GET[1]:
            before_get(queue, caller.f_back)
        return real_size(queue)

    patches.set(queue_class, "_put", lambda queue, value: real_put(queue, before_put(queue, value)))
    patches.set(queue_class, "_get", get)
    patches.set(queue_class, "_qsize", size)


def wrap_pool_tasks(patches: Patches, module: Any, wrap: Callable[[Any, Any], Any]) -> None:
    """Make every thread pool run `wrap(pool, function)` in place of a function that is submitted to it."""
    item_class = require(PYTHON, module, "_WorkItem", _FOR_THREADS)
    real_init = item_class.__init__

    def init(item: Any, future: Any, task: Any, *rest: Any) -> None:
        pool = sys._getframe(1).f_locals.get("self")
        if callable(task):
            task = wrap(pool, task)
        elif type(task) is tuple:  # From Python 3.14 on, the function and its arguments come together.
            task = (wrap(pool, task[0]), *task[1:])
        real_init(item, future, task, *rest)

    patches.set(item_class, "__init__", init)


def probe_thread_pools(module: Any) -> None:
    """Check what `is_pool_worker` needs of `concurrent.futures.thread`."""
    require(PYTHON, module, POOL_WORKER[1], _FOR_THREADS)


# Waits on locks, which no hook can see


class CurrentLine(NamedTuple):
    """What a frame is doing, according to its bytecode."""

    enters_with_block: bool
    """Whether the frame is calling a context manager's `__enter__`."""
    names: tuple[str, ...]
    """The variables and attributes that its line has loaded so far, in order."""


def current_line(frame: FrameType) -> CurrentLine:
    """Return what a frame is doing."""
    return _read_bytecode(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _read_bytecode(code: CodeType, offset: int) -> CurrentLine:
    import dis

    line_starts = {start for start, _ in dis.findlinestarts(code)}
    enters_with_block = loaded_enter = False
    names: list[Any] = []
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset:
            break
        if instruction.offset in line_starts:
            names = []
        operation = instruction.opname
        # Up to 3.13, one opcode calls `__enter__`. In 3.14, LOAD_SPECIAL loads it and the next one calls it.
        enters_with_block = loaded_enter or operation in ("SETUP_WITH", "BEFORE_WITH")
        loaded_enter = operation == "LOAD_SPECIAL" and instruction.argrepr == "__enter__"
        if "LOAD_" in operation and "CONST" not in operation:
            loaded = instruction.argval
            names.extend(loaded if isinstance(loaded, tuple) else [loaded])
    return CurrentLine(enters_with_block, tuple(name for name in names if isinstance(name, str)))


_FLAG_CHECKS = ("is_set", "done", "cancelled")
_HARMLESS_OPERATIONS = (
    *("LOAD_", "JUMP_", "POP_", "PUSH_NULL", "PRECALL", "TO_BOOL", "UNARY_NOT", "NOP", "NOT_TAKEN"),
    *("GET_AWAITABLE", "SEND", "YIELD_", "RESUME", "END_SEND", "CLEANUP_THROW", "RETURN_", "EXTENDED_ARG"),
)


@functools.lru_cache(maxsize=256)
def is_in_flag_poll(code: CodeType, offset: int) -> bool:
    """Return whether an instruction is in a loop that does nothing but check flags and sleep.

    An operation that is not known makes this false, which only costs time.
    """
    import dis

    instructions = list(dis.get_instructions(code))
    loops = _loops_around(instructions, offset)
    if len(loops) != 1:
        return False
    checks = sleeps = calls = branches = 0
    for instruction in instructions:
        operation = instruction.opname
        if not loops[0][0] <= instruction.offset <= loops[0][1]:
            continue
        if operation in ("CALL", "CALL_FUNCTION", "CALL_METHOD"):
            calls += 1
        elif not operation.startswith(_HARMLESS_OPERATIONS):
            return False
        branches += "_IF_" in operation
        if operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"):
            checks += instruction.argval in _FLAG_CHECKS
            sleeps += instruction.argval == "sleep"
    return sleeps == 1 and 0 < checks == branches == calls - 1


@functools.lru_cache(maxsize=256)
def is_in_while_loop(code: CodeType, line: int) -> bool:
    """Return whether a line is in a loop other than a `for` loop.

    An offset would not do, since the compiler may put a copy of the loop's condition before the loop.
    """
    import dis

    instructions = list(dis.get_instructions(code))
    for_loops = {instruction.offset for instruction in instructions if instruction.opname == "FOR_ITER"}
    offsets = [start for start, _, number in code.co_lines() if number == line]
    loops = [loop for offset in offsets for loop in _loops_around(instructions, offset)]
    return any(start not in for_loops for start, _ in loops)


def _loops_around(instructions: list[Any], offset: int) -> list[tuple[int, int]]:
    """Return the first and last offset of each loop that contains this offset."""
    # An `await` jumps back too, but without allowing an interrupt.
    return [
        (jump.argval, jump.offset)
        for jump in instructions
        if "JUMP" in jump.opname
        and "NO_INTERRUPT" not in jump.opname
        and jump.argval <= offset <= jump.offset
    ]


def is_simple_queue(value: object) -> bool:
    """Return whether a value is the C implementation of `queue.SimpleQueue`."""
    return type(value) is getattr(sys.modules.get("_queue"), "SimpleQueue", None)


class _SpyLock:
    """A fake lock that records how `current_line` describes each of its callers."""

    def __init__(self) -> None:
        self.callers: list[CurrentLine] = []

    def acquire(self, *_: object) -> None:
        self.callers.append(current_line(sys._getframe(1)))

    __enter__ = release = acquire

    def __exit__(self, *_: object) -> None:
        pass


def _probe_bytecode() -> None:
    """Run the statements that `current_line` must recognise, and check that it does."""
    lock = _SpyLock()
    with lock:
        lock.acquire()
        lock.release()
    entering, acquiring, releasing = lock.callers
    if not entering.enters_with_block or releasing.enters_with_block:
        fail(PYTHON, "the expected bytecode for `with lock:`", _FOR_CLOCK)
    if acquiring.names != ("lock", "acquire") or "acquire" in releasing.names:
        fail(PYTHON, "the expected bytecode for `lock.acquire()`", _FOR_CLOCK)


# asyncio


def running_loop() -> Any:
    """Return this thread's running event loop, or None. This never imports asyncio."""
    events: Any = sys.modules.get("asyncio.events")
    find = getattr(events, "_get_running_loop", None)
    if find is not None:
        return find()
    try:
        return events.get_running_loop()  # The public function is slower, as it raises if there is no loop.
    except (AttributeError, RuntimeError):
        return None


def loop_thread_ident(loop: Any) -> int | None:
    """Return the ident of the thread that is running a loop, or None if it is not known."""
    return getattr(loop, "_thread_id", None)


def timer_heap(loop: Any) -> list[Any]:
    """Return a loop's own heap of timers, cancelled ones included. It is empty for a loop written in C."""
    return getattr(loop, "_scheduled", [])


def has_ready_callbacks(loop: Any) -> bool:
    """Return whether a loop has callbacks that can run now."""
    return bool(getattr(loop, "_ready", None))


def selector_of(loop: Any) -> Any:
    """Return a loop's selector, or None if it has none."""
    return getattr(loop, "_selector", None)


def registered_descriptors(selector: Any) -> list[int]:
    """Return a selector's file descriptors. Unlike `get_map`, this is safe from another thread."""
    return list(getattr(selector, "_fd_to_key", ()))


def wakeup_descriptor(loop: Any) -> int:
    """Return the descriptor on which a selector loop is woken by other threads."""
    descriptor: int = loop._ssock.fileno()
    return descriptor


def wake_loop(loop: Any) -> None:
    """Make a selector loop return from `select`, without giving it a callback to run."""
    loop._write_to_self()


def shift_timer(timer: Any, seconds: float) -> None:
    """Make a timer due this many seconds later. The caller must keep the loop's heap in order."""
    timer._when += seconds


def timer_callback(timer: Any) -> Any:
    """Return the function that a timer will call."""
    return timer._callback


def timer_context_values(timer: Any) -> Iterable[Any]:
    """Return the values of the context variables with which a timer will run."""
    values: Iterable[Any] = timer._context.values()
    return values


def is_sleep_timer(timer: Any) -> bool:
    """Return whether a timer ends an `asyncio.sleep`."""
    return getattr(timer._callback, "__name__", "") == "_set_result_unless_cancelled"


def sleeping_frame(timer: Any) -> FrameType | None:
    """Return the frame that awaits the `asyncio.sleep` which a timer ends, or None if that is unknown."""
    try:
        [(wake_up, _)] = timer._args[0]._callbacks
        caller = wake_up.__self__.get_coro()
        while hasattr(caller.cr_await.cr_await, "cr_await"):
            caller = caller.cr_await
        frame: FrameType | None = caller.cr_frame
    except (AttributeError, IndexError, TypeError, ValueError):
        return None
    return frame


def is_timeout_timer(timer: Any) -> bool:
    """Return whether a timer belongs to `asyncio.timeout` or `asyncio.wait_for`."""
    return getattr(timer._callback, "__name__", "") in ("_on_timeout", "_release_waiter")


def is_shutting_down_executor(thread: threading.Thread) -> bool:
    """Return whether this is the thread on which `asyncio.run` joins its default executor."""
    return getattr(thread_target(thread), "__qualname__", None) == "BaseEventLoop._do_shutdown"


def open_async_generators() -> list[Any] | None:
    """Return the running loop's unfinished async generators, or None if it keeps no list of them."""
    try:
        return list(running_loop()._asyncgens)
    except (AttributeError, RuntimeError):
        return None


@functools.cache
def _probe_asyncio(asyncio: Any) -> None:
    require_used(PYTHON, asyncio.BaseEventLoop, ("_scheduled", "_ready"), _FOR_CLOCK)
    require(PYTHON, asyncio.BaseEventLoop, "_do_shutdown", _FOR_CLOCK)
    selector_loop = asyncio.selector_events.BaseSelectorEventLoop
    require_used(PYTHON, selector_loop, ("_selector", "_ssock"), _FOR_CLOCK)
    require(PYTHON, selector_loop, "_write_to_self", _FOR_CLOCK)
    for name in ("_when", "_callback", "_context"):
        require(PYTHON, asyncio.TimerHandle, name, _FOR_CLOCK)
    require(PYTHON, asyncio.futures, "_set_result_unless_cancelled", _FOR_CLOCK)
    if sys.version_info >= (3, 11):
        require(PYTHON, asyncio.Timeout, "_on_timeout", _FOR_CLOCK)
    if sys.version_info < (3, 12):  # Later, `wait_for` uses `asyncio.timeout`.
        require(PYTHON, asyncio.tasks, "_release_waiter", _FOR_CLOCK)


def context_of(handle: Any) -> Any:
    """Return the `Context` in which an event loop's callback runs."""
    return handle._context


def wrap_callbacks(patches: Patches, events: Any, run: Callable[[Callable[[Any], None], Any], None]) -> None:
    """Make asyncio's loops call `run(real_run, handle)` to run each callback."""
    require(PYTHON, events.Handle, "_context", _FOR_TOOLS)
    real_run = require(PYTHON, events.Handle, "_run", _FOR_TOOLS)
    patches.set(events.Handle, "_run", lambda handle: run(real_run, handle))


# Imports and C extensions

IMPORT_SYSTEM = ("importlib._bootstrap", "_frozen_importlib")
"""The beginnings of the names of the modules that carry out an import."""
SQLITE_MODULE = "_sqlite3"


def foreign_function_classes() -> list[type]:
    """Return the classes of the C functions that ctypes can call. This never imports ctypes."""
    module = sys.modules.get("_ctypes")
    if module is None:
        return []
    classes: list[type] = require(PYTHON, module, "CFuncPtr", _FOR_TOOLS).__subclasses__()
    return classes


# Sockets and http.client

raw_socket = _socket.socket
"""The base class of `socket.socket`, which no hook patches."""
SocketTimeout = _socket.timeout


def resolver_module(socket_module: Any) -> Any:
    """Return the C module whose `getaddrinfo` is called by `socket.getaddrinfo`."""
    return require(PYTHON, socket_module, "_socket", "learn the addresses of `live` hosts")


def is_socketpair_fallback(frame: FrameType) -> bool:
    """Return whether a frame is Python making a socket pair by connecting to itself."""
    return frame.f_globals.get("__name__") == "socket" and frame.f_code.co_name.endswith("socketpair")


def tunnel_destination(connection: Any) -> tuple[str | None, int | None]:
    """Return the host and port that were passed to an `HTTPConnection`'s `set_tunnel`."""
    purpose = "record and replay its requests"
    host = require(PYTHON, connection, "_tunnel_host", purpose)
    if not host:
        return None, None
    return host, require(PYTHON, connection, "_tunnel_port", purpose)


# multiprocessing

SPAWN_WORKER_FLAG = "--multiprocessing-fork"
"""The argument that marks the command line of a worker under the "spawn" start method."""


def multiprocessing_children() -> set[Any]:
    """Return the started `Process` objects. Unlike `active_children`, this collects no exit status."""
    return set(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))


def popen_of(process: Any) -> Any:
    """Return the object that holds a `Process`'s pid and return code, or None if it is not started."""
    return require(PYTHON, process, "_popen", _FOR_PROCESSES)


def is_from_fork_server(popen: Any) -> bool:
    """Return whether a result of `popen_of` stands for a child of the fork server."""
    return type(popen).__module__ == "multiprocessing.popen_forkserver"


def has_pending_process_work(thread: threading.Thread | None) -> bool:
    """Return whether a thread manages a `ProcessPoolExecutor` that has unfinished tasks."""
    return bool(getattr(thread, "pending_work_items", None))


def executor_workers(executor: Any) -> list[Any]:
    """Return the `Process` objects of a `ProcessPoolExecutor`."""
    return list((require(PYTHON, executor, "_processes", _FOR_PROCESSES) or {}).values())


def pool_workers(pool: Any) -> list[Any]:
    """Return the workers of a `multiprocessing.Pool`. They are threads if it is a `ThreadPool`."""
    return list(require(PYTHON, pool, "_pool", _FOR_PROCESSES))


def spawn_instead_of_fork_server(patches: Patches, context: Any, condition: Callable[[], bool]) -> None:
    """Start "forkserver" workers with the "spawn" method whenever `condition()` is true.

    `context` is `multiprocessing.context`. If the hook is missing this does nothing, and the caller must
    refuse requests to the fork server itself.
    """
    process_class = getattr(context, "ForkServerProcess", None)
    real_popen = getattr(process_class, "_Popen", None)
    if real_popen is None:
        return

    def popen(process: Any) -> Any:
        if condition():
            return context.SpawnProcess._Popen(process)
        return real_popen(process)

    patches.set(process_class, "_Popen", staticmethod(popen))


def probe_fork_server_hook() -> None:
    """Fail the run if `spawn_instead_of_fork_server` could not be applied."""
    context = sys.modules["multiprocessing.context"]
    require(PYTHON, require(PYTHON, context, "ForkServerProcess", _FOR_PROCESSES), "_Popen", _FOR_PROCESSES)


@functools.cache
def probe_spawn(module: Any) -> None:
    """Check that `multiprocessing.popen_spawn_posix` starts its workers in the way that the hook expects."""
    require_used(PYTHON, module.Popen, ("spawnv_passfds",), _FOR_PROCESSES)
    if SPAWN_WORKER_FLAG not in module.spawn.get_command_line():
        fail(PYTHON, f"`{SPAWN_WORKER_FLAG}` on a worker's command line", _FOR_PROCESSES)


# The clock's probes


def probe_for_clock(patches: Patches) -> None:
    """Check all that the clock needs. Modules that are not loaded yet are checked when they are imported."""
    _probe_threading()
    patches.when_imported("asyncio", _probe_asyncio)
    patches.when_imported("selectors", _probe_selectors)
    patches.when_imported("concurrent.futures.thread", _probe_thread_executor)
    patches.when_imported("concurrent.futures.process", _probe_process_executor)
    patches.when_imported(
        "multiprocessing.process", lambda module: require(PYTHON, module, "_children", _FOR_CLOCK)
    )


@functools.cache
def _probe_threading() -> None:
    for name in ("_active", "_SHUTTING_DOWN", INTERPRETER_SHUTDOWN[1]):
        require(PYTHON, threading, name, _FOR_CLOCK)
    condition = threading.Condition()
    for name in ("_is_owned", "_waiters", "_release_save", "_acquire_restore"):
        require(PYTHON, condition, name, _FOR_CLOCK)
    require(PYTHON, threading.Event(), "_cond", _FOR_CLOCK)

    # The clock puts objects of its own among the waiters, so `notify` must ask nothing more of them.
    waiter = _SpyLock()
    waiters_of(condition).append(waiter)
    try:
        with condition:
            condition.notify()
    except (AttributeError, TypeError):
        waiter.callers.clear()
    if not waiter.callers:
        fail(PYTHON, "a `Condition.notify` that calls `release` on its waiters", _FOR_CLOCK)
    _probe_bytecode()


@functools.cache
def _probe_selectors(module: Any) -> None:
    with module.SelectSelector() as selector:  # This kind opens no descriptor.
        require(PYTHON, selector, "_fd_to_key", _FOR_CLOCK)


@functools.cache
def _probe_thread_executor(module: Any) -> None:
    require_used(PYTHON, module.ThreadPoolExecutor, ("_max_workers",), _FOR_CLOCK)


@functools.cache
def _probe_process_executor(module: Any) -> None:
    manager = require(PYTHON, module, "_ExecutorManagerThread", _FOR_CLOCK)
    require_used(PYTHON, manager, ("pending_work_items",), _FOR_CLOCK)
