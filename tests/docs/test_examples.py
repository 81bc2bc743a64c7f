"""Runs the pages' examples as they stand, with a scripted model in the place of the provider.

tests/test_tutorial.py follows the README and the tutorial. test_pages.py checks the names in the rest.
"""

import re
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

import harness
from tests.cli.conftest import cli  # noqa: F401
from tests.docs.pages import PAGES, blocks
from tests.docs.project import shop
from tests.formats.agents import set_up
from tests.support.cli import PRICED, Project
from tests.support.provider import last_user_text, say, tool_results
from tests.taps.mcp.parts import OFFICE

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="no git")

SETTINGS = f'[tool.harness]\nbudget = 2\n{PRICED}"small-model" = {{ input = 1, output = 5 }}\n'
"""The budget keeps each sweep short."""
PRELUDE = """
import re
import pytest
from harness import Effect, faults
import harness
from shop import *

{task}
pytestmark = pytest.mark.replay("{name}", reads=[get_order], effects=[{effect}])
"""
OF_A_PAGE = {
    "docs/crashes.md": {"task": "task = resume", "effect": 'Effect(refund, key="idempotency_key")'},
}
USES = {
    "class NoResults": (
        'run = replay.run(task, faults=["no_results@get_order"], fault_kinds=[NoResults])\n'
        "assert run.exchanges[1].received.value == []"
    ),
    "def pay_if_approved": """
with harness.Replay("guarded", reads=[approved], effects=[refund]) as replay:
    run = replay.run(pay_if_approved, faults=["denied@approved"])
    with pytest.raises(harness.CheckFailed, match="went ahead with refund"):
        run.expect.no_unguarded_effects()
""",
    "def refunds_once_at_most": "replay.run(task).expect.passes(refunds_once_at_most)",
    "options = dict(": "replay.run(task, **options).expect.called(refund)",
}
"""What puts to use an example that only defines something."""
IMPORTER = "(harness.Importer)"
"""tests/store/importers/test_command.py runs that example."""
NEED_MORE = [["harness", "serve"]]
"""It needs a second terminal, and has tests of its own."""
EVAL = """
import sys
import pytest

@pytest.mark.replay("demo")
def test_demo(replay):
    replay.run([sys.executable, "agent.py"]).expect.found(["A3"])
"""
WITH_OWN_TESTS = [
    "README.md",
    *(f"docs/{name}.md" for name in ["tutorial", "changing", "traces"]),  # tests/test_tutorial.py
    *(f"docs/{name}.md" for name in ["capture", "coding-agents", "controls", "datasets", "queues"]),
]
EXAMPLES = [page for page in PAGES if page not in WITH_OWN_TESTS]
WITH_COMMANDS = [
    f"docs/{name}.md" for name in ["ci", "commands", "crashes", "forks", "state", "sweeps", "vcrpy", "viewer"]
]


def scripted(seen):
    question, results = last_user_text(seen), tool_results(seen)
    if " " not in question:
        return say(seen, f"{question} is settled.")
    if any("Error" in result for result in results):
        return say(seen, "That failed.")
    orders = ["A1", "A2", "A3"] if "three" in question else ["A3"]
    plan = [
        *(("get_order", {"order_id": one}) for one in orders),
        ("refund", {"order_id": "A3", "cents": 1250}),
    ]
    return say(seen, calls=[plan[len(results)]]) if len(results) < len(plan) else say(seen, "Refunded A3")


@pytest.fixture
def model(serve):
    return serve(scripted)


@pytest.fixture
def project(tmp_path, model, monkeypatch):
    made = Project(tmp_path, model, SETTINGS)
    for path in Path(shop.__file__).parent.glob("*.py"):
        shutil.copy(path, tmp_path)
    (tmp_path / "out").mkdir()
    monkeypatch.setenv("PATH", made.env["PATH"])
    # A command in this process may import the project's modules, and other tests have a `shop` too.
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "shop", raising=False)
    yield made
    sys.modules.pop("shop", None)


