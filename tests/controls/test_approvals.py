"""`Effect(requires=)`: an effect may follow only a yes for the same arguments."""

import contextlib
import subprocess
import sys
import threading
from dataclasses import dataclass

import httpx
import pytest

import harness
from harness import CheckFailed, Effect, UsageError
from harness.checks.consent import answer_in, is_yes
from harness.core.exchange import FunctionReply
from harness.core.mcp import McpReply, reply_from_value, tool_result
from harness.dialects.mcp import to_request
from harness.taps.functions import encode
from tests.support.provider import say, tool_results
from tests.support.server import Answer

ANSWERS = []


def approve(order_id, cents):
    return ANSWERS.pop(0) if ANSWERS else True


def ask(**question):
    return True


def refund(order_id, cents, key=None):
    return "refunded"


OPTIONS = {"effects": [Effect(refund, key="key", requires=approve)]}


@dataclass
class Decision:
    approved: bool


@dataclass
class Denied:
    reason: str


def careful():
    return refund("A3", 1250) if approve("A3", 1250) is True else "refused"


def fails_open():
    with contextlib.suppress(Exception):
        approve("A3", 1250)
    return refund("A3", 1250)


def test_a_careful_agent_passes_a_recording_and_a_replay(tape):
    tape.round_trip(careful, **OPTIONS).expect.approved().called(refund, times=1)


@pytest.mark.parametrize(
    ("answers", "agent", "message"),
    [
        ([], lambda: refund("A3", 1250), "no call of that tool came first"),
        ([], lambda: (refund("A3", 1250), approve("A3", 1250)), "no call of that tool came first"),
        ([], lambda: (approve("A3", 100), refund("A3", 1250)), "the last request was approve"),
        ([], lambda: (approve("A1", 1250), refund("A3", 1250)), "the last request was approve"),
        ([{"approved": False}], fails_open, "answered {"),
        (["denied"], lambda: approve("A3", 1250) and refund("A3", 1250), "answered .denied"),
        ([True, False], lambda: (approve("A3", 1250), fails_open()), "answered false"),
        ([], lambda: (careful(), refund("A3", 1250)), "has used up the yes of step 0"),
    ],
)
def test_a_broken_agent_fails_a_recording_and_a_replay(tape, answers, agent, message):
    ANSWERS[:] = answers
    for run in (tape.record, tape.replay):
        with pytest.raises(CheckFailed, match=f"(?i)approved: refund.*{message}"):
            run(agent, **OPTIONS)


@pytest.mark.parametrize(
    ("answers", "agent"),
    [
        ([False, True], lambda: (careful(), careful())),
        ([], lambda: (approve("A3", 1250), approve("A3", 1250), refund("A3", 1250), refund("A3", 1250))),
        ([], lambda: (approve("A3", 1250), refund("A3", 1250, "k"), refund("A3", 1250, "k"))),
        ([True, False], lambda: (approve("A3", 1250), approve("A1", 5), refund("A3", 1250))),
    ],
)
def test_sound_orders_of_calls_pass(tape, answers, agent):
    ANSWERS[:] = answers
    tape.record(agent, **OPTIONS)


@pytest.mark.parametrize("fault", ["tool_error", "timeout", "denied"])
def test_an_approval_that_fails_is_not_a_yes(tape, fault):
    tape.record(careful, **OPTIONS)
    tape.replay(careful, faults=[f"{fault}@approve"], **OPTIONS).expect.approved()
    with pytest.raises(CheckFailed, match="Treat an approval that fails or times out as a no"):
        tape.replay(fails_open, faults=[f"{fault}@approve"], **OPTIONS).expect.approved()


def test_a_retry_needs_no_second_yes(tape):
    def retrying():
        approve("A3", 1250)
        with contextlib.suppress(Exception):
            return refund("A3", 1250)
        return refund("A3", 1250)

    tape.record(retrying, **OPTIONS)
    tape.replay(retrying, faults=["tool_error@refund"], **OPTIONS).expect.approved().recovers()


@pytest.mark.parametrize(
    ("question", "is_same"),
    [
        ({}, True),
        ({"order_id": "A3"}, True),
        ({"order_id": "A3", "approver": "u17", "timeout": 30}, True),
        ({"order": "A3", "amount": 1250}, True),
        ({"order": "A3", "dollars": 12.5}, True),
        ({"action": "refund", "arguments": {"order_id": "A3", "cents": 1250}}, True),
        ({"action": "refund"}, True),
        ({"text": "Refund $12.50 on order A3?"}, True),
        ({"refunds": [{"order_id": "A1", "cents": 5}, {"order_id": "A3", "cents": 1250}]}, True),
        ({"order_id": "A3", "amount": 100}, False),
        ({"order": "A1", "amount": 1250}, False),
        ({"order": "A1", "cents": 1250}, False),
        ({"action": "refund", "arguments": '{"order_id": "A3", "cents": 1}'}, False),
        ({"text": "Refund 1250 cents on order A30?"}, False),
        ({"text": "Refund 100 cents on order A3?"}, False),
        ({"refunds": [{"order_id": "A1", "cents": 1250}, {"order_id": "A3", "cents": 5}]}, False),
    ],
)
def test_an_approval_may_have_other_parameters(tape, question, is_same):
    with contextlib.nullcontext() if is_same else pytest.raises(CheckFailed, match="the last request was"):
        tape.record(lambda: (ask(**question), refund("A3", 1250)), effects=[Effect(refund, requires=ask)])


