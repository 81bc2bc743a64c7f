import base64
import socket

import pytest
import trustme

from tests.support.server import Server
from tests.taps.proxy.parts import (
    RawServer,
    UserProxy,
    both,
    curl,
    endings,
    python,
    read_head,
    record,
    tolerant,
)

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


def hello(_):
    return "hello"


def test_a_refused_connection_is_unreachable_in_both_modes(cassette):
    deaf = socket.socket()
    deaf.bind(("127.0.0.1", 0))
    run = both(cassette, deaf, tolerant(curl(f"http://127.0.0.1:{deaf.getsockname()[1]}/")))
    assert run.output.strip() == "exit 56"
    assert endings(run) == ["unreachable"]


@pytest.mark.parametrize("flaw", ["unknown CA", "wrong name"])
def test_a_bad_certificate_is_never_accepted(cassette, tmp_path, monkeypatch, flaw):
    ca = trustme.CA()
    if flaw == "wrong name":
        ca.cert_pem.write_to_path(tmp_path / "roots.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    server = Server(hello, ca.issue_cert("other.test" if flaw == "wrong name" else "127.0.0.1"))
    with server, pytest.raises(AssertionError, match=r"(?s)127\.0\.0\.1.*failed verification.*SSL_CERT_FILE"):
        record(cassette, tolerant(curl("--insecure", server.url)))
    assert server.seen == []


@pytest.mark.parametrize(
    "variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"]
)
def test_any_of_the_users_ca_variables_is_trusted(cassette, certificate, tmp_path, monkeypatch, variable):
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.setenv(variable, str(tmp_path / "roots.pem"))
    with Server(hello, certificate) as server:
        assert record(cassette, curl(server.url)).output.strip() == "hello"


def test_roots_that_cannot_be_loaded_are_named(cassette, certificate, tmp_path):
    (tmp_path / "roots.pem").write_text("not a certificate")
    with Server(hello, certificate) as server, pytest.raises(AssertionError, match="pem could not be loaded"):
        record(cassette, tolerant(curl(server.url)))


@pytest.mark.parametrize("proxy_scheme", ["http", "https"])
@pytest.mark.parametrize(
    ("url", "variable", "line"),
    [
        ("http://site.invalid:80/x", "http_proxy", "GET http://site.invalid/x "),
        ("https://site.invalid:443/x", "HTTPS_PROXY", "CONNECT site.invalid:443 "),
        ("https://site.invalid/x", "ALL_PROXY", "CONNECT site.invalid:443 "),
    ],
)
def test_the_users_proxy_is_used(cassette, certificate, monkeypatch, url, variable, line, proxy_scheme):
    server = Server(hello, certificate if url.startswith("https") else None)
    with server, UserProxy(server, certificate if proxy_scheme == "https" else None) as theirs:
        monkeypatch.setenv(variable, f"{proxy_scheme}://me:p%40ss@127.0.0.1:{theirs.port}")
        run = record(cassette, curl(url))
    assert run.output.strip() == "hello"
    assert run.exchanges[0].request.url == url.replace(":80", "").replace(":443", "")
    assert theirs.heads[0].startswith(line)
    assert f"Proxy-Authorization: Basic {base64.b64encode(b'me:p@ss').decode()}\r\n" in theirs.heads[0]


@pytest.mark.parametrize(
    ("no_proxy", "proxied"),
    [
        ("*", 0),
        ("a.test, 127.0.0.1", 0),
        ("127.0.0.0/8", 0),
        ("127.0.0.1:{port}", 0),
        ("127.0.0.1:1,27.0.0.1", 1),
    ],
)
def test_no_proxy_is_honoured_and_lower_case_comes_first(cassette, monkeypatch, no_proxy, proxied):
    with Server(hello) as server, UserProxy(server) as theirs:
        monkeypatch.setenv("http_proxy", theirs.url)
        monkeypatch.setenv("HTTP_PROXY", f"socks5://127.0.0.1:{theirs.port}")
        monkeypatch.setenv("NO_PROXY", no_proxy.format(port=server.port))
        assert record(cassette, curl(server.url)).output.strip() == "hello"
    assert len(theirs.heads) == proxied


@pytest.mark.parametrize(
    ("proxy_scheme", "scheme", "words"),
    [
        ("socks5h", "https", "ALL_PROXY names a SOCKS proxy"),
        ("ftp", "https", "ALL_PROXY is not the URL of an HTTP proxy"),
        ("http", "https", "asks for credentials"),
        ("http", "http", "asks for credentials"),
    ],
)
def test_a_proxy_that_cannot_be_used_fails_the_run(cassette, monkeypatch, proxy_scheme, scheme, words):
    with Server(hello) as server, UserProxy() as theirs:
        monkeypatch.setenv("ALL_PROXY", f"{proxy_scheme}://127.0.0.1:{theirs.port}")
        with pytest.raises(AssertionError, match=words):
            record(cassette, tolerant(curl(f"{scheme}://127.0.0.1:{server.port}/")))
    assert server.seen == []


def test_a_connection_is_reused_and_a_request_is_never_sent_twice(cassette, monkeypatch):
    monkeypatch.setattr("harness.taps.proxy.upstream.REUSE_WITHIN", 60)
    arrivals = []

    def talk(sock):
        arrivals.append(read_head(sock).split()[1])
        sock.sendall(OK)
        arrivals.append(read_head(sock).split()[1])

    agent = r"""
        sock = tunnel(sys.argv[1])
        sock.sendall(b"POST /a HTTP/1.1\r\nHost: x\r\n\r\nPOST /b HTTP/1.1\r\nHost: x\r\n\r\n")
        rest(sock)
    """
    with RawServer(talk) as server:
        run = record(cassette, tolerant(python(agent, f"127.0.0.1:{server.port}")))
    assert arrivals == [b"/a", b"/b"]
    assert [exchange.ending for exchange in run.exchanges] == ["complete", "dropped"]


def test_one_client_connection_reaches_each_of_its_servers(cassette):
    with Server(lambda _: "a") as first, Server(lambda _: "b") as second:
        assert record(cassette, curl(first.url, second.url, first.url)).output.strip() == "aba"
