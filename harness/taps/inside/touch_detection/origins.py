"""Decides from the stack and the path whether an action is the tool's own, and reports those that are."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any, Literal

from ..compat import cpython
from ..scope import Scope, inherited

Access = Literal["read", "write", "process"]

_INSIDE = __name__.rpartition(".")[0].rpartition(".")[0] + "."
_STANDARD_LIBRARY = os.path.dirname(functools.__file__) + os.sep
_PACKAGE_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")

_CALLERS_OF_AGENT = ("harness.taps.functions.", "harness.runner.drivers.", "harness.runner.crash.")
_CLOCK_WRAPPERS = (f"{_INSIDE}clock.hooks.", f"{_INSIDE}clock.time_functions.")
_LOGGING = ("logging.", "warnings.", "_py_warnings.", "loguru.", "structlog.")
_DEVELOPER_TOOLS = ("coverage.", "pdb.", "bdb.", "_pydev", "pydevd", "debugpy.", "_pytest.debugging.")
_READERS_OF_CODE = (
    *("importlib.", "importlib_metadata.", "pkgutil.", "zipimport.", "linecache.", "inspect.", "traceback."),
)
_READERS_OF_SETTINGS = (
    *_READERS_OF_CODE,
    # What HTTP clients look up about the machine
    *("platform.", "distro.", "sysconfig.", "netrc.", "mimetypes.", "locale.", "gettext."),
    *("botocore.configloader.", "ssl.", "certifi.", "truststore."),
    # Time zones
    *("zoneinfo.", "pytz.", "dateutil.tz.", "tzlocal."),
)
_CLOCK_AND_RANDOM_LIBRARIES = (
    *("arrow.", "pendulum.", "whenever.", "django.utils.", "faker.", "numpy.", "pandas.", "pydantic."),
    *("attr.", "ulid.", "nanoid.", "shortuuid.", "uuid6.", "uuid_utils.", "bson."),
)
"""Libraries that read the clock or a random number on behalf of their caller."""
_USERS_OF_CLOCK = ("asyncio.", "threading.", "queue.", "concurrent.", "selectors.", "http.", "urllib.")
"""Parts of the standard library that read the clock only for their own timeouts."""

_STREAMS = (os.devnull, "/dev/stdout", "/dev/stderr", "/dev/tty", "/dev/fd/1", "/dev/fd/2")
_SYSTEM_DATA = (
    *("/etc/ssl/", "/etc/pki/", "/usr/lib/ssl/", "/usr/share/ca-certificates/", "/usr/share/zoneinfo/"),
    *("/etc/localtime/", "/etc/timezone/", "/proc/self/", "/proc/thread-self/"),
)
ROOTS_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
"""These variables replace the system's root certificates, whereas NODE_EXTRA_CA_CERTS adds to them."""


def active_monitor() -> Any:
    """Return the monitor of the tool that this code is running in, unless it has nothing more to learn."""
    scope = inherited()
    monitor = scope.monitor if scope is not None else None
    if monitor is None or (monitor.has_touched and not monitor.blocks and monitor.observation is None):
        return None
    return monitor


def observation_of(scope: Scope) -> Any:
    """Return the `Observation` of the tool that code in this scope works for, or None."""
    return None if scope.monitor is None else scope.monitor.observation


def report(monitor: Any, what: str, access: Access, path: object = None) -> None:
    """Report an action to a monitor, unless it is exempt. Raises if the monitor blocks it."""
    if not is_exempt_path(path, access) and not is_exempt_caller(access, monitor.callers):
        if monitor.observation is not None:
            monitor.observation.on_touch(what)
        monitor.touch(what, path_text(path))


def origin_of_action(callers: Collection[FrameType]) -> Literal["tool", "import", "harness"]:
    """Return on whose behalf a file is being used. Reading source for a traceback counts as an import."""
    for frame, module in _frames(callers):
        if module.startswith(cpython.IMPORT_SYSTEM):
            return "import"
        if _is_wrapper(module):
            continue
        if (
            module.startswith(("harness.", _INSIDE, *_DEVELOPER_TOOLS))
            or frame.f_code.co_name == "gettempdir"
        ):
            return "harness"
        if module.startswith(_READERS_OF_CODE):
            return "import"
        if not _is_installed(frame.f_code.co_filename):
            break
    return "tool"


