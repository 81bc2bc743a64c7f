"""Runs an agent as a process, behind the run's proxy."""

import locale
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import PurePath
from shutil import which
from typing import Literal, TypeAlias
from weakref import WeakSet

from harness.core import limits
from harness.core.errors import AgentFailed, HarnessError, UsageError
from harness.core.text import clip
from harness.runner.driving import aftermath
from harness.runner.driving.guardian import Guardian
from harness.runner.driving.mcp import note_abandoned_servers
from harness.runner.driving.result import Result
from harness.runner.driving.watchdog import watched
from harness.runner.session import Session
from harness.taps.inside.processes import RUN_VARIABLE
from harness.taps.inside.scope import OUTSIDE, Scope, entered, start_own_thread

Streams: TypeAlias = Literal["capture", "pass"]
"""`pass` shows the command's output as it comes, and gives it our standard input."""

_LINES_OF_STDERR = 8
_PATIENCE = 2.0
_running: WeakSet[subprocess.Popen[bytes]] = WeakSet()


def checked(command: Sequence[object]) -> list[str]:
    if not command or not all(isinstance(word, str | os.PathLike) for word in command):
        raise UsageError(f"A command is a list of words, such as ['python', 'agent.py'], not {command!r}.")
    words = [os.fspath(word) for word in command]  # type: ignore[call-overload]
    if which(words[0]) is None:
        cause = "it is not executable" if os.path.isfile(words[0]) else "there is no such command"
        raise UsageError(
            f"Cannot start {clip(words[0])}: {cause}. Check its spelling, or give its interpreter."
        )
    return words


def task_name(command: Sequence[str]) -> str:
    """The program and its script. The other arguments may hold secrets, and paths of this machine."""
    script = [word for word in command[1:2] if PurePath(word).suffix and os.path.isfile(word)]
    return " ".join(PurePath(word).name for word in (command[0], *script))


class Launched:
    """A command that has been started."""

    def __init__(self, session: Session, command: Sequence[str], streams: Streams) -> None:
        passing = streams == "pass"
        environment = session.owner.child_environment(os.environ, Scope(session.owner))
        with entered(OUTSIDE):
            self._guardian = Guardian(RUN_VARIABLE, session.owner.token or "")
        try:
            with entered(OUTSIDE):
                self.process = process = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=None if passing else subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=None if passing else subprocess.PIPE,
                )
        except OSError as error:
            self.close()
            raise UsageError(
                f"Cannot start {clip(command[0])}: {error.strerror}. Check the command."
            ) from None
        self.stdout, self._stderr = _Pipe(process.stdout, echo=passing), _Pipe(process.stderr, is_log=True)
        self._session, self._command = session, command
        session.stopper.process = process
        session.owner.children.append(process)
        _running.add(process)

    def close(self) -> None:
        with entered(OUTSIDE):
            self._guardian.dismiss()

    def result(self) -> Result:
        code, output = self.process.wait(), self.stdout.text()
        self.close()
        last_words = self._session.pipeline.parts.scrubber.text(self._stderr.text())
        if self.stdout.is_too_large:
            cause = limits.too_large(f"The output of {task_name(self._command)}")
            self._session.report("unsupported", f"{cause}. Have it write to a file, and print less.")
        if code == 0:
            return Result(output)
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        tail = [f"  {clip(line, 200)}" for line in last_words.splitlines()[-_LINES_OF_STDERR:]]
        message = "\n".join([f"{task_name(self._command)} {how}", *tail])
        return Result(output, AgentFailed(message, code), killed=code < 0)


def start(session: Session, command: Sequence[str], streams: Streams) -> Result:
    try:
        launched = Launched(session, command, streams)
    except HarnessError as error:  # The proxy or the command could not start.
        return Result(error=error)
    try:
        with watched(session, launched.process.kill, at_once=True), _ending(launched.process):
            launched.process.wait()
            session.returned(Result())
    except KeyboardInterrupt as error:
        aftermath.watch_processes(session)
        return Result(launched.stdout.text(), error)
    finally:
        launched.close()
    aftermath.watch_processes(session)
    if launched.process.returncode >= 0 and not session.cut_short:
        note_abandoned_servers(session)
    return launched.result()


def end_all() -> None:
    """Kill the commands that other threads are running, and give those a moment to notice."""
    with suppress(RuntimeError):  # Another thread has just started one. The caller tries again.
        for process in list(_running):
            process.kill()
    time.sleep(0.01)


@contextmanager
def _ending(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """However the wait is left, the process does not outlive it."""
    try:
        yield
    finally:
        # A terminal's Ctrl-C reaches it too, so it first gets a moment to end by itself.
        for patience, sign in (
            (0.25, signal.SIGTERM),
            (_PATIENCE, getattr(signal, "SIGKILL", signal.SIGTERM)),
        ):
            try:
                process.wait(patience)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                process.send_signal(sign)
        process.wait()


class _Pipe:
    def __init__(self, pipe: object, *, echo: bool = False, is_log: bool = False) -> None:
        """Of a log only the end matters. Any other pipe is closed once too much has come."""
        self.is_too_large = False
        self._is_log = is_log
        self._chunks: list[bytes] = []
        self._echo = echo
        self._echoing = False
        self._thread = None
        if isinstance(pipe, BufferedReader):
            self._thread = start_own_thread("pipe", lambda: self._read(pipe))

    def text(self) -> str:
        # A grandchild may hold the pipe open for ever, so wait only as long as more is coming.
        seen = -1
        while self._thread and self._thread.is_alive() and (seen != len(self._chunks) or self._echoing):
            seen = len(self._chunks)
            self._thread.join(1)
        data = b"".join(self._chunks)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return data.decode(locale.getencoding(), "replace")

    def _read(self, pipe: BufferedReader) -> None:
        size = 0
        with pipe:
            while chunk := os.read(pipe.fileno(), 1 << 16):
                if (size := size + len(chunk)) > limits.BODY:
                    self._chunks, size = self._chunks[-1:], 0
                    if not self._is_log:
                        self._chunks, self.is_too_large = [], True
                        return
                self._chunks.append(chunk)
                if self._echo:
                    self._echoing = True
                    with suppress(OSError, ValueError):  # Whoever reads our output may have left.
                        sys.stdout.buffer.write(chunk)
                        sys.stdout.buffer.flush()
                    self._echoing = False
