"""The page never looks greener than the test run, whether pytest writes it or `harness view` does later."""

import shutil

import pytest

from harness import Mismatch
from harness.report.viewer.overview import overview
from harness.report.viewer.runs import RunCollection
from harness.store import sessions
from tests.report.agents import look_up, shop
from tests.report.showcase import PASSWORD, data
from tests.support.cli import KEY, Project, agent

BOTH_PAGES = pytest.mark.parametrize("name", ["red.html", "view.html"])


def statuses(page):
    return {name.partition("::")[2] or name: status for name, status, *_ in page["tests"]}


def finding(page, title):
    [found] = [finding for finding in page["findings"] if title in finding["title"]]
    return found


@pytest.mark.slow
@BOTH_PAGES
def test_the_page_has_exactly_the_failures_that_pytest_reported(showcase, name):
    page = data(showcase / name)
    assert "10 failed" in showcase.red.out and "2 errors" in showcase.red.out
    assert page["overall"]["state"] == "failed"
    assert page["overall"]["counts"][:2] == [["failed", 10], ["error", 2]]
    failing = {test for test, status, *_ in page["tests"] if status in sessions.FAILING}
    assert {test for finding in page["findings"] for test, _ in finding["members"]} == failing
    for run in page["runs"]:
        if "test" in run and not run["test"].get("earlier"):
            assert (run["state"] in sessions.FAILING) == (run["test"]["id"] in failing)


@pytest.mark.slow
@BOTH_PAGES
def test_each_failure_says_why(showcase, name):
    page = data(showcase / name)
    for title, words in {
        "test_expect": "called: refund was called 1 time, not 2",
        "test_assert": "Use the key __SECRET_1__ at the till",
        "test_before_its_run": "there is no order to refund",
        "test_setup": "In set-up: AssertionError: the database refused __SECRET_1__",
        "test_teardown": "In teardown: AssertionError: the cleanup failed",
        "test_plain": "It stopped at test_shop.py, line",
        "test_answers": "is under the min_score of 90%",
    }.items():
        assert words in finding(page, title)["message"]
    assert page["findings"][0]["title"].startswith("no_duplicate_effects")
    assert [command for _, command in finding(page, "test_miss")["commands"]] == [
        "pytest test_shop.py::test_miss",
        "pytest test_shop.py::test_miss --harness-record=missing",
    ]


@pytest.mark.slow
@BOTH_PAGES
def test_a_scenario_that_fails_only_through_expect_is_a_failed_cell(showcase, name):
    [sweep] = [sweep for sweep in data(showcase / name)["sweeps"] if sweep["title"].endswith("[online]")]
    assert sweep["failed"]
    assert [cell["state"] for row in sweep["rows"] for cell in row["cells"].values()] == ["failed"]


@pytest.mark.slow
def test_no_page_or_result_holds_a_secret(showcase):
    for secret in (PASSWORD, KEY[:12], KEY[-8:]):
        assert {path.name.partition(".")[0] for path in showcase.holds(secret)} == {"test_shop"}


UNDECIDED = """
import os, pytest
from shop import ask, get_order, refund, settle

pytestmark = pytest.mark.replay("refund", reads=[get_order], effects=[refund])

def improvise():
    try:
        return settle()
    except TimeoutError:
        return get_order("B7")

@pytest.mark.sweep(faults=["timeout@get_order#1", "denied@refund#1"])
def test_leaves(replay):
    replay.run(improvise)

@pytest.mark.sweep(faults=["crash:after@get_order#1", "denied@refund#1"])
def test_cannot_restart(replay):
    replay.run(settle)

@pytest.mark.parametrize("number", [1, 2])
def test_rude(replay, number):
    replay.run(lambda: ask("Refund order A3", "rudely"))
"""


@pytest.mark.slow
def test_undecided_scenarios_fail_the_page_until_they_are_accepted(showcase, project, cli):
    shutil.copytree(showcase / "cassettes", project / "cassettes")
    shutil.copy(showcase / "shop.py", project.root)
    project.env = showcase.env
    project.write("test_more.py", UNDECIDED)

    def findings(code, *flags):
        project.pytest(*flags).exits(code)
        cli("view").exits(0)
        page = data(project / ".harness/view.html")
        assert page["overall"]["state"] == "failed"  # The misses stand, although the second session passes.
        return {finding["title"]: finding["state"] for finding in page["findings"]}

    undecided = ["1 scenario left the recording", "1 scenario did not run"]
    found = findings(1)
    assert [found[title] for title in undecided] == ["inconclusive"] * 2
    assert sum(title.startswith("2 tests failed because") for title in found) == 1
    found = findings(0, "--harness-accept", "-k", "not rude")
    assert [found[title] for title in undecided] == ["accepted"] * 2