def is_logging(callers: Collection[FrameType]) -> bool:
    """Return whether a logging library is acting."""
    return any(module.startswith(_LOGGING) for _, module in _frames(callers))


def is_users_frame(frame: FrameType) -> bool:
    """Return whether a frame runs neither an installed library nor the harness."""
    module = f"{frame.f_globals.get('__name__')}."
    return not (module.startswith(("harness.", _INSIDE)) or _is_installed(frame.f_code.co_filename))


def is_stream(path: object) -> bool:
    """Return whether a path names a standard stream."""
    return path_text(path) in _STREAMS


def path_text(path: Any) -> str | None:
    """Return a path as text, or None if it is not a path."""
    try:
        return os.fsdecode(path)
    except TypeError:
        return None


def is_exempt_path(path: object, access: Access) -> bool:
    """Return whether this is a standard stream, or a read of a file that comes with the installation."""
    text = path_text(path)
    if text is None or access == "process":
        return False
    text = os.path.normpath(text)
    if text in _STREAMS:
        return True
    if access != "read":
        return False
    if _is_installed(text + os.sep) or (text + os.sep).startswith(_SYSTEM_DATA):
        return True
    if text.startswith(getattr(sys.modules.get("zoneinfo"), "TZPATH", ())):
        return True
    return any(text == os.environ.get(name) for name in ROOTS_VARIABLES)


def is_exempt_caller(access: Access, callers: Collection[FrameType] = ()) -> bool:
    """Return whether the present action is done by an import, by logging, by the harness or the like.

    `callers` are the frames that were there before the tool was called, which say nothing about it.
    """
    is_users = False
    for frame, module in _frames(callers):
        if module.startswith(_LOGGING):
            return True
        if module.startswith(cpython.IMPORT_SYSTEM) and (access == "read" or not is_users):
            return True
        if is_users or _is_wrapper(module):
            continue
        if module.startswith(("harness.", _INSIDE, *_DEVELOPER_TOOLS)):
            return True
        if not _is_installed(frame.f_code.co_filename):
            is_users = True
        elif _is_housekeeping(frame, module) or (
            access != "write" and module.startswith(_READERS_OF_SETTINGS)
        ):
            return True
    return False


def is_own_code(callers: Collection[FrameType], *, for_clock_or_random: bool = False) -> bool:
    """Return whether the tool's own code is acting, directly or through the standard library.

    A tool's own code is the user's, and for an installed tool also that of its package.
    """
    nearest = outermost = None
    for frame, module in _frames(callers):
        if nearest is None and for_clock_or_random:
            if module.startswith(_USERS_OF_CLOCK):
                return False
            if module.startswith(_CLOCK_AND_RANDOM_LIBRARIES):
                continue
        if module.startswith(("harness.", _INSIDE)):
            if nearest is None and not _is_wrapper(module):
                return False
            continue
        filename = frame.f_code.co_filename
        if nearest is None and not _is_installed(filename):
            return True
        if not _is_standard(filename):
            outermost = module.partition(".")[0]
            nearest = nearest or outermost
    return nearest is not None and nearest == outermost and nearest != "anyio"


def _frames(callers: Collection[FrameType]) -> Iterator[tuple[FrameType, str]]:
    """Yield the tool's frames, innermost first, each with its module's name and a final dot."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame not in callers:
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith(f"{_INSIDE}harness."):  # A child loads the function tap below this package.
            module = module[len(_INSIDE) :]
        if module.startswith(_CALLERS_OF_AGENT):
            return
        yield frame, module
        frame = frame.f_back


def _is_wrapper(module: str) -> bool:
    """Return whether a module is one of the hooks, which act on behalf of the code that calls them."""
    if module.startswith(f"{_INSIDE}clock."):
        return module.startswith(_CLOCK_WRAPPERS)
    return module.startswith(_INSIDE)


def _is_housekeeping(frame: FrameType, module: str) -> bool:
    """The garbage collector runs finalizers at any time, and `tempfile` tests its folder by writing to it."""
    return module == "weakref." or frame.f_code.co_name in ("__del__", "gettempdir")


def _is_installed(path: str) -> bool:
    return _is_standard(path) or any(folder in path for folder in _PACKAGE_FOLDERS)


def _is_standard(path: str) -> bool:
    if any(folder in path for folder in _PACKAGE_FOLDERS):
        return False
    return path.startswith((_STANDARD_LIBRARY, "<frozen "))
