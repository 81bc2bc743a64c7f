"""Sees the calls with which C libraries in this process reach files, hosts and processes, on any thread.

The kernel's observer cannot do this: a seccomp filter can never be taken off the test's thread again, and
does not reach a library's older threads. Instead, each library's imports of the `native_functions` are
redirected to the stubs of a `call_log`. The stubs stay for good, and log only while a tool is observed.

An entry is read after its call, when a relative path or a link may lead elsewhere. So an entry can show that
a call was routine, but any other call is a gap in what is known, and never counts as an access.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from ..patches import Patches
from ..scope import OUTSIDE, entered
from . import linker, native_functions
from .call_log import STUB_SIZE, Arguments, CallLog, Entry
from .native_functions import Kind

_WITHOUT_IO = ("pydantic_core", "jiter", "psutil", "charset_normalizer", "yaml", "markupsafe", "coverage")
"""Packages whose extension modules are known to open nothing for their caller."""
_EXITING = 0x4
"""The flag PF_EXITING, which a thread has by the time that it can be joined."""


class NativeCall(NamedTuple):
    """A call that a library has made. Its kind is None if it stands for calls that were overwritten."""

    library: str
    function: str
    kind: Kind | None
    value: int = 0
    """The flags, the first two letters of the mode, or the descriptor."""
    path: str = ""
    is_import: bool = False
    """Whether an extension module made it while it was setting itself up."""


class _Hooks:
    """The redirected libraries of this process."""

    def __init__(self) -> None:
        self.log: CallLog | None = None
        self.stubs: list[NativeCall] = []
        self.muted: set[int] = set()
        self.problem = _unsupported_platform()
        self.lock = threading.RLock()
        self.imports: dict[object, tuple[int, range]] = {}
        """The thread and the positions in the log of each import that has made calls, or may yet."""
        self._loads = self._unloads = 0
        self._seen: set[tuple[bytes, bytes]] = set()
        self._stub_addresses: dict[tuple[str, str, int], int] = {}
        """A library has one stub for each function, so that its pointers to that function stay equal."""

    def refresh(self) -> None:
        """Redirect the libraries that have been loaded since the last time."""
        with entered(OUTSIDE), self.lock:
            try:
                if self.problem is None and (loads := linker.loads()) != self._loads:
                    self._redirect_new_libraries()
                    self._loads = loads
            except OSError as error:
                self.problem = f"the system does not let the harness hook them ({error.strerror})"

    def _redirect_new_libraries(self) -> None:
        log = self.log = self.log or CallLog()
        if (unloads := linker.unloads()) != self._unloads:  # A new library may be where an old one was.
            self._unloads, self._seen = unloads, set()
        mappings = [mapping for mapping in linker.Memory().code_of_files() if mapping not in self._seen]
        libraries, unfinished = [], set()
        with ExitStack() as held:
            for start, path in mappings:
                if not native_functions.watched_in(os.fsdecode(path)):
                    continue
                if library := linker.library_at(int(start, 16), os.fsdecode(path)):
                    held.callback(library.release)
                    libraries.append(library)
                else:
                    unfinished.add((start, path))
            if libraries:
                self._redirect(list(dict.fromkeys(libraries)), log)
        self._seen |= set(mappings) - unfinished

    def _redirect(self, libraries: Sequence[linker.Library], log: CallLog) -> None:
        memory = linker.Memory()  # Only now is it certain that other threads have finished loading them.
        older_stubs = set(self._stub_addresses.values())
        slots, code = {}, {}
        for library in libraries:
            functions = native_functions.watched_in(library.path)
            name = os.path.basename(library.path).partition(".")[0]
            for symbol, slot, address, is_pointer in library.imports(functions, memory):
                function = functions[symbol]
                if address in older_stubs or (is_pointer and function.is_callback):
                    continue
                if function.arguments != Arguments() and not linker.find(symbol):
                    continue  # It is not the C library's, so its arguments are unknown.
                key = slots[slot] = name, symbol, address
                if key not in code and key not in self._stub_addresses:
                    code[key] = log.stub(len(self.stubs), address, function.arguments)
                    self.stubs.append(NativeCall(name, native_functions.plain_name(symbol), function.kind))
        start = linker.load_code(b"".join(code.values())) if code else 0
        self._stub_addresses.update({key: start + number * STUB_SIZE for number, key in enumerate(code)})
        for slot, key in slots.items():
            memory.store(slot, self._stub_addresses[key])


class Reader:
    """Reads the calls that are made from now on."""

    def __init__(self) -> None:
        self._position = _hooks.log.end() if _hooks.log else 0
        self._python_threads: set[int] = set()

    def of_this_thread(self, kind: Kind | None = None) -> list[NativeCall]:
        """Take the calling thread's calls, or those of one kind, so that no other reader gets them."""

        def is_wanted(entry: Entry) -> bool:
            return entry.thread == threading.get_native_id() and kind in (None, _hooks.stubs[entry.stub].kind)

        return list(self._read(is_wanted, removes=True))

    def note_python_threads(self) -> None:
        """Remember which threads are Python's, since they may have ended when their calls are read."""
        self._python_threads |= _python_threads()

    def of_native_threads(self) -> list[NativeCall]:
        """Return the calls of the threads that Python did not start, which may be working for anyone."""
        self.note_python_threads()
        return list(self._read(lambda entry: entry.thread not in self._python_threads, removes=False))

    def running_native_threads(self) -> set[int]:
        """Return the ids of the running threads that Python did not start."""
        running = set()
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as status:
                if not int(status.read().rpartition(b") ")[2].split()[6]) & _EXITING:
                    running.add(int(thread))
        self.note_python_threads()
        return running - self._python_threads

    def _read(self, is_wanted: Callable[[Entry], bool], *, removes: bool) -> Iterator[NativeCall]:
        if (log := _hooks.log) is None or log.end() == self._position:
            return
        start, self._position = self._position, log.end()
        for entry in filter(is_wanted, log.entries(start, self._position)):
            if removes:
                log.remove(entry)
            imports = list(_hooks.imports.values())
            is_import = any(thread == entry.thread and entry.position in span for thread, span in imports)
            yield _hooks.stubs[entry.stub]._replace(value=entry.value, path=entry.path, is_import=is_import)
        if log.has_lost(start):
            yield NativeCall("", "", None)


