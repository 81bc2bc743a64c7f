"""The spend gate, for a model whose price is unknown."""

import pytest

import harness
from harness.report import traces
from harness.report.gates import compare
from harness.runner.options import Options
from harness.store import cassettes
from tests.refresh.store import chat
from tests.support.provider import say


@pytest.mark.parametrize(
    ("usage", "verdict"),
    [
        ({}, "pass"),
        ({"prompt_tokens": 105}, "pass"),
        ({"prompt_tokens": 20, "completion_tokens": 30}, "fail"),
        ({"prompt_tokens_details": {"cached_tokens": 0}}, "fail"),
        ({"completion_tokens": None}, "fail"),
    ],
)
def test_the_tokens_decide(tape, serve, usage, verdict):
    used = {"prompt_tokens": 100, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 10}}

    def answer(seen):
        reply = say(seen, "Hello")
        reply.body["usage"] = used
        return reply

    def record():
        with harness.Replay(tape.path, record="all") as replay:
            replay.run(lambda: chat(server.url, [{"role": "user", "content": "Hi"}], False, ()))
        return cassettes.load(tape.path)

    server = serve(answer)
    old = record()
    used |= usage
    new = record()
    journal = traces.from_cassette(new, {}).journal
    spend = compare(tape.path, "main", old, new, journal, (), Options())["gates"][0]
    assert (spend["after"], spend["verdict"]) == ("unknown", verdict)
