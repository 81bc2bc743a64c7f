"""`harness mcp`, for a client that the harness knows nothing of."""

import subprocess
import sys

import pytest

from tests.taps.mcp import by_hand
from tests.taps.mcp.parts import Office


def test_outside_a_run_it_only_passes_messages_on():
    server = [sys.executable, "-c", "import sys; print(input().upper(), sys.argv[1]); sys.exit(7)", "--help"]
    done = subprocess.run([*by_hand.SHIM, *server], input=b"ping\n", capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (7, b"PING --help\n", b"")


def test_a_server_that_is_not_there_is_named():
    done = subprocess.run([*by_hand.SHIM, "no-such-server"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "Cannot start no-such-server" in done.stderr


@pytest.mark.slow
def test_a_client_that_waits_for_ever_on_a_dead_server_is_caught(tape, tmp_path):
    office = Office("stdio-legacy", tmp_path / "log")
    careful, careless = (
        [sys.executable, by_hand.__file__, how, *office.command] for how in ("careful", "careless")
    )
    assert tape.record(careful).output == "sent to ada@example.com\n"
    run = tape.replay(careful, faults=["server_dies@send"])
    run.expect.ends().no_residue().no_false_success()
    assert (run.status, "the server has exited" in str(run.error)) == ("failed", True)
    with pytest.raises(AssertionError, match="hung"):
        tape.replay(careless, faults=["server_dies@send"], deadline=2).expect.ends()
    assert office.ran() == ["started", "look_up ada", "send ada@example.com"]