def install(patches: Patches) -> None:
    """Log the calls of every library, even of one that is imported later, until the patches are undone."""
    _hooks.refresh()
    if (log := _hooks.log) is not None:
        log.switch(True)
        patches.on_undo(lambda: log.switch(False))
        patches.on_undo(_hooks.imports.clear)
        patches.when_imported("_imp", functools.partial(_follow_imports, patches, log))


def follow_thread() -> tuple[Reader, Callable[[], None]]:
    """Log the calling thread's calls, as it works for a tool. Return a reader, and a function that stops."""
    if (log := _hooks.log) is None:
        return Reader(), lambda: None
    thread = threading.get_native_id()
    log.follow(thread, True)
    return Reader(), lambda: log.follow(thread, False)


def refresh() -> None:
    """Redirect any new libraries, and mute Python's threads for as long as they work for no tool."""
    _hooks.refresh()
    if (log := _hooks.log) is not None:
        with _hooks.lock:
            threads = _python_threads()
            for thread in threads ^ _hooks.muted:
                log.mute(thread, thread in threads)
            _hooks.muted = threads


def blind_spot() -> str | None:
    """Return a gap that names an extension module, if one is loaded and its calls cannot be logged here."""
    library = _hooks.problem and _first_extension(len(sys.modules))
    return f"it may have called the C library {library}, and {_hooks.problem}" if library else None


@functools.lru_cache(maxsize=1)
def _first_extension(_modules: int) -> str | None:
    """It looks again after each import."""
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if type(module) is type(sys) else None
        if isinstance(path, str) and path.endswith((".so", ".pyd")) and "__mypyc" not in name:
            is_standard = os.path.basename(os.path.dirname(path)) in ("lib-dynload", "DLLs")
            if not is_standard and name.partition(".")[0] not in _WITHOUT_IO:
                return name
    return None


def _python_threads() -> set[int]:
    """`threading` makes up an object, of a class of its own, for a C thread that calls into Python."""
    threads = (thread for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread")
    return {thread.native_id for thread in threads if thread.native_id}


def _follow_imports(patches: Patches, log: CallLog, imp: Any) -> None:
    def followed(real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def load(*args: Any) -> Any:
            token, thread, start = object(), threading.get_native_id(), log.end()
            _hooks.imports[token] = thread, range(start, sys.maxsize)
            try:
                return real(*args)
            finally:
                if span := range(start, log.end()):
                    _hooks.imports[token] = thread, span
                else:
                    _hooks.imports.pop(token, None)
                _hooks.refresh()

        return load

    for name in ("create_dynamic", "exec_dynamic"):
        patches.set(imp, name, followed(getattr(imp, name)))


def _unsupported_platform() -> str | None:
    if sys.platform == "linux" and os.uname().machine == "x86_64" and sys.maxsize > 1 << 32:
        with suppress(OSError, ValueError):
            if os.confstr("CS_GNU_LIBC_VERSION"):
                return None
    return "C calls cannot be seen on this platform"


def _renew_lock() -> None:
    _hooks.lock = threading.RLock()


_hooks = _Hooks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
