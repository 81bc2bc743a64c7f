"""A user's own check, in Python, pytest and the command line. The check is the example from the docs."""

import json

import pytest

import harness
from tests.docs.pages import blocks
from tests.sweeps.clerk import Clerk

NAME = "refunds_once_at_most"
[SOURCE] = [block.text for block in blocks("docs/extending.md", "python") if f"def {NAME}" in block.text]
FAULT = "lost_reply@POST */refunds#1"


@pytest.fixture
def check():
    exec(SOURCE, namespace := {})
    return namespace[NAME]


@pytest.fixture
def run(counter):
    cassette = counter.tape("refund")

    def run(**options):
        with harness.Replay(cassette) as replay:
            return replay.run(lambda: Clerk(url=counter.server.url).run("refund"), **options)

    return run


def test_it_works_with_checks_waive_and_expect(run, check):
    run(checks=[check]).expect.passes(check)
    with pytest.raises(harness.CheckFailed, match=f"{NAME}: A refund was sent again"):
        run(checks=[check], faults=FAULT)
    waived = run(checks=[check], faults=FAULT, waive={NAME: "The shop ignores repeats."})
    with pytest.raises(harness.CheckFailed, match=f"{NAME}: A refund was sent again"):
        waived.expect.passes(check)


def says_no(run):
    return False


def returns_text(run):
    return "too much"


def crashes(run):
    return run.output["missing"]


def cannot_tell(run):
    raise harness.Inconclusive("There is no receipt.")


async def never_runs(run):
    pass


def ends(run):
    pass


@pytest.mark.parametrize(
    ("check", "error", "words"),
    [
        (says_no, harness.CheckFailed, "returned False"),
        (returns_text, harness.CheckFailed, "no verdict"),
        (crashes, harness.CheckFailed, "The check itself raised TypeError"),
        (cannot_tell, harness.Inconclusive, "There is no receipt"),
        (never_runs, harness.UsageError, "would never run"),
        (ends, harness.UsageError, "Rename your function"),
        (lambda run: True, harness.UsageError, "a function with a name"),
        ("says_no", harness.UsageError, "no check called 'says_no'"),
    ],
)
def test_nothing_but_a_pass_passes(run, check, error, words):
    with pytest.raises(error, match=words):
        run(checks=[check])


@pytest.mark.slow
def test_both_front_ends_sweep_with_the_projects_check(counter):
    counter.tape("refund", as_a_child=True)
    counter.write("my_checks.py", SOURCE)
    counter.write("pyproject.toml", f'[tool.harness]\nchecks = ["my_checks:{NAME}"]\n')
    command = counter.clerk("refund")
    test = f"@pytest.mark.sweep('refund', faults={FAULT!r})\ndef test_it(replay):\n    replay.run({command})"
    counter.write("test_it.py", f"import pytest\n{test}")
    counter.pytest("--harness-json=r.json").exits(1)
    from_pytest = json.loads((counter / "r.json").read_text())["sweeps"][0]["findings"]
    from_cli = json.loads(counter.sweep("refund", command, f"--fault={FAULT}")[0].exits(1).out)["findings"]
    for [finding] in (from_pytest, from_cli):
        assert (finding["check"], finding["cause"]) == (NAME, "A refund was sent again")
    counter.sweep("refund", command, f"--fault={FAULT}", f"--waive={NAME}=It has a key.")[0].exits(0)
    counter.harness("show", "refund").exits(0)
