"""Runs an agent against an empty cassette, to see which of its calls are captured, and why others are not."""

import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import psutil

from harness.cli.doctor_project import Finding
from harness.core.cassette import Cassette, Header, Outcome
from harness.core.errors import HarnessError, UsageError
from harness.core.journal import Journal
from harness.core.text import clip, listed
from harness.core.version import __version__
from harness.engine.matching.misses import describe_call
from harness.runner.drivers import commands
from harness.runner.frontend import BaseFrontend
from harness.runner.options import import_object
from harness.runner.replay import Runner
from harness.runner.request import Agent
from harness.runner.verdict import RunResult
from harness.store import cassettes
from harness.store.project import find_root
from harness.taps.dummy_keys import dummy_keys
from harness.taps.kernel import why_unavailable

_BASE_URL = "give it the base URL that `harness serve` prints"
_NATIVE = ("pycurl", "curl_cffi", "primp", "rnet")
_PROGRAMS = {
    "docker|podman": (
        "A container gets neither the proxy's variables nor its address. Run the harness inside it."
    ),
    "sudo|ssh": "It drops the variables that lead to the proxy. Run the harness on the other side of it.",
    "java|mvn|gradlew?": f"Java ignores HTTPS_PROXY and has a trust store of its own: {_BASE_URL}.",
    "go": f"Go sends nothing for localhost through a proxy, nor does a Transport with no Proxy: {_BASE_URL}.",
}
_SHOWN = 5


class _DoctorFrontend(BaseFrontend):
    """Keeps the journal of the doctor's run."""

    journal: Journal | None = None

    def run_finished(self, result: RunResult) -> None:
        self.journal = result.journal


def check_function(name: str, task: str | None) -> list[Finding]:
    """Run a "module:function", with `task` as its argument if there is one."""
    with dummy_keys():
        try:
            function = import_object(name)
        except HarnessError:
            raise
        except Exception as error:
            return [
                Finding("problem", f"Importing {clip(name)} raises {type(error).__name__}. Fix that first.")
            ]
    if not callable(function):
        raise UsageError(f"--agent names {clip(name)}, which is not a function.")
    journal = _run(function if task is None else partial(function, task))
    native = [
        f"{module} opens its sockets in C, where no tap sees them. Declare the function that uses it."
        for module in _NATIVE
        if module in sys.modules
    ]
    return _findings(journal, native)


def check_command(command: Sequence[str], timeout: float) -> list[Finding]:
    """Run a command, and end it after `timeout` seconds."""
    with _watching(timeout) as (direct, overran):
        journal = _run(list(command))
    hints = list(_hints(command))
    if overran.is_set():
        hints.insert(
            0, f"It was ended after {timeout:g} s. If it is a server, put it behind `harness serve`."
        )
    findings = _findings(journal, hints)
    for program, address in sorted(direct):
        text = (
            f"{clip(program)} connected to {address} directly, past the proxy, so that traffic is real "
            f"and unseen.\n"
            f"Unless that host is under `live`, make its client honour HTTPS_PROXY, or {_BASE_URL}."
        )
        findings.append(Finding("problem", text))
    return findings


def _run(agent: Agent) -> Journal:
    here = Path.cwd()
    with tempfile.TemporaryDirectory(prefix="harness-") as folder:
        path = Path(folder, "empty.jsonl")
        cassettes.save(
            path, Cassette(Header(datetime.now(UTC), __version__, "doctor"), (), Outcome("completed"))
        )
        frontend = _DoctorFrontend(root=find_root(here), base=here, name="cli")
        try:
            with Runner.open(path, frontend, [({"record": "none"}, "doctor")]) as runner:
                runner.run(agent, {})
        except (Exception, SystemExit) as error:  # Every call is refused, so the journal is all that matters.
            if frontend.journal is None or isinstance(error, HarnessError):
                raise
    assert frontend.journal is not None
    return frontend.journal


