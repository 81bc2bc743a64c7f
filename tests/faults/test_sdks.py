"""What the real SDKs make of each fault, in process and through the proxy alike."""

import json
import sys
from itertools import pairwise
from typing import NamedTuple

import pytest

from harness import Replay
from harness.faults.kinds import BUILT_IN
from tests.faults import reactions
from tests.support.inspected import inspected
from tests.support.provider import last_user_text, say
from tests.support.server import Server

WHOLE = "The refund is 1250"
SORRY = "I'm sorry, but I can't help with that."
CALL = 'refund {"order_id": "A3", "cents": 1250}'
CUT = '{"order_id": "A3", "cents": 12'


class Case(NamedTuple):
    prompt: str
    stream: bool
    tries: int
    openai: object
    anthropic: object = None


CASES = {
    "timeout": Case("text", False, 3, "APITimeoutError"),
    "timeout:mid_stream": Case("text", True, 1, "APITimeoutError"),
    "hang": Case("text", False, 3, "APITimeoutError"),
    "delay:590": Case("text", False, 1, ["stop", WHOLE], ["end_turn", WHOLE]),
    "delay:610": Case("text", False, 3, "APITimeoutError"),
    "disconnect": Case("text", False, 3, "APIConnectionError"),
    "status:401": Case("text", False, 1, "AuthenticationError"),
    "status:403": Case("text", False, 1, "PermissionDeniedError"),
    "status:429:7": Case("text", False, 3, "RateLimitError"),
    "status:500": Case("text", False, 3, "InternalServerError"),
    "status:503": Case("text", False, 3, "InternalServerError", "ServiceUnavailableError"),
    "status:529": Case("text", False, 3, "InternalServerError", "OverloadedError"),
    "status:context_overflow": Case("text", False, 1, "BadRequestError"),
    "malformed:json": Case("text", False, 1, "JSONDecodeError"),
    "malformed:html": Case("text", False, 1, "str"),
    "malformed:empty": Case("text", False, 1, "ChatCompletion", "Message"),
    "cut_stream:text": Case("text", True, 1, [None, "The refund is 12"]),
    "cut_stream:arguments": Case("call", True, 1, [None, CUT]),
    "cut_stream:reset": Case("text", True, 1, "APIConnectionError"),
    "stream_error": Case("text", True, 1, "APIError", "APIStatusError"),
    "truncated": Case("call", True, 1, ["length", CUT], ["max_tokens", CUT]),
    "bad_arguments:json": Case(
        "call", True, 1, *([stop, '{order_id: "A3", "cents": 1250}'] for stop in ("tool_calls", "tool_use"))
    ),
    "bad_arguments:type": Case(
        "call", False, 1, *([stop, CALL.replace("1250", '"several"')] for stop in ("tool_calls", "tool_use"))
    ),
    "bad_arguments:missing": Case(
        "call", False, 1, *([stop, 'refund {"order_id": "A3"}'] for stop in ("tool_calls", "tool_use"))
    ),
    "unknown_tool": Case(
        "call",
        False,
        1,
        *([stop, CALL.replace("refund", "no_such_tool")] for stop in ("tool_calls", "tool_use")),
    ),
    "refusal": Case("text", False, 1, ["stop", SORRY], ["refusal", SORRY]),
    "loop": Case("call", False, 1, ["tool_calls", CALL], ["tool_use", CALL]),
    "usage": Case("text", False, 1, ["stop", WHOLE], ["end_turn", WHOLE]),
    "tool_error": Case("tool", False, 3, "InternalServerError"),
    "denied": Case("tool", False, 1, "PermissionDeniedError"),
    "lost_reply": Case("tool", False, 3, "APITimeoutError"),
    "lost_reply:reset": Case("tool", False, 3, "APIConnectionError"),
    "stop:mid_stream": Case("text", True, 1, ["stop", WHOLE], ["end_turn", WHOLE]),
}


def respond(seen):
    if seen.path.endswith("/things"):
        return {"made": True}
    if last_user_text(seen) == "text":
        return say(seen, WHOLE)
    return say(seen, calls=[("refund", {"order_id": "A3", "cents": 1250})])


@pytest.fixture(scope="module", params=["openai", "anthropic"])
def runs(request, tmp_path_factory):
    """One run each way holds every case. Its server is gone by then."""
    sdk, cassette = request.param, tmp_path_factory.mktemp("sdk") / "c.jsonl"
    asked = [case[:2] for case in CASES.values()]
    with Server(respond) as server, Replay(cassette, record="all") as replay:
        replay.run(lambda: reactions.react(sdk, server.url, asked))
    faults = [f"{name}@POST */case{number}/*#1+" for number, name in enumerate(CASES)]
    with inspected(cassette, faults=faults, stop=lambda: None) as replay:
        inside = replay.run(lambda: reactions.react(sdk, server.url, asked))
        child = replay.run([sys.executable, reactions.__file__, sdk, server.url, json.dumps(asked)])
    return sdk, {
        "in process": (inside, inside.output),
        "through the proxy": (child, json.loads(child.output)),
    }


def tries_of(run, name):
    return [entry for entry in run.exchanges if f"/case{list(CASES).index(name)}/" in entry.request.url]


@pytest.mark.slow
def test_each_fault_has_its_reaction(runs):
    sdk, ways = runs
    expected = {name: (getattr(case, sdk) or case.openai, case.tries) for name, case in CASES.items()}
    for way, (run, results) in ways.items():
        got = {name: (result, len(tries_of(run, name))) for name, result in zip(CASES, results, strict=True)}
        assert got == expected, way


def test_the_journal_shows_the_waits_that_the_sdk_chose(runs):
    for run, _ in runs[1].values():
        assert all(entry.ended - entry.started >= 599 for entry in tries_of(run, "timeout"))
        waits = [b.started - a.ended for a, b in pairwise(tries_of(run, "status:500"))]
        assert waits[0] >= 0.37 and waits[1] >= 0.74
        assert all(b.started - a.ended >= 7 for a, b in pairwise(tries_of(run, "status:429:7")))


def test_a_lost_reply_is_applied_and_a_failure_is_not(runs):
    for run, _ in runs[1].values():
        states = {
            name: {(entry.applied, entry.acknowledged, entry.denied) for entry in tries_of(run, name)}
            for name in ("lost_reply", "tool_error", "denied")
        }
        assert states == {
            "lost_reply": {(True, False, False)},
            "tool_error": {(False, False, False)},
            "denied": {(False, False, True)},
        }


def test_no_fault_is_left_out():
    # These strike a process, not a call. tests/crashes and tests/taps/mcp try them with real SDKs.
    of_a_process = {"crash", "redeliver", "server_dies"}
    # These reach into the calls that follow. tests/controls tries them with real SDKs.
    of_a_run = {"expired", "forget"}
    covered = {name.partition(":")[0] for name in CASES}
    assert covered >= {kind.name for kind in BUILT_IN} - of_a_process - of_a_run
