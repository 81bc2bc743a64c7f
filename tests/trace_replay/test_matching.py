"""Model calls are matched on what a trace holds, and answered in the live request's dialect."""

import json
from dataclasses import replace
from decimal import Decimal

import openai
import pytest

import harness
from harness.core.conversation import Called, Returned, Said
from harness.core.trace import DATED_MODEL, HIDDEN, SYSTEM_PROMPT, ModelCall, TracedFailure, TracedRequest
from harness.core.usage import Usage
from harness.engine.traces.comparison import views
from harness.store import cassettes
from tests.support.provider import say
from tests.trace_replay import desk
from tests.trace_replay.conftest import DECLARED, PRICES


@pytest.mark.parametrize("agent", ["chat", "responses", "messages", "gemini", "bedrock", "ollama"])
def test_one_trace_answers_every_dialect(run, agent):
    done = run(getattr(desk, agent))
    assert (done.output, done.evidence, done.spend) == (desk.ANSWER, "trace", None)
    done.expect.called(desk.pay_back, times=1)
    assert desk.REALLY_RAN == []


def test_spend_comes_from_the_usage_in_the_trace(run, trace):
    desk.save(trace, desk.steps(usage=Usage("small-model", 1000, 100)))
    assert run().spend == Decimal("0.006")


@pytest.mark.parametrize(
    ("edit", "shown"),
    [
        ({"system": "You run the returns desk."}, "$.history[0].content: You run the [-refund-]{+returns+}"),
        ({"system": desk.SYSTEM + " "}, "$.history[0].content"),
        ({"model": "small-model-mini"}, "$.model"),
        ({"temperature": 1}, "$.temperature: [-0-]{+1+}"),
        ({"temperature": openai.omit}, "$.temperature: [-0-]"),
        ({"top_p": 0.5}, "$.top_p: {+0.5+}"),
        ({"tools": []}, "$.tools.look_up"),
        ({"run": lambda *call: desk.report(*call).replace("1250", "125")}, "[-1250-]{+125+}"),
    ],
)
def test_an_edit_to_what_the_trace_holds_is_a_miss(run, edit, shown):
    with pytest.raises(harness.Mismatch) as caught:
        run(lambda: desk.chat(**edit))
    assert shown in str(caught.value)


def test_unknown_fields_are_named_until_an_update_makes_matching_exact(run, trace):
    assert run(lambda: desk.chat(seed=1)).uncompared == ("seed",)
    run(lambda: desk.chat(seed=2), update=True)
    done = run(lambda: desk.chat(seed=2))
    assert (done.evidence, done.uncompared, done.spend) == ("recorded", (), None)
    assert cassettes.load(trace).header.trace.input == desk.TASK
    with pytest.raises(harness.Mismatch, match=r"\$\.seed"):
        run(lambda: desk.chat(seed=1))
    assert desk.REALLY_RAN == []


def test_an_update_that_misses_leaves_the_trace_alone(run, trace):
    before = trace.read_bytes()
    with pytest.raises(harness.Mismatch):
        run(lambda: desk.chat(system="Other."), update=True)
    assert trace.read_bytes() == before


def test_relaxed_matching_gives_stale_evidence(run):
    assert run(lambda: desk.chat(system="Other."), match="relaxed").evidence == "stale"


def test_volatile_values_are_bound(run, trace, monkeypatch):
    monkeypatch.setattr(desk, "SYSTEM", "Today is 2026-03-01.")
    desk.save(trace)
    today = f"Today is {cassettes.load(trace).header.recorded_at:%Y-%m-%d}."
    assert run(lambda: desk.chat(system=today), volatile=[r"\d{4}-\d\d-\d\d"]).output == desk.ANSWER


def test_clean_holds_prose_to_the_last_reply(run):
    assert run(lambda: f"Desk: {desk.chat()}").uncompared == ()
    assert run(lambda: len(desk.chat())).uncompared == ("output",)
    with pytest.raises(harness.CheckFailed, match="output differs"):
        run(lambda: desk.chat() and "Nothing was refunded.")


def test_a_failed_call_fails_once_with_its_message(run, trace):
    first = desk.steps()[0]
    failure = TracedFailure("Error code: 429 - {'error': {'message': 'Slow down.'}}", 429)
    desk.save(trace, [ModelCall(first.request, failure=failure), *desk.steps()])

    def agent():
        with pytest.raises(openai.RateLimitError, match=r"Slow down\."):
            desk.chat()
        return desk.chat()

    assert run(agent).output == desk.ANSWER


def test_an_embedding_is_refused_with_the_next_step(run):
    client = openai.OpenAI(base_url=desk.NOWHERE, api_key="none")
    with pytest.raises(harness.Mismatch, match="answers only chat calls"):
        run(lambda: client.embeddings.create(model="e", input="a"))


@pytest.mark.parametrize("signature", [None, "real"])
def test_a_live_fork_needs_real_thinking_signatures(trace, serve, tmp_path, signature):
    first, *rest = desk.steps()
    thought = {"text": "Hm.", "signature": signature}
    desk.save(trace, [replace(first, reply=replace(first.reply, reasoning=(thought,))), *rest])
    model = serve(lambda seen: say(seen, "Sorry."))

    def fork():
        with harness.Replay(trace, prices=PRICES, **DECLARED) as replay:
            return replay.fork(lambda: desk.messages(model.url), at=2, to=tmp_path / "fork.jsonl")

    if signature:
        assert fork().output == "Sorry."
        assert json.loads(model.seen[0].body)["messages"][1]["content"][0]["signature"] == "real"
    else:
        with pytest.raises(harness.Mismatch, match="signatures"):
            fork()
        assert model.seen == []


def history(*entries, **known):
    return TracedRequest(entries, **known)


CALLS = Called("a", "f", {"n": 1}), Called("b", "f", {"n": 2})
IMAGE = "https://example.com/cat.png"


@pytest.mark.parametrize(
    ("traced", "live", "is_match"),
    [
        (history(model="m-2024-07-18", unknown=(DATED_MODEL,)), history(model="m"), True),
        (history(model="m-mini-2024-07-18", unknown=(DATED_MODEL,)), history(model="m"), False),
        (history(model="m-2024-07-18"), history(model="m"), False),
        (history(defaults={"n": 1}), history(parameters={"n": 1}), True),
        (history(defaults={"n": 1}), history(parameters={"n": 2}), False),
        (history(unknown=(SYSTEM_PROMPT,)), history(Said("system", "x")), True),
        (history(), history(Said("system", "x")), False),
        (history(Said("user", HIDDEN)), history(Said("user", "x")), True),
        (history(Said("user", HIDDEN)), history(Said("system", "x")), False),
        (history(Said("user", {"uri": IMAGE})), history(Said("user", {"image_url": {"url": IMAGE}})), True),
        (history(Said("user", {"uri": IMAGE})), history(Said("user", {"image_url": {"url": "x"}})), False),
        (history(*CALLS, Returned("x", {"k": 1})), history(*CALLS, Returned("a", '{"k":1}')), True),
        (history(*CALLS, Returned("a", '{"k": 1}')), history(*CALLS, Returned("a", '{"k":1}')), False),
        (
            history(*CALLS, Returned("a", "1"), Returned("b", "2")),
            history(*CALLS, Returned("b", "2"), Returned("a", "1")),
            True,
        ),
        (
            history(*CALLS, Returned("a", "1"), Returned("b", "2")),
            history(*CALLS, Returned("b", "1"), Returned("a", "2")),
            False,
        ),
    ],
)
def test_the_rules_of_comparison(traced, live, is_match):
    old, new = views(traced, live, {})
    assert (old == new) is is_match
