import json
import shutil
from pathlib import Path

import pytest

from harness import CheckFailed
from harness.core import limits
from tests.support.server import Answer, Server
from tests.taps.proxy.parts import both, curl, python, record, tolerant

CLIENTS = {
    "curl": curl,
    "curl, tunnelling": lambda url: curl("--proxytunnel", url),
    "urllib": lambda url: python("print(urllib.request.urlopen(sys.argv[1]).read().decode())", url),
    "httpx": lambda url: python("import httpx; print(httpx.get(sys.argv[1]).text)", url),
    "requests": lambda url: python("import requests; print(requests.get(sys.argv[1]).text)", url),
}

NODE = """
const proxy = new URL(process.env.https_proxy), [host, port, ca] = process.argv.slice(1);
const headers = {"proxy-authorization": "Basic " + btoa("harness:" + proxy.password)};
require("http")
  .request({host: proxy.hostname, port: proxy.port, method: "CONNECT", path: `${host}:${port}`, headers})
  .on("connect", (_, socket) => {
    const tls = require("tls").connect({socket, host, ca}, () =>
      tls.write("GET / HTTP/1.1\\r\\nHost: x\\r\\nConnection: close\\r\\n\\r\\n"));
    tls.once("data", data => console.log(String(data).split("\\r\\n")[0]));
    tls.on("error", e => console.log(e.code));
  }).end();
"""
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")


def hello(_):
    return "hello"


def node(*arguments):
    return ["env", "-u", "NODE_OPTIONS", "node", "-e", NODE, *map(str, arguments)]


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_is_recorded_and_replayed_under_its_own_url(cassette, certificate, client, scheme):
    server = Server(hello, certificate if scheme == "https" else None)
    run = both(cassette, server, CLIENTS[client](f"{server.url}/a%20b?q=1"))
    assert run.output.strip() == "hello"
    assert [e.request.url for e in run.exchanges] == [f"{server.url}/a%20b?q=1"]
    assert [seen.path for seen in server.seen] == ["/a%20b?q=1"]
    assert not [name for name in server.seen[0].headers if name.startswith("proxy-")]


@pytest.mark.slow
def test_the_openai_sdk_streams_over_tls(cassette, certificate):
    def frame(text):
        return b"data: %s\n\n" % json.dumps({"choices": [{"index": 0, "delta": {"content": text}}]}).encode()

    server = Server(lambda _: Answer(stream=[frame("a"), frame("b"), b"data: [DONE]\n\n"]), certificate)
    agent = """
        import openai
        client = openai.OpenAI(base_url=sys.argv[1], api_key="none")
        messages = [{"role": "user", "content": "hi"}]
        for chunk in client.chat.completions.create(model="scripted", messages=messages, stream=True):
            print(chunk.choices[0].delta.content)
    """
    run = both(cassette, server, python(agent, f"{server.url}/v1"))
    assert run.output.split() == ["a", "b"]
    assert run.exchanges[0].ending == "complete"


@pytest.mark.slow
def test_the_async_anthropic_sdk_works_over_tls(cassette, certificate):
    message = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "hello"}]}
    server = Server(lambda _: message, certificate)
    agent = """
        import anthropic, asyncio
        client = anthropic.AsyncAnthropic(base_url=sys.argv[1], api_key="none")
        messages = [{"role": "user", "content": "hi"}]
        reply = asyncio.run(client.messages.create(model="scripted", max_tokens=9, messages=messages))
        print(reply.content[0].text)
    """
    assert both(cassette, server, python(agent, server.url)).output.strip() == "hello"


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_our_certificates_pass_strict_verification(cassette, certificate, host):
    server = Server(hello, certificate)
    agent = """
        context = ssl.create_default_context()
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        print(urllib.request.urlopen(sys.argv[1], context=context).status)
    """
    assert both(cassette, server, python(agent, f"https://{host}:{server.port}/")).output.strip() == "200"


@needs_node
@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_node_accepts_our_certificates(cassette, certificate, host):
    server = Server(hello, certificate)
    assert "200 OK" in both(cassette, server, node(host, server.port)).output


