"""record and replay: their exit codes, ceilings and refusals."""

import shlex

import pytest

from tests.support.cli import KEY, agent, prompts


def test_a_standard_library_script_replays_with_no_key_and_no_server(project, model):
    recorded = project.record("demo", agent("one", "two")).exits(0)
    assert recorded.out == "ONE\nTWO\n"
    assert "billed $0.004" in recorded.err
    assert model.seen[0].headers["authorization"] == f"Bearer {KEY}"
    model.close()

    replayed = project.replay("demo", agent("one", "two")).exits(0)
    assert replayed.out == recorded.out
    assert "would-be spend $0.004, billed $0.00 (evidence: recorded)" in replayed.err
    assert project.cassettes() == ["demo.jsonl"]
    assert project.holds(KEY) == []


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("one two three", 0, "billed $0.00"),
        ("three one two", 1, "The output differs from the stored one"),
        ("one two three fail", 1, "exited with status 7"),
        ("one too three", 3, "[-two-]{+too+}"),
        ("one too fail", 3, "Miss at step 1"),
        ("one two three three", 3, "Miss at step 3"),
        ("one two", 3, "Left over"),
        ("", 3, "No traffic"),
    ],
)
def test_exit_codes_of_a_replay(cli, demo, words, code, said):
    before = demo.read_bytes()
    assert said in cli("replay", "demo", "--", *agent(*words.split())).exits(code).err
    assert demo.read_bytes() == before


def test_the_command_in_a_miss_report_mends_the_miss(cli, model):
    cli("record", "demo", "--", *agent("one", "two")).exits(0)
    changed = agent("one", "six")
    report = cli("replay", "demo", "--volatile=uuid", "--", *changed).exits(3).err
    cli(*shlex.split(report.rpartition("again: harness ")[2])).exits(0)
    assert prompts(model) == ["one", "two", "six"]
    assert cli("replay", "demo", "--", *changed).exits(0).out == "ONE\nSIX\n"


def test_a_cassette_does_not_shrink_unnoticed(cli, demo):
    done = cli("replay", "demo", "--record=missing", "--", *agent("one")).exits(0)
    assert "recorded cassettes/demo.jsonl: 1 exchange (it had 3)" in done.err


def test_relaxed_matching_says_that_its_evidence_is_stale(cli, demo):
    done = cli("replay", "demo", "--match=relaxed", "--", *agent("one", "too", "three")).exits(0)
    assert done.out == "ONE\nTWO\nTHREE\n"
    assert "drift in step 1" in done.err
    assert "evidence: stale" in done.err


def test_update_stores_the_new_output_by_replay(cli, demo, project):
    cli("replay", "demo", "--update", "--", *agent("two", "one", "three")).exits(0)
    assert project.lines(demo)[-1]["output"] == "TWO\nONE\nTHREE\n"


@pytest.mark.parametrize(
    ("ceiling", "code", "out"),
    [("0.006", 0, "ONE TWO THREE"), ("0.005", 1, "ONE TWO THREE"), ("0.004", 1, "ONE TWO swallowed")],
)
def test_max_spend_in_a_replay(cli, demo, ceiling, code, out):
    done = cli("replay", "demo", "--max-spend", ceiling, "--", *agent("one", "two", "three")).exits(code)
    assert done.out.split() == out.split()
    assert (f"the ceiling of ${ceiling}" in done.err) == bool(code)


def test_max_spend_keeps_calls_from_the_server_and_loses_none_that_were_paid_for(cli, project, model):
    command = agent("one", "two", "three", "four")
    stopped = cli("record", "demo", "--max-spend=0.003", "--", *command).exits(1)
    assert prompts(model) == ["one", "two"]
    assert "keeps 2 finished exchanges" in stopped.err
    assert project.cassettes() == ["demo.jsonl.draft"]

    cli("record", "demo", "--max-spend=1", "--record=missing", "--", *command).exits(0)
    assert prompts(model) == ["one", "two", "three", "four"]
    assert project.cassettes() == ["demo.jsonl"]


def test_max_spend_cannot_be_held_at_an_unknown_price(cli, project, model):
    project.write("pyproject.toml", "")
    done = cli("record", "demo", "--max-spend=5", "--", *agent("one", "two")).exits(1)
    assert "the price of scripted (step 0) is unknown" in done.err
    assert prompts(model) == ["one"]


def test_a_recording_with_no_traffic_fails(cli, project):
    assert "No traffic" in cli("record", "demo", "--", "true").exits(1).err
    assert project.cassettes() == []


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("record demo", "The command to run is missing"),
        ("record demo --", "The command to run is missing"),
        ("record demo -- pythn agent.py", "Cannot start pythn: there is no such command"),
        ("record demo -- ./agent.py", "it is not executable"),
        ("record -- env true", "Name the cassette before --"),
        ("record demo --volatile uuid date -- true", "'date' comes before --"),
        ("record demo --note -- true", "'--note' requires an argument"),
        ("record demo --max-spnd 1 -- true", "--max-spend"),
        ("record demo --max-spend=-1 -- true", "max_spend"),
        ("record demo --max-spend nan -- true", "max_spend"),
        ("record demo --prices 3 -- true", "prices"),
        ("record demo --prices { -- true", "--prices takes JSON"),
        ("record demo --volatile ( -- true", "volatile"),
        ("record agent.py -- true", "agent.py is not a cassette"),
        ("record ./cassettes -- true", "cassettes is a folder"),
        ("replay other -- true", "Record it: harness record other -- true"),
        ("recrd demo -- true", "No such command"),
    ],
)
def test_bad_usage_exits_with_2_and_touches_nothing(cli, project, line, said):
    project.write("cassettes/demo.jsonl", '{"type":"cassette","version":1}')

    def files():
        return {path: path.read_bytes() for path in project.root.rglob("*") if path.is_file()}

    before = files()
    done = cli(*line.split()).exits(2)
    assert said in done.err.splitlines()[-1]
    assert done.out == ""
    assert {path: data for path, data in files().items() if ".harness" not in path.parts} == before


@pytest.mark.parametrize(
    ("table", "said"),
    [("[tool.harness]\nvolatil = []", "Did you mean volatile?"), ("[tool.harness", "is not valid TOML")],
)
def test_a_bad_pyproject_is_refused(cli, project, table, said):
    project.write("pyproject.toml", table)
    cli("record", "demo", "--", *agent("one")).refuses("pyproject.toml", said)


def test_a_name_is_the_same_cassette_from_any_folder_of_the_project(cli, project, demo, monkeypatch):
    monkeypatch.chdir(project.write("deep/er.txt", "").parent)
    assert cli("verify", "demo").exits(0).out.endswith("demo.jsonl: ok, 3 exchanges\n")
