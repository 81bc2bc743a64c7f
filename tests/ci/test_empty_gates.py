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