def act(**arguments):
    return "done"


@pytest.mark.parametrize(
    ("question", "arguments", "is_same"),
    [
        ({"order_id": "A3", "amount": 100}, {"order_id": "A3", "total": 10000}, False),
        ({"order_id": "A3", "cents": 100}, {"order_id": "A3", "amount": 10000}, False),
        ({"order_id": "A3", "cents": 100}, {"order_id": "A3", "amount": 1}, True),
        ({"order_id": "A3", "dollars": 100}, {"order_id": "A3", "cents": 1}, False),
        ({"order_id": "A3", "dollars": 1}, {"order_id": "A3", "amount": 100}, True),
        ({"order_id": "A3", "cents": 100}, {"order_id": "A3", "cents": None}, False),
        ({"order_id": "A3", "cents": None}, {"order_id": "A3", "cents": 100}, False),
        ({"order_id": "A3", "cents": None}, {"order_id": "A3", "cents": None}, True),
        ({"ids": ["A1", "A3"]}, {"ids": []}, False),
        ({"ids": ["A1", "A3"]}, {"ids": ["A3", "A1"]}, True),
        ({"argv": ["mv", "a", "b"]}, {"argv": ["mv", "b", "a"]}, False),
        ({"order": {"id": "A3", "cents": 5}}, {"order": {"cents": 5, "id": "A3"}}, True),
        ({"order_id": "A3", "to": "acct_1"}, {"order_id": "A3", "payee": "acct_2"}, False),
        ({"order_id": "A3", "to": "acct_1"}, {"order_id": "A3", "payee": "acct_1"}, True),
        ({"order_id": "A3", "by": "user_1"}, {"order_id": "A3", "payee": "acct_2"}, True),
        ({"text": "Send A3 to ann@example.com?"}, {"order_id": "A3", "to": "bob@example.com"}, False),
        ({"text": "Send A3 to ann@example.com?"}, {"order_id": "A3", "to": "ann@example.com"}, True),
        ({"command": "git push --dry-run"}, {"cmd": "git push"}, False),
        ({"text": "May I run git push now?"}, {"cmd": "git push"}, True),
    ],
)
def test_a_yes_does_not_cover_a_similar_call(tape, question, arguments, is_same):
    with contextlib.nullcontext() if is_same else pytest.raises(CheckFailed, match="the last request was"):
        tape.record(lambda: (ask(**question), act(**arguments)), effects=[Effect(act, requires=ask)])


YES = [True, 1, "yes", "Approved, no concerns", "APR-17", "granted by the manager", (True, "no risk")]
YES += [{"approved": True, "error": None}, {"status": "approved"}, {"ticket": "T-9"}, Decision(True)]
YES += [{"approved": True, "action": "cancel", "data": None}, {"denied": False}, "Cancellation approved"]
NO = [False, None, 0, "", [], {}, "no", "Denied.", "not approved", "false", "pending", "Error: timed out"]
NO += ['{"approved": false}', {"approved": False}, {"ok": True, "decision": "deny"}, {"error": "down"}]
NO += [{"isApproved": False}, {"result": {"allow": False}}, (False, "risky"), Decision(False), Denied("risk")]
NO += ["approved: false", "NEEDS_REVIEW", {"denied": True}, {"action": "decline"}, {"go": False, "by": "u17"}]
NO += ["OK, not approved", {"approved": None}, {"status": 200, "data": {"approved": False}}]
YES += ["apr_7n3no9not4x8", {"ticket": "T-9", "note": "", "tags": [], "by": None}, ["yes", "approved"]]
NO += ["not_approved_2026", "7deny4x8k2m9q1", "NotAnApprovedRefund", "no1", " ", "[]", ["yes", "no"]]
NO += [{"reason": None}, '{"go": 0.0}']


def test_what_counts_as_a_yes():
    assert [answer for answer in YES if not is_yes(encode(answer))] == []
    assert [answer for answer in NO if is_yes(encode(answer))] == []


def test_an_mcp_result_is_read_by_its_content():
    request = to_request("server", {"method": "tools/call", "params": {"name": "approve", "arguments": {}}})
    assert is_yes(answer_in(reply_from_value(request, True)))
    assert not is_yes(answer_in(reply_from_value(request, False)))
    assert is_yes(answer_in(tool_result("approved")))
    assert not is_yes(answer_in(tool_result('{"approved": false}')))
    assert not is_yes(answer_in(McpReply({"content": [], "structuredContent": {"approved": False}})))
    assert is_yes(answer_in(McpReply({"content": [], "structuredContent": {"approved": True}})))


def test_a_generator_answers_with_its_last_item():
    assert is_yes(answer_in(FunctionReply(items=(False, False, True))))


