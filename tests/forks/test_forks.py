import asyncio
import json
from decimal import Decimal

import pytest

import harness
from harness.store import cassettes
from tests.forks import shop
from tests.forks.shop import LOOK, PAY, RAN
from tests.support.cli import agent, prompts, shout
from tests.support.provider import tool_results
from tests.support.server import Answer

OTHER = ("refund", {"order_id": "B7", "cents": 5})


@pytest.fixture
def talk(tmp_path, model):
    """A conversation of 20 turns, recorded. It takes the turns that are to differ."""

    def converse(**edited):
        messages = []
        for step in range(20):
            messages.append({"role": "user", "content": edited.get(f"at{step}", f"question {step}")})
            messages.append(shop.chat(model.url, messages))
        return [one["content"] for one in messages[1::2]]

    with harness.Replay(tmp_path / "talk.jsonl", record="all", prices=shop.PRICES) as replay:
        replay.run(converse)
    model.seen.clear()
    return harness.Replay(tmp_path / "talk.jsonl"), converse


@pytest.mark.parametrize("where", ["in the agent", "by the fork"])
def test_one_late_prompt_of_20_is_edited_and_the_upstream_sees_only_the_calls_from_there(talk, model, where):
    replay, converse = talk
    before = replay.cassette.read_bytes()
    if where == "in the agent":
        fork = replay.fork(lambda: converse(at17="another"), at=17, to="late")
    else:
        fork = replay.fork(converse, at=17, to="late", prompt={"question 17": "another"})

    assert prompts(model) == ["another", "question 18", "question 19"]
    assert all(seen.json["messages"][34]["content"] == "another" for seen in model.seen)
    assert fork.output[16:] == ["QUESTION 16", "ANOTHER", "QUESTION 18", "QUESTION 19"]
    assert (fork.billed, fork.saved) == (Decimal("0.006"), Decimal("0.034"))
    assert replay.cassette.read_bytes() == before

    assert harness.Replay(fork.cassette).run(lambda: converse(at17="another")).output == fork.output
    with pytest.raises(harness.Mismatch):
        harness.Replay(fork.cassette).run(converse)
    assert len(model.seen) == 3


def test_a_difference_before_the_fork_is_a_miss_and_costs_nothing(talk, model):
    replay, converse = talk
    with pytest.raises(harness.Mismatch, match="fork at step 4"):
        replay.fork(lambda: converse(at4="sooner"), at=17, to="late")
    with pytest.raises(harness.Mismatch):
        replay.fork(
            lambda: shop.chat(model.url, [{"role": "user", "content": "question 0"}]), at=17, to="late"
        )
    assert model.seen == []


def test_reads_go_live_and_recorded_effects_do_not(recorded, task, upstream):
    fork = recorded.fork(task, at=0, to="f", allow_effects=True)
    assert RAN == [("get_order", "A3")]
    assert [one.evidence for one in fork.exchanges] == ["live", "live", "live", "recorded", "live"]
    recorded.fork(task, at=0, to="f", recorded_reads=True)
    assert len(RAN) == 1


def test_a_recorded_effect_that_is_asked_for_twice_never_runs_and_is_seen(recorded, task, script):
    script.plan = [LOOK, PAY, PAY, "Twice"]
    fork = recorded.fork(task, at=4, to="f", allow_effects=True)
    assert RAN == []
    with pytest.raises(AssertionError, match="no_duplicate_effects"):
        fork.expect.no_duplicate_effects()


def test_a_recorded_effect_with_other_arguments_never_runs(recorded, task, script):
    script.plan = [LOOK, ("refund", {"order_id": "A3", "cents": 12}), "Less"]
    with pytest.raises(harness.Inconclusive, match="never done twice"):
        recorded.fork(task, at=2, to="f", allow_effects=True)
    assert RAN == []


def test_a_new_effect_ends_the_fork_which_goes_on_from_its_draft(recorded, task, script, upstream):
    script.plan = [LOOK, OTHER, "Another"]
    with pytest.raises(harness.Inconclusive, match=r'(?s)B7.*allow_effects.*record="missing"'):
        recorded.fork(task, at=2, to="f")
    assert RAN == [] and len(upstream.seen) == 1
    assert "failed (draft)" in harness.fork_table(recorded.cassette.with_name("f.jsonl.draft"))

    fork = recorded.fork(task, at=2, to="f", allow_effects=True, record="missing")
    assert RAN == [("refund", "B7", 5)] and len(upstream.seen) == 2 and fork.billed == Decimal("0.002")


