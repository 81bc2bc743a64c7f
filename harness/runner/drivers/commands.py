"""Runs an agent that is a command as a subprocess, behind the run's proxy."""

import locale
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import PurePath
from shutil import which
from typing import Literal, TypeAlias
from weakref import WeakSet

from harness.core import limits
from harness.core.errors import AgentFailed, HarnessError, UsageError
from harness.core.text import clip
from harness.runner.drivers import leak_detection
from harness.runner.drivers.base_session import AgentResult, PipelineSession, watchdog
from harness.runner.drivers.reaper import Reaper
from harness.taps.inside.clock import real
from harness.taps.inside.processes import RUN_VARIABLE, launch
from harness.taps.inside.scope import OUTSIDE, Scope, entered, start_own_thread

Streams: TypeAlias = Literal["capture", "pass"]
"""With `pass`, the command's output is shown as it arrives, and the command reads our standard input."""

_STDERR_LINES_SHOWN = 8
_SECONDS_BEFORE_SIGTERM = 0.25
_SECONDS_BEFORE_SIGKILL = 2.0
_running: WeakSet[subprocess.Popen[bytes]] = WeakSet()


def validate(command: Sequence[object]) -> list[str]:
    """Return the command as a list of strings. Raise `UsageError` if it is malformed or cannot be found."""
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
    """Return the names of the program and its script. Other arguments may hold secrets or local paths."""
    script = [word for word in command[1:2] if PurePath(word).suffix and os.path.isfile(word)]
    return " ".join(PurePath(word).name for word in (command[0], *script))


def describe_exit(code: int | None) -> str:
    """Describe how a process ended, as in "exited with status 1". A negative code stands for a signal."""
    if code is not None and code < 0:
        return f"was killed by signal {-code}"
    return f"exited with status {code}"


def run(session: PipelineSession, command: Sequence[str], streams: Streams) -> AgentResult:
    """Run the command until it exits, and check for leaks."""
    try:
        running = RunningCommand(session, command, streams, os.environ)
    except HarnessError as error:  # The proxy or the command could not start.
        return AgentResult(error=error)
    try:
        with (
            watchdog(session, running.process.kill, immediately=True, after_miss=running.send_ctrl_c),
            _terminated_on_exit(running.process),
        ):
            running.process.wait()
            session.returned(AgentResult())
    except KeyboardInterrupt as error:
        leak_detection.check_processes(session)
        return AgentResult(running.stdout.text(), error)
    finally:
        running.close()
    leak_detection.check_processes(session)
    if running.process.returncode >= 0 and not session.cut_short:
        session.note_abandoned_servers()
    return running.result()


def end_all() -> None:
    """Kill the commands that other threads are running, and give those threads a moment to notice."""
    with suppress(RuntimeError):  # Another thread has just started a command. The caller tries again.
        for process in list(_running):
            process.kill()
    real.sleep(0.01)


