"""The dataset marker, as a team uses it. Each test follows one project through several commands."""

import json
import shutil
import subprocess

import pytest

from harness.report.scores import stored_scores
from harness.store import cassettes
from tests.support.cli import prompts

pytestmark = pytest.mark.slow

CASES = "id,input,target,topic\na,ant,ANT,small\nb,bee,BEE,small\nc,cow,COW,large\nd,dog,DOG,large\n"
EVAL = """
import pytest
from client import ask

@pytest.mark.dataset("cases.csv", min_score=0.75, by="topic")
def test_case(replay, case):
    run = replay.run(lambda: ask(case["input"]))
    run.expect.found([case["target"]])
"""
TEST = "test_it.py::test_case"


@pytest.fixture
def project(project):
    project.write("cases.csv", CASES)
    project.write("test_it.py", EVAL)
    return project


def results(project, name="r.json"):
    return json.loads((project / name).read_text())


def figures(project, name="r.json"):
    return [
        (one["test"], one["score"], one["passed"], one["total"]) for one in results(project, name)["datasets"]
    ]


def stored(project):
    return stored_scores(map(cassettes.load, (project / "cassettes").glob("*.jsonl")))[TEST]


def test_a_wrong_answer_lowers_the_score_and_a_miss_fails(project, model, script):
    script.wrong = {"dog"}
    done = project.pytest("--harness-record=all", "--harness-json=r.json", "--harness-summary=r.md", key=True)
    done.exits(0)
    assert "3 passed, 1 xfailed" in done.out
    assert f"\n{TEST}  " in done.out  # The one row of the spend table.
    assert figures(project) == [(TEST, 0.75, 3, 4)]
    for text in (done.out, (project / "r.md").read_text()):
        assert "Score 75%: 3 of 4 cases passed" in text
        assert "topic large: 50% (1 of 2)" in text
    assert stored(project).results == {"a": True, "b": True, "c": True, "d": False}

    project.write("cases.csv", CASES.replace("bee,BEE", "bat,BAT").replace("c,cow,COW,large\n", ""))
    project.write("test_it.py", EVAL.replace("0.75", "0"))
    done = project.pytest().exits(1)
    assert "1 could not be judged" in done.out
    assert "test_case-c-" in done.out.partition("Orphaned cassettes")[2]
    project.pytest("--harness-record=missing", key=True).exits(0)
    assert prompts(model)[4:] == ["bat"]


def test_a_part_never_passes_for_the_whole(project, script):
    script.wrong = {"cow", "dog"}
    done = project.pytest("--harness-record=all", "--junitxml=j.xml", key=True).exits(1)
    assert "The score, 50% (2 of 4), is under the min_score of 75%" in done.out
    assert "min_score" in (project / "j.xml").read_text()
    assert "The score, 50% (2 of 4)" in project.pytest("--lf").exits(1).out

    done = project.pytest(f"{TEST}[a]", f"{TEST}[c]", "--harness-json=r.json").exits(1)
    assert "Only 2 of its 4 cases ran" in done.out
    assert figures(project) == [(TEST, None, 1, 4)]
    assert "No score: 1 of 4 cases ran" in project.pytest(f"{TEST}[a]", "--harness-json=r.json").exits(0).out
    assert "Only 1 of its 4 cases ran" in project.harness("report", "r.json").exits(1).out


def test_workers_and_shards_give_one_score(project, script):
    script.wrong = {"cow", "dog"}
    done = project.pytest("-n2", "--harness-record=all", "--harness-json=r.json", plugins=["xdist"], key=True)
    done.exits(1)
    assert figures(project) == [(TEST, 0.5, 2, 4)]
    for number in (1, 2):
        project.pytest(f"--harness-shard={number}/2", f"--harness-json={number}.json").exits(0)
    assert "The score, 50% (2 of 4)" in project.harness("report", "1.json", "2.json").exits(1).out
    assert "no results from shard 2" in project.harness("report", "1.json").exits(1).out


@pytest.mark.skipif(not shutil.which("git"), reason="no git")
def test_the_baseline_gate_names_the_cases_that_got_worse(project, script):
    script.wrong = {"dog"}
    project.pytest("--harness-record=all", key=True).exits(0)
    before = stored(project)
    for words in (["init", "-b", "main"], ["add", "cassettes"], ["commit", "-m", "Record"]):
        who = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
        subprocess.run(
            ["git", *who, *words], cwd=project.root, env=project.env, check=True, capture_output=True
        )

    script.wrong = {"ant"}
    done = project.pytest("--harness-record=all", "--harness-baseline=main", key=True).exits(1)
    assert "1 case went from pass to fail since main: a." in done.out
    assert "From fail to pass: d" in done.out
    assert (stored(project).worse_than(before), stored(project).better_than(before)) == (["a"], ["d"])
    project.pytest("--harness-baseline=main", "--harness-tolerance=cases=1").exits(0)


