import shutil
import socket
from contextlib import ExitStack

import httpx
import pytest

import harness
from harness.taps.kernel import why_unavailable


@pytest.fixture(autouse=True)
def _needs_the_kernel_guard():
    if reason := why_unavailable():
        pytest.skip(f"There is no kernel guard: {reason}.")


class Target:
    """A socket outside the run. The system queues whatever arrives, so nothing can be missed."""

    def __init__(self, sock):
        self.sock = sock
        self.address = sock.getsockname()
        self.port = self.address[1]
        sock.setblocking(False)
        if sock.type == socket.SOCK_STREAM:
            sock.listen()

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
def target():
    with ExitStack() as stack:

        def make(kind=socket.SOCK_STREAM, address=("127.0.0.1", 0), family=socket.AF_INET):
            sock = stack.enter_context(socket.socket(family, kind))
            sock.bind(address)
            return Target(sock)

        yield make


@pytest.fixture
def tcp(target):
    return target()


@pytest.fixture
def udp(target):
    return target(socket.SOCK_DGRAM)


@pytest.fixture
def tape(tape, serve):
    """Makes every agent start with one recorded call, since a run with no traffic fails."""
    if shutil.which("curl") is None:
        pytest.skip("curl is not installed")
    tape.server = serve(lambda seen: "hello")
    run = tape.replay

    def after_a_call(agent, **options):
        if callable(agent):
            return run(lambda: (httpx.get(tape.server.url), agent())[1], **options)
        return run(["sh", "-c", 'curl -so /dev/null "$0"; exec "$@"', tape.server.url, *agent], **options)

    tape.replay = after_a_call
    return tape


@pytest.fixture
def refusal(tape):
    """Replays an agent against a recording of that one call, and returns the message that it fails with."""

    def replay(agent, **options):
        tape.record((lambda: "") if callable(agent) else ["true"])
        with pytest.raises(harness.CheckFailed) as caught:
            tape.replay(agent, **options)
        return str(caught.value)

    return replay