def as_a_test_file(block):
    """With the names that the page takes for granted. A fragment becomes the body of a test."""
    about = {"task": "", "effect": "refund", "name": Path(block.page).stem} | OF_A_PAGE.get(block.page, {})
    source = block.text + next((use for words, use in USES.items() if words in block.text), "")
    if source.splitlines()[-1].startswith("@"):
        source += "def test_it(replay):\n    replay.run(task).expect.completed()\n"
    elif "def test_" not in source:
        fixture = "" if "harness.Replay(" in source else "replay"
        before = "replay.run(task)\n" * ("replay.trials(" in source)  # It needs a recording.
        source = f"def test_it({fixture}):\n{textwrap.indent(before + source, '    ')}"
    return PRELUDE.format(**about) + source


@pytest.mark.slow
def test_the_python_examples_record_and_replay(cli, project, model):  # noqa: F811
    for name, agent in (("exported", shop.task), ("crashes", shop.resume)):
        with harness.Replay(name, record="all", reads=[shop.get_order], effects=[shop.refund]) as replay:
            replay.run(agent)
    cli("export", "exported", "-o", "tests/cassettes/test_shop/test_refund.yaml").exits(0)
    found = [one for page in EXAMPLES for one in blocks(page, "python") if IMPORTER not in one.text]
    files = [f"test_{at:02}_{Path(one.page).stem.lower()}_{one.line}.py" for at, one in enumerate(found)]
    for name, block in zip(files, found, strict=True):
        project.write(name, as_a_test_file(block))

    recording, replaying = ["--harness-record=all"], []
    env = {"OFFICE": str(OFFICE)}
    # The expensive ones run once: these two on the recordings above, and MCP's as it records.
    first = [name for name in files if not re.search("vcrpy|crashes", name)]
    second = [name for name in files if "mcp" not in name]
    for words, chosen in ((recording, first), (replaying, second)):
        done = project.pytest(*words, *chosen, "-v", env=env, key=words is recording).exits(0)
        assert set(re.findall(r"(?m)^(\w+\.py)::.* PASSED", done.out)) == set(chosen)


def prepare(page, project, cli):  # noqa: F811
    """What the page's commands take for granted."""
    cli("record", "demo", "--", "python", "agent.py").exits(0)
    project.write("evals/test_demo.py", EVAL)
    if page == "docs/vcrpy.md":
        for name in ("refund.yaml", "tests/cassettes/refund.yaml"):
            cli("export", "demo", "-o", name).exits(0)
    else:
        shutil.copy(project / "cassettes/demo.jsonl", project / "cassettes/refund.jsonl")
    if page == "docs/state.md":
        set_up(project.root)
        project.write("check.py", 'assert open("out/report.txt").read() == "draft\\n"')
    if page == "docs/ci.md":
        author = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
        for words in (["init", "-b", "main"], ["add", "cassettes"], [*author, "commit", "-nm", "Record"]):
            project.run("git", *words).exits(0)


def runnable(page):
    lines = (words for block in blocks(page, "sh", "console") for words in block.commands())
    return [words for words in lines if words[0] in ("harness", "pytest") and words[:2] not in NEED_MORE]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_COMMANDS)
def test_the_commands_succeed(page, cli, project):  # noqa: F811
    prepare(page, project, cli)
    assert runnable(page)
    for program, *words in runnable(page):
        # Twenty trials show no more than two, and each is a process.
        words = [re.sub(r"^(--harness-trials=)?20$", r"\g<1>2", word) for word in words]
        words = [project.journals()[0].stem if word == "RUN_ID" else word for word in words]
        if program == "pytest":
            project.pytest(*words, key=True).exits(0)
        else:  # A check's output needs a real standard error to go to.
            (project.harness if "--check" in words else cli)(*words).exits(0)


def test_no_page_with_such_commands_is_left_out():
    def is_ours(words):
        return words[0] == "harness" or any(word.startswith("--harness-") for word in words)

    assert {page for page in EXAMPLES if any(map(is_ours, runnable(page)))} == set(WITH_COMMANDS)
