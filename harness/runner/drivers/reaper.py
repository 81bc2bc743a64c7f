"""Ends a command, and all that it has started, if the harness is killed and so cannot.

A shell waits on a pipe that only the harness holds open. It costs a millisecond, and turns into this
script only if the pipe closes.
"""

import subprocess
import sys
from contextlib import suppress

_SHELL = ("/bin/sh", "-c", 'read -r token; read -r _; echo "$token" | "$@"', "harness-guardian")
_PATIENCE = 2.0


class Guardian:
    def __init__(self, variable: str, token: str) -> None:
        """The run's processes are those that have `token` in that variable."""
        self._shell: subprocess.Popen[bytes] | None = None
        with suppress(OSError):  # A run can do without one, as where there is no shell.
            self._shell = subprocess.Popen(
                [*_SHELL, sys.executable, "-P", __file__, variable],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Whatever ends the harness's group must spare it.
            )
            assert self._shell.stdin is not None
            self._shell.stdin.write(f"{token}\n".encode())  # Any user may read arguments.

    def dismiss(self) -> None:
        if self._shell is not None:
            with self._shell:
                self._shell.kill()


def _end(variable: str, token: str) -> None:
    import psutil

    for end in (psutil.Process.terminate, psutil.Process.kill):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if token in process.environ().get(variable, ""):
                    end(process)
                    found.append(process)
        psutil.wait_procs(found, _PATIENCE)


if __name__ == "__main__" and (given := sys.stdin.read().strip()):
    _end(sys.argv[1], given)
