"""Recognises what a program reaches merely because it is that program, and not because the tool asked."""

import os
from pathlib import Path

from harness.core.lazy import lazy_regex
from harness.taps.kernel.caller import Caller

_SHARED_LIBRARY = lazy_regex(r"\.so(\.\d+)*$")
_C_LIBRARY = lazy_regex(r"/(libc[.-]|ld-|libnss_|libresolv)[^/]*$")
_OWN_SETTINGS = {
    "bash": (".profile", ".bash_profile", ".bash_login", ".bashrc", ".bash_logout"),
    "dash": (".profile",),
    "zsh": (".zshenv", ".zprofile", ".zshrc"),
    "git": (".gitconfig", ".config/git/"),
    "curl": (".curlrc", ".config/curlrc"),
}
"""By program: its settings in the home folder."""
_GIT_QUERIES = ("status", "diff", "describe")
"""These refresh the file times that git's index caches."""
_MAX_NAME = 1024
_PROJECT_FILES = ("package.json",)


class Programs:
    """Knows what the C library, Python, Node and git read."""

    def __init__(self) -> None:
        folders = filter(os.path.isabs, os.get_exec_path())
        self._command_folders = set(map(os.path.realpath, folders))
        prefixes = [os.path.dirname(folder) for folder in self._command_folders if folder.endswith("/bin")]
        self._helpers = tuple(f"{prefix}/{name}/" for prefix in prefixes for name in ("lib", "libexec"))
        """The folders in which those programs keep the programs that they run in turn."""
        self._home = os.path.realpath(os.path.expanduser("~"))
        self._imported: set[str] = set()
        """The source files whose bytecode has been looked for, as every import does first."""

    def note_open(self, given: str) -> None:
        """Note the path of any `open`, whether or not the file exists."""
        if source := source_of(given):
            self._imported.add(source)

    def is_routine(self, caller: Caller, action: str, given: str, path: str, pointer: int) -> bool:
        """Return whether a read or a start is routine. `pointer` is the address of `given`."""
        program = executable_name(caller)
        if self._is_command(given, path):
            return True
        if action == "run":
            return False
        if given in self._imported and program.startswith("python"):
            return True
        if path.startswith(tuple(os.path.join(self._home, name) for name in _OWN_SETTINGS.get(program, ()))):
            return not path.endswith("credentials")
        if program == "node" and os.path.basename(path) in _PROJECT_FILES:
            return True
        if _SHARED_LIBRARY.search(path) or "/node_modules/" in path:
            return _SHARED_LIBRARY.search(path) is not None or program == "node"
        # `ls -l` and `cat` open the same /etc/passwd, but only one has the name from the C library.
        return given.startswith("/etc/") and _C_LIBRARY.search(_mapped_file(caller, pointer)) is not None

    def _is_command(self, given: str, path: str) -> bool:
        """Return whether this is a program in a folder of PATH, or the one that a link there leads to."""
        if not os.access(path, os.X_OK):
            return False
        folders = {os.path.dirname(path), os.path.realpath(os.path.dirname(given) or "/")}
        return not folders.isdisjoint(self._command_folders) or path.startswith(self._helpers)


def name_of(caller: Caller) -> str:
    """Return the name under which the caller was started."""
    with open(f"{caller.folder}/cmdline", "rb", buffering=0) as words:
        first = os.fsdecode(words.read(_MAX_NAME).partition(b"\0")[0])
    return os.path.basename(first.partition(" -")[0]) or executable_name(caller)


def executable_name(caller: Caller) -> str:
    """Return the name of the file that the caller is running."""
    return os.path.basename(os.readlink(f"{caller.folder}/exe"))


def refreshes_git_index(caller: Caller, path: str) -> bool:
    """Return whether a write only brings git's cache up to date, as `git status` does."""
    if (
        "/.git/" not in path
        or not path.endswith(("/index", "/index.lock"))
        or executable_name(caller) != "git"
    ):
        return False
    words = iter(words_of(caller)[1:])
    for word in words:
        if word in ("-C", "-c", "--git-dir", "--work-tree"):
            next(words, None)
        elif not word.startswith("-"):
            return word in _GIT_QUERIES
    return False


def source_of(given: str) -> str | None:
    """Return the module's source file if a path is that of its cached bytecode."""
    folder, name = os.path.split(given)
    if name.endswith(".pyc") and folder.endswith("__pycache__"):
        return os.path.join(os.path.dirname(folder), name.partition(".")[0] + ".py")
    return None


def words_of(caller: Caller) -> list[str]:
    """Return the caller's command line."""
    return os.fsdecode(Path(caller.folder, "cmdline").read_bytes()).split("\0")


def _mapped_file(caller: Caller, address: int) -> str:
    for line in Path(caller.folder, "maps").read_text("latin-1").splitlines():
        start, _, end = line.partition(" ")[0].partition("-")
        if int(start, 16) <= address < int(end, 16):
            return line
    return ""