SMALL = """
import os, signal, pytest

@pytest.fixture
def nothing():
    pass

def test_a(nothing):
    how = os.environ.get("HOW")
    if how == "interrupt":
        raise KeyboardInterrupt
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    assert how != "fail"

def test_b():
    pass

def test_d():
    pass
"""
FAILS_AT_THE_END = """
import pytest

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_sessionfinish(session):
    yield
    session.exitstatus = 1
"""


@pytest.fixture
def small(project):
    """A project whose latest session passed, and wrote a green page."""
    project.write("test_small.py", SMALL)
    session = sessions.new_session("pytest", [""], "")
    session["tests"] = [
        sessions.new_test(f"test_small.py::test_{name}") | {"status": "passed"} for name in "abd"
    ]
    session["ended"], session["exit_code"] = sessions.now(), 0
    sessions.save(project / ".harness", session)
    project.write("report.html", 'type="application/json">{"overall": {"state": "passed"}}</script>')
    return project


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "flags", "file", "state", "words"),
    [
        ("", [], None, "passed", None),
        ("fail", ["-x"], None, "failed", "2 tests did not run"),
        ("interrupt", [], None, "no result", "pytest was interrupted"),
        ("kill", [], None, "no result", "pytest did not finish"),
        ("kill", ["-n1", "-p", "xdist"], None, "failed", "test_a"),
        ("", ["--harness-shard=1/2"], None, "no result", "Only 1 of 2 shards"),
        ("", ["-k", "nonsense"], None, "no result", "No test ran"),
        ("", [], ("test_broken.py", "import missing"), "failed", "test_broken.py"),
        ("", [], ("conftest.py", "import missing"), "failed", "pytest exited with 4"),
        ("", [], ("conftest.py", FAILS_AT_THE_END), "failed", "pytest exited with 1"),
        ("", ["--harness-baseline=nowhere"], None, "failed", "pytest exited with 4"),
        ("", ["--harness-shard=3/2"], None, "failed", "pytest exited with 4"),
        ("", ["--no-such-flag"], None, "failed", "pytest exited with 4"),
    ],
    ids=[
        *("passes", "-x", "interrupt", "kill", "worker", "shard", "none", "collection", "conftest", "plugin"),
        *("bad ref", "bad shard", "bad flag"),
    ],
)
def test_however_a_session_ends_both_pages_say_so(small, cli, how, flags, file, state, words):
    if file:
        small.write(*file)
    small.pytest("--harness-report=report.html", *flags, env={"HOW": how})
    cli("view", "-o", "view.html").exits(0)
    for page in map(data, (small / "report.html", small / "view.html")):
        assert page["overall"]["state"] == state
        assert finding(page, words) if words else page["findings"] == []


@pytest.mark.slow
def test_pytest_stores_nothing_in_a_project_that_has_no_runs(tmp_path):
    project = Project(tmp_path)
    project.write("test_small.py", SMALL)
    project.pytest().exits(0)
    assert not (project / ".harness").exists()


def session(tests, code=None, *, paths=("",), selection="", shard=(1, 1), tool="pytest"):
    """`tests` is like "a.py::x=passed b.py=error". The exit code follows from them, unless it is given."""
    made = sessions.new_session(tool, list(paths), selection)
    for name, status in (test.split("=") for test in tests.split()):
        test = sessions.new_test(name, is_group="::" not in name)
        made["tests"].append(test | {"status": status.replace("_", " ")})
    made["exit_code"] = int("failed" in tests) if code is None else None if code == "killed" else code
    made["shard"], made["ended"] = list(shard), sessions.now()
    return made


