"""Kills a command and its descendants if the harness is killed before it can do so itself.

A shell waits on a pipe that only the harness holds open. If the pipe closes, the shell runs this file as a
script. A shell is used because it starts in about a millisecond, which Python does not.
"""

import subprocess
import sys
from contextlib import suppress

_SHELL = ("/bin/sh", "-c", 'read -r token; read -r _; echo "$token" | "$@"', "harness-reaper")
_EXIT_TIMEOUT = 2.0


class Reaper:
    """The waiting shell. It kills the processes that have `token` in the environment variable `variable`."""

    def __init__(self, variable: str, token: str) -> None:
        self._shell: subprocess.Popen[bytes] | None = None
        with suppress(OSError):  # A run works without a reaper, for example on a system with no shell.
            self._shell = subprocess.Popen(
                [*_SHELL, sys.executable, "-P", __file__, variable],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # A signal to the harness's process group must not reach it.
            )
            assert self._shell.stdin is not None
            # The token goes through the pipe, because any user can read a process's arguments.
            self._shell.stdin.write(f"{token}\n".encode())

    def cancel(self) -> None:
        """End the shell without killing anything else."""
        if self._shell is not None:
            with self._shell:
                self._shell.kill()


def _kill_processes(variable: str, token: str) -> None:
    import psutil

    for send_signal in (psutil.Process.terminate, psutil.Process.kill):
        signalled = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if token in process.environ().get(variable, ""):
                    send_signal(process)
                    signalled.append(process)
        psutil.wait_procs(signalled, _EXIT_TIMEOUT)


if __name__ == "__main__" and (run_token := sys.stdin.read().strip()):
    _kill_processes(sys.argv[1], run_token)
