"""Whatever a provider charges for appears in the bill, or the bill is unknown."""

import json
import socket
from contextlib import nullcontext
from decimal import Decimal

import openai
import pytest

import harness
from harness.taps.inside.scope import current
from tests.support.cli import Project, agent, shout

CALL = Decimal("0.002")
PRICES = {"scripted": {"input": 10, "output": 50}}


@pytest.fixture
def model(serve):
    return serve(shout)


@pytest.fixture
def host(model):
    return f"127.0.0.1:{model.port}"


@pytest.fixture
def ask(model):
    with openai.OpenAI(base_url=f"{model.url}/v1", api_key="dummy", max_retries=0) as client:

        def ask(text="hello"):
            reply = client.chat.completions.create(
                model="scripted", messages=[{"role": "user", "content": text}]
            )
            return reply.choices[0].message.content

        yield ask


def assert_bill_is_true(run, model):
    assert model.seen
    assert run.billed == CALL * len(model.seen)
    model.seen.clear()


def test_a_live_model_host_is_billed_in_every_kind_of_run(tape, model, host, ask, tmp_path):
    options = {"live": [host], "prices": PRICES}

    def task():
        return ask(ask())

    assert_bill_is_true(tape.record(task, **options), model)
    replayed = tape.replay(task, **options)
    assert replayed.evidence == "live"
    assert_bill_is_true(replayed, model)
    with harness.Replay(tape.path, **options) as replay:
        assert_bill_is_true(replay.trials(task, n=2, max_spend=1), model)
        assert_bill_is_true(replay.fork(task, at=1, to=tmp_path / "fork.jsonl"), model)


def test_a_live_model_without_a_price_passes_no_ceiling(tape, host, ask):
    tape.record(ask, live=[host])
    assert tape.replay(ask, live=[host]).billed is None
    with pytest.raises(harness.CheckFailed, match="cannot be enforced"):
        tape.replay(ask, live=[host], max_spend=100)


def test_a_model_call_inside_a_tool_is_billed_when_it_is_sent(tape, model, host, ask):
    def summarise(text):
        return ask(text)

    def task():
        return summarise("report")

    assert_bill_is_true(tape.record(task, reads=[summarise], prices=PRICES), model)
    assert (tape.replay(task, reads=[summarise]).billed, model.seen) == (0, [])
    assert_bill_is_true(tape.record(task, live=[summarise], prices=PRICES), model)
    assert (tape.replay(task, live=[summarise]).billed, model.seen) == (0, [])
    assert_bill_is_true(tape.replay(task, live=[summarise, host]), model)


def test_a_live_model_host_stops_at_the_ceiling_of_a_branch(tape, model, host, ask):
    def step():
        return "done"

    def task():
        with pytest.raises(TimeoutError) if is_faulted else nullcontext():
            step()
        return [ask() for _ in range(5)]

    options = {"live": [host], "prices": PRICES, "reads": [step]}
    is_faulted = False
    tape.record(task, **options)
    model.seen.clear()
    is_faulted = True
    with pytest.raises(harness.Inconclusive, match="reaches the ceiling"):
        tape.replay(
            task, record="branches", faults=["timeout@step"], max_spend=0.003, **options
        ).expect.completed()
    assert len(model.seen) == 2


def test_plain_traffic_to_a_live_database_is_free(tape, ask):
    with socket.create_server(("127.0.0.1", 0)) as database:

        def task():
            with socket.create_connection(database.getsockname()) as connection:
                connection.sendall(b"*1\r\n$4\r\nPING\r\n")
            current().owner.note_unread_traffic("db.example.com:27017")
            return ask()

        options = {"live": [f"127.0.0.1:{database.getsockname()[1]}"], "prices": PRICES, "max_spend": 1}
        assert tape.record(task, **options).billed == CALL
        assert tape.replay(task, **options).billed == 0


def test_unread_traffic_passes_no_limit(tape, ask):
    def task():
        answer = ask()
        current().owner.note_unread_traffic("models.example.com:443")
        return answer

    tape.record(task, prices=PRICES)
    run = tape.replay(task)
    assert (run.billed, run.spend, run.evidence) == (None, None, "live")
    for check in (
        lambda: run.expect.spend_under(100),
        lambda: run.expect.tokens_under(10**9),
        lambda: tape.replay(task, max_spend=100),
        lambda: harness.Replay(tape.path).trials(task, n=2, max_spend=100),
    ):
        with pytest.raises(harness.CheckFailed, match=r"could not read the traffic to models\.example\.com"):
            check()


UNREAD_EVAL = """
from client import ask
from harness.taps.inside.scope import current

def test_it(replay):
    replay.run(lambda: [ask("hello"), current().owner.note_unread_traffic("models.example.com:443")])
"""


@pytest.mark.slow
def test_every_report_says_that_the_bill_is_unknown(tmp_path, model):
    project = Project(tmp_path, model)
    project.write("test_it.py", UNREAD_EVAL)
    reports = ["--harness-json=out.json", "--harness-summary=out.md", "--harness-report=out.html"]
    done = project.pytest("--harness-record=all", *reports, key=True).exits(0)
    assert "billed unknown" in done.out
    assert "billed unknown" in (project / "out.md").read_text()
    assert json.loads((project / "out.json").read_text())["totals"]["billed_usd"] is None
    shown = project.shown(project.journals()[-1])
    assert (shown["totals"]["cost_usd"], shown["evidence"]) == (None, "live")


@pytest.mark.slow
def test_a_sweep_of_a_command_says_what_a_live_host_cost(tmp_path, model, host):
    project = Project(tmp_path, model)
    project.record("c", agent("one"), "--live", host).exits(0)
    model.seen.clear()
    done = project.harness(
        "sweep", "c", "--live", host, "--fault", "status:500", "--", *agent("one"), key=True
    )
    assert model.seen
    assert f"billed ${CALL * len(model.seen)}" in done.err