FAILED = session("a.py::x=failed b.py::y=passed")
HISTORIES = {
    "a fix": ([FAILED, session("a.py::x=passed", selection=None)], "passed"),
    "other tests pass": ([FAILED, session("b.py::y=passed", paths=["b.py"])], "failed"),
    "it is deselected": ([FAILED, session("b.py::y=passed", selection="-k")], "failed"),
    "it is deleted": ([FAILED, session("b.py::y=passed")], "passed"),
    "it is not reached": ([FAILED, session("a.py::x=no_result", 2)], "failed"),
    "another tool passes": ([FAILED, session("demo::z=passed", tool="harness sweep")], "failed"),
    "a file imports again": ([session("a.py=error", 2), session("a.py::x=passed", selection=None)], "passed"),
    "a part after a kill": ([session("", "killed"), session("b.py::y=passed", paths=["b.py"])], "no result"),
    "all after a kill": ([session("", "killed"), session("b.py::y=passed")], "passed"),
    "a typo is forgotten": (
        [session("", 4, paths=["c.py"]), session("a.py::x=passed", paths=["a.py"])],
        "passed",
    ),
    "only skips": ([session("a.py::x=skipped")], "no result"),
    **{
        f"a shard {first}": (
            [
                session(tests, selection="1/2", shard=(1, 2)),
                session("b.py::y=passed", selection="2/2", shard=(2, 2)),
            ],
            state,
        )
        for first, tests, state in [
            ("fails", "a.py::x=failed", "failed"),
            ("passes", "a.py::x=passed", "passed"),
            ("is empty", "", "passed"),
        ]
    },
}


@pytest.mark.parametrize("name", HISTORIES)
def test_a_failure_stands_until_a_later_session_has_answered_for_it(name):
    history, state = HISTORIES[name]
    assert overview(RunCollection(), history)["overall"]["state"] == state


def test_an_unreadable_result_is_not_a_pass(small, cli):
    small.write(".harness/results/29990101T000000000000-1.json", '{"version": 99}')
    cli("view").exits(0)
    page = data(small / ".harness/view.html")
    assert page["overall"]["state"] == "no result" and "cannot be read" in page["findings"][0]["message"]


def test_without_a_test_no_run_is_green_and_a_failed_check_is_red(small, cli, record, model):
    run = record("a", shop(model))
    cli("view").exits(0)
    page = data(small / ".harness/view.html")
    assert (page["overall"]["state"], page["runs"][0]["state"]) == ("no result", "no result")
    with pytest.raises(AssertionError):
        run.expect.never_called(look_up)
    cli("view").exits(0)
    page = data(small / ".harness/view.html")
    assert page["overall"]["state"] == "failed"
    assert page["findings"][0]["message"].startswith("never_called: look_up was called")


def test_a_failed_run_from_before_the_tests_is_only_a_warning(cli, record, model, project):
    with pytest.raises(AssertionError):
        record("a", shop(model)).expect.never_called(look_up)
    sessions.save(project / ".harness", session("a.py::x=passed"))
    cli("view").exits(0)
    page = data(project / ".harness/view.html")
    assert page["overall"]["state"] == "passed" and "1 older run did not pass" in page["warnings"][0]


def test_a_miss_under_a_fault_is_told_once(cli, record, model, project):
    record("a", shop(model))
    with pytest.raises(Mismatch):
        record("a", shop(model, system="Be rude."), record="none", faults=["timeout@order"])
    cli("view").exits(0)
    newest = data(project / ".harness/view.html")["runs"][0]
    assert sum("[-brief-]{+rude+}" in finding["message"] for finding in newest["findings"]) == 1


@pytest.mark.slow
def test_a_commands_miss_has_both_commands(cli, project):
    cli("record", "demo", "--", *agent("one")).exits(0)
    cli("replay", "demo", "--", *agent("two")).exits(3)
    cli("view").exits(0)
    [found] = data(project / ".harness/view.html")["findings"]
    rerun, record = (command for _, command in found["commands"])
    assert rerun.startswith("harness replay demo -- ") and rerun.endswith("agent.py two")
    assert record.startswith("harness record demo --record=missing -- ")


@pytest.mark.slow
def test_the_results_travel_with_a_folder_of_journals(showcase, cli, project):
    cli("view", showcase / ".harness", "-o", "page.html").exits(0)
    assert statuses(data(project / "page.html")) == statuses(data(showcase / "red.html"))
