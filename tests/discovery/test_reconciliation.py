"""The tools that the model asks for are compared with those that were declared, found and intercepted."""

import json
import shutil
import socket
import sys
import warnings
from pathlib import Path

import httpx
import pytest

import harness
from tests.discovery import shop

FORMAT_1 = Path(__file__).with_name("scripted_format_1.jsonl")
"""shop.ask and its scripted model, recorded by release 1.0.0 with no tool declared."""
MCP_SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("shop")
server.tool(name="refund")(lambda order_id, cents: "refunded")
server.run()
"""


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
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("Ran 1 effect for real")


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

    with pytest.raises(harness.CheckFailed, match=r"(?s)new effect: refund\(.*allow_effects=True"):
        tape.replay(agent, record="missing")
    assert ledger() == []
    tape.replay(agent, record="missing", allow_effects=True)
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


@pytest.mark.parametrize("first", ["/refunds", "/v1/chat/completions"], ids=["HTTP", "a model"])
def test_inline_code_that_makes_a_recorded_call_first_cannot_write(tape, serve, ledger, first):
    def inline(name, arguments):
        if name != "refund":
            return shop.by_name(name, arguments)
        httpx.post(server.url + first, json={"model": "scripted", "messages": []})
        with shop.ledger().open("a") as file:
            file.write("inline\n")
        return "refunded"

    server = serve(lambda seen: shop.model(seen) if seen.json["messages"] else shop.say(seen, "noted"))
    tape.record(lambda: shop.ask(server.url, inline))
    with pytest.raises(harness.CheckFailed, match="refund, which nothing intercepts"):
        tape.replay(lambda: shop.ask(server.url, inline))
    assert ledger() == ["inline"]


def test_never_called_fails_if_other_code_made_the_calls_of_a_found_tool(tape, server):
    def inline(name, arguments):
        return httpx.post(server.url + "/refunds").text if name == "refund" else shop.by_name(name, arguments)

    with pytest.raises(harness.CheckFailed, match="refund was asked for"):
        tape.round_trip(lambda: shop.ask(server.url, inline)).expect.never_called("refund")


def test_watched_state_that_a_skipped_tool_would_change_proves_nothing(tape, agent):
    shop.ledger().touch()
    options = {"watch": [harness.Command(["cat", str(shop.ledger())])], "reads": ["get_order"]}
    tape.record(agent, **options)
    run = tape.replay(agent, faults=["status:500@model#3"], **options)
    with pytest.raises(harness.Inconclusive, match="under `live`, from: refund"):
        run.expect.no_residue()


def test_how_a_tool_reached_outside_is_redacted(tape, agent, monkeypatch, capsys):
    def refund(order_id, cents):
        with socket.create_connection(database.getsockname()) as connection:
            connection.send(b"\0\1")

    monkeypatch.setattr(shop, "refund", refund)
    with socket.create_server(("127.0.0.1", 0)) as database:
        address = f"127.0.0.1:{database.getsockname()[1]}"
        monkeypatch.setenv("DATABASE_SECRET", address)
        tape.record(agent)
    printed = capsys.readouterr().err
    assert "connected to __SECRET_" in printed
    assert address not in printed + tape.path.read_text()


def test_a_fork_does_not_store_a_tool_as_harmless_without_watching_it(tape, serve, ledger, tmp_path):
    def model(seen):
        return shop.say(seen, "No refund.") if is_recording and shop.tool_results(seen) else shop.model(seen)

    server, is_recording = serve(model), True
    tape.record(lambda: shop.ask(server.url))
    is_recording = False
    with harness.Replay(tape.path, answers={"refund": lambda order_id, cents: "refunded"}) as replay:
        tape.path = replay.fork(lambda: shop.ask(server.url), at=2, to=tmp_path / "fork.jsonl").cassette
    tape.replay(lambda: shop.ask(server.url)).expect.called("refund", times=1)
    assert ledger() == []


@pytest.mark.slow
def test_a_tool_whose_name_ends_in_that_of_an_mcp_tool_is_still_found(
    tape, serve, ledger, tmp_path, monkeypatch
):
    import mcp

    def issue_refund(order_id, cents):
        httpx.post(server.url + "/refunds")
        return shop.refund(order_id, cents)

    def model(seen):
        if seen.path == "/refunds" or shop.tool_results(seen):
            return "refunded" if seen.path == "/refunds" else shop.say(seen, "done")
        return shop.say(seen, calls=[("issue_refund", {"order_id": "A3", "cents": 1250})])

    async def agent():
        async with mcp.Client(
            mcp.StdioServerParameters(command=sys.executable, args=["-c", MCP_SERVER])
        ) as client:
            await client.list_tools()
            return shop.ask(server.url, lambda name, arguments: issue_refund(**arguments))

    server, offered = serve(model), shop.TOOLS[1]["function"]
    local = {"type": "function", "function": {**offered, "name": "issue_refund"}}
    monkeypatch.setattr(shop, "TOOLS", [shop.TOOLS[1], local])
    tape.round_trip(agent).expect.called("issue_refund", times=1)
    assert ledger() == ["A3 1250"]
