"""What the commands and the plugin really print today: JSON fields, JUnit properties and exit codes."""

import json
import shutil
import sys
from xml.etree import ElementTree

from tests.formats import agents
from tests.formats.accounts import FORMAT_1
from tests.support.cli import agent

USERS_OWN = {"output", "request", "settings", "content", "arguments", "value", "body", "items", "pass_hat"}
BY_NAME = {".a.calls", ".b.calls", ".scenarios[].messages", ".sweeps[].scenarios[].messages"}
TYPES = {bool: "boolean", int: "number", float: "number", str: "text", list: "list", dict: "object"}
EVALS = """
import pytest
from client import ask

pytestmark = pytest.mark.replay("demo")

def test_asks(replay):
    replay.run(lambda: ask("one") + "\\n").expect.found(["ONE"])

@pytest.mark.sweep(faults=["status:500"])
def test_sweep(replay):
    replay.run(lambda: ask("one") + "\\n")
"""


def fields(title, *samples):
    """A field that is null in every sample has no type."""
    found = {}

    def walk(value, place):
        types = found.setdefault(place, set())
        if place.rpartition(".")[2] in USERS_OWN:
            return
        types |= set() if value is None else {TYPES[type(value)]}
        if isinstance(value, list):
            for item in value:
                walk(item, f"{place}[]")
        elif isinstance(value, dict) and place not in BY_NAME:
            for name in (name for name in value if not name.startswith("_")):
                walk(value[name], f"{place}.{name}")

    for sample in samples:
        walk(sample, "")
    return [
        f"{title} {place} {' or '.join(sorted(types))}".rstrip() for place, types in found.items() if place
    ]


def of_files(cli, project):
    for kind, folder in (("cassettes", "cassettes"), ("journals", ".harness/runs")):
        shutil.copytree(FORMAT_1 / kind, project / folder)

    def said(*words):
        return json.loads(cli(*words, "--json").exits(0).out)

    journal = ".harness/runs/stand-in.jsonl"
    yield from fields("show CASSETTE", *(said("show", name) for name in ("shop", "fork", "everything")))
    yield from fields("show JOURNAL", said("show", journal), said("show", ".harness/runs/miss.jsonl"))
    steps = [("shop", 5), ("shop", 6), (journal, 3), *(("everything", at) for at in (2, 12, 15))]
    yield from fields("show --at", *(said("show", name, "--at", at) for name, at in steps))
    yield from fields("diff", said("diff", "shop", "fork"), said("diff", journal, "everything"))
    yield from fields("forks", said("forks", "shop"))
    yield from fields("runs", said("runs"))
    agents.set_up(project.root)
    cli("state", "snapshot", "--watch", "out").exits(0)
    agents.file_report(project.root)
    yield from fields("state changes", said("state", "changes"))


def of_runs(cli, project):
    command = ("--", sys.executable, "-c", "from client import ask; print(ask('one'))")
    yield f"exit {cli('record', 'demo', *command).code}: all is well"
    yield f"exit {cli('replay', 'demo', '--', *agent('one', 'fail')).code}: the agent failed"
    yield f"exit {cli('replay', 'absent', *command).code}: a bad file"
    yield f"exit {cli('replay', 'demo', '--absent', *command).code}: bad usage"
    yield f"exit {cli('replay', 'demo', '--', *agent('two')).code}: the run does not match the cassette"
    swept = cli("sweep", "demo", "--fault", "status:500@model#1", "-j", 1, "--json", *command).exits(0)
    yield from fields("sweep", json.loads(swept.out))
    tried = cli("trials", "demo", "-n", 1, "--max-spend", 1, "--json", *command).exits(0)
    yield from fields("trials", json.loads(tried.out))

    project.write("test_it.py", EVALS)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for words in (["init"], ["add", "cassettes"], [*author, "commit", "--no-verify", "-m", "Record"]):
        project.run("git", *words).exits(0)
    results, properties = [], {}
    for flags in (["--harness-baseline=HEAD"], ["--harness-trials=1", "--harness-max-spend=1", "-k", "asks"]):
        junit = ("--junitxml=r.xml", "-o", "junit_family=xunit1")
        project.pytest(*flags, "--harness-json=r.json", *junit, key=True).exits(0)
        results.append(json.loads((project / "r.json").read_bytes()))
        properties |= {one.get("name"): 0 for one in ElementTree.parse(project / "r.xml").iter("property")}
    yield from fields("--harness-json", *results)
    yield from (f"--junitxml {name}" for name in properties)
