"""The scripted model behind the framework agents, on loopback or in the place of OpenAI's own host."""

import atexit
import functools
import json
import os
import secrets
import socket
import ssl
import tempfile
from contextlib import contextmanager
from unittest import mock

import trustme

from harness.core.exchange import HttpRequest
from harness.core.usage import ToolCall, Usage
from harness.engine.model_calls import dialect_of
from tests.support.provider import say, tool_results
from tests.support.server import Answer, Server, _Handler

OWN_HOST = "api.openai.com"
ANSWER = "Refund is 1250 cents."
TOGETHER = "Refund order A3, and look up A1."
REFUND = ("refund", {"order_id": "A3", "cents": 1250})


def model(seen):
    is_responses = seen.path.endswith("/responses")
    if is_responses:
        results = [item for item in seen.json["input"] if item.get("type") == "function_call_output"]
    else:
        results = tool_results(seen)
    if TOGETHER.encode() in seen.body:
        turns = [] if results else [[("get_order", {"order_id": "A1"}), REFUND]]
    else:
        turns = [[("get_order", {"order_id": "A3"})], [REFUND]][len(results) :]
    answer = (respond if is_responses else say)(seen, *(("", turns[0]) if turns else (ANSWER, ())))
    answer.headers["connection"] = "close"  # Each run has an event loop of its own.
    return answer


def respond(seen, text, calls):
    """In the Responses or Gemini API, as the harness writes it. Its own tests hold that to the SDKs."""
    request = HttpRequest("POST", f"https://{OWN_HOST}{seen.path}", (), "json", seen.json)
    calls = [ToolCall(f"call_{secrets.token_hex(12)}", name, json.dumps(given)) for name, given in calls]
    finish, usage = "tool_calls" if calls else "stop", Usage(input_tokens=100, output_tokens=20)
    reply = dialect_of("model", request).write(
        request, text=text, tool_calls=calls, finish=finish, usage=usage
    )
    return Answer(stream=[reply.body]) if seen.json.get("stream") else Answer(json.loads(reply.body))


class _Tunnel(_Handler):
    """A proxy that forwards nothing: it answers inside the tunnel itself."""

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.request = self.server.context.wrap_socket(self.connection, server_side=True)
        self.setup()
        self.close_connection = False

    def finish(self):
        super().finish()
        self.request.close()


def _only_loopback(host, *args, look_up=socket.getaddrinfo, **kwargs):
    assert host in ("127.0.0.1", b"127.0.0.1"), f"A client went round the loopback proxy, to {host}."
    return look_up(host, *args, **kwargs)


_authority = functools.cache(trustme.CA)


@functools.cache
def roots():
    """A file with the proxy's root alone. Loading the usual ones would be half the time of each run."""
    handle, path = tempfile.mkstemp(".pem")
    os.close(handle)
    atexit.register(os.remove, path)
    _authority().cert_pem.write_to_path(path)
    return path


@functools.cache
def _variables(host):
    """One server for the life of the process, since LangChain keeps its client, proxy and all."""
    server = Server(model)
    if host == "custom":
        return {"OPENAI_BASE_URL": f"{server.url}/v1"}
    server._httpd.RequestHandlerClass = _Tunnel
    server._httpd.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _authority().issue_cert(OWN_HOST).configure_cert(server._httpd.context)
    proxies = {"HTTPS_PROXY": server.url, "NO_PROXY": ""}
    return {**proxies, **{name.lower(): value for name, value in proxies.items()}}


@contextmanager
def scripted(host="own"):
    """Meanwhile, OpenAI clients reach the scripted model: under OpenAI's name, or by a custom base URL."""
    variables = {
        "OPENAI_API_KEY": "the-scripted-model-needs-none",
        "SSL_CERT_FILE": roots(),
        **_variables(host),
    }
    with mock.patch.dict(os.environ, variables), mock.patch("socket.getaddrinfo", _only_loopback):
        if host == "own":
            os.environ.pop("OPENAI_BASE_URL", None)
        yield
