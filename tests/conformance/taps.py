"""Every tap that the conformance suite runs through.

To add one, subclass `Tap` (`agent.py` says what its agent does with a job, `remote.py` what its server does),
add it to TAPS, and write the table in docs/clients.md again: python -m tests.conformance.table
"""

import json
import os
import shutil
import socket
import ssl
import struct
import sys
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.conformance import agent, mcp_agent
from tests.support.server import Answer, Server
from tests.taps.mcp.parts import Office, office_over_http

HERE = Path(__file__).parent
IN_PROCESS, CHILD = "in process", "child"


@dataclass(frozen=True)
class Tap:
    client: str
    """Its name in the table."""
    where: str
    driver: str
    """Its name for the agent."""
    errors: dict
    """For each fault to inject, the exception's class that the agent gets, or None if its client retries."""
    uploads: bool = False
    starts_slowly: bool = False
    """Then one process does for replay and faults, and the miss is left to the same client in process."""

    @property
    def id(self):
        return f"{self.driver}-{self.where.replace(' ', '-')}"

    def serving(self, remote, folder, monkeypatch):
        """A context manager that starts the real other side, and gives its address. Replay goes without."""
        raise NotImplementedError

    def agent(self, address, job):
        """A callable that returns the job's results, or a command that prints them as JSON."""
        raise NotImplementedError

    def options(self, address):
        """For `Replay`."""
        return {}

    def target(self, address):
        """What a fault calls these calls."""
        return "model"


class Python(Tap):
    @contextmanager
    def serving(self, remote, folder, monkeypatch):
        import trustme

        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(folder / "ca.pem"))
        with Server(remote.respond, authority.issue_cert("127.0.0.1")) as server:
            yield server.url

    def agent(self, address, job):
        if self.where == IN_PROCESS:
            return lambda: agent.work(self.driver, address, job)
        return [sys.executable, "-P", HERE / "agent.py", self.driver, address, json.dumps(job)]


class Node(Python):
    @property
    def id(self):
        return f"node-{self.driver}"

    def agent(self, address, job):
        return [node(packages=True), HERE / "node" / "agent.mjs", self.driver, address, json.dumps(job)]


class Function(Tap):
    """A declared generator function, which yields the answer letter by letter."""

    def serving(self, remote, folder, monkeypatch):
        return nullcontext(remote)

    def agent(self, address, job):
        def ask(text, stream):
            return _spell(address, text)

        return lambda: [agent.perform(step, ask, None, job) for step in job["steps"]]

    def options(self, address):
        from harness import Read

        return {"reads": [Read(_spell, skip=["remote"])]}

    def target(self, address):
        return "_spell"


class Mcp(Tap):
    """The SDK's own server. Its tool asks the remote in turn, which is none of the agent's traffic."""

    @contextmanager
    def serving(self, remote, folder, monkeypatch):
        def respond(seen):
            return Answer(stream=(f"{letter}\n".encode() for letter in _spell(remote, seen.body.decode())))

        is_piped, log = self.driver != "mcp_http", folder / "log"
        office = nullcontext(Office("stdio", log).command) if is_piped else office_over_http(log)
        with Server(respond) as behind, office as server:
            yield server, behind.url

    def agent(self, address, job):
        if self.where == IN_PROCESS:
            return lambda: mcp_agent.work(self.driver, address, job)
        return [sys.executable, "-P", mcp_agent.__file__, self.driver, json.dumps(address), json.dumps(job)]

    def target(self, address):
        return "relay"


def _spell(remote, text):
    first, *rest = remote.answer(text)
    yield first
    if text.startswith("stream"):
        remote.await_first_piece()
    yield from rest


def node(packages=False):
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    if shutil.which("node") is None:
        stop("Node is not installed.")
    if packages and not (HERE / "node" / "node_modules").is_dir():
        stop("The npm packages are missing: npm install --prefix tests/conformance/node --no-package-lock")
    return "node"


def _errors(status, disconnect, timeout):
    return {"status:500": status, "disconnect": disconnect, "timeout": timeout}


def _python(client, driver, *errors, uploads=False, places=(IN_PROCESS, CHILD)):
    is_sdk = driver.partition("_")[0] in ("openai", "boto3", "genai", "litellm")
    return [
        Python(client, place, driver, _errors(*errors), uploads, is_sdk and place == CHILD)
        for place in places
    ]


