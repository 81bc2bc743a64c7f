"""The tools that the model asks for are compared with those that were declared, found and intercepted."""

import json
import shutil
import warnings
from pathlib import Path

import httpx
import pytest

import harness
from tests.discovery import shop

FORMAT_1 = Path(__file__).with_name("scripted_format_1.jsonl")
"""shop.ask and its scripted model, recorded by release 1.0.0 with no tool declared."""


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGER", str(tmp_path / "ledger"))
    shop.ledger().touch()
    return lambda: shop.ledger().read_text().splitlines()


@pytest.fixture
def server(serve, ledger):
    return serve(shop.model)


@pytest.fixture
def agent(server):
    return lambda: shop.ask(server.url)


def test_an_undeclared_effect_is_found_and_does_not_run(tape, agent, ledger):
    run = tape.round_trip(agent)
    assert ledger() == ["A3 1250"]
    run.expect.called("refund", times=1, arguments={"cents": 1250}).called(shop.get_order, before=shop.refund)
    with pytest.raises(harness.CheckFailed, match="refund was called at step 3"):
        run.expect.never_called("refund")


def test_a_recording_prints_its_tools_and_suggests_only_reads(tape, agent, capsys):
    tape.record(agent)
    printed = capsys.readouterr().err
    assert "get_order runs in a replay" in printed
    assert "refund is answered from the cassette in a replay, because it wrote" in printed
    assert printed.endswith('reads=["get_order"]\n')

    tape.replay(agent)
    tape.record(agent, reads=["get_order"], effects=["refund"])
    assert capsys.readouterr().err == ""


def test_a_discovered_tool_is_an_effect_until_it_is_listed_as_a_read(tape, agent):
    tape.record(agent)
    assert [effect.target for effect in tape.replay(agent).effects] == ["get_order", "refund"]
    assert [effect.target for effect in tape.replay(agent, reads=["get_order"]).effects] == ["refund"]


def test_a_finding_says_that_it_took_the_tool_for_an_effect(tape, server, agent):
    def stops_at_an_error():
        try:
            return agent()
        except Exception:
            raise RuntimeError("gave up") from None

    tape.record(stops_at_an_error)
    run = tape.replay(stops_at_an_error, faults=["status:500@model#2"])
    with pytest.raises(harness.CheckFailed, match=r'effect by default.*reads=\["get_order"\]'):
        run.expect.rolled_back()
    tape.replay(stops_at_an_error, faults=["status:500@model#2"], reads=["get_order"]).expect.rolled_back()


def test_a_discovered_tool_takes_faults_by_the_name_that_the_model_sees(tape, server, ledger):
    def retries(name, arguments):
        try:
            return shop.by_name(name, arguments)
        except (TimeoutError, ConnectionError):
            return shop.by_name(name, arguments)

    tape.record(lambda: shop.ask(server.url, retries))
    run = tape.replay(lambda: shop.ask(server.url, retries), faults=["lost_reply@refund"])
    with pytest.raises(harness.CheckFailed, match="2 times"):
        run.expect.no_duplicate_effects()
    assert ledger() == ["A3 1250"]


def test_a_live_tool_runs(tape, agent, ledger):
    tape.record(agent, live=["refund"])
    tape.replay(agent, live=["refund"])
    assert ledger() == ["A3 1250"] * 2


def test_a_misspelt_name_is_refused(tape, agent):
    tape.record(agent)
    with pytest.raises(harness.UsageError, match="'get_ordre', which names no tool"):
        tape.replay(agent, reads=["get_ordre"])


@pytest.mark.parametrize("options", [{}, {"effects": [shop.refund]}], ids=["discovered", "declared"])
def test_a_call_that_the_agent_refuses_is_no_alarm(tape, server, ledger, options):
    def needs_approval(name, arguments):
        return "denied" if name == "refund" else shop.by_name(name, arguments)

    with warnings.catch_warnings():
        warnings.simplefilter("error", harness.UnseenTool)
        run = tape.round_trip(lambda: shop.ask(server.url, needs_approval), **options)
    run.expect.never_called("refund")
    assert ledger() == []


def test_other_code_that_runs_in_place_of_a_found_tool_cannot_write(tape, server, ledger):
    def inline(name, arguments):
        if name != "refund":
            return shop.by_name(name, arguments)
        with shop.ledger().open("a") as file:
            file.write("inline\n")
        return "refunded"

    tape.record(lambda: shop.ask(server.url, inline))
    with pytest.raises(harness.CheckFailed, match="refund"):
        tape.replay(lambda: shop.ask(server.url, inline))
    assert ledger() == ["inline"]


def test_a_tool_with_no_function_ends_the_replay_before_the_reply(tape, serve, ledger):
    def model(seen):
        return (
            shop.say(seen, "done") if shop.tool_results(seen) else shop.say(seen, calls=[("wipe_disk", {})])
        )

    def agent():
        body = {
            "model": "scripted",
            "messages": [{"role": "user", "content": "tidy"}],
            "tools": [{"type": "function", "function": {"name": "wipe_disk", "parameters": {}}}],
        }
        message = httpx.post(url, json=body).json()["choices"][0]["message"]
        replies.append(message)
        body["messages"] += [
            message,
            {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "wiped"},
        ]
        return httpx.post(url, json=body).json()["choices"][0]["message"]["content"]

    url, replies = serve(model).url + "/v1/chat/completions", []
    with pytest.warns(harness.UnseenTool, match="wipe_disk ran with nothing intercepting it"):
        tape.record(agent)
    with pytest.raises(harness.CheckFailed, match=r'would really run.*live=\["wipe_disk"\]'):
        tape.replay(agent)
    assert len(replies) == 1
    assert tape.replay(agent, live=["wipe_disk"]).output == "done"


def test_a_cassette_of_format_1_fails_with_the_step_that_upgrades_it(tape, server, agent, ledger):
    shutil.copy(FORMAT_1, tape.path)
    with pytest.raises(harness.CheckFailed, match=r"(?s)refund.*record=.missing"):
        tape.replay(agent)
    assert ledger() == []

    tape.replay(agent, record="missing")
    assert server.seen == []
    tape.replay(agent).expect.called("refund", times=1)
    assert ledger() == ["A3 1250"]
    header = json.loads(tape.path.read_text().splitlines()[0])
    assert [tool["name"] for tool in header["tools"]] == ["get_order", "refund"]


def test_a_cassette_of_format_1_replays_tools_that_only_compute(tape, server, monkeypatch):
    def refund(order_id, cents):
        return "refunded"

    shutil.copy(FORMAT_1, tape.path)
    monkeypatch.setattr(shop, "refund", refund)
    assert tape.replay(lambda: shop.ask(server.url)).output == '"refunded"'


def test_a_tool_that_no_request_offers_is_found_in_a_replay_and_blocked(tape, agent, ledger, monkeypatch):
    monkeypatch.setattr(shop, "TOOLS", [])
    tape.record(agent)
    with pytest.raises(harness.CheckFailed, match=r"refund reached outside.*effects=\[refund\]"):
        tape.replay(agent)
    tape.round_trip(agent, effects=[shop.refund]).expect.called("refund", times=1)
    assert ledger() == ["A3 1250"] * 2
