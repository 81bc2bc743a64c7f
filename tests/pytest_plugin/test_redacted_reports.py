"""No output of pytest holds a secret, in whichever phase its test fails."""

import pytest

from tests.support.cli import PRICED, Project, shout

TESTS = """
import os, pytest
from client import ask

@pytest.fixture
def database():
    print("connecting with", os.environ["BY_PROJECT"])
    raise ConnectionError(f"refused {os.environ['BY_MARKER']} and {os.environ['SHOP_TOKEN']}")

@pytest.fixture
def cleanup():
    yield
    raise ConnectionError(f"refused {os.environ['BY_RUN']}")

@pytest.mark.replay(redact=[os.environ["BY_MARKER"]])
def test_earlier_fixture(database, replay):
    pass

@pytest.mark.replay(redact=[os.environ["BY_MARKER"]], no_such_option=1)
def test_bad_option(replay):
    pass

def test_teardown(cleanup, replay):
    replay.run(lambda: ask("one"), redact=[os.environ["BY_RUN"]])

def test_shortened(replay):
    token = os.environ["SHOP_TOKEN"]
    assert token + "a" * 40 + token == "x"
"""
SECRETS = {
    "BY_PROJECT": "ticket-58203117",
    "BY_MARKER": "plum-orchard-lantern",
    "BY_RUN": "velvet-harbour-compass",
    "SHOP_TOKEN": "Zq81hTy55pLm0aWx9Kd3RbV7",
}


@pytest.mark.slow
def test_neither_the_log_nor_a_report_holds_a_secret(tmp_path, serve):
    project = Project(
        tmp_path, serve(shout), pyproject=f'[tool.harness]\nredact = ["ticket-58203117"]\n{PRICED}'
    )
    project.write("test_leaks.py", TESTS)
    files = ["--junitxml=junit.xml", "--harness-json=results.json", "--harness-report=page.html"]
    done = project.pytest("--harness-record=all", "--tb=short", *files, key=True, env=SECRETS).exits(1)
    assert "1 failed, 1 passed, 3 errors" in done.out and "refused __SECRET_" in done.out
    for text in (done.out, *((project / flag.partition("=")[2]).read_text() for flag in files)):
        for secret in SECRETS.values():
            assert secret[:10] not in text and secret[-10:] not in text
