"""pytest and the command line judge the same sweep in the same way."""

import json
import sys

import pytest

AGENT = """
import os, urllib.error, urllib.request
from client import ask

try:
    print(ask(os.environ.get("WORD", "one")) + os.environ.get("SUFFIX", ""))
except urllib.error.HTTPError as error:
    if error.code == 403:
        raise
    if error.code == 429:
        urllib.request.urlopen(os.environ["MODEL_URL"] + "/never-recorded")
"""
FAULTS = ["status:403@model#1", "status:429@model#1", "status:500@model#1"]
TEST = f"""
import sys, pytest

@pytest.mark.replay("demo")
@pytest.mark.sweep(faults={FAULTS})
def test_sweep(replay):
    replay.run([sys.executable, "agent.py"])
"""
XFAIL_IN_CLEAN = """
    if "clean" in request.node.name:
        pytest.xfail("known")
    assert False
"""
COMMAND = [sys.executable, "agent.py"]
COMPARED = ("id", "verdict", "failed_checks", "status", "recovery", "evidence", "shrinks_to")


@pytest.fixture
def project(project):
    project.write("agent.py", AGENT)
    project.write("test_it.py", TEST)
    project.record("demo", COMMAND).exits(0)
    return project


def comparable(sweep):
    scenarios = [{name: row[name] for name in COMPARED} for row in sweep["scenarios"]]
    findings = [(finding["check"], finding["cause"], finding["scenario"]) for finding in sweep["findings"]]
    return {
        "findings": findings,
        "scenarios": scenarios,
        "totals": sweep["totals"],
        "problems": sweep["problems"],
    }


def sweep_in_pytest(project, *flags, env=None):
    done = project.pytest("--harness-json=results.json", *flags, env=env, plugins=["xdist"])
    [sweep] = json.loads((project / "results.json").read_text())["sweeps"]
    return done, comparable(sweep)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "verdicts", "exit_code"),
    [
        ({}, {"clean": "pass", FAULTS[0]: "pass", FAULTS[1]: "inconclusive", FAULTS[2]: "fail"}, 1),
        ({"WORD": "changed"}, {"clean": "fail"}, 3),
        ({"SUFFIX": "!"}, {"clean": "fail"}, 1),
    ],
    ids=["every verdict", "clean misses", "clean has another output"],
)
def test_both_front_ends_give_the_same_result(project, env, verdicts, exit_code):
    flags = [f"--fault={fault}" for fault in FAULTS]
    done = project.harness("sweep", "demo", "--json", *flags, "--", *COMMAND, env=env).exits(exit_code)
    from_cli = comparable(json.loads(done.out))
    assert {row["id"]: row["verdict"] for row in from_cli["scenarios"]} == verdicts

    done, from_pytest = sweep_in_pytest(project, env=env)
    assert from_pytest == from_cli
    if verdicts["clean"] == "fail":
        assert "1 failed, 3 skipped" in done.exits(1).out
        assert "The clean run fails, so no fault was tried." in done.out


@pytest.mark.slow
@pytest.mark.parametrize("how", ["xdist", "reversed"])
def test_no_fault_is_tried_wherever_a_failing_clean_runs(project, how):
    if how == "reversed":
        project.write("conftest.py", "def pytest_collection_modifyitems(items): items.reverse()")
    done, sweep = sweep_in_pytest(project, *(["-n2"] if how == "xdist" else []), env={"WORD": "changed"})
    assert "1 failed, 3 skipped" in done.exits(1).out
    assert [row["id"] for row in sweep["scenarios"]] == ["clean"]


@pytest.mark.slow
def test_a_scenario_that_is_selected_alone_runs_without_clean(project):
    before = len(project.journals())
    assert "1 passed" in project.pytest(f"test_it.py::test_sweep[{FAULTS[0]}]").exits(0).out
    assert len(project.journals()) == before + 1


@pytest.mark.slow
def test_skipped_scenarios_never_pass_if_clean_fails_only_sometimes(project):
    project.write("conftest.py", "def pytest_collection_modifyitems(items): items.reverse()")
    project.write("test_it.py", "runs = []\n" + TEST + "    runs.append(1)\n    assert len(runs) > 1\n")
    assert "`clean` failed once, although it passed another time" in project.pytest().exits(1).out


@pytest.mark.slow
def test_a_later_run_of_a_scenario_does_not_hide_an_earlier_failure(project):
    project.write(
        "test_it.py",
        f"""
        import sys, harness, pytest

        @pytest.mark.replay("demo")
        @pytest.mark.sweep(faults=["{FAULTS[2]}"])
        def test_sweep(replay):
            try:
                replay.run([sys.executable, "agent.py"])
            except harness.CheckFailed:
                replay.run([sys.executable, "-c", "from client import ask; ask('one')"])
        """,
    )
    assert "The test caught this failure" in project.pytest().exits(1).out


@pytest.mark.slow
def test_an_expected_failure_of_clean_does_not_skip_the_faults(project):
    project.write("test_it.py", TEST.replace("(replay)", "(replay, request)") + XFAIL_IN_CLEAN)
    assert "3 failed, 1 xfailed" in project.pytest().exits(1).out


@pytest.mark.slow
def test_last_failed_runs_the_scenarios_that_a_failing_clean_skipped(project):
    flags = ["-p", "cacheprovider"]
    project.pytest(*flags, env={"WORD": "changed"}).exits(1)
    assert "2 failed, 2 passed" in project.pytest(*flags, "--lf").exits(1).out


@pytest.mark.slow
def test_a_sweep_fails_if_clean_is_inconclusive(project):
    (project / "state").mkdir()
    writer = [sys.executable, "-c", "open('state/note', 'w').write('x'); import agent"]
    done = project.harness("sweep", "demo", "--watch=state", f"--fault={FAULTS[0]}", "--", *writer)
    assert "The clean run is inconclusive" in done.exits(1).out + done.err


@pytest.mark.slow
def test_a_resume_that_planning_missed_fails_clean_even_with_crash_given_to_run(project):
    project.write(
        "test_it.py",
        """
        import pytest
        from client import ask

        @pytest.mark.replay("demo")
        @pytest.mark.sweep
        def test_sweep(replay):
            keywords = {"crash": True}
            keywords["resume"] = lambda: ask("one")
            replay.run(lambda: ask("one"), **keywords)
        """,
    )
    assert "This sweep has no crash scenarios" in project.pytest().exits(1).out
