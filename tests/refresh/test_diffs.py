"""After a refresh, a cassette differs only in the lines that really changed, and it replays."""

import json
import uuid

import pytest

from tests.refresh.store import LOOK, PAY, converse, hashed, over_http, request


def changed_lines(run, tape, agent, **options):
    """Refresh, and return the numbers of the changed lines after the header, from 0."""
    before = tape.path.read_text().splitlines()[1:]
    run("missing", agent, **options)
    run("none", agent, **options)
    return [at for at, line in enumerate(tape.path.read_text().splitlines()[1:]) if line not in before]


@pytest.mark.parametrize(
    ("how", "style"),
    [
        ({}, {}),
        ({"stream": True}, {"pause": 0.001}),
        ({"stream": True}, {"piece": 7}),
        ({"extra": lambda call_id: {"reference": call_id}}, {}),
        ({"extra": lambda call_id: {"trace": str(uuid.uuid4())}}, {}),
        ({"headers": lambda call_id: {"idempotency_key": hashed(call_id)}}, {}),
    ],
)
def test_a_typo_changes_one_line(run, store, tape, how, style):
    run("all", over_http(store, "Be breif", **how), volatile=["uuid"])
    store.move()
    store.style = style
    assert changed_lines(run, tape, over_http(store, "Be brief", **how), volatile=["uuid"]) == [0]


@pytest.mark.parametrize("stream", [False, True])
def test_new_token_counts_are_stored_under_the_old_ids(run, store, tape, stream):
    old = run("all", over_http(store, "Be breif", stream=stream))
    store.style = {"input_tokens": 5000}
    run("missing", over_http(store, "Be brief", stream=stream))
    new = run("none", over_http(store, "Be brief", stream=stream))
    assert new.exchanges[2].request.body["messages"][1:] == old.exchanges[2].request.body["messages"][1:]
    assert new.spend > old.spend * 10


def test_a_changed_answer_changes_its_own_line_and_the_outcome(run, store, tape):
    run("all", over_http(store, "Be breif"))
    store.answer = "Done"
    assert changed_lines(run, tape, over_http(store, "Be brief")) == [0, 4, 5]


def test_the_lines_before_a_new_step_stay_and_time_goes_forward(run, store, tape):
    run("all", over_http(store, "Be breif"))
    store.plan = [LOOK, PAY, ("get_order", {"order_id": "B7"})]
    assert changed_lines(run, tape, over_http(store, "Be brief")) == [0, 4, 5, 6, 7]
    steps = [json.loads(line) for line in tape.path.read_text().splitlines()[1:-1]]
    times = [step[name] for step in steps for name in ("started", "ended")]
    assert times == sorted(times)


def test_ids_stay_new_if_the_output_is_computed_from_them(run, store, tape):
    def agent(prompt):
        def ask():
            ids = []
            over_http(store, prompt, headers=lambda call_id: ids.append(hashed(call_id)) or {})()
            return ids

        return ask

    run("all", agent("Be breif"))
    assert changed_lines(run, tape, agent("Be brief")) == [0, 2, 4, 5]


def test_what_a_replayed_effect_did_to_watched_state_is_kept(run, store, tape, tmp_path):
    (folder := tmp_path / "out").mkdir()

    def refund(order_id, cents):
        (folder / order_id).write_text(str(cents))

    def agent(prompt):
        return lambda: converse(store.url, prompt, lambda name, arguments, _: refund(**arguments))

    def run_in_emptied_folder(*args, **options):
        (folder / "A3").unlink()  # Each run writes it, whether the effect is real or replayed.
        return run(*args, **options)

    store.plan, options = [PAY], {"effects": [refund], "watch": [folder]}
    run("all", agent("Be breif"), **options)
    assert changed_lines(run_in_emptied_folder, tape, agent("Be brief"), **options) == [0]
    assert "A3" in str(json.loads(tape.path.read_text().splitlines()[-1])["state"])


@pytest.mark.slow
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_a_typo_changes_one_line_with_a_real_sdk_that_streams(run, store, tape, sdk):
    def look():
        return request(f"{store.url}/orders/A3")

    def openai_turns(prompt):
        from openai import OpenAI

        client = OpenAI(base_url=f"{store.url}/v1", api_key="dummy")
        messages = [{"role": "user", "content": prompt}]
        while True:
            with client.chat.completions.stream(model="scripted", messages=messages) as stream:
                message = stream.get_final_completion().choices[0].message
            if not message.tool_calls:
                return message.content
            result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": look()}
            messages += [message.to_dict(), result]

    def anthropic_turns(prompt):
        from anthropic import Anthropic

        client = Anthropic(base_url=store.url, api_key="dummy")
        messages = [{"role": "user", "content": "Refund A3"}]
        while True:
            with client.messages.stream(
                model="scripted", max_tokens=99, system=prompt, messages=messages
            ) as stream:
                [block] = stream.get_final_message().content
            if block.type == "text":
                return block.text
            result = {"type": "tool_result", "tool_use_id": block.id, "content": look()}
            messages += [{"role": "assistant", "content": [block]}, {"role": "user", "content": [result]}]

    turns = openai_turns if sdk == "openai" else anthropic_turns
    run("all", lambda: turns("Be breif and polite"))
    assert changed_lines(run, tape, lambda: turns("Be brief and polite")) == [0]
