import json

from tests.report.agents import HOSTILE, shop


def test_at_gives_exactly_what_the_model_saw(cli, record, model):
    record("a", shop(model))
    step = json.loads(cli("show", "a", "--at", "4", "--json").exits(0).out)
    assert step["request"] == model.seen[2].json
    assert [message["role"] for message in step["messages"]] == [
        "system",
        "user",
        *["assistant", "call", "result"] * 2,
    ]
    assert (step["spend_before_usd"], step["spend_so_far_usd"]) == (0.004, 0.006)
    out = cli("show", "a", "--at", "4").exits(0).out
    assert "[message 0, system]\n  Be brief.\n" in out
    assert '  It is time to order.\n  calls order {"item": "jam"}' in out
    assert "Spend so far: $0.006 ($0.004 before this step, $0.002 in it), of $0.008 in all" in out


def test_a_run_goes_by_its_id_and_shows_both_sides_of_a_fault(cli, record, model):
    record("a", shop(model))
    run = record("a", shop(model), record="none", faults=["lost_reply@order"], max_spend=1)
    out = cli("show", run.journal_path.stem, "--at", "5").exits(0).out
    assert "[true result]\n  ordered jam\n\n[result, under lost_reply@order#1" in out
    assert out.endswith("the ceiling is $1.00\n")
    cli("show", "20200101T000000000000-abcdef").refuses("has no run", "harness runs")


def test_a_step_that_is_not_there(cli, record, model):
    record("a", shop(model))
    for step in ("7", "-1"):
        cli("show", "a", "--at", step).refuses(f"There is no step {step}", "from 0 to 6")


def test_branches_are_listed_and_their_steps_open(cli, record, model):
    agent = shop(model, "tea", forgiving=True)
    record("a", agent)
    record("a", agent, record="branches", faults=["tool_error@order"], max_spend=1)
    assert "tool_error@order#1 5 $0.002" in " ".join(cli("show", "a").exits(0).out.split())
    shown = json.loads(cli("show", "a", "--json").out)
    [branch] = shown["branches"]
    assert (branch["scenario"], branch["totals"]["exchanges"]) == ("tool_error@order#1", 1)
    assert shown["totals"]["exchanges"] == 5
    out = cli("show", "a", "--at", "5").exits(0).out
    assert "This is a branch: what followed tool_error@order#1" in out
    assert "It failed." in out


def test_recorded_text_stays_text_in_the_terminal(cli, record, model):
    record("a", shop(model, HOSTILE, system="one\nSpend so far: $0.00\r"))
    for step in "0124":
        out = cli("show", "a", "--at", step).exits(0).out
        assert "<script>window.ran=1</script><!-- **bold**" in out
        assert not set(out) & set("\x1b\x07\u202e\r")
        assert out.count("\nSpend so far") == 1