@pytest.mark.parametrize("form", ["/x", "https://127.0.0.1:{port}/x"])
def test_a_hook_names_the_scheme_and_speaks_plain_http(cassette, certificate, form):
    server = Server(hello, certificate)
    agent = r"""
        sock = tunnel(sys.argv[1], "harness-scheme: https")
        request = f"GET {sys.argv[2]} HTTP/1.1\r\nHost: x\r\nHarness-Note: 1\r\nConnection: close\r\n\r\n"
        sock.sendall(request.encode())
        print(rest(sock)[-5:])
    """
    run = both(cassette, server, python(agent, f"127.0.0.1:{server.port}", form.format(port=server.port)))
    assert run.output.strip() == "hello"
    assert run.exchanges[0].request.url == f"{server.url}/x"
    assert "harness-note" not in server.seen[0].headers


@pytest.mark.parametrize("proxies", ["{}", "None"], ids=["directly", "through the proxy"])
def test_a_base_url_route_means_the_real_url(cassette, certificate, proxies):
    server = Server(hello, certificate)
    agent = f"""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({proxies}))
        base = f"http://127.0.0.1:{{proxy.port}}/{{proxy.password}}/https/127.0.0.1:{server.port}"
        print(opener.open(base + "/v1/x?y=1").read().decode())
    """
    run = both(cassette, server, python(agent))
    assert run.exchanges[0].request.url == f"{server.url}/v1/x?y=1"
    assert server.seen[0].headers["host"] == f"127.0.0.1:{server.port}"


def test_without_the_token_nothing_gets_through(cassette):
    agent = r"""
        address = sys.argv[1]
        wrong = "Proxy-Authorization: Basic " + base64.b64encode(b"harness:wrong").decode()
        for line in [f"GET http://{address}/", f"CONNECT {address}", "CONNECT harness.control:0",
                     f"GET /wrong/http/{address}/"]:
            for header in ["X: 1", wrong, "Proxy-Authorization: Basic \xe9=!"]:
                sock = connect()
                sock.sendall(f"{line} HTTP/1.1\r\nHost: x\r\n{header}\r\n\r\n".encode())
                print(rest(sock).split()[1])
        sock = connect()
        sock.sendall(b"\x00 not HTTP")
        print(rest(sock).split()[1])
        urllib.request.urlopen(f"http://{address}/allowed")
    """
    with Server(hello) as server:
        run = record(cassette, python(agent, f"127.0.0.1:{server.port}"))
    assert run.output.split() == ["407"] * 12 + ["400"]
    assert [seen.path for seen in server.seen] == ["/allowed"]
    assert len(run.exchanges) == 1


@pytest.mark.parametrize("client", ["curl", "urllib", "asyncio", pytest.param("node", marks=needs_node)])
def test_a_client_that_rejects_our_certificate_fails_the_run(cassette, certificate, tmp_path, client):
    roots = tmp_path / "roots.pem"
    context = f"context = ssl.create_default_context(cafile={str(roots)!r})\n"
    with Server(hello, certificate) as server:
        start_tls = f"sock=tunnel('127.0.0.1:{server.port}'), ssl=context, server_hostname='127.0.0.1'"
        command = {
            "curl": curl("--cacert", roots, server.url),
            "urllib": python(context + "urllib.request.urlopen(sys.argv[1], context=context)", server.url),
            "asyncio": python(context + f"import asyncio; asyncio.run(asyncio.open_connection({start_tls}))"),
            "node": node("127.0.0.1", server.port, roots.read_text()),
        }[client]
        with pytest.raises(AssertionError, match=r"rejected the harness's certificate for 127\.0\.0\.1"):
            record(cassette, tolerant(command))
    assert server.seen == []


