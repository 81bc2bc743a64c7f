import harness
from harness.store import journals
from tests.report.agents import OPTIONS, look_up, shop
from tests.report.showcase import data
from tests.support.cli import agent


def test_the_page_never_takes_a_cassettes_place(cli, record, project):
    record("a", lambda: look_up("tea"))
    before = (project / "cassettes/a.jsonl").read_bytes()
    cli("view", "a", "-o", "cassettes/a.jsonl").refuses("would replace cassettes/a.jsonl", ".html")
    assert (project / "cassettes/a.jsonl").read_bytes() == before
    done = project.pytest("--harness-report=cassettes/a.jsonl").exits(4)
    assert "would replace cassettes/a.jsonl" in done.err


def test_a_bad_file_is_refused_if_named_and_left_out_of_a_folder(cli, record, project):
    cli("view").refuses("no run in this project")
    record("a", lambda: look_up("tea"))
    project.write("cassettes/bad.jsonl", "nonsense\n")
    cli("view", "a", "bad").refuses("bad.jsonl, line 1")
    assert "left out: cassettes/bad.jsonl" in cli("view", "cassettes", "-o", "a.html").exits(0).err
    assert [run["id"] for run in data(project / "a.html")["runs"]] == ["cassettes/a.jsonl"]


def test_journals_alone_make_a_grid_of_each_scenarios_newest_run(cli, record, model, project):
    task = shop(model, "tea", forgiving=True)
    record("a", task)
    faults = ["timeout@look_up", "tool_error@order", "timeout@look_up"]
    runs = [record("a", task, record="none", faults=[fault], then="retry") for fault in faults]
    cli("view").exits(0)
    [sweep] = data(project / ".harness/view.html")["sweeps"]
    cells = [(row["step"], name, cell["run"]) for row in sweep["rows"] for name, cell in row["cells"].items()]
    assert cells == [(1, "timeout", runs[2].journal_path.stem), (3, "tool_error", runs[1].journal_path.stem)]


def test_a_cassettes_branches_are_runs_of_their_own(cli, record, model, project):
    task = shop(model, "tea", forgiving=True)
    record("a", task)
    record("a", task, record="branches", faults=["tool_error@order"], max_spend=1)
    cli("view", "a").exits(0)
    runs = data(project / ".harness/view.html")["runs"]
    assert [(run["status"], len(run["steps"])) for run in runs] == [("completed", 5), ("branch", 1)]


def test_a_commands_sweep_is_read_before_its_journals_are_forgotten(cli, project, monkeypatch):
    monkeypatch.setattr(journals, "MAX_JOURNALS", 1)
    cli("record", "demo", "--", *agent("one")).exits(0)
    done = cli("sweep", "demo", "--fault=status:403", "--report=sweep.html", "--", *agent("one"))
    assert "wrote 3 runs to sweep.html" in done.err
    assert len(project.journals()) == 1
    page = data(project / "sweep.html")
    [row] = page["sweeps"][0]["rows"]
    assert list(row["cells"]) == ["status:403", "status:403+"]
    assert [cell["run"] for cell in row["cells"].values()] == [run["id"] for run in page["runs"][1:]]
    cli("view").exits(0)
    assert data(project / ".harness/view.html")["tests"][0][:2] == page["tests"][0][:2]
    assert page["overall"]["state"] == ("failed" if done.code else "passed")


def test_a_cassette_shows_its_stale_replies(cli, record, model, project):
    record("a", shop(model, "tea"))
    with harness.Replay("a", update=True, match="relaxed", **OPTIONS) as replay:
        replay.run(shop(model, "tea", system="Be very brief."))
    cli("view", "a").exits(0)
    [run] = data(project / ".harness/view.html")["runs"]
    assert [run["evidence"], *(step["evidence"] for step in run["steps"][:2])] == [
        "stale",
        "stale",
        "recorded",
    ]


def test_a_cassette_shows_the_effects_that_were_declared_when_it_was_recorded(cli, record, model, project):
    run = record("a", shop(model))
    cli("view", "a", run.journal_path, "-o", "page.html").exits(0)
    in_cassette, in_journal = (
        [(step["title"], step["effect"]["applied"]) for step in shown["steps"] if "effect" in step]
        for shown in data(project / "page.html")["runs"]
    )
    assert in_cassette == in_journal != []
