import json
from decimal import Decimal

import pytest

from harness.checks.regression import Figures, gates, tolerances

BEFORE = Figures(Decimal("1.00"), 10, ["a", "b", "c"])


@pytest.mark.parametrize(
    ("after", "tolerance", "failed"),
    [
        ({}, "spend=0", []),
        ({"spend": Decimal("0.5"), "calls": 2}, "spend=0", []),
        ({"spend": Decimal("1.10")}, "calls=0", []),
        ({"spend": Decimal("1.11")}, "calls=0", ["spend"]),
        ({"spend": Decimal("1.25")}, "spend=0.25", []),
        ({"spend": None}, "spend=500%", ["spend"]),
        ({"spend": None}, "spend=any", []),
        ({"calls": 11}, "spend=0", ["calls"]),
        ({"calls": 12, "targets": ["a", "b"]}, "calls=20%,targets=1", []),
        ({"calls": 13, "targets": ["a"]}, "calls=20%,targets=1", ["calls", "targets"]),
    ],
)
def test_a_gate_fails_only_beyond_its_tolerance(after, tolerance, failed):
    found = gates(BEFORE, BEFORE._replace(**after), tolerances(tolerance))
    assert [one["name"] for one in found if one["verdict"] == "fail"] == failed


@pytest.mark.parametrize("text", ["speed=1", "spend", "spend=-1", "calls=many", "spend=nan", 3])
def test_a_bad_tolerance_is_refused(text):
    with pytest.raises(ValueError, match=r"gate|takes|table"):
        tolerances(text)


def test_the_command_compares_cassettes_with_a_ref(cli, project, record, git):
    record("demo", "one", "two")
    git("add", ".")
    git("commit", "-m", "first")
    git("update-ref", "refs/remotes/origin/trunk", "HEAD")
    assert "spend $0.004, calls 2" in cli("gate", "demo", "--baseline", "trunk").exits(0).out

    record("demo", "one", "three", "four")
    record("fresh", "one")
    done = cli("gate", "demo", "fresh", "--baseline", "main", "--found", "ONE", "--found", "TWO").exits(1)
    assert "spend went from $0.004 to $0.006" in done.err and "Lost: TWO" in done.err
    assert "new since main" in done.out
    done = cli("gate", "demo", "--baseline", "main", "--tolerance", "spend=50%,calls=1", "--max-age", 0)
    assert "past the `max_age`" in done.exits(0).err
    cli("gate", "demo", "--baseline", "mian").refuses("no ref called 'mian'")


def test_a_change_of_price_is_no_regression_and_a_damaged_baseline_is_no_pass(cli, project, record, git):
    record("demo", "one")
    project.write("cassettes/torn.jsonl", "{")
    git("add", ".")
    git("commit", "-m", "first")
    project.write("pyproject.toml", "[tool.harness.prices]\nscripted = { input = 99, output = 99 }")
    record("demo", "one")
    record("other", "one")
    (project / "cassettes/other.jsonl").replace(project / "cassettes/torn.jsonl")
    project.write("pyproject.toml", "")
    cli("gate", "demo", "--baseline", "main").exits(0)
    cli("gate", "torn", "--baseline", "main").refuses("cassettes/torn.jsonl at main")


def test_pytest_fails_the_evals_that_got_worse_and_warns_of_old_cassettes(project, record, git):
    for name in ("same", "costlier", "lost"):
        record(name, "one", "two")
    git("add", ".")
    git("commit", "-m", "first")
    record("costlier", "one", "two", "three")
    record("lost", "one", "four")
    header, *rest = project.lines("cassettes/same.jsonl")
    lines = [{**header, "recorded_at": "2020-01-01T00:00:00+00:00"}, *rest]
    project.write("cassettes/same.jsonl", "\n".join(map(json.dumps, lines)))
    project.write(
        "test_evals.py",
        """
        from asking import ask, pytest

        @pytest.mark.replay("same")
        def test_same(replay):
            run = replay.run(lambda: ask("one", "two"))
            run.expect.found(["TWO"], of=lambda run: run.exchanges[1].text)

        @pytest.mark.replay("costlier", tolerance={"calls": 1})
        def test_costlier(replay):
            replay.run(lambda: ask("one", "two", "three"))

        @pytest.mark.replay("lost")
        def test_lost(replay):
            run = replay.run(lambda: ask("one", "four"))
            run.expect.found(["ONE", "TWO"], min_recall=0.5, of=lambda run: run.output)
        """,
    )
    flags = ("--harness-baseline=main", "--harness-max-age=30", "--harness-summary=out.md")
    out = project.pytest(*flags, "--harness-tolerance=spend=20%").exits(1).out
    assert "2 failed, 1 passed" in out and "calls went" not in out
    assert "beyond the tolerance of 20%" in out and "targets went from 2 to 1" in out
    for text in (out, (project / "out.md").read_text()):
        assert "spend $0.004 to $0.006 (FAILS), calls 2 to 3" in text and "targets not compared" in text
        assert text.count("past the `max_age` of 30") == 1


def test_what_cannot_be_compared_is_refused(cli, project, record, git, tmp_path_factory):
    git("commit", "--allow-empty", "-m", "first")
    git("init", "inner")
    for path in (project / "inner/demo.jsonl", tmp_path_factory.mktemp("outside") / "demo.jsonl"):
        record(path, "one")
        cli("gate", path, "--baseline", "main").refuses("outside this checkout or in a submodule")
    record("demo", "one")
    assert "blank target" in cli("gate", "demo", "--baseline", "main", "--found", " ").exits(2).err
    assert "blank target" in cli("trials", "demo", "-n", 1, "--found", "", "--", "true").exits(2).err
