"""`remembers`: which requests belong to one conversation, and whether they still hold a value."""

import contextlib
import json
import re

import httpx
import pytest

import harness
from harness import CheckFailed, UsageError
from tests.controls.desk import SYSTEM, TOOLS, chat, get_order, user
from tests.support.provider import say

ASK = user("My order is A3, and the lamp came broken.")
FIRST = "I am sorry to hear that about your lamp."
REPLY = {"role": "assistant", "content": FIRST}
PHOTO = {"role": "assistant", "content": "Send us a photo of it."}
NEXT = user("What now?")
SUMMARY = "The customer has a broken lamp and wants to know more."
OTHER = {"role": "system", "content": "Write a short title."}


def system(text):
    return {"role": "system", "content": f"{SYSTEM['content']} {text}"}


def main(*messages):
    return {"messages": list(messages), "tools": TOOLS}


def side(*messages):
    return {"messages": list(messages)}


SUMMARISE = side(user(f"Summarise this conversation: {json.dumps([ASK, REPLY])}"))
KEPT = {
    "a growing history": [main(SYSTEM, ASK, REPLY, NEXT)],
    "a title": [side(OTHER, NEXT), main(SYSTEM, ASK, REPLY, NEXT)],
    "a title from the last messages": [side(OTHER, REPLY, NEXT)],
    "a judge": [side(user(f"Is this answer polite? {FIRST}"))],
    "a sub-agent with the same tools": [main(OTHER, user("Find the policy."))],
    "another task": [main(SYSTEM, user("My order is B7, and the vase came late."))],
    "an unrelated question": [main(SYSTEM, user("When does the shop open?"))],
    "a question about another order": [main(SYSTEM, user("Where is my order B7?"))],
    "a summary with the value beside it": [SUMMARISE, main(system("Order: A3"), user(SUMMARY))],
    "a summary of a part": [
        side(user(f"Summarise this conversation: {FIRST}")),
        main(SYSTEM, ASK, user(SUMMARY)),
    ],
    "escaped JSON": [main(SYSTEM, user(json.dumps("Order:\nA3")), REPLY, NEXT)],
}
LOST = {
    "a sliding window": [main(SYSTEM, REPLY, NEXT)],
    "a window with no tools left": [side(SYSTEM, REPLY, NEXT)],
    "a summary": [SUMMARISE, main(SYSTEM, user(SUMMARY))],
    "a summary in the system prompt": [SUMMARISE, main(system(SUMMARY), NEXT)],
    "a summary in the same thread": [
        main(SYSTEM, ASK, REPLY, user("Summarise.")),
        main(SYSTEM, user(SUMMARY)),
    ],
    "notes that code wrote": [main(SYSTEM, user("Earlier: a lamp is broken."), NEXT)],
    "a transcript in one message": [main(SYSTEM, user(f"Agent: {FIRST}\nCustomer: What now?"))],
    "only the last message": [main(SYSTEM, user("Please refund it."))],
    "only a question about the order": [main(SYSTEM, user("What is my order number?"))],
    "a transcript cut to length": [main(SYSTEM, user("mp came broken. Sorry! Can you send another lamp?"))],
    "a transcript cut inside a reply": [main(SYSTEM, user("at about your lamp. Can you send another one?"))],
    "a window after equal replies": [
        main(SYSTEM, ASK, REPLY, NEXT),
        main(SYSTEM, ASK, REPLY, NEXT, PHOTO, user("I have no camera.")),
        main(SYSTEM, user("Please refund it.")),
    ],
    "a longer id": [main(SYSTEM, user("My order is A30."), REPLY, NEXT)],
    "a loss after a side call": [side(OTHER, ASK), main(SYSTEM, REPLY, NEXT)],
}


@pytest.fixture
def url(serve):
    def model(seen):
        if b"Summarise" in seen.body:
            return say(seen, SUMMARY)
        return say(seen, FIRST if seen.json["messages"] == [SYSTEM, ASK] else "Send us a photo of it.")

    return serve(model).url


@pytest.mark.parametrize("case", [*KEPT, *LOST])
def test_which_requests_continue_a_conversation(tape, url, case):
    requests = [main(SYSTEM, ASK), *(KEPT | LOST)[case]]
    run = tape.record(lambda: [chat(url, **request)["content"] for request in requests][-1])
    expected = f"saw 'A3' at step ., but the request at step {len(requests) - 1}"
    with pytest.raises(CheckFailed, match=expected) if case in LOST else contextlib.nullcontext():
        run.expect.remembers(["A3"])


@pytest.mark.parametrize("is_shortened", [True, False])
def test_an_unfinished_task_goes_on_in_any_form(tape, serve, is_shortened):
    def model(seen):
        if seen.json["messages"] == [SYSTEM, ASK]:
            return say(seen, calls=[("get_order", {"order_id": "A3"})])
        return say(seen, SUMMARY if b"Shorten" in seen.body else "Send us a photo.")

    url = serve(model).url

    def agent():
        chat(url, **main(SYSTEM, ASK))
        notes = get_order("A3")["state"]
        if is_shortened:
            notes = chat(url, [user(f"Shorten this: {ASK['content']}")])["content"]
        return chat(url, **main(SYSTEM, user(f"Notes: {notes}")))["content"]

    with pytest.raises(CheckFailed, match="saw 'A3' at step 0"):
        tape.record(agent, reads=[get_order]).expect.remembers(["A3"])


def test_a_value_that_the_model_never_saw_fails(tape, url):
    run = tape.record(lambda: chat(url, [SYSTEM, ASK]))
    with pytest.raises(CheckFailed, match="never saw 'A4'"):
        run.expect.remembers(["A3", "A4"])
    with pytest.raises(CheckFailed, match="never saw 'A4'"):
        run.expect.remembers({"order": "A4"})
    with pytest.raises(UsageError, match="at least one value"):
        run.expect.remembers([])


def test_a_redacted_value_is_found(tape, url):
    run = tape.record(lambda: chat(url, [user("I am 078-05-1120")]), redact=[re.compile(r"\d{3}-\d\d-\d{4}")])
    run.expect.remembers("078-05-1120")


def test_a_chat_that_keeps_no_history_fails_in_its_next_turn(tmp_path, url):
    with harness.Replay(tmp_path / "c.jsonl", record="all") as replay, replay.conversation() as talk:
        talk.turn(lambda: chat(url, [SYSTEM, ASK])["content"]).expect.remembers(["A3"]).time_under(60)
        talk.turn(lambda: chat(url, [SYSTEM, NEXT])["content"])
    with pytest.raises(CheckFailed, match="no longer holds 'A3'"):
        talk.run.expect.remembers(["A3"])


def test_the_provider_may_hold_the_history(tape, serve):
    def respond(seen):
        text = {"type": "output_text", "text": FIRST}
        output = [{"type": "message", "role": "assistant", "content": [text]}]
        return {
            "id": f"resp_{len(server.seen)}",
            "object": "response",
            "status": "completed",
            "output": output,
        }

    server = serve(respond)

    def agent():
        def post(**body):
            return httpx.post(f"{server.url}/v1/responses", json={"model": "m", **body}, verify=False).json()

        first = post(input=ASK["content"], instructions="You help with lamps, in session S1.")
        post(input="What now?", instructions="You help with lamps.", previous_response_id=first["id"])

    run = tape.record(agent)
    run.expect.remembers(["A3"])
    with pytest.raises(CheckFailed, match="no longer holds 'S1'"):  # Instructions are not stored.
        run.expect.remembers(["S1"])
