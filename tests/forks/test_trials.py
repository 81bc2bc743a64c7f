import asyncio
import json
from dataclasses import replace
from decimal import Decimal

import pytest

import harness
from harness.checks import rates
from harness.store import cassettes
from tests.forks import shop
from tests.forks.shop import LOOK, PAY, RAN
from tests.support.cli import agent
from tests.support.server import Answer

GOOD, REWORDED, LAZY = [LOOK, PAY, "Refunded A3"], [LOOK, LOOK, PAY, "A3 is paid"], [LOOK, "No"]


def check(run):
    run.expect.completed().found(["A3"]).called("refund", times=1)


def test_the_figures():
    assert rates.interval(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert rates.interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert rates.interval(10, 10) == pytest.approx((0.7225, 1), abs=1e-4)
    assert [rates.pass_hat(3, 4, k) for k in (1, 2, 3, 4)] == [0.75, 0.5, 0.25, 0]


def test_the_model_is_live_and_the_tools_are_recorded(recorded, task, script, upstream):
    before, script.plans = recorded.cassette.read_bytes(), [GOOD, REWORDED, LAZY, GOOD]
    trials = recorded.trials(task, check, n=4, max_spend=1, min_pass_rate=0.75, params={"temperature": 1})
    assert [one.verdict for one in trials.results] == ["pass", "pass", "fail", "pass"]
    assert (trials.pass_rate, trials.pass_hat(2), trials.billed) == (0.75, 0.5, Decimal("0.024"))
    assert [seen.json["temperature"] for seen in upstream.seen] == [1] * 12 and RAN == []
    assert [*recorded.cassette.parent.iterdir()] == [recorded.cassette]
    assert recorded.cassette.read_bytes() == before


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        (LAZY, "fail: clean"),
        ([LOOK, PAY, PAY, "Refunded A3"], "fail: no_duplicate_effects"),
        ([("get_order", {"order_id": "B7"}), "?"], "inconclusive: At step 1 .* does not hold"),
        ([LOOK, PAY, LOOK, "Refunded A3"], "inconclusive: .* a different set of effects"),
        ([("refund", {"order_id": "B7", "cents": 1}), "?"], "inconclusive: .* a new effect"),
        ([("no_such_tool", {})], "fail: KeyError"),
        ([Answer({}, status=529)], "inconclusive: .*HTTP 529"),
    ],
)
def test_whatever_does_not_pass_counts_against_the_gate(recorded, task, script, plan, words):
    script.plans = [GOOD, plan]
    with pytest.raises(AssertionError, match=f"(?s)1 of 2, is under the minimum of 100%.*{words}"):
        recorded.trials(task, n=2, max_spend=1)
    assert RAN == []


def test_a_check_that_returns_false_fails(recorded, task):
    with pytest.raises(AssertionError, match="returned False"):
        asyncio.run(recorded.atrials(task, lambda run: run.output == "other", n=1, max_spend=1))


def test_one_ceiling_covers_all_the_trials_and_a_short_set_fails(recorded, task, upstream):
    with pytest.raises(AssertionError, match=r"Only 1 of 5 trials .* ceiling of \$0.01"):
        recorded.trials(task, n=5, max_spend="0.01", min_pass_rate=0)
    assert len(upstream.seen) == 5


def test_an_unknown_price_or_a_refused_key_stops_the_set(recorded, task, script, upstream):
    with pytest.raises(AssertionError, match=r"Only 0 of 5.*price of unpriced"):
        recorded.trials(task, n=5, max_spend=1, model="unpriced")
    script.plan = [Answer({}, status=401)]
    with pytest.raises(AssertionError, match=r"Only 0 of 5.*HTTP 401"):
        recorded.trials(task, n=5, max_spend=1, min_pass_rate=0)
    assert len(upstream.seen) == 2


@pytest.mark.parametrize(
    "given", [{"max_spend": None}, {"n": 0}, {"min_pass_rate": 90}, {"faults": ["timeout@model"]}]
)
def test_bad_usage_pays_nothing(recorded, task, upstream, given):
    with pytest.raises(harness.UsageError):
        recorded.trials(task, **{"n": 2, "max_spend": 1, **given})
    assert upstream.seen == []


def test_trials_need_a_check_or_a_stored_outcome(recorded, task, upstream):
    cassettes.save(recorded.cassette, replace(cassettes.load(recorded.cassette), outcome=None))
    with pytest.raises(harness.UsageError, match="Give a check"):
        recorded.trials(task, n=1, max_spend=1)
    assert upstream.seen == []


def test_a_tool_that_is_not_recorded_cannot_reach_outside(tmp_path, task, monkeypatch):
    def refund(order_id, cents):
        with (tmp_path / "ledger").open("a") as ledger:
            ledger.write("paid\n")
        return {"refunded": cents}

    monkeypatch.setattr(shop, "refund", refund)
    replay = harness.Replay(tmp_path / "c.jsonl", prices=shop.PRICES)
    replay.run(task, record="all")
    with pytest.raises(harness.CheckFailed, match="refund"):
        replay.trials(task, n=1, max_spend=1)
    with pytest.raises(harness.CheckFailed, match="refund"):
        replay.fork(task, at=1, to=tmp_path / "f.jsonl")
    assert (tmp_path / "ledger").read_text() == "paid\n"


def test_the_command(cli, model):
    cli("record", "demo", "--", *agent("one")).exits(0)
    done = cli("trials", "demo", "-n", 2, "--max-spend", 1, "--json", "--", *agent("one")).exits(0)
    assert json.loads(done.out)["pass_hat"] == {"1": 1, "2": 1} and len(model.seen) == 3
    done = cli("trials", "demo", "-n", 1, "--max-spend", 1, "--found", "TWO", "--", *agent("one")).exits(1)
    assert "Missing: TWO" in done.err
    cli("trials", "demo", "-n", 2, "--", *agent("one")).refuses("max_spend")
