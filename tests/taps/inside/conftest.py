import socket

import pytest
import trustme

from tests.support.inspected import inspected
from tests.support.server import Server


def echo_path(seen):
    return f"saw {seen.path}"


@pytest.fixture
def site():
    with Server(echo_path) as server:
        yield server


@pytest.fixture
def secure_site(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "site-ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "site-ca.pem"))
    with Server(echo_path, authority.issue_cert("127.0.0.1")) as server:
        server.ca_file = str(tmp_path / "site-ca.pem")
        yield server


@pytest.fixture(params=["site", "secure_site"])
def any_site(request):
    return request.getfixturevalue(request.param)


class Listener:
    """A port that speaks no HTTP. The system queues whatever arrives, so nothing can be missed."""

    def __init__(self, kind):
        self.sock = socket.socket(socket.AF_INET, kind)
        self.sock.bind(("127.0.0.1", 0))
        self.sock.setblocking(False)
        if kind == socket.SOCK_STREAM:
            self.sock.listen()
        self.address = self.sock.getsockname()
        self.port = self.address[1]

    def was_reached(self):
        try:
            if self.sock.type == socket.SOCK_STREAM:
                self.sock.accept()[0].close()
            else:
                self.sock.recv(100)
        except BlockingIOError:
            return False
        return True


@pytest.fixture
def database():
    listener = Listener(socket.SOCK_STREAM)
    with listener.sock:
        yield listener


@pytest.fixture
def collector():
    listener = Listener(socket.SOCK_DGRAM)
    with listener.sock:
        yield listener


@pytest.fixture
def run_once(tmp_path):
    def run(agent, **options):

        with inspected(tmp_path / "c.jsonl", **options) as replay:
            return replay.run(agent)

    return run


@pytest.fixture
def round_trip(run_once):
    """Record, then replay and check that no server got a request. Returns the replayed run."""

    def run(agent, *servers, **options):
        recorded = run_once(agent, record="all", **options)
        counts = [len(server.seen) for server in servers]
        replayed = run_once(agent, **options)
        assert [len(server.seen) for server in servers] == counts
        assert replayed.output == recorded.output
        return replayed

    return run