def test_a_changed_target_is_stored_with_no_key(project):
    project.pytest("--harness-record=all", key=True).exits(0)
    project.write("cases.csv", CASES.replace("DOG", "PUPPY"))
    assert "lack today's result of 1 case" in project.pytest("--harness-json=r.json").exits(0).out
    assert stored(project).score == 1
    project.pytest("--harness-update").exits(0)
    assert stored(project).score == 0.75


def test_trials_give_a_pass_rate_over_the_set(project, script):
    project.pytest("--harness-record=all", key=True).exits(0)
    flags = ("--harness-trials=2", "--harness-max-spend=1", "--harness-json=r.json")
    script.wrong = {"dog"}
    assert "Pass rate 75%: 6 of 8 trials over 4 cases" in project.pytest(*flags, key=True).exits(0).out
    script.wrong = {"cow", "dog"}
    project.pytest(*flags, key=True).exits(1)
    assert figures(project) == [(TEST, 0.5, 4, 8)]
    assert stored(project).score == 1


def test_only_a_failed_check_is_a_wrong_answer(project, script):
    project.write("one.json", '[{"input": "ant"}]')
    project.write("two.yaml", "- {id: A, input: ant}\n- {id: a, input: bee}\n")
    project.write(
        "test_it.py",
        """
        import pytest
        from client import ask

        pytestmark = pytest.mark.dataset("one.json", min_score=0)

        def test_typo(replay, case):
            replay.run(lambda: ask(case["inptu"]))

        def test_before_any_run(replay, case):
            assert False

        def test_agents_own_assertion(replay, case):
            def agent():
                assert ask("ant") == "other"
            replay.run(agent)

        def test_unreadable_grade(replay, case):
            replay.run(lambda: ask("ant")).expect.judged("Says ANT", ask=ask)

        @pytest.mark.dataset("one.json")
        def test_no_threshold(replay, case):
            replay.run(lambda: ask("ant")).expect.found(["BEE"])

        @pytest.mark.replay("named")
        @pytest.mark.parametrize("target", ["ANT"])
        @pytest.mark.dataset("two.yaml", min_score=0.5)
        def test_named(replay, case, target):
            replay.run(lambda: ask(case["input"])).expect.found([target])
        """,
    )
    script.grade = "Looks fine."
    done = project.pytest("--harness-record=all", "--harness-json=r.json", key=True).exits(1)
    assert "5 failed, 1 passed, 1 xfailed" in done.out
    assert "Did you mean 'input'?" in done.out
    assert ("test_it.py::test_named[ANT]", 0.5, 1, 2) in figures(project)
    assert len({name.lower() for name in project.cassettes() if name.startswith("named")}) == 2
    assert results(project)["totals"]["judges"]["billed_usd"] == 0.002


def test_a_bad_marker_or_file_stops_collection(project):
    project.write("twice.csv", "id,input\na,ant\na,bee\n")
    marks = {
        '"twice.csv"': "line 2 and line 3 have the id 'a'",
        '"absent.csv"': "There is no data set at absent.csv",
        '"cases.csv", min_score=85': "min_score is a share from 0 to 1",
        '"cases.csv", by="kind"': "`by` names 'kind'",
        '"cases.csv", threshold=1': "no option 'threshold'",
    }
    for number, mark in enumerate(marks):
        project.write(f"test_{number}.py", EVAL.replace('"cases.csv", min_score=0.75, by="topic"', mark))
    done = project.pytest().exits(2)
    assert [message for message in marks.values() if message not in done.out] == []


def test_a_sweep_replays_the_judge_and_never_faults_it(project, model):
    project.write("one.csv", "input\nant\n")
    project.write(
        "test_it.py",
        """
        import time
        import pytest
        from client import ask

        def agent(text):
            try:
                return ask(text)
            except OSError:
                time.sleep(1)
                return ask(text)

        @pytest.mark.dataset("one.csv")
        @pytest.mark.sweep(faults=["disconnect"])
        def test_case(replay, case):
            replay.run(lambda: agent(case["input"])).expect.judged("Says ANT", ask=ask)
        """,
    )
    project.pytest("--harness-record=all", key=True).exits(0)
    done = project.pytest("--harness-json=r.json").exits(0)
    assert "Judges, counted apart" in done.out
    totals = results(project)["totals"]
    assert (totals["tests"], totals["judges"]["model_calls"]) == (3, 2)  # One scenario has no output.
    assert len(model.seen) == 2


def test_a_shared_rubric_is_one_cause_and_pays_for_the_judge_alone(project, model):
    judged = EVAL + '    run.expect.judged("It is not empty: \\"", ask=ask)\n'
    project.write("test_it.py", judged)
    project.pytest("--harness-record=all", key=True).exits(0)
    project.write("test_it.py", judged.replace("not empty", "quoted"))
    project.pytest("--harness-json=r.json").exits(1)
    assert [cause["count"] for cause in results(project)["causes"]] == [4]
    project.pytest("--harness-record=missing", "--harness-json=r.json", key=True).exits(0)
    totals = results(project)["totals"]
    assert (totals["billed_usd"], totals["judges"]["billed_usd"], len(model.seen)) == (0, 0.008, 12)