class RunningCommand:
    """A command's process and its output. Creating one starts the process."""

    def __init__(
        self, session: PipelineSession, command: Sequence[str], streams: Streams, variables: Mapping[str, str]
    ) -> None:
        passes_through = streams == "pass"
        environment = session.owner.child_environment(variables, Scope(session.owner))
        with entered(OUTSIDE):
            self._reaper = Reaper(RUN_VARIABLE, session.owner.token or "")
        try:
            with _ctrl_c_not_ignored():
                self.process: subprocess.Popen[bytes] = launch(
                    Scope(session.owner),
                    lambda: subprocess.Popen(
                        command,
                        env=environment,
                        stdin=None if passes_through else subprocess.DEVNULL,
                        stdout=subprocess.PIPE,
                        stderr=None if passes_through else subprocess.PIPE,
                    ),
                )
        except OSError as error:
            self.close()
            raise UsageError(
                f"Cannot start {clip(command[0])}: {error.strerror}. Check the command."
            ) from None
        self.stdout = _PipeReader(self.process.stdout, echo=passes_through)
        self._stderr = _PipeReader(self.process.stderr, keep_tail=True)
        self._session = session
        self._command = command
        session.stopper.process = self.process
        session.owner.children.append(self.process)
        _running.add(self.process)

    def close(self) -> None:
        """Cancel the reaper, which is needed only while the command runs."""
        with entered(OUTSIDE):
            self._reaper.cancel()

    def send_ctrl_c(self) -> None:
        """Send SIGINT to every process of the run, as a terminal does, so that their clean-up runs."""
        with entered(OUTSIDE):
            leak_detection.send_to_all(self._session, signal.SIGINT)

    def last_error_lines(self) -> list[str]:
        """Return the end of an exited command's standard error, redacted and indented."""
        stderr = self._session.pipeline.parts.scrubber.text(self._stderr.text())
        return [f"  {clip(line, 200)}" for line in stderr.splitlines()[-_STDERR_LINES_SHOWN:]]

    def result(self) -> AgentResult:
        """Wait for the process to exit, and return its output and any failure."""
        code = self.process.wait()
        output = self.stdout.text()
        self.close()
        tail = self.last_error_lines()
        if self.stdout.is_too_large:
            cause = limits.too_large(f"The output of {task_name(self._command)}")
            self._session.report("unsupported", f"{cause}. Have it write to a file, and print less.")
        if code == 0:
            return AgentResult(output)
        message = "\n".join([f"{task_name(self._command)} {describe_exit(code)}", *tail])
        return AgentResult(output, AgentFailed(message, code), killed=code < 0)


@contextmanager
def _ctrl_c_not_ignored() -> Iterator[None]:
    """Keep a new process from inheriting an ignored SIGINT, as it would in a shell script's background job.

    Such a command would skip its clean-up after a miss. A handler, unlike SIG_IGN, is not inherited.
    """
    is_ignored = signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    if not is_ignored or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def _terminated_on_exit(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Make sure that the process does not outlive the block, however the block exits."""
    try:
        yield
    finally:
        # A terminal's Ctrl-C reaches the process too, so it first gets a moment to exit by itself.
        for timeout, signal_number in (
            (_SECONDS_BEFORE_SIGTERM, signal.SIGTERM),
            (_SECONDS_BEFORE_SIGKILL, getattr(signal, "SIGKILL", signal.SIGTERM)),
        ):
            deadline = real.monotonic() + timeout  # A timeout of `wait` never expires if time is frozen.
            with suppress(KeyboardInterrupt):
                while process.poll() is None and real.monotonic() < deadline:
                    real.sleep(0.005)
            process.send_signal(signal_number)  # This does nothing to a process that has ended.
        process.wait()


class _PipeReader:
    """Collects a pipe's output in a background thread.

    If the output passes the size limit, the reader closes the pipe and sets `is_too_large`. With `keep_tail`
    it drops the older output instead, which suits a log.
    """

    def __init__(self, pipe: object, *, echo: bool = False, keep_tail: bool = False) -> None:
        self.is_too_large = False
        self._keep_tail = keep_tail
        self._chunks: list[bytes] = []
        self._echo = echo
        self._is_echoing = False
        self._thread = None
        if isinstance(pipe, BufferedReader):
            self._thread = start_own_thread("pipe", lambda: self._read(pipe))

    def text(self) -> str:
        """Wait for the rest of the output, and return all of it."""
        # A grandchild may hold the pipe open for ever, so wait only while more output keeps arriving.
        chunks_seen = -1
        while self._thread and self._thread.is_alive():
            if chunks_seen == len(self._chunks) and not self._is_echoing:
                break
            chunks_seen = len(self._chunks)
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
                size += len(chunk)
                if size > limits.BODY:
                    if not self._keep_tail:
                        self._chunks, self.is_too_large = [], True
                        return
                    self._chunks, size = self._chunks[-1:], 0
                self._chunks.append(chunk)
                if self._echo:
                    self._write_to_stdout(chunk)

    def _write_to_stdout(self, chunk: bytes) -> None:
        self._is_echoing = True
        with suppress(OSError, ValueError):  # The reader of our output may have closed it.
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        self._is_echoing = False
