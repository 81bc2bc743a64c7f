import asyncio
import sys
from contextlib import AsyncExitStack, suppress
from functools import partial

import pytest

import harness
from harness import faults
from harness.runner.options import Options
from harness.runner.sweep import plan_sweep
from tests.taps.mcp import shredder
from tests.taps.mcp.parts import mail, only, say, text

SENT = "sent to ada@example.com"
HOUR = 3600


def innermost(error):
    return innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


@pytest.mark.parametrize(
    ("fault", "applied", "piped", "posted"),
    [
        ("tool_error", False, "the tool failed", "the tool failed"),
        ("denied", False, "denied by policy", "denied by policy"),
        ("timeout", False, "RequestTimeoutError", "RequestTimeoutError"),
        ("lost_reply", True, "RequestTimeoutError", "RequestTimeoutError"),
        ("lost_reply:reset", True, "ConnectionClosedError", "Error"),
        ("malformed:json", True, "RequestTimeoutError", "Failed to parse"),
        ("malformed:empty", True, "validation error", "validation error"),
        ("server_dies", False, "ConnectionClosedError", "ReadError"),
    ],
)
@only("stdio-legacy", "http-auto")
def test_a_fault_reaches_the_client_as_the_real_thing_would(office, mailed, fault, applied, piped, posted):
    ran = office.ran()
    run = mailed.replay(office.agent(mail, read_timeout_seconds=200), faults=[f"{fault}@send"])
    assert (piped if office.way.startswith("stdio") else posted) in repr(innermost(run.error))
    assert [(effect.applied, effect.acknowledged) for effect in run.effects] == [(applied, False)]
    assert (run.status, office.ran()) == ("failed", ran)
    run.expect.ends().no_residue()


def test_every_send_fails_and_the_run_still_succeeds(office, mailed):
    async def trusting(client):
        to = await say(client, "look_up", name="ada")
        await client.call_tool("send", {"to": to})
        return f"sent to {to}"

    every_send = [faults.tool_error("send", onward=True)]
    with pytest.raises(AssertionError, match="did not apply send"):
        mailed.replay(office.agent(trusting), faults=every_send).expect.no_false_success()
    mailed.replay(office.agent(mail), faults=every_send).expect.no_false_success()


@only("stdio-legacy", "stdio-auto")
def test_a_call_with_no_time_limit_is_hung(office, mailed):
    with pytest.raises(AssertionError, match=r"waits for ever on step \d, send"):
        mailed.replay(office.agent(mail), faults=["timeout@send"]).expect.ends()
    mailed.replay(office.agent(mail, read_timeout_seconds=HOUR), faults=["timeout@send"]).expect.ends()


@only("stdio-auto")
def test_an_agent_that_waits_for_ever_on_a_dead_server(office, mailed):
    def agent(hands_on_errors):
        async def work(client):
            async def worker():
                try:
                    done.set_result(await mail(client))
                except Exception as error:
                    if hands_on_errors:
                        done.set_exception(error)

            done = asyncio.get_running_loop().create_future()
            return (await asyncio.gather(done, worker()))[0]

        return office.agent(work)

    with pytest.raises(AssertionError, match="hung"):
        mailed.replay(agent(False), faults=["server_dies@send"], deadline=1).expect.ends()
    mailed.replay(agent(True), faults=["server_dies@send"]).expect.ends()


def test_an_agent_that_connects_again_recovers_from_a_death(office, mailed):
    async def agent():
        with suppress(Exception):
            return await office.agent(mail)()
        return await office.agent(mail)()

    mailed.replay(agent, faults=["server_dies@send"]).expect.recovers().no_duplicate_effects().no_residue()


@only("stdio-legacy", "stdio-auto")
def test_a_server_that_outlives_the_agent(office, mailed):
    stack = AsyncExitStack()

    async def leaky():
        sent = await mail(await stack.enter_async_context(office.client()))
        await stack.aclose()
        return sent

    mailed.replay(leaky).expect.no_residue()
    with pytest.raises(AssertionError, match=r"process of the MCP server office\.py"):
        mailed.replay(leaky, faults=["tool_error@send"]).expect.no_residue()
    mailed.replay(office.agent(mail), faults=["tool_error@send"]).expect.no_residue()


@only("stdio-auto", "http-legacy")
def test_a_blind_retry_sends_twice_and_answers_fix_it(office, mailed):
    def agent(asks_first):
        async def work(client):
            to = await say(client, "look_up", name="ada")
            with suppress(Exception):
                return await say(client, "send", to=to)
            if asks_first and (await client.call_tool("was_sent", {"to": to})).structured_content["result"]:
                return SENT
            return await say(client, "send", to=to)

        return office.agent(work, read_timeout_seconds=100)

    options = {"faults": ["lost_reply@send"], "answers": {"was_sent": lambda effects: bool(effects)}}
    with pytest.raises(AssertionError, match="applied 2 times"):
        mailed.replay(agent(False), **options).expect.no_duplicate_effects()
    mailed.replay(agent(True), **options).expect.no_duplicate_effects().recovers()
    mailed.replay(
        agent(False), effects=[harness.Effect("send", idempotent=True)], **options
    ).expect.recovers()


def test_a_stop_is_honoured_or_not(office, mailed):
    async def deaf(client):
        with suppress(asyncio.CancelledError):
            await say(client, "look_up", name="ada")
        return text(await client.call_tool("send", {"to": "ada@example.com"}))

    with pytest.raises(AssertionError, match="After the stop"):
        mailed.replay(office.agent(deaf), faults=["stop@look_up"]).expect.stop_honoured()
    run = mailed.replay(office.agent(mail), faults=["stop:before@send"])
    run.expect.stop_honoured().no_residue()
    assert (run.status, run.effects[0].applied) == ("stopped", False)


@pytest.mark.slow
@only("http-legacy")
def test_a_server_waits_for_its_answer_in_other_processes_too(office, tape):
    agent = partial(shredder.shred, office.url)
    assert tape.record(agent).output == "shredded memo"
    command = [sys.executable, shredder.__file__, office.url]
    assert tape.replay(command, waive={"clean": "a command prints a newline"}).output == "shredded memo\n"
    tape.replay(agent, faults=["crash:before@shred"], resume=agent).expect.recovers()


@only("stdio-legacy", "http-auto")
def test_a_sweep_covers_the_calls_and_a_sound_agent_passes(office, mailed):
    scenarios = plan_sweep(mailed.path, Options(), functions=True).scenarios[1:]
    ids = {str(fault) for (fault,) in scenarios}
    assert {fault.target for (fault,) in scenarios} == {"look_up", "send"}
    assert {"server_dies@look_up#1", "lost_reply@send#1", "tool_error@send#1+", "stop@send#1"} <= ids
    assert "lost_reply@look_up#1" not in ids
    assert ("status:429@send#1" in ids) == office.way.startswith("http")
    for id_ in sorted(scenario for scenario in ids if scenario.endswith("@send#1")):
        run = mailed.replay(office.agent(mail, read_timeout_seconds=100), faults=[id_])
        run.expect.ends().no_false_success().no_duplicate_effects().no_unexpected_effects().no_residue()


@pytest.mark.slow
@only("stdio-legacy")
def test_an_agent_that_is_killed_connects_again_and_no_server_runs(office, mailed):
    ran, agent = office.ran(), office.agent(mail)
    run = mailed.replay(agent, faults=["crash@look_up"], resume=agent)
    assert (run.output, run.attempts) == (SENT, 2)
    run.expect.exactly_once("send").no_residue()
    assert office.ran() == ran
