"""Branches and forks of an agent whose history the provider holds, against a server that checks every id."""

import json
import secrets
import time

import httpx
import openai
import pytest

import harness
from tests.support.server import Answer

OPTIONS = {"prices": {"m": {"input": 1, "output": 1}}, "live": ["look"]}


class Provider:
    """Stores responses and conversations, and rejects what it does not hold. It asks for one tool call."""

    def __init__(self, serve, reasons=False):
        self.histories, self.read, self.rejected, self.reasons = {}, [], [], reasons
        self.url = serve(self.respond).url

    def respond(self, seen):
        body, name = seen.json, secrets.token_hex(8)
        if seen.path.endswith("/conversations"):
            self.histories[f"conv_{name}"] = body["items"]
            return {"id": f"conv_{name}"}
        earlier = body.get("previous_response_id") or body.get("conversation")
        if earlier and earlier not in self.histories:
            return self.reject(f"Previous response with id '{earlier}' not found.")
        new = (
            [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        )
        history = self.histories.get(earlier, []) + new
        calls, results = (
            [item["call_id"] for item in history if item.get("type") == kind]
            for kind in ("function_call", "function_call_output")
        )
        if calls != results or any(item.get("type") == "item_reference" for item in history):
            return self.reject("No tool call found for function call output.")
        self.read.append(history)
        output = [{"type": "reasoning", "id": f"rs_{name}", "summary": []}] if self.reasons else []
        if results and history[-1].get("output") != "unknown tool":
            output.append(
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Sent"}]}
            )
        else:
            call = {"id": f"fc_{name}", "call_id": f"call_{name}", "name": "look", "arguments": "{}"}
            output.append({"type": "function_call", **call})
        self.histories[body.get("conversation") or f"resp_{name}"] = history + output
        usage = {"input_tokens": 9, "output_tokens": 9}
        head = {"id": f"resp_{name}", "created_at": int(time.time()), "model": "m", "status": "completed"}
        return head | {"output": output, "usage": usage}

    def reject(self, message):
        self.rejected.append(message)
        return Answer({"error": {"message": message, "type": "invalid_request_error"}}, 400)


def agent(url, way):
    def run():
        with openai.OpenAI(api_key="dummy", base_url=url + "/v1", max_retries=0) as client:
            new, link = [{"role": "user", "content": "Where is A3?"}], {}
            if way == "conversation":
                link = {"conversation": client.conversations.create(items=new).id}
                new = [{"role": "user", "content": "Be quick."}]
            while True:
                response = client.responses.create(model="m", input=new, **link)
                calls = [item for item in response.output if item.type == "function_call"]
                if not calls:
                    return response.output_text
                if way == "previous":
                    link = {"previous_response_id": response.id}
                kept = [*new, {"type": "item_reference", "id": calls[0].id}] if way == "references" else []
                result = "shipped" if calls[0].name == "look" else "unknown tool"
                new = [*kept, {"type": "function_call_output", "call_id": calls[0].call_id, "output": result}]

    return run


def what_was_read(history):
    return [item.get("name") or item.get("output") or item.get("content") for item in history]


@pytest.mark.parametrize("way", ["previous", "conversation"])
def test_a_branch_after_an_invented_reply_is_accepted_and_replays(tape, serve, way):
    provider = Provider(serve)
    task = agent(provider.url, way)
    tape.record(task, **OPTIONS)
    held = json.loads(json.dumps(provider.histories))
    assert tape.replay(task, faults=["unknown_tool@model"], record="branches", **OPTIONS).output == "Sent"
    assert provider.rejected == []
    first_live = what_was_read(provider.read[2])
    assert (first_live[0], first_live[-2:]) == ("Where is A3?", ["no_such_tool", "unknown tool"])
    assert held.items() <= provider.histories.items()  # The recorded conversation has not grown.
    paid = len(provider.read)
    assert tape.replay(task, faults=["unknown_tool@model"], **OPTIONS).output == "Sent"
    assert len(provider.read) == paid


@pytest.mark.parametrize("way", ["previous", "conversation"])
@pytest.mark.parametrize("change", [{}, {"calls": [("look", {"again": True})]}])
def test_a_fork_needs_nothing_that_the_provider_has_forgotten(tape, serve, way, change):
    provider = Provider(serve)
    task = agent(provider.url, way)
    tape.record(task, **OPTIONS)
    recorded = what_was_read(provider.read[-1])
    provider.histories.clear()
    first_turn = 1 if way == "conversation" else 0
    with harness.Replay(tape.path, **OPTIONS) as replay:
        fork = replay.fork(task, at=first_turn if change else first_turn + 1, to="f", **change)
    assert (fork.output, provider.rejected, len(provider.read)) == ("Sent", [], 3)
    assert what_was_read(provider.read[-1]) == recorded
    assert harness.Replay(fork.cassette, **OPTIONS).run(task).output == "Sent"


def test_a_recent_response_with_hidden_reasoning_is_left_to_the_provider(tape, serve):
    provider = Provider(serve, reasons=True)
    task = agent(provider.url, "previous")
    tape.record(task, **OPTIONS)
    with harness.Replay(tape.path, **OPTIONS) as replay:
        replay.fork(task, at=1, to="f")
    assert len(provider.read) == 3 and provider.read[2] == provider.read[1]


def test_a_reference_to_an_invented_item_is_written_out(tape, serve):
    provider = Provider(serve)
    task = agent(provider.url, "references")
    tape.record(lambda: provider_turn(provider), **OPTIONS)
    with harness.Replay(tape.path, **OPTIONS) as replay:
        assert replay.fork(task, at=0, to="f", calls=[("look", {})]).output == "Sent"
    assert provider.rejected == []


def provider_turn(provider):
    with openai.OpenAI(api_key="dummy", base_url=provider.url + "/v1") as client:
        client.responses.create(model="m", input=[{"role": "user", "content": "Where is A3?"}])


def test_a_gemini_interaction_continues_only_from_ids_that_the_provider_gave(tape, serve):
    known = {None}

    def respond(seen):
        if seen.json.get("previous_interaction_id") not in known:
            return Answer({"error": {"message": "Interaction not found."}}, 404)
        known.add(name := secrets.token_hex(8))
        return {"id": name}

    url = serve(respond).url + "/v1beta/interactions"

    def task():
        previous = None
        for text in ("one", "two"):
            body = {"model": "m", "input": text, "previous_interaction_id": previous}
            if (reply := httpx.post(url, json=body)).status_code == 503:
                reply = httpx.post(url, json=body | {"input": "shorter"})
            previous = reply.raise_for_status().json()["id"]
        return "done"

    tape.record(task)
    assert tape.replay(task, faults=["status:503@model#2"], record="branches").output == "done"
    with harness.Replay(tape.path) as replay:
        assert replay.fork(task, at=1, to="f").output == "done"
    assert len(known) == 5
