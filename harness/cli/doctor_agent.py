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
from harness.runner.driving import commands
from harness.runner.experiments.methods import Agent
from harness.runner.host import Host
from harness.runner.options import imported
from harness.runner.replay import Replay
from harness.store import cassettes
from harness.store.project import find_root
from harness.taps.dummy_keys import dummy_keys

_BASE_URL = "give it the base URL that `harness serve` prints"
_NATIVE = ("pycurl", "curl_cffi", "primp", "rnet")
_PROGRAMS = {
    "docker|podman": (
        "A container gets neither the proxy's variables nor its address. Run the harness inside it."
    ),
    "sudo|ssh": "It drops the variables that lead to the proxy. Run the harness on its far side.",
    "java|mvn|gradlew?": f"Java ignores HTTPS_PROXY and has a trust store of its own: {_BASE_URL}.",
    "go": f"Go sends nothing for localhost through a proxy, nor does a Transport with no Proxy: {_BASE_URL}.",
}
_SHOWN = 5


def of_function(name: str, task: str | None) -> list[Finding]:
    with dummy_keys():
        try:
            function = imported(name)
        except HarnessError:
            raise
        except Exception as error:
            return [
                Finding("problem", f"Importing {clip(name)} raises {type(error).__name__}. Mend that first.")
            ]
    if not callable(function):
        raise UsageError(f"--agent names {clip(name)}, which is not a function.")
    journal = _run(function if task is None else partial(function, task))
    native = [
        f"{module} opens its sockets in C, where no tap sees them. Declare the function that uses it."
        for module in _NATIVE
        if module in sys.modules
    ]
    return _read(journal, native)


def of_command(command: Sequence[str], timeout: float) -> list[Finding]:
    with _watching(timeout) as (direct, overran):
        journal = _run(list(command))
    hints = list(_hints(command))
    if overran.is_set():
        hints.insert(
            0, f"It was ended after {timeout:g} s. If it is a server, put it behind `harness serve`."
        )
    findings = _read(journal, hints)
    for program, address in sorted(direct):
        words = (
            f"{clip(program)} connected to {address} directly, past the proxy, so that traffic is real "
            f"and unseen.\n"
            f"Unless that host is under `live`, make its client honour HTTPS_PROXY, or {_BASE_URL}."
        )
        findings.append(Finding("problem", words))
    return findings


def _run(agent: Agent) -> Journal:
    heard: list[Journal] = []
    here = Path.cwd()
    with tempfile.TemporaryDirectory(prefix="harness-") as folder:
        path = Path(folder, "empty.jsonl")
        cassettes.save(
            path, Cassette(Header(datetime.now(UTC), __version__, "doctor"), (), Outcome("completed"))
        )
        host = Host(find_root(here), here, "cli", on_run=heard.append)
        try:
            with Replay._hosted(path, host, [({"record": "none"}, "doctor")]) as replay:
                replay.run(agent)
        except (Exception, SystemExit) as error:  # Every call is refused, so the journal is all that matters.
            if not heard or isinstance(error, HarnessError):
                raise
    return heard[0]


def _read(journal: Journal, hints: list[str]) -> list[Finding]:
    calls = dict.fromkeys(
        (one.kind, describe_call(one.kind, one.request), one.evidence) for one in journal.entries
    )
    findings = [
        Finding("note", f"{call} is under `live`, so it really runs in every replay.")
        if evidence == "live"
        else Finding("ok", f"Captured: {call}")
        for _, call, evidence in list(calls)[:_SHOWN]
    ]
    refused = [
        Finding("problem", one.message)
        for one in journal.problems
        if one.kind in ("bypass", "unsupported", "late")
    ]
    if calls and not journal.model_calls:
        words = (
            "None is a call to a model API that the harness knows. The agent may have stopped at the refusal."
        )
        findings.append(Finding("note", words))
    if calls or refused:
        return [*findings, *refused]
    assert journal.ended is not None
    if journal.ended.status == "completed":
        cause = (
            "The agent ended well, so either it made no call (a cache, a mock transport, a generator that "
            "nobody read, a model in its own process) or its client goes round the proxy.\n"
            f"If it has a client, make that honour HTTPS_PROXY and no list of exceptions, or {_BASE_URL}."
        )
    else:
        said = journal.ended.error.message.split("\n")[1:] if journal.ended.error else []
        cause = "\n".join(
            [f"Before any call, {journal.ended.reason}.", *(clip(line, 200) for line in said[-4:])]
        )
        if re.search("certificate|x509|PKIX", "\n".join(said), re.IGNORECASE):
            hints = [
                *hints,
                f"Its client does not trust the proxy's CA. Have it read SSL_CERT_FILE, or {_BASE_URL}.",
            ]
    return [Finding("problem", "\n".join(["No call was captured.", cause, *hints]))]


def _hints(command: Sequence[str]) -> Iterator[str]:
    program = PurePath(command[0]).name
    yield from (words for names, words in _PROGRAMS.items() if re.fullmatch(names, program))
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
    """Looks at the command's sockets now and then, so a very short connection may go unnoticed."""
    direct: set[tuple[str, str]] = set()
    over, overran, me = threading.Event(), threading.Event(), psutil.Process()
    before, until = set(me.children(recursive=True)), time.monotonic() + timeout

    def watch() -> None:
        while not over.wait(0.02):
            if time.monotonic() > until:
                overran.set()
                commands.end_all()
            with suppress(psutil.Error):
                direct.update(_direct(me, set(me.children(recursive=True)) - before))

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield direct, overran
    finally:
        over.set()
        thread.join()


def _direct(me: psutil.Process, children: set[psutil.Process]) -> Iterator[tuple[str, str]]:
    sockets = [(child.name(), one) for child in children for one in _sockets(child)]
    # The proxy's, and the agent's own: its processes may talk to each other.
    own = {one.laddr.port for one in (*_sockets(me), *(one for _, one in sockets)) if one.laddr}
    for name, one in sockets:
        is_open = one.status in (psutil.CONN_ESTABLISHED, psutil.CONN_SYN_SENT)
        if is_open and one.raddr and not (one.raddr.port in own and one.raddr.ip == one.laddr.ip):
            yield name, f"{one.raddr.ip}:{one.raddr.port}"


def _sockets(process: psutil.Process) -> list[Any]:
    """psutil 6 renamed the method."""
    return list((getattr(process, "net_connections", None) or process.connections)("tcp"))
