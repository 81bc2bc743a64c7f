"""Notices a run that only calls the user's own web app, whose model calls the harness cannot see.

The app's replies would be recorded like any other HTTP reply. A replay would then never run the agent, and
would pass however broken the agent became.
"""

import ipaddress
import re
from collections.abc import Iterator, Sequence

from harness.core.exchange import HttpReply, HttpRequest, header
from harness.core.journal import Entry, Journal
from harness.core.mcp import McpRequest
from harness.core.text import clip
from harness.dialects.values import mapping
from harness.engine.tool_registry import ToolRegistry, address
from harness.taps.functions.heap import running_frames
from harness.taps.inside.hosts import authority, is_loopback
from harness.taps.listeners import listening_ports

# What servers of web apps call themselves in the `server` or `x-powered-by` header of a reply.
_APP_SERVER_NAMES = re.compile(
    r"uvicorn|hypercorn|daphne|granian|gunicorn|waitress|werkzeug|wsgiserver|cheroot|tornadoserver|aiohttp"
    r"|express|next\.js|hono",
    re.IGNORECASE,
)
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal", ".test")


def explain_unseen_model(journal: Journal, registry: ToolRegistry) -> str | None:
    """Return a failure message if the run called a local web app, and made no model call of its own."""
    calls = [entry for entry in journal.entries if entry.parent is None and _is_local_http(entry)]
    if calls and (tool_servers := _mcp_addresses(journal)):
        calls = [call for call in calls if _address(call) not in tool_servers]
    if not calls:
        return None
    if journal.model_calls:
        app_call = _app_that_made_every_model_call(calls, journal.model_calls, registry)
    else:
        app_call = next(_calls_to_apps(calls, registry), None)
    if app_call is None:
        return None
    return (
        f"The run called a web app ({clip(app_call.target)}), but no model call was seen outside that app. "
        "A replay would not test the agent in it.\n"
        "Call the app with its in-process client, such as Starlette's TestClient or httpx.ASGITransport. Or "
        "let the harness start it, with replay.conversation(server=[...], ready=URL). Or "
        f'start the server inside the run, and list its address ("{authority(*_address(app_call))}") under '
        "`live`. If this run is meant to use no model, set `allow_no_model` (--allow-no-model)."
    )


def _mcp_addresses(journal: Journal) -> set[tuple[str, int]]:
    """Return where the run's MCP servers are. They serve tools, whichever web server they run on."""
    addresses = set()
    for entry in journal.entries:
        request = entry.request
        if isinstance(request, McpRequest) and "://" in request.server:
            addresses.add(_host_and_port(request.server))
        elif isinstance(request, HttpRequest) and mapping(request.body).get("method") == "initialize":
            addresses.add(_host_and_port(request.url))  # The older SSE transport is journalled as HTTP.
    return addresses


def _calls_to_apps(calls: Sequence[Entry], registry: ToolRegistry) -> Iterator[Entry]:
    """Yield the calls that an app server answered, or that went undeclared to a process of the test."""
    yield from (call for call in calls if _APP_SERVER_NAMES.search(_server_name(call)))
    undeclared = [call for call in calls if registry.declared(call.kind, call.request) is None]
    if not undeclared:
        return
    import psutil

    this_process = psutil.Process()
    ports = listening_ports(this_process.children(recursive=True))
    yield from (call for call in undeclared if _loopback_port(call) in ports)
    # uvicorn can be told not to name itself, whereas the standard library's test servers always do.
    unnamed = [call for call in undeclared if call.reply is not None and not _server_name(call)]
    if unnamed and any(frame.f_globals.get("__name__") == "uvicorn.server" for frame in running_frames()):
        ports = listening_ports([this_process])
        yield from (call for call in unnamed if _loopback_port(call) in ports)


def _app_that_made_every_model_call(
    calls: Sequence[Entry], model_calls: Sequence[Entry], registry: ToolRegistry
) -> Entry | None:
    """Return a call to a server in this process, if the model was only ever called during such calls.

    A recording sees the model calls of a server that runs in a thread. A replay would not, because it
    answers the call to the server from the cassette.
    """
    recorded = [
        call for call in calls if call.evidence == "live" and not registry.is_live(call.kind, call.request)
    ]
    # Most runs have a model call outside any other call, and that ends the search.
    if not all(any(_encloses(call, model_call) for call in recorded) for model_call in model_calls):
        return None
    enclosing = [call for call in recorded if _encloses(call, model_calls[0])]
    import psutil

    ports = listening_ports([psutil.Process()])
    return next((call for call in enclosing if _loopback_port(call) in ports), None)


def _encloses(outer: Entry, inner: Entry) -> bool:
    if outer.ended is None or inner.ended is None:
        return False
    return outer.index < inner.index and inner.ended <= outer.ended


def _is_local_http(entry: Entry) -> bool:
    """Return whether this is a plain HTTP call to this machine or to a private network."""
    if entry.kind != "http":
        return False
    host = _address(entry)[0]
    try:
        return ipaddress.ip_address(host).is_private
    except ValueError:
        return "." not in host or host.endswith(_LOCAL_SUFFIXES)


def _address(entry: Entry) -> tuple[str, int]:
    assert isinstance(entry.request, HttpRequest)
    return _host_and_port(entry.request.url)


def _host_and_port(url: str) -> tuple[str, int]:
    try:
        return address(url)
    except ValueError:  # A redacted URL may no longer have a valid host or port.
        return "unknown.invalid", 0


def _loopback_port(entry: Entry) -> int | None:
    host, port = _address(entry)
    return port if is_loopback(host) or host == "0.0.0.0" else None


def _server_name(entry: Entry) -> str:
    if not isinstance(entry.reply, HttpReply):
        return ""
    return " ".join(filter(None, (header(entry.reply.headers, name) for name in ("server", "x-powered-by"))))
