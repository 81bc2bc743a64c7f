"""What would pass for ever, whatever the agent did."""


def test_a_target_that_no_output_holds_is_named(cli, record, git):
    record("demo", "one", "two")
    record("other", "three")
    git("add", ".")
    git("commit", "-m", "first")
    gate = ("gate", "demo", "other", "--baseline", "main", "--found")
    assert not cli(*gate, "ONE", "--found", "THREE").exits(0).err
    assert "--found TOW: in no stored output" in cli(*gate, "ONE", "--found", "TOW").exits(0).err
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
