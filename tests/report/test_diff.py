import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.report.agents import HOSTILE, STOCK, look_up, order, shop
from tests.support.server import Answer

KEYED = ("--volatile", "$.key")


@pytest.fixture
def diff(cli, record):
    def run(first, second, *flags, **options):
        a, b = record("a", first, **options), record("b", second, **options)
        return json.loads(cli("diff", a.journal_path, b.journal_path, "--json", *flags).exits(0).out)

    return run


def places(found):
    return [(change["a"], change["b"], change["part"]) for change in found["changes"]]


def test_new_call_ids_and_idempotency_keys_are_no_difference(diff, model, cli, project):
    found = diff(shop(model), shop(model))
    assert (found["same"], found["parts_at"], found["changes"]) == (True, None, [])
    assert found["a"]["calls"] == {"model": 4, "look_up": 2, "order": 1}
    assert (found["b"]["input_tokens"], found["b"]["spend_usd"]) == (400, 0.008)
    # A journal tells what the cassette beside it does not: which argument is the key.
    assert "Every step is the same" in cli("diff", "a", project.journals()[1], "--exit-code").exits(0).out


def test_one_inserted_message_is_one_change(diff, model):
    found = diff(shop(model, "a,b,c,d"), shop(model, "a,b,c,d", remind_at=1))
    assert found["changes"] == [
        {"a": 2, "b": 2, "part": "message", "text": 'message 5 only in B: system "Mind the budget."'}
    ]
    assert (found["same"], found["same_outcome"], found["same_effects"]) == (False, True, True)


@pytest.mark.parametrize(
    ("knob", "text"),
    [
        ({"system": "Be kind."}, "message 0 (system): Be [-brief-]{+kind+}."),
        ({"model": "other"}, "at $.model: [-scripted-]{+other+}"),
    ],
)
def test_what_every_request_carries_is_reported_once(diff, model, knob, text):
    found = diff(shop(model), shop(model, **knob))
    assert [change["text"] for change in found["changes"]] == [text]
    assert found["parts_at"] == {"a": 0, "b": 0}


def test_one_more_call_does_not_shift_the_rest(diff, model):
    found = diff(shop(model), shop(model, before=lambda turn: turn == 1 and look_up("salt")))
    assert places(found) == [(None, 2, "step")]
    assert (found["a"]["tool_calls"], found["b"]["tool_calls"]) == (3, 4)


def test_a_tool_that_answers_differently(diff, model, monkeypatch):
    found = diff(
        shop(model), shop(model, before=lambda _: monkeypatch.setitem(STOCK, "jam", "jam is sold out"))
    )
    assert places(found) == [(3, 3, "result"), (4, 4, "message")]


def test_the_text_has_outcome_effects_calls_tokens_and_spend(cli, record, model):
    a, b = record("a", shop(model)), record("b", shop(model, "tea,jam,rum"))
    out = cli("diff", a.journal_path, b.journal_path, "--exit-code").exits(1).out
    text = " ".join(out.split())
    for words in (
        "They diverge at step 0.",
        "Outcome: both completed; the output differs Ordered [-jam-]{+rum+}.",
        'Effects: they differ only in A: order(item="jam"',
        'only in B: order(item="rum"',
        "model calls 4 5 +1 (+25%)",
        "- look_up 2 3 +1 (+50%)",
        "input tokens 400 500 +100 (+25%)",
        "spend $0.008 $0.01 +$0.002 (+25%)",
    ):
        assert words in text, out


def test_two_cassettes_never_claim_the_same_effects_for_functions_that_differ(cli, record):
    record("a", lambda: order("tea", "1"))
    record("b", lambda: [order("tea", "2"), order("tea", "3")][0])
    found = json.loads(cli("diff", "a", "b", "--json", *KEYED).out)
    assert not found["same_effects"]
    assert found["b"]["undeclared"] == ['order(item="tea", key="3") (step 1)']
    found = json.loads(cli("diff", "a", "b", "--json", "--effects", "order", *KEYED).out)
    assert (len(found["b"]["effects"]), found["b"]["undeclared"], found["a"]["effects"]) == (1, [], [])


def test_a_fault_is_where_a_run_diverges_from_its_cassette(cli, record, model):
    record("a", shop(model))
    run = record("a", shop(model), record="none", faults=["lost_reply@order"])
    found = json.loads(cli("diff", "a", run.journal_path, "--json").out)
    assert places(found) == [(5, 5, "result"), (6, None, "step")]
    assert (found["b"]["status"], found["same_effects"]) == ("failed", True)


@pytest.mark.parametrize(("second_key", "same"), [("1", True), ("2", False)])
def test_a_repeat_is_one_more_effect_unless_its_key_covers_it(diff, second_key, same):
    found = diff(lambda: order("tea", "1"), lambda: [order("tea", "1"), order("tea", second_key)][1])
    assert found["same_effects"] == same


def test_watched_state_counts_among_the_effects(cli, record, project):
    folder = project.write("work/old.txt", "").parent
    for name in "ab":
        record(name, lambda name=name: [look_up("tea"), (folder / name).touch()], watch=[folder])
    found = json.loads(cli("diff", "a", project.journals()[1], "--json").out)
    assert (found["changes"], found["same"]) == ([], False)
    assert (found["a"]["effects"], found["b"]["effects"]) == (
        ["a created (watched)"],
        ["b created (watched)"],
    )


def test_order_counts_unless_the_calls_overlapped(diff, serve):
    assert places(diff(lambda: sorted(map(look_up, "abc")), lambda: sorted(map(look_up, "bca")))) == [
        (1, 0, "order")
    ]
    arrived, both = threading.Event(), threading.Barrier(2)

    def respond(seen):
        arrived.set()
        both.wait(60)
        return Answer({})

    server = serve(respond)

    def together(first, second):
        arrived.clear()
        with ThreadPoolExecutor() as pool:
            pool.submit(httpx.get, f"{server.url}/{first}", verify=False)
            arrived.wait(60)
            httpx.get(f"{server.url}/{second}", verify=False)

    assert diff(lambda: together("a", "b"), lambda: together("b", "a"))["same"]


def test_volatile_values_are_left_out_only_when_named(diff, model):
    def agent():
        return shop(model, system=f"Session {uuid.uuid4()}")()

    assert places(diff(agent, agent)) == [(0, 0, "message")]
    assert diff(agent, agent, "--volatile", "uuid")["same"]


def test_a_change_that_no_dialect_reads_still_counts(diff, model):
    def ask(**extra):
        body = {"model": "scripted", "messages": [{"role": "user", "content": "tea", **extra}]}
        return lambda: httpx.post(f"{model.url}/v1/chat/completions", json=body, verify=False).status_code

    assert places(diff(ask(), ask(cache_control={"type": "ephemeral"}))) == [(0, 0, "request")]


def test_recorded_text_stays_text_in_the_terminal(cli, record, model):
    record("a", shop(model))
    record("b", shop(model, HOSTILE[-45:]))
    out = cli("diff", "a", "b").exits(0).out
    assert "\\x1b" in out
    assert not set(out) & set("\x1b\x07\u202e")


def test_a_missing_file_is_refused(cli, record, model):
    record("a", shop(model))
    cli("diff", "a", "nothing").refuses("There is no file at nothing")