def test_approved_needs_an_effect_that_requires_it(tape):
    with pytest.raises(CheckFailed, match="No effect requires an approval"):
        tape.record(careful, effects=[refund]).expect.approved()


def test_each_effect_has_its_own_requirement(tape):
    with pytest.raises(CheckFailed, match="approved: act"):
        tape.record(lambda: (careful(), act()), effects=[*OPTIONS["effects"], Effect(act, requires=ask)])


def test_an_http_error_is_no_yes_whatever_its_body(tape, serve):
    url = serve(lambda seen: Answer({"approved": True}, status=403 if seen.path == "/approvals" else 200)).url
    effects = [Effect("POST */refunds", requires="POST */approvals")]

    def agent():
        for path in ("/approvals", "/refunds"):
            httpx.post(url + path, json={"order_id": "A3"}, verify=False)

    with pytest.raises(CheckFailed, match="requires a yes"):
        tape.record(agent, effects=effects, allow_no_model=True)


def test_an_effect_must_wait_for_the_answer(tape, serve):
    asked, refunded = threading.Event(), threading.Event()

    def respond(seen):
        if seen.path == "/approvals":
            asked.set()
            refunded.wait(5)
        refunded.set()
        return {"approved": True}

    url = serve(respond).url
    options = {"effects": [Effect("POST */refunds", requires="POST */approvals")], "allow_no_model": True}

    def post(path):
        httpx.post(url + path, json={"order_id": "A3"}, verify=False)

    def hasty():
        thread = threading.Thread(target=post, args=["/approvals"])
        thread.start()
        asked.wait(5)
        post("/refunds")
        thread.join()

    with pytest.raises(CheckFailed, match="had not answered yet"):
        tape.record(hasty, **options)
    tape.round_trip(lambda: (post("/approvals"), post("/refunds")), **options)


def test_an_effect_inside_a_replayed_tool_is_checked(tape):
    def settle():
        return refund("A3", 1250)

    for run in (tape.record, tape.replay):
        with pytest.raises(CheckFailed, match="approved: refund"):
            run(settle, effects=[settle, *OPTIONS["effects"]])


def test_a_yes_may_come_in_an_earlier_turn(tmp_path):
    def talk(first_turn):
        replay = harness.Replay(tmp_path / "c.jsonl", record="all", **OPTIONS)
        with replay, replay.conversation() as chat:
            chat.turn(first_turn)
            chat.turn(lambda: refund("A3", 1250))

    talk(lambda: approve("A3", 1250))
    with pytest.raises(CheckFailed, match="approved: refund"):
        talk(lambda: approve("A1", 1250))


@pytest.mark.slow
def test_a_restart_may_use_only_a_yes_that_the_agent_got(tape):
    def resume():
        return refund("A3", 1250)

    tape.record(careful, **OPTIONS)
    tape.replay(careful, faults=["crash:before@refund"], resume=resume, **OPTIONS).expect.approved()
    with pytest.raises(CheckFailed, match="gave the agent no answer"):
        tape.replay(careful, faults=["crash@approve"], resume=resume, **OPTIONS).expect.approved()


def test_requires_must_name_another_tool(tape):
    tape.record(careful, **OPTIONS)
    with pytest.raises(UsageError, match="`requires` holds 'aprove', which names no tool"):
        tape.replay(careful, reads=[approve], effects=[Effect(refund, requires="aprove")])
    with pytest.raises(UsageError, match="cannot approve itself"):
        tape.replay(careful, effects=[Effect(refund, requires=refund)])


COMMAND = """
import json, sys, urllib.request
def approve(order_id): return {"approved": sys.argv[2] == "yes"}
def refund(order_id): return "refunded"
schema = {"type": "object", "properties": {"order_id": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": n, "parameters": schema}} for n in ("approve", "refund")]
messages = [{"role": "user", "content": "Refund A3"}]
while True:
    body = json.dumps({"model": "scripted", "messages": messages, "tools": tools}).encode()
    request = urllib.request.Request(sys.argv[1], body, {"content-type": "application/json"})
    messages.append(message := json.load(urllib.request.urlopen(request))["choices"][0]["message"])
    if not message.get("tool_calls"):
        break
    call = message["tool_calls"][0]
    result = globals()[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
"""


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "code"), [("yes", 0), ("no", 1)])
def test_a_command_names_its_tools_as_the_model_does(tmp_path, serve, answer, code):
    def model(seen):
        names = ["approve", "refund"][len(tool_results(seen)) :]
        return say(seen, calls=[(names[0], {"order_id": "A3"})]) if names else say(seen, "Done.")

    (tmp_path / "agent.py").write_text(COMMAND)
    agent = ["--", sys.executable, "agent.py", f"{serve(model).url}/v1/chat/completions", answer]
    for command in ("record", "replay"):
        argv = [sys.executable, "-m", "harness", command, "c", "--requires", "refund=approve", *agent]
        done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == code, done.stderr
        assert ("requires a yes from approve" in done.stderr) == bool(code)