@pytest.mark.parametrize(("option", "runs"), [({"live": [shop.refund]}, 1), ({"answers": {"refund": {}}}, 0)])
def test_a_new_effect_may_be_live_or_answered(recorded, task, script, option, runs):
    script.plan = [LOOK, OTHER, "Another"]
    assert recorded.fork(task, at=2, to="f", **option).output == "Another"
    assert len(RAN) == runs


def test_an_effect_inside_a_read_that_runs_live_is_still_replayed(tmp_path, upstream):
    def delegate():
        return shop.refund("A3", 1250)

    options = {**shop.OPTIONS, "reads": [delegate]}
    harness.Replay(tmp_path / "c.jsonl", record="all", **options).run(delegate)
    RAN.clear()
    replay = harness.Replay(tmp_path / "c.jsonl", **options)
    assert replay.fork(delegate, at=0, to="f").output == {"refunded": 1250}
    assert RAN == []
    with pytest.raises(harness.UsageError, match="Fork at step 0"):
        replay.fork(delegate, at=1, to="f")


def test_another_model_and_parameters_reach_the_provider_and_forks_compare(recorded, task, upstream):
    small = recorded.fork(task, at=2, to="small", model="small", params={"temperature": None, "a.b": 1})
    for seen in upstream.seen:
        assert (seen.json["model"], seen.json["a"], "temperature" in seen.json) == ("small", {"b": 1}, False)
    said = recorded.fork(task, at=4, to="said", reply="No\x1b[2J")
    rows = [line.split() for line in harness.fork_table(recorded.cassette, small, said).splitlines()[2:]]
    assert rows[0][:2] == ["shop", "completed"]
    assert rows[1][:4] == ["small", "2", "model", "small;"] and rows[1][-5:-2] == [
        "$0.0024",
        "$0.0004",
        "$0.002",
    ]
    assert rows[2][-3:] == ["$0.00", "$0.006", '"No\\u001b[2J"']


def test_a_model_that_is_named_in_the_url_is_changed_there(tmp_path, serve):
    server = serve(lambda seen: Answer({"candidates": [{"content": {"parts": [{"text": "hi"}]}}]}))

    def ask():
        body = {"contents": [{"role": "user", "parts": [{"text": "old"}]}]}
        return shop.CLIENT.post(f"{server.url}/v1beta/models/big:generateContent", json=body).status_code

    replay = harness.Replay(tmp_path / "c.jsonl")
    replay.run(ask, record="all")
    replay.fork(ask, at=0, to="f", model="little", prompt={"old": "né"})
    assert server.seen[1].path == "/v1beta/models/little:generateContent"
    assert server.seen[1].json == {"contents": [{"role": "user", "parts": [{"text": "né"}]}]}


def test_a_prompt_edit_leaves_the_model_s_words_and_results_alone(recorded, task, upstream):
    recorded.fork(task, at=4, to="f", prompt={"A3": "B7"})
    messages = upstream.seen[0].json["messages"]
    assert messages[1]["content"] == "Refund B7" and "B7" not in json.dumps(messages[2:])


def test_a_result_or_a_turn_is_replaced_and_the_cassette_says_so(recorded, task, upstream):
    fork = recorded.fork(task, at=1, to="f", result={"cents": 1})
    assert tool_results(upstream.seen[0]) == ['{"cents": 1}'] and RAN == []
    assert fork.evidence == "stand-in" and cassettes.load(fork.cassette).header.fork.made_up == (1,)

    upstream.seen.clear()
    fork = recorded.fork(task, at=0, to="f", calls=[("get_order", {"order_id": "Z9"})])
    assert RAN == [("get_order", "Z9")] and len(upstream.seen) == 2


def test_the_ceiling_counts_only_what_is_paid(recorded, task, upstream):
    assert recorded.fork(task, at=4, to="f", max_spend="0.003").spend == Decimal("0.006")
    with pytest.raises(AssertionError, match="ceiling"):
        recorded.fork(task, at=0, to="g", max_spend="0.003")
    assert len(upstream.seen) == 3