def _node(client, driver, *errors, uploads=False):
    return Node(client, CHILD, driver, _errors(*errors), uploads)


def _reset_under_tls():
    """What httpx raises, found with no harness about: older `ssl` modules take a reset for an orderly end."""
    import trustme

    authority = trustme.CA()
    client, server = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.configure_trust(client)
    authority.issue_cert("localhost").configure_cert(server)

    def reset():
        with server.wrap_socket(listener.accept()[0], server_side=True) as peer:
            peer.recv(1)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=reset, daemon=True).start()
        plain = socket.create_connection(listener.getsockname())
        with client.wrap_socket(plain, server_hostname="localhost") as sock:
            sock.sendall(b".")
            try:
                sock.recv(1)
            except ConnectionResetError:
                return "ReadError"
    return "RemoteProtocolError"


_SDK = ("InternalServerError", "APIConnectionError", "APITimeoutError")
_NODE_SDK = ("InternalServerError", "APIConnectionError", "APIConnectionTimeoutError")
_HTTPX = ("HTTPStatusError", "RemoteProtocolError", "ReadTimeout")
_LITELLM = ("InternalServerError", "InternalServerError", "Timeout")
_MCP = {"tool_error": "RuntimeError", "timeout": "RequestTimeoutError"}

TAPS = [
    *_python("httpx", "httpx", *_HTTPX, uploads=True, places=[IN_PROCESS]),
    *_python("httpx", "httpx", _HTTPX[0], _reset_under_tls, _HTTPX[2], uploads=True, places=[CHILD]),
    *_python("httpx2, async", "httpx2_async", *_HTTPX, uploads=True, places=[IN_PROCESS]),
    # Over a real socket, anyio reports the reset itself.
    *_python(
        "httpx2, async", "httpx2_async", _HTTPX[0], "ReadError", _HTTPX[2], uploads=True, places=[CHILD]
    ),
    *_python("requests", "requests", "HTTPError", "ConnectionError", "ReadTimeout", uploads=True),
    *_python("urllib3", "urllib3", "ResponseError", "ProtocolError", "ReadTimeoutError", uploads=True),
    *_python("urllib", "urllib", "HTTPError", "ConnectionResetError", "TimeoutError"),
    *_python("aiohttp", "aiohttp", "ClientResponseError", "ClientOSError", "TimeoutError", uploads=True),
    *_python("openai", "openai", *_SDK, uploads=True),
    *_python("anthropic", "anthropic", *_SDK, places=[IN_PROCESS]),
    *_python("boto3", "boto3", "InternalServerException", "ConnectionClosedError", "ReadTimeoutError"),
    *_python("google-genai", "genai", "ServerError", *_HTTPX[1:], places=[IN_PROCESS]),
    *_python("google-genai", "genai", "ServerError", _reset_under_tls, _HTTPX[2], places=[CHILD]),
    *_python(
        "google-genai, async",
        "genai_async",
        "ServerError",
        None,
        "TimeoutError",
        places=[IN_PROCESS],
    ),
    *_python("litellm", "litellm", *_LITELLM, places=[IN_PROCESS]),
    *_python("litellm, async", "litellm_async", *_LITELLM),
    _node("Node `fetch`", "fetch", "RangeError", "TypeError", "TimeoutError", uploads=True),
    _node("Node `https`", "https", "RangeError", "Error", "TimeoutError"),
    _node("Node openai", "openai", *_NODE_SDK, uploads=True),
    _node("Node @anthropic-ai/sdk", "anthropic", *_NODE_SDK),
    *(
        Mcp(f"MCP SDK, {transport}", where, driver, _MCP, starts_slowly=where == CHILD)
        for transport, driver in (("stdio", "mcp_stdio"), ("Streamable HTTP", "mcp_http"))
        for where in (IN_PROCESS, CHILD)
    ),
    Mcp("`harness mcp`", CHILD, "mcp_shim", {"tool_error": "RuntimeError"}, starts_slowly=True),
    Function("A Python function", IN_PROCESS, "function", {"timeout": "TimeoutError"}),
]
