"""What would pass for ever, whatever the agent did."""

import pytest

from harness import UsageError
from tests.support.cli import agent


def test_a_target_that_no_output_holds_is_named(cli, record, git):
    record("demo", "one", "two")
    record("other", "three")
    git("add", ".")
    git("commit", "-m", "first")
    gate = ("gate", "demo", "other", "--baseline", "main", "--found")
    assert not cli(*gate, "ONE", "--found", "THREE").exits(0).err
    assert "--found TOW: in no stored output" in cli(*gate, "ONE", "--found", "TOW").exits(2).err
    assert "could never fail" in cli(*gate, "TOW").exits(2).err
    record("demo", "one", "four")
    assert "Lost: TWO" in cli(*gate, "TWO").exits(1).err


def test_a_cassette_that_git_ignores_is_not_new(cli, project, record, git):
    project.write(".gitignore", "hidden.jsonl\nforced.jsonl")
    git("commit", "--allow-empty", "-m", "first")
    for name in ("hidden", "forced", "fresh"):
        record(name, "one")
    git("add", "--force", "cassettes/forced.jsonl")
    cli("gate", "hidden", "--baseline", "main").refuses("git ignores cassettes/hidden.jsonl")
    assert cli("gate", "forced", "fresh", "--baseline", "main").exits(0).out.count("new since main") == 2


@pytest.mark.slow
def test_a_needless_waiver_given_to_run_fails_the_sweep(project, record):
    record("demo", "one")
    project.write(
        "test_evals.py",
        """
        from asking import ask, pytest

        def swallows():
            try:
                return ask("one")
            except Exception:
                return []

        @pytest.mark.replay("demo")
        @pytest.mark.sweep
        def test_needs_one_in_its_first_run(replay):
            for agent in (swallows, lambda: ask("one")):
                replay.run(agent, waive={"no_false_success": "known", "no_residue": {"status*": "stale"}})
        """,
    )
    out = project.pytest("-q").exits(1).out
    assert "The waiver of no_residue in status* is no longer needed" in out
    assert "The waiver of no_false_success" not in out and "FAILED" not in out


def test_checks_of_a_plain_replay_are_applied_or_refused(cli):
    command = ["--", *agent("one")]
    cli("record", "demo", *command).exits(0)
    cli("replay", "demo", "--checks=recovers", *command).refuses("judges what follows a fault")
    cli("replay", "demo", "--checks=clean", *command).exits(0)
    garbled = ["--", "sh", "-c", '"$@"; echo garbage', "sh", *agent("one")]
    assert "differs from the stored one" in cli("replay", "demo", "--checks=clean", *garbled).exits(1).err


def test_options_under_the_distributions_name_are_not_passed_over(cli, project):
    project.write("pyproject.toml", "[tool.replay-harness]\nmax_spend = 0.01\n")
    cli("replay", "demo", "--", "true").refuses("Rename it to [tool.harness]")


@pytest.mark.parametrize(
    ("check", "words"),
    [
        (lambda expect: expect.output_matches({"room": "string"}), "has no keyword, so any output"),
        (lambda expect: expect.output_matches({}), "has no keyword, so any output"),
        (lambda expect: expect.output_matches({"type": "object", "requird": ["a"]}), "Did you mean required"),
        (lambda expect: expect.output_equals("x", exclude="root"), "leaves nothing to compare"),
        (lambda expect: expect.found(["A3"], of=lambda run: run), "returned the whole run"),
    ],
)
def test_a_check_that_anything_would_pass_is_refused(tape, check, words):
    def look_up():
        return {"room": "A3"}

    expect = tape.round_trip(lambda: look_up(), reads=[look_up]).expect
    expect.output_matches({"title": "Room", "type": "object", "x-note": 1})
    with pytest.raises(UsageError, match=words):
        check(expect)