def test_a_provider_s_refusal_is_no_fork_even_if_the_agent_swallows_it(recorded, task, script):
    def swallowing():
        try:
            return task()
        except Exception:
            return "fine"

    script.plan[2] = Answer({"error": {}}, status=401)
    with pytest.raises(AssertionError, match="HTTP 401"):
        recorded.fork(swallowing, at=4, to="f")
    assert not recorded.cassette.with_name("f.jsonl").exists()


def test_an_async_client_sends_the_changed_request(tmp_path, model):
    import httpx

    async def ask():
        async with httpx.AsyncClient(verify=False) as client:
            body = {"model": "scripted", "messages": [{"role": "user", "content": "one"}], "stream": True}
            return (await client.post(f"{model.url}/v1/chat/completions", json=body)).text

    replay = harness.Replay(tmp_path / "c.jsonl")
    replay.run(ask, record="all")
    assert "TWO" in asyncio.run(replay.afork(ask, at=0, to="f", prompt={"one": "two"})).output


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"at": 6}, "has 5 steps"),
        ({"at": -1}, "has 5 steps"),
        ({"to": "shop"}, "another name"),
        ({"prompt": {"absent": "x"}}, 'no prompt contains "absent"'),
        ({"prompt": "text"}, "each old text"),
        ({"at": 5, "model": "small"}, "no model call"),
        ({"params": {"stream": True}}, "Edit the agent"),
        ({"at": 1, "reply": "x"}, "with `result`"),
        ({"result": 1}, "with `reply`"),
        ({"calls": ["refund"]}, "with its arguments"),
        ({"faults": ["timeout@model"]}, "no faults"),
    ],
)
def test_a_fork_that_cannot_be_made_is_refused_before_it_pays(recorded, task, upstream, given, words):
    with pytest.raises(harness.UsageError, match=words):
        recorded.fork(task, **{"at": 0, "to": "f", **given})
    assert upstream.seen == []


def test_a_recorded_function_that_is_no_longer_declared_is_found_and_does_not_run(recorded, task):
    harness.Replay(recorded.cassette).fork(task, at=4, to="f").expect.called("refund", times=1)
    assert RAN == []


def test_the_command_forks_and_compares(cli, project, model):
    cli("record", "demo", "--", *agent("one", "two", "three")).exits(0)
    model.seen.clear()
    edits = ("--prompt", "three", "drei", "--param", "temperature=0.7")
    done = cli("fork", "demo", "--at", 2, "-o", "late", *edits, "--", *agent("one", "two", "three")).exits(0)
    assert done.out == "ONE\nTWO\nDREI\n"
    assert "paid $0.002 for 1 live step, saved $0.004 on 2 other steps" in done.err
    assert [seen.json["temperature"] for seen in model.seen] == [0.7]

    cli("fork", "demo", "--at", 2, "-o", "early", "--", *agent("uno", "two", "three")).exits(3)
    assert len(model.seen) == 1
    rows = json.loads(cli("forks", "demo", "--json").exits(0).out)["forks"]
    assert [(one["name"], one["at"], one["billed_usd"]) for one in rows] == [
        ("demo", None, None),
        ("early.jsonl.draft", 2, 0),
        ("late", 2, 0.002),
    ]
    cli("verify", "cassettes").exits(0)
    assert "fork: of demo.jsonl at step 2; prompt" in cli("show", "late").exits(0).out


def test_the_command_replays_a_recorded_post_and_sends_no_new_one(cli, project, serve):
    server = serve(lambda seen: shout(seen) if "chat" in seen.path else Answer({"ok": True}))
    script = f"""
        import os, urllib.request
        os.environ["MODEL_URL"] = {server.url!r}
        from client import ask
        urllib.request.urlopen({server.url!r} + "/refunds", ask("one").encode())
    """
    project.write("agent.py", script)

    def posts():
        return sum(seen.path == "/refunds" for seen in server.seen)

    cli("record", "demo", "--", *agent()).exits(0)
    cli("fork", "demo", "--at", 0, "-o", "same", "--", *agent()).exits(0)
    refused = cli("fork", "demo", "--at", 0, "-o", "new", "--reply", "other", "--", *agent()).exits(1)
    assert "--allow-effects" in refused.err and posts() == 1
    cli("fork", "demo", "--at", 0, "-o", "new", "--reply", "other", "--allow-effects", "--", *agent()).exits(
        0
    )
    assert posts() == 2