def test_a_client_that_connects_and_leaves_is_no_failure(cassette):
    agent = """
        import select
        connect().close()
        tunnel(sys.argv[1]).close()
        context = ssl.create_default_context()
        context.wrap_socket(tunnel(sys.argv[1]), server_hostname="127.0.0.1").close()

        outgoing = ssl.MemoryBIO()
        try:
            context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="127.0.0.1").do_handshake()
        except ssl.SSLWantReadError:
            with tunnel(sys.argv[1]) as sock:
                sock.sendall(outgoing.read())
                select.select([sock], [], [])
        print(urllib.request.urlopen("http://" + sys.argv[1]).status)
    """
    server = Server(hello)
    assert both(cassette, server, python(agent, f"127.0.0.1:{server.port}")).output.strip() == "200"


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        ("SSH-2.0-client\r\n", "not HTTP"),
        ("*1\r\n$4\r\nPING\r\n", "not HTTP"),
        ("\x01\x02\x03", "not HTTP"),
        ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "HTTP/2"),
        ("GET / HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: WebSocket\r\n\r\n", "WebSocket"),
        ("POST / HTTP/1.1\r\nHost: x\r\nContent-Type: application/grpc+proto\r\n\r\n", "gRPC"),
        ("GET ftp://127.0.0.1/ HTTP/1.1\r\nHost: x\r\n\r\n", "not http or https"),
    ],
)
def test_other_protocols_are_refused_and_fail_the_run(cassette, tmp_path, sent, words):
    agent = """
        sock = tunnel(sys.argv[1])
        sock.sendall(sys.argv[2].encode())
        open(sys.argv[3], "w").write(rest(sock))
    """
    with Server(hello) as server, pytest.raises(AssertionError, match=words):
        record(cassette, python(agent, f"127.0.0.1:{server.port}", sent, tmp_path / "got"))
    assert server.seen == []
    assert (tmp_path / "got").read_text().startswith("HTTP/1.1 400 ")


def test_a_client_that_offers_only_h2_is_told_so(cassette):
    agent = """
        context = ssl.create_default_context()
        context.set_alpn_protocols(["h2"])
        rest(context.wrap_socket(tunnel(sys.argv[1]), server_hostname="127.0.0.1"))
    """
    with Server(hello) as server, pytest.raises(AssertionError, match="insisted on HTTP/2"):
        record(cassette, python(agent, f"127.0.0.1:{server.port}"))


def test_an_offer_of_h2c_is_dropped(cassette):
    server = Server(hello)
    offer = ["-H", "Connection: Upgrade, HTTP2-Settings", "-H", "Upgrade: h2c", "-H", "HTTP2-Settings: AAMA"]
    assert both(cassette, server, curl(*offer, server.url)).output.strip() == "hello"
    assert not {"upgrade", "http2-settings", "connection"} & set(server.seen[0].headers)


def test_the_bundle_holds_only_certificates_and_goes_with_the_run(cassette, certificate, tmp_path):
    certificate.private_key_pem.write_to_path(tmp_path / "roots.pem", append=True)
    agent = """
        urllib.request.urlopen(sys.argv[1])
        text = open(os.environ["SSL_CERT_FILE"]).read()
        print(text.count("BEGIN CERTIFICATE"), text.count("BEGIN"), os.environ["SSL_CERT_FILE"])
    """
    with Server(hello, certificate) as server:
        certificates, blocks, path = record(cassette, python(agent, server.url)).output.strip().split(" ", 2)
    assert (certificates, blocks) == ("2", "2")
    assert not Path(path).parent.exists()


def test_a_head_past_the_limit_fails_the_run_only_if_it_has_the_token(cassette, monkeypatch):
    agent = r"""
        def send(size, last, url=sys.argv[1]):
            start, end = f"GET {url} HTTP/1.1\r\nHost: x\r\nX: ", f"\r\n{last}\r\n\r\n"
            with connect() as sock:
                sock.sendall((start.ljust(size - len(end), "x") + end).encode())
                print(head(sock).split()[1])
        send(8192, auth)
        send(8193, "Y: 1")
        if sys.argv[2] == "header":
            send(8193, auth)
        if sys.argv[2] == "route":
            send(20_000, "Y: 1", f"/{proxy.password}/http/{sys.argv[1][7:]}/")
    """
    monkeypatch.setattr(limits, "HEAD", 8192)
    with Server(hello) as server:
        assert record(cassette, python(agent, server.url, "")).output.split() == ["200", "431"]
        for token_in in ("header", "route"):
            with pytest.raises(CheckFailed, match="headers are longer than the limit"):
                record(cassette, python(agent, server.url, token_in))
    assert len(server.seen) == 3
