"""Commands start quickly, because they import only what they need."""

import json
import subprocess
import sys

import httpx
import pytest

from harness import Replay

HEAVY = {
    *("brotli", "cloudpickle", "deepdiff", "filelock", "genai_prices", "jsonschema", "multiprocessing"),
    *("pydantic", "sqlite3", "tabulate", "vcr", "yaml", "zstandard", "importlib.metadata"),
    *("harness.report.viewer", "harness.state", "harness.runner.crash.launcher"),
}
FOR_CALLABLES = {"harness.runner.drivers.callables", "harness.taps.inside.reroute"}
FOR_OTHER_RUNS = {
    *("harness.faults.kinds", "harness.engine.recovery.source", "harness.engine.recovery.stand_ins"),
    *("harness.taps.functions.tool", "harness.taps.renames", "tomllib"),
}
NEEDED_IN_A_CHILD = {
    *("__future__", "atexit", "contextvars", "copyreg", "dis", "gc", "heapq", "importlib", "json"),
    *("opcode", "select", "signal", "sitecustomize", "threading", "typing"),
    *(("annotationlib", "ast") if sys.version_info >= (3, 14) else ()),
}
"""The standard modules that the hooks and a search may add to those of an agent on urllib."""
MOST_OWN_MODULES_IN_A_CHILD = 80
PROXY = {"asyncio", "cryptography", "h11", "psutil", "ssl", "trustme"}
LIST_MODULES = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=open({path!r}, 'w')))\n"
AGENT = """
import urllib.request
headers = {{"content-type": "application/json"}}
urllib.request.urlopen(urllib.request.Request({url!r}, {body!r}, headers)).read()
"""
TOOLS = [{"type": "function", "function": {"name": "get_order", "parameters": {"type": "object"}}}]
BODY = json.dumps({"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS})
REPLY = {"model": "gpt-4o-mini", "choices": [{"message": {"role": "assistant", "content": "Hello"}}]}


@pytest.fixture
def modules_of(tmp_path, serve):
    """Record a cassette, and return a function that gives the modules that a command has imported."""
    url = f"{serve(lambda seen: REPLY).url}/v1/chat/completions"
    (tmp_path / "agent.py").write_text(
        LIST_MODULES.format(path="agent.txt") + AGENT.format(url=url, body=BODY.encode())
    )

    def agent():
        httpx.post(url, content=BODY, headers={"content-type": "application/json"}, verify=False)
        return ""

    with Replay(tmp_path / "c.jsonl", record="all") as replay:
        replay.run(agent)

    def run(*arguments):
        code = LIST_MODULES.format(path="harness.txt") + "from harness.cli import main; main()"
        subprocess.run([sys.executable, "-c", code, *arguments], cwd=tmp_path, check=True)
        return set((tmp_path / "harness.txt").read_text().split())

    return run


@pytest.mark.slow
def test_a_plain_replay_imports_no_heavy_package(modules_of):
    modules = modules_of("replay", "c.jsonl", "--", sys.executable, "agent.py")
    assert modules & (HEAVY | FOR_CALLABLES | FOR_OTHER_RUNS) == set()


@pytest.mark.slow
def test_a_child_without_tools_imports_only_the_hooks_and_the_search(modules_of, tmp_path):
    subprocess.run([sys.executable, "agent.py"], cwd=tmp_path, check=True)
    alone = set((tmp_path / "agent.txt").read_text().split())
    modules_of("replay", "c.jsonl", "--", sys.executable, "agent.py")
    added = set((tmp_path / "agent.txt").read_text().split()) - alone
    ours = {name for name in added if name.startswith("_harness_inside")}
    assert any(name.endswith("functions.search") for name in ours)
    assert [name for name in ours if name.endswith((".interception", ".exchange", ".write_hooks"))] == []
    assert len(ours) <= MOST_OWN_MODULES_IN_A_CHILD
    assert {name.partition(".")[0] for name in added if not name.startswith("_")} <= NEEDED_IN_A_CHILD


@pytest.mark.slow
def test_the_commands_that_run_no_agent_import_no_proxy(modules_of):
    assert modules_of("--help") & (HEAVY | PROXY) == set()
    assert modules_of("verify", "c.jsonl") & (HEAVY | PROXY) == set()
    assert modules_of("show", "c.jsonl") & (HEAVY | PROXY) <= {"tabulate", "importlib.metadata"}
