"""Clients and processes that could slip past a tap."""

import asyncio
import json

import pytest

import harness
from tests.conformance.remote import Remote
from tests.conformance.taps import node


def test_an_aiohttp_session_that_is_older_than_the_run_and_outlives_it(tape, serve):
    import aiohttp

    server = serve(lambda seen: f"visit {len(server.seen)}")

    async def main():
        async with aiohttp.ClientSession() as session:

            async def get():
                async with session.get(server.url) as reply:
                    return await reply.text()

            results = [await get()]
            for record in ("all", "none"):
                with harness.Replay(tape.path, record=record) as replay:
                    results.append((await replay.arun(get)).output)
            return [*results, await get()]

    assert asyncio.run(main()) == ["visit 1", "visit 2", "visit 2", "visit 3"]


@pytest.mark.parametrize(
    "start",
    [
        "child_process.spawn(process.execPath, ['-e', CODE], {env: {}, stdio: 'inherit'})",
        "child_process.execFileSync(process.execPath, ['-e', CODE], {env: {}, stdio: 'inherit'})",
        "new worker_threads.Worker(CODE, {eval: true})",
    ],
    ids=["spawn", "execFileSync", "worker"],
)
def test_what_node_starts_stays_in_the_run(tape, serve, start):
    server = serve(lambda seen: "page")
    code = f"fetch('{server.url}').then((reply) => reply.text()).then(console.log)"
    run = tape.round_trip([node(), "-e", start.replace("CODE", json.dumps(code))])
    assert (run.output.strip(), len(server.seen)) == ("page", 1)


def test_node_speaks_any_protocol_to_a_live_host_and_its_http_is_journalled(tape, serve):
    server = serve(lambda seen: "page")
    code = f"""
        const raw = net.connect({server.port}, "127.0.0.1").end("GET /raw HTTP/1.0\\r\\n\\r\\n").resume();
        raw.on("close", () => http.get("{server.url}/tapped", (reply) => reply.pipe(process.stdout)));
    """
    run = tape.record([node(), "-e", code], live=[f"127.0.0.1:{server.port}"])
    assert [seen.path for seen in server.seen] == ["/raw", "/tapped"]
    assert (run.output, len(run.exchanges)) == ("page", 1)


def test_boto3_replays_on_a_machine_with_no_credentials(tape, serve, monkeypatch, tmp_path):
    import boto3

    server = serve(Remote(tmp_path / "signal").respond)

    def agent():
        client = boto3.Session().client("bedrock-runtime", "us-east-1", endpoint_url=server.url)
        reply = client.converse(modelId="scripted", messages=[{"role": "user", "content": [{"text": "hi"}]}])
        return reply["output"]["message"]["content"][0]["text"]

    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    for name in names:
        monkeypatch.setenv(name, "dummy")
    tape.record(agent)
    for name in names:
        monkeypatch.delenv(name)
    assert tape.replay(agent).output == "HI"


def test_node_skips_its_back_off_and_is_hung_if_it_has_no_time_limit(tape, serve):
    server = serve(lambda seen: "page")
    code = f"""
        const get = () => http.get("{server.url}", {{ agent: false }}, (reply) => reply.pipe(process.stdout));
        const began = Date.now();
        get().on("error", () => setTimeout(() => Date.now() - began > 3_599_000 && get(), 3_600_000));
    """
    command = [node(), "-e", code]
    tape.record(command)
    with harness.Replay(tape.path) as replay:
        assert replay.run(command, faults=["disconnect@tool"]).output == "page"
        assert replay.run(command, faults=["timeout@tool"]).status == "hung"
