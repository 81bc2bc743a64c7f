"""When a library renames a private name, the taps either keep working or fail the run and say why."""

import concurrent.futures
import functools
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import httpx
import pydantic
import pydantic.v1
import pytest

from harness.taps import compat
from harness.taps.functions import Unstorable, decode, describe, encode

SCRIPT = Path(__file__).with_name("renamed_library.py")


def run_with_renamed(folder, package, private_name, agent):
    command = [sys.executable, SCRIPT, package, private_name, agent]
    environment = {**os.environ, "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    child = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)
    assert child.returncode == 0, child.stderr
    outcome = json.loads(child.stdout)
    assert outcome["changed"], f"{package} no longer has the name {private_name}"
    for path in folder.rglob("*"):
        assert not path.is_file() or b"swordfish" not in path.read_bytes()
    return outcome


@pytest.mark.parametrize(
    ("package", "private_name", "agent", "stage"),
    [
        ("pydantic", "_secret_value", "returns a secret", "replay"),
        ("pydantic", "_url", "returns a URL", "replay"),
        ("pydantic", "__pydantic_generic_metadata__", "returns a model", "record"),
        ("attr", "_attrs_cached_hash", "returns an attrs instance", "record"),
        ("httpx", "_content", "passes an httpx request", "record"),
        ("httpx", "_request", "returns an httpx response", "record"),
        ("httpx", "_encoding", "returns an httpx response", "record"),
        ("requests", "_content", "raises a requests error", "record"),
        ("langchain_core", "_run", "uses a LangChain tool", "record"),
        ("langchain_core", "_arun", "uses a LangChain tool", "record"),
    ],
)
def test_a_renamed_private_name_fails_the_run(tmp_path, package, private_name, agent, stage):
    outcome = run_with_renamed(tmp_path, package, private_name, agent)
    library = "attrs" if package == "attr" else package.replace("_", "-")
    assert outcome.get("failed") == stage, outcome
    assert f"with {library} {version(library)}, because" in outcome["message"]
    assert f"Upgrade replay-harness, or install an earlier version of {library}." in outcome["message"]
    assert (tmp_path / "c.jsonl").exists() == (stage == "replay")


@pytest.mark.parametrize(
    ("private_name", "agent", "output"),
    [
        ("_SecretBase", "returns a secret", "SecretStr('**********')"),
        ("_BaseUrl", "returns a URL", "AnyUrl('https://example.test/a')"),
    ],
)
def test_a_renamed_base_class_changes_nothing(tmp_path, private_name, agent, output):
    outcome = run_with_renamed(tmp_path, "pydantic", private_name, agent)
    assert (outcome.get("record"), outcome.get("replay")) == (output, output), outcome


def test_every_probe_passes_with_the_installed_libraries():
    probes = [value for value in vars(compat).values() if isinstance(value, compat._Probe)]
    for probe in (*probes, *compat._HTTP_CLIENTS.values()):
        probe.require()


def test_a_probe_runs_once_and_its_failure_is_never_swallowed(monkeypatch):
    stored, checked = encode(httpx.Request("GET", "https://example.test/")), []
    assert decode(stored).method == "GET"
    monkeypatch.setitem(compat._HTTP_CLIENTS, "httpx", compat._Probe("httpx", "work", checked.append))
    for convert in (encode, describe):
        with pytest.raises(compat.IncompatibleLibrary, match="cannot work with httpx"):
            convert([httpx.Response(200)])
    assert checked == [httpx]


@pytest.mark.parametrize(
    "cls", [pydantic.SecretStr, pydantic.Secret[str], pydantic.v1.SecretStr], ids=["str", "generic", "v1"]
)
def test_every_kind_of_secret_is_masked(cls):
    assert "swordfish" not in json.dumps([encode(cls("swordfish")), describe(cls("swordfish"))])


def test_the_environment_is_never_stored():
    assert describe(os.environ).keys() == {"$type"}
    with pytest.raises(Unstorable, match="is not data"):
        encode(os.environ)


def test_the_standard_library_still_matches():
    assert concurrent.futures.CancelledError.__module__ == compat.FUTURES_ERRORS_MODULE
    assert compat.is_functools_cache(functools.lru_cache(maxsize=2)(run_with_renamed))
    assert not compat.is_functools_cache(run_with_renamed)
