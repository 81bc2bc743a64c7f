"""An MCP call is matched on how its server was set up."""

import sys
import tempfile
from dataclasses import replace

import pytest

from harness.taps.mcp.server_setup import of_command, of_headers
from tests.taps.mcp.parts import mail, only

RANDOM = "9f86d081884c7d659a2feaa0c55ad015"


@pytest.mark.slow
@only("stdio-legacy")
def test_a_call_to_a_server_with_other_arguments_misses(office, mailed):
    other = replace(office, log=office.log.with_name("other"))
    assert "at the server's arguments: <folder>/[-log-]{+other+}" in mailed.miss(other.agent(mail))
    assert other.ran() == []


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("python db.py --db prod", "python db.py --db test"),
        ("python db.py --read-only", "python db.py"),
        ("docker run -v /a:/data db", "docker run -v /b:/data db"),
        ("env DB=prod db", "env DB=test db"),
        (f"db {RANDOM}", f"db {RANDOM[::-1]}"),
    ],
)
def test_arguments_that_choose_the_data_differ(first, second):
    assert of_command(first.split()) != of_command(second.split())
    assert RANDOM not in repr(of_command(first.split()))


def test_the_launcher_credentials_and_new_folders_do_not_count():
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        recorded = of_command([sys.executable, "/srv/db.py", "--password", "hunter2", f"--file={first}/db"])
        assert of_command(["uv", "run", "db.py", "--password", "x", f"--file={second}/db"]) == recorded
    assert recorded == {"arguments": ["--password", "<present>", "--file=<folder>/db"]}


def test_the_headers_of_an_http_server_count_apart_from_the_protocols_own():
    headers = {"mcp-session-id": "1", "user-agent": "a", "authorization": "Bearer abc", "x-tenant": "acme"}
    assert of_headers(tuple(headers.items())) == {"headers": ["authorization: <present>", "x-tenant: acme"]}
