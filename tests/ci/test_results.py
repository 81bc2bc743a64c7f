import json
from xml.etree import ElementTree

from markdown_it import MarkdownIt

from harness.core.fault import parse_fault
from harness.report import markdown, outputs, results
from harness.runner.sweep_policy import ScenarioLog
from tests.support.cli import KEY, finish

HOSTILE = (
    "<script>x</script> | a \\| b ``` `c` \n```\n# big [link](https://example.com) ![i](x) @someone **bold**"
    "\r\x1b[2J\x00\u202e\uffff</pre></details>"
)
EVALS = """
from asking import ask, os, pytest

pytestmark = pytest.mark.replay("demo")

def test_passes(replay):
    replay.run(lambda: ask("one"))

def test_fails(replay):
    assert replay.run(lambda: ask("one")).output == os.environ["OPENAI_API_KEY"], os.environ["OPENAI_API_KEY"]

@pytest.mark.sweep(waive={"no_duplicate_effects": "It used to pay twice."})
def test_sweep(replay):
    replay.run(lambda: ask("one"))
"""


def one_shard(*tests, **shard):
    return results.Results.of([results.Shard(**{"exit_code": 0, **shard})], list(tests))


def properties(file):
    """The properties by test, from the one place where xunit2 allows them."""
    root, found = ElementTree.parse(file), {}
    assert root.find(".//testcase/properties") is None
    for element in root.iterfind("testsuite/properties/property"):
        name, _, test = element.get("name").removesuffix("]").partition("[")
        found.setdefault(test.partition("::")[2], {})[name] = element.get("value")
    return found


def test_workers_and_shards_merge_into_the_same_results(cli, project, record):
    record("demo", "one")
    project.write("test_evals.py", EVALS)
    how = {"key": True, "env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
    start = (project.python, "-m", "pytest", "-p", "harness")
    started = [
        project.start(*start, "--harness-shard=1/2", "--harness-json=1.json", "--junitxml=1.xml", **how),
        project.start(
            *start,
            "-p",
            "xdist",
            "-n1",
            "--harness-shard=2/2",
            "--harness-json=2.json",
            "--junitxml=2.xml",
            **how,
        ),
    ]
    assert max([finish(one).code for one in started]) == 1
    parts = [json.loads((project / f"{number}.json").read_text()) for number in (1, 2)]
    assert all(0 < len(part["sweeps"][0]["scenarios"]) < part["sweeps"][0]["size"] for part in parts)

    cli(
        "report", "1.json", "2.json", "--json", "all.json", "--summary", "all.md", "--junit", "all.xml"
    ).exits(1)
    merged = json.loads((project / "all.json").read_text())
    (sweep,) = merged["sweeps"]
    assert sweep["scenarios"][0]["id"] == "clean" and sweep["totals"]["scenarios"] == sweep["size"]
    assert (merged["totals"]["tests"], merged["totals"]["failed"]) == (
        sweep["size"] + 2,
        1 + sweep["totals"]["fail"] + sweep["totals"]["inconclusive"],
    )
    # Only the whole sweep can show it.
    assert "no longer needed" in merged["problems"][0] and not any(part["problems"] for part in parts)

    own, ours = properties(project / "1.xml") | properties(project / "2.xml"), properties(project / "all.xml")
    assert ours == own
    assert (own["test_passes"]["harness.spend_usd"], own["test_sweep[clean]"]["harness.verdict"]) == (
        "0.002",
        "pass",
    )
    summary = (project / "all.md").read_text()
    assert (
        "FAILED" in summary and f"{sweep['size']} scenarios" in summary and "test_fails ` failed" in summary
    )
    assert not {one.name for one in project.holds(KEY)} - {"1.xml", "2.xml"}

    assert "no results from shard 2 of 2" in cli("report", "1.json").exits(1).out
    cli("report", "1.json", "all.json").refuses("count twice")


def test_what_did_not_run_to_its_end_is_no_pass():
    test = results.Test(id="a::b", eval="a::b")
    assert one_shard(test).passed
    assert not any(
        one.passed for one in (one_shard(), one_shard(test, exit_code=1), one_shard(test, exit_code=2))
    )


def test_bad_files_are_refused_and_none_is_lost(cli, project, record):
    record("demo", "one")
    before = (project / "cassettes/demo.jsonl").read_bytes()
    (project / "ok.json").write_bytes(
        b"\xef\xbb\xbf" + one_shard(results.Test(id="a", eval="a")).as_text().encode()
    )
    cli("report", "ok.json").exits(0)
    cli("report", "cassettes/demo.jsonl").refuses("not a file of results")
    cli("report", "absent.json").refuses("absent.json")
    cli("report", "ok.json", "--summary", "cassettes/demo.jsonl").refuses("would replace")
    assert (project / "cassettes/demo.jsonl").read_bytes() == before


def test_the_step_summary_is_added_to(tmp_path, monkeypatch):
    (file := tmp_path / "step_summary_1").write_text("earlier")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(file))
    outputs.check_destination("summary", file)
    outputs.write("summary", file, one_shard())
    assert file.read_text().startswith("earlier\n## Agent evals")


def test_recorded_text_stays_text():
    row = ScenarioLog((parse_fault("timeout@GET <b>x</b>"),), lambda _: HOSTILE).row(AssertionError(HOSTILE))
    about = {"number": 0, "row": row, "size": 1, "is_chosen": False, "waivers": [], "record": HOSTILE}
    about |= {"accept": HOSTILE, "expected": [], "is_accepting": False}
    found = one_shard(
        results.Test(
            id=HOSTILE,
            eval=HOSTILE,
            outcome="failed",
            message=HOSTILE,
            warnings=[HOSTILE],
            trials={"lines": [HOSTILE]},
            baseline=[{"ref": HOSTILE, "gates": [], "note": HOSTILE}],
            properties=[("harness.scenario", HOSTILE)],
        ),
        results.Test(id="s", eval=HOSTILE, outcome="failed", scenario=about),
    )
    text = markdown.render(found)
    assert not set(text) & set("\x1b\r\x00\u202e")
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    tokens = [*blocks, *(child for one in blocks for child in one.children or ())]
    assert {one.type for one in tokens if "script" in one.content} == {"inline", "code_inline", "fence"}
    assert not {one.type for one in tokens} & {"html_block", "html_inline", "link_open", "image"}
    assert not any(
        word in one.content for one in tokens if one.type == "text" for word in ("@", "big", "bold")
    )
    assert "<script>" in ElementTree.fromstring(outputs.junit(found).encode()).find(".//failure").text


def test_a_long_summary_fits_in_a_comment():
    tests = [results.Test(id=f"t{n}", eval=f"t{n}", outcome="failed", message="x" * 290) for n in range(400)]
    text = markdown.render(one_shard(*tests))
    assert len(text) < 65_536 and "did not fit" in text and text.count("```") % 2 == 0


def test_evals_that_were_all_skipped_do_not_pass():
    skipped = results.Test(id="a", eval="a", outcome="skipped")
    assert one_shard(skipped).problems() == ["No eval ran, so nothing was tested."]
    assert one_shard(skipped, results.Test(id="b", eval="b")).passed
