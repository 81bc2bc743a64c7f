"""Tool calls that run as tasks, made with the SDK's client over stdio and HTTP."""

import sys

import pytest

import harness
from tests.support.server import Answer
from tests.taps.mcp import task_server


@pytest.fixture(params=["stdio", "http"])
def shop(request, serve, tmp_path):
    """Returns the agent for an order. `started` lists the tasks that the real server has started."""
    import mcp_types as types
    from mcp import Client, StdioServerParameters

    log = tmp_path / "log"
    server = task_server.TaskServer(log)

    def respond(seen):
        if seen.method != "POST":
            return Answer(status=405)
        return server.answer(seen.json) if "id" in seen.json else Answer(status=202)

    address = StdioServerParameters(command=sys.executable, args=[task_server.__file__, str(log)])
    if request.param == "http":
        address = serve(respond).url + "/mcp"

    def agent_for(order, fetches=True):
        async def agent():
            async with Client(address, mode="legacy") as client:
                # The SDK has the types for tasks, but its public calls reject a task in place of a result.
                send = client.session._dispatcher.send_raw_request
                params = {"name": "refund", "arguments": {"order": order}, "task": {"ttl": 60}}
                task = types.CreateTaskResult.model_validate(await send("tools/call", params)).task
                name = {"taskId": task.task_id}
                while task.status == "working":
                    task = types.GetTaskResult.model_validate(await send("tasks/get", name))
                if not fetches:
                    return task.status
                result = types.CallToolResult.model_validate(await send("tasks/result", name))
                return f"{task.status}: {result.content[0].text}"

        return agent

    agent_for.started = lambda: log.read_text().split()
    return agent_for


def test_a_task_is_one_call_with_its_real_result(tape, shop):
    for run in (tape.record(shop("A3")), tape.replay(shop("A3"), max_calls=3)):
        assert run.output == "completed: Refunded"
        run.expect.called("refund", times=1).calls_under(2)
        assert [(effect.reply.value["content"][0]["text"], effect.applied) for effect in run.effects] == [
            ("Refunded", True)
        ]
    assert shop.started() == ["A3"]


@pytest.mark.parametrize("fetches", [True, False])
def test_a_failed_task_is_not_applied(tape, shop, fetches):
    for run in (tape.record(shop("B7", fetches)), tape.replay(shop("B7", fetches))):
        assert run.output.startswith("failed")
        assert [effect.applied for effect in run.effects] == [False]


def test_tool_error_is_a_task_that_fails(tape, shop):
    tape.record(shop("A3"))
    run = tape.replay(
        shop("A3"), faults=["tool_error@refund"], outcome=lambda output: output.partition(":")[0]
    )
    assert (run.status, run.output) == ("failed", "failed: the tool failed")
    assert [effect.applied for effect in run.effects] == [False]
    assert shop.started() == ["A3"]


def test_a_fork_does_not_ask_the_real_server_about_a_replayed_task(tape, shop):
    tape.record(shop("A3"))
    with harness.Replay(tape.path) as replay:
        assert replay.fork(shop("A3"), at=1, to="f").output == "completed: Refunded"
    assert shop.started() == ["A3"]
