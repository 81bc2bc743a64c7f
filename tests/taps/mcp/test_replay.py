import asyncio
import json
from pathlib import Path

import pytest

import harness
from harness.store import journals
from tests.taps.mcp.parts import mail, only, say, text

SECRET = "sk-" + "made" + "0up2" * 8
SCHEMA = Path(__file__).resolve().parents[3] / "docs" / "cassette.schema.json"


def records(tape):
    return [json.loads(line) for line in tape.path.read_text().splitlines()]


def tour(office, agreed=True):
    """One agent that uses all of the protocol, to keep the number of servers down."""
    from mcp.types import ElicitResult

    async def consent(context, params):
        await asyncio.sleep(0.05)
        seen.append(params.message)
        return ElicitResult(action="accept", content={"agreed": agreed})

    async def on_progress(done, total, message):
        seen.append(done)
        begun.set()

    async def on_message(message):
        if "list_changed" in getattr(message, "method", ""):
            rang.set()

    async def hear_the_bell(client):
        if office.way.endswith("legacy"):
            seen.append(await say(client, "ring_later"))
            await rang.wait()
        else:
            async with client.listen(tools_list_changed=True) as events:
                seen.append(await say(client, "ring_later"))
                await anext(aiter(events))

    async def work(client):
        seen.append(await say(client, "look_up", name="ada", password=SECRET))
        seen.append(text(await client.call_tool("count", {"to": 2}, progress_callback=on_progress)))
        seen.append(await say(client, "shred", name="memo"))
        seen.append((await client.call_tool("send", {"to": "nobody"})).is_error)
        seen.append((await client.read_resource("office://hours")).contents[0].text)
        begun.clear()
        pondering = asyncio.create_task(client.call_tool("ponder", progress_callback=on_progress))
        await begun.wait()
        pondering.cancel()
        await asyncio.wait([pondering])
        assert not rang.is_set()
        await hear_the_bell(client)
        return seen

    seen, begun, rang = [], asyncio.Event(), asyncio.Event()
    return office.agent(work, elicitation_callback=consent, message_handler=on_message)


def test_the_whole_protocol_replays_with_no_server(office, tape):
    import jsonschema

    recorded = tape.record(tour(office))
    ran = office.ran()
    run = tape.replay(tour(office))
    expected = ["ada@example.com", 1, 2, "2", "Shred it?", "shredded memo", True, "nine to five", 0, "soon"]
    assert run.output == recorded.output == expected
    assert (office.ran(), run.evidence) == (ran, "recorded")
    assert {exchange.kind for exchange in run.exchanges} == {"mcp"}
    run.expect.called("shred", times=1, arguments={"name": "memo"}).never_called("flag").no_residue()
    assert [effect.target for effect in run.effects if effect.applied] == ["shred"]
    assert [exchange.ending for exchange in run.exchanges if exchange.target == "ponder"] == ["stalled"]

    stored = tape.path.read_text()
    assert not any(word in stored for word in (SECRET, "progressToken", "jsonrpc", "mcp-session-id"))
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text()))
    assert all(map(validator.is_valid, records(tape)))
    reread = journals.load(run.journal_path).entries
    assert [(exchange.request, exchange.reply) for exchange in reread] == [
        (exchange.request, exchange.reply) for exchange in run.exchanges
    ]

    assert tape.replay(tour(office), record="missing").output == expected
    assert "agreed" in tape.miss(tour(office, agreed=False))


def test_lists_are_served_again_and_new_ids_match(office, mailed):
    async def fussy(client):
        for _ in range(3):
            await client.list_tools(cache_mode="bypass")
        return await mail(client)

    run = mailed.replay(office.agent(fussy))
    assert run.output == "sent to ada@example.com"
    run.expect.calls_under(3, "tool")


def test_a_list_is_never_left_over_but_a_call_is(office, mailed):
    assert mailed.replay(office.agent(mail, validate_tool_results=False)).status == "completed"
    message = mailed.miss(office.agent(lambda client: say(client, "look_up", name="ada")))
    assert "never asked for 1 recorded exchange" in message
    assert "send(to=" in message


def test_a_swallowed_miss_fails_the_run(office, mailed):
    async def careless(client):
        with pytest.raises(Exception, match=r"Miss at step"):
            await say(client, "look_up", name="bob")

    assert "[-ada-]{+bob+}" in mailed.miss(office.agent(careless))


@only("http-legacy")
def test_the_standing_get_is_no_exchange(office, mailed):
    """The SDK keeps a GET open beside its calls for as long as the session lasts."""
    run = mailed.replay(office.agent(mail))
    assert [exchange.target for exchange in run.exchanges] == ["initialize", "look_up", "tools/list", "send"]
    assert {exchange.ending for exchange in run.exchanges} == {"complete"}


@only("http-auto")
def test_annotations_mark_effects_and_declarations_beat_them(office, mailed):
    assert [effect.target for effect in mailed.replay(office.agent(mail)).effects] == ["send"]
    run = mailed.replay(office.agent(mail), reads=["send"], effects=["look_up"])
    assert [effect.target for effect in run.effects] == ["look_up"]
    with pytest.raises(harness.UsageError, match=r"'sned', which names no tool.*send"):
        mailed.replay(office.agent(mail), effects=["sned"])
    with pytest.raises(harness.UsageError, match="neither declared"):
        run.expect.never_called("sned")


@only("stdio-legacy", "http-legacy", "http-auto")
def test_only_a_live_tool_reaches_the_server(office, mailed):
    before = len(office.ran())
    run = mailed.replay(office.agent(mail), live=["look_up"])
    assert run.output == "sent to ada@example.com"
    assert [line for line in office.ran()[before:] if line != "started"] == ["look_up ada"]


@only("http-legacy")
def test_recording_what_is_missing_goes_on_in_the_same_session(office, mailed):
    async def longer(client):
        return [await mail(client), await say(client, "look_up", name="bob")]

    before = len(office.ran())
    mailed.replay(office.agent(longer), record="missing")
    assert mailed.replay(office.agent(longer)).output[1] == "bob@example.com"
    assert [line for line in office.ran()[before:] if line != "started"] == ["look_up bob"]


async def send(client, to):
    return await say(client, "send", to=to)


@only("stdio-auto")
def test_a_functions_call_is_its_child_and_a_real_death_is_recorded(office, tape):
    async def work(client):
        said = [await send(client, "ada@example.com"), await say(client, "look_up", name="bob")]
        with pytest.raises(Exception, match="Connection closed"):
            await say(client, "crash")
        return said

    run = tape.round_trip(office.agent(work), effects=[harness.Effect(send, skip=["client"])])
    assert [effect.kind for effect in run.effects] == ["function"]
    assert (run.exchanges[-1].target, run.exchanges[-1].ending) == ("crash", "dropped")


def test_a_server_that_cannot_start_is_named(tape):
    from mcp import Client, StdioServerParameters

    async def agent():
        async with Client(StdioServerParameters(command="no-such-server"), mode="legacy"):
            pass

    with pytest.raises(harness.CheckFailed, match="Cannot start the MCP server no-such-server"):
        tape.record(agent)