def _findings(journal: Journal, hints: list[str]) -> list[Finding]:
    calls = dict.fromkeys(
        (entry.kind, describe_call(entry.kind, entry.request), entry.evidence) for entry in journal.entries
    )
    findings = [
        Finding("note", f"{call} is under `live`, so it really runs in every replay.")
        if evidence == "live"
        else Finding("ok", f"Captured: {call}")
        for _, call, evidence in list(calls)[:_SHOWN]
    ]
    refused = [
        Finding("problem", problem.message)
        for problem in journal.problems
        if problem.kind in ("bypass", "unsupported", "late")
    ]
    if calls and not journal.model_calls:
        text = "None of these calls goes to a known model API. The agent may have stopped at the refusal."
        findings.append(Finding("note", text))
    if refused and hints:
        refused.append(Finding("note", "\n".join(hints)))
    if calls or refused:
        return [*findings, *refused]
    assert journal.ended is not None
    if journal.ended.status == "completed":
        cause = (
            "The agent ended normally, so either it made no call (a cache, a mock transport, a generator "
            "that nobody read, a model in its own process) or its client bypasses the proxy.\n"
            f"If it has a client, make that honour HTTPS_PROXY and no list of exceptions, or {_BASE_URL}."
        )
    else:
        stderr = journal.ended.error.message.split("\n")[1:] if journal.ended.error else []
        cause = "\n".join(
            [f"Before any call, {journal.ended.reason}.", *(clip(line, 200) for line in stderr[-4:])]
        )
        if re.search("certificate|x509|PKIX", "\n".join(stderr), re.IGNORECASE):
            hints = [
                *hints,
                f"Its client does not trust the proxy's CA. Have it read SSL_CERT_FILE, or {_BASE_URL}.",
            ]
    return [Finding("problem", "\n".join(["No call was captured.", cause, *hints]))]


def _hints(command: Sequence[str]) -> Iterator[str]:
    program = PurePath(command[0]).name
    yield from (text for names, text in _PROGRAMS.items() if re.fullmatch(names, program))
    if program == "env" and {"-i", "-", "--ignore-environment"} & set(command[1:2]):
        yield "env -i drops the variables that lead to the proxy. Leave it out."
    flags = []
    for word in command[1:] if program.startswith("python") else ():
        if not re.fullmatch("-[A-Za-z]+", word):
            break
        flags += [f"-{letter}" for letter in word if letter in "IES"]
    if flags:
        yield f"With {listed(flags)}, Python does not load the harness's hooks. Leave that out."


@contextmanager
def _watching(timeout: float) -> Iterator[tuple[set[tuple[str, str]], threading.Event]]:
    """End the command when its time is up. With no kernel guard, also look for its direct connections.

    That is done by polling, so a very short connection may go unnoticed.
    """
    is_unguarded = why_unavailable() is not None
    direct: set[tuple[str, str]] = set()
    over, overran, me = threading.Event(), threading.Event(), psutil.Process()
    before, until = set(me.children(recursive=True)), time.monotonic() + timeout

    def watch() -> None:
        while not over.wait(0.02):
            if time.monotonic() > until:
                overran.set()
                commands.end_all()
            if is_unguarded:
                with suppress(psutil.Error):
                    direct.update(_direct_connections(me, set(me.children(recursive=True)) - before))

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield direct, overran
    finally:
        over.set()
        thread.join()


def _direct_connections(me: psutil.Process, children: set[psutil.Process]) -> Iterator[tuple[str, str]]:
    sockets = [(child.name(), connection) for child in children for connection in _sockets(child)]
    # The proxy's ports and the agent's own, since its processes may talk to each other.
    own = {
        connection.laddr.port
        for connection in (*_sockets(me), *(connection for _, connection in sockets))
        if connection.laddr
    }
    for name, connection in sockets:
        is_open = connection.status in (psutil.CONN_ESTABLISHED, psutil.CONN_SYN_SENT)
        if (
            is_open
            and connection.raddr
            and not (connection.raddr.port in own and connection.raddr.ip == connection.laddr.ip)
        ):
            yield name, f"{connection.raddr.ip}:{connection.raddr.port}"


def _sockets(process: psutil.Process) -> list[Any]:
    """Return the process's TCP sockets. psutil 6 renamed the method."""
    return list((getattr(process, "net_connections", None) or process.connections)("tcp"))
