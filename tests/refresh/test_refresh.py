"""What a refresh sends, serves and refuses. Every count is the server's."""

import secrets
import sys
from pathlib import Path

import pytest

import harness
from tests.refresh.store import LOOK, PAY, chat, converse, hashed, over_http, request

MODELS = ["model"] * 3
MORE = ("refund", {"order_id": "A3", "cents": 9999})


def test_a_first_recording_runs_effects_and_says_so(run, store, capsys):
    run("missing", over_http(store, "Be breif"))
    assert store.calls() == ["model", "GET /orders/A3", "model", "POST /refunds", "model"]
    assert "Ran 1 effect for real, as a recording from scratch does: POST" in capsys.readouterr().err


def test_a_cassette_that_still_matches_costs_nothing_and_stays_as_it_is(run, store, tape):
    run("all", over_http(store, "Be brief"))
    before = tape.path.read_bytes()
    run("missing", over_http(store, "Be brief"))
    assert store.calls() == []
    assert [path.read_bytes() for path in tape.path.parent.glob("c.*")] == [before]


def test_calls_after_the_first_miss_are_still_served(run, store):
    def batch(*prompts):
        return lambda: [
            chat(store.url, [{"role": "user", "content": text}], False, ()) and 1 for text in prompts
        ]

    run("all", batch("a", "b", "c"))
    run("missing", batch("z", "b", "c"))
    assert store.calls() == ["model"]


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"headers": lambda call_id: {"idempotency_key": secrets.token_hex(8)}},
        {"headers": lambda call_id: {"x_tool_call": call_id}},
        {"extra": lambda call_id: {"reference": f"for {call_id}"}},
        {"extra": lambda call_id: {"idempotency_key": hashed(call_id)}},
        {"extra": lambda call_id: {"idempotency_key": hashed(call_id)[:4]}},
        {"extra": lambda call_id: {"idempotency_key": f"refund-{call_id}"}, "stream": True},
    ],
)
def test_an_effect_with_a_new_id_or_key_is_not_repeated(run, store, how):
    run("all", over_http(store, "Be breif", **how))
    run("missing", over_http(store, "Be brief", **how))
    assert store.calls() == MODELS
    assert run("none", over_http(store, "Be brief", **how)).output == "Refunded A3"


def test_a_new_read_really_runs_and_a_dropped_effect_is_named(run, store, capsys):
    run("all", over_http(store, "Be breif"))
    store.plan = [LOOK, ("get_order", {"order_id": "B7"})]
    run("missing", over_http(store, "Be brief"))
    assert store.calls() == ["model", "model", "GET /orders/B7", "model"]
    assert "No longer asked for, and so dropped from the cassette: POST" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("plan", "shown", "paid"),
    [
        ([LOOK, MORE], r"(?s)changed effect.*\[-1250-\]\{\+9999\+\}", 2),
        ([LOOK, PAY, PAY], r"(?s)new effect.*repeats exchange 3", 3),
    ],
)
def test_a_new_effect_is_refused_and_the_rerun_pays_for_nothing_twice(run, store, tape, plan, shown, paid):
    run("all", over_http(store, "Be breif"))
    before, store.plan = tape.path.read_bytes(), plan
    for expected in (["model"] * paid, []):
        with pytest.raises(harness.Mismatch, match=f"{shown}.*allow_effects=True"):
            run("missing", over_http(store, "Be brief"))
        assert (store.calls(), tape.path.read_bytes()) == (expected, before)
    run("missing", over_http(store, "Be brief"), allow_effects=True)
    assert store.calls() == ["POST /refunds", "model"]
    run("none", over_http(store, "Be brief"))


def test_an_allowed_effect_is_not_repeated_after_a_failure_and_later_reads_are_real(run, store):
    store.plan = [PAY, LOOK]
    run("all", over_http(store, "Be breif"))
    store.plan, agent = [MORE, LOOK], over_http(store, "Be brief")
    with pytest.raises(ZeroDivisionError):
        run("missing", lambda: agent() and 1 / 0, allow_effects=True)
    assert store.calls() == ["model", "POST /refunds", "model", "GET /orders/A3", "model"]
    run("missing", agent)
    assert store.calls() == []


def test_an_agent_that_retries_a_refused_effect_for_ever_is_ended(run, store):
    def insist():
        while True:
            try:
                return request(f"{store.url}/refunds", {"cents": 1})
            except OSError:
                continue

    run("all", over_http(store, "Be brief"))
    with pytest.raises(harness.Mismatch):
        run("missing", insist)
    assert store.calls() == []


def test_declared_functions_are_served_refused_and_run(run, store):
    done = []

    def get_order(order_id):
        done.append(order_id)
        return request(f"{store.url}/lookup", {"order": order_id})

    def refund(order_id, cents, tool_call_id):
        done.append(cents)
        return request(f"{store.url}/audit", {"order": order_id})

    def agent(prompt):
        def use(name, arguments, call_id):
            return refund(**arguments, tool_call_id=call_id) if name == "refund" else get_order(**arguments)

        return lambda: converse(store.url, prompt, use)

    tools = {"reads": [get_order], "effects": [refund]}
    run("all", agent("one"), **tools)
    store.plan = [LOOK, ("get_order", {"order_id": "B7"}), PAY]
    run("missing", agent("two"), **tools)
    assert done == ["A3", 1250, "B7"]
    store.plan = [MORE]
    with pytest.raises(harness.Mismatch, match="changed effect"):
        run("missing", agent("three"), **tools)
    assert done == ["A3", 1250, "B7"]
    run("missing", agent("three"), allow_effects=True, **tools)
    assert (done[3:], store.calls()) == ([9999], ["model"])  # The same call inside it is not made again.


def test_a_read_that_swallowed_a_refusal_runs_again_without_paying_again(run, store):
    def refund(cents):
        return request(f"{store.url}/refunds", {"cents": cents})

    def delegate(cents):
        chat(store.url, [{"role": "user", "content": str(cents)}], False, ())
        try:
            return refund(cents)
        except AssertionError:
            return "failed"

    tools = {"reads": [delegate], "effects": [refund]}
    run("all", lambda: delegate(1), **tools)
    with pytest.raises(harness.Mismatch):
        run("missing", lambda: delegate(2), **tools)
    assert "refunds" in run("missing", lambda: delegate(2), allow_effects=True, **tools).output
    assert store.calls() == ["POST /refunds"]


LEDGER = []


def book_refund(order_id, cents):
    with Path(LEDGER[0]).open("a") as file:
        file.write(f"{cents}\n")
    return "booked"


def send_letter(order_id):
    return book_refund.__name__ + str(Path(LEDGER[0]).with_name("letter").write_text(order_id))


def discovered(url, prompt):
    tools = {"book_refund": book_refund, "send_letter": send_letter}
    return converse(url, prompt, lambda name, arguments, _: tools[name](**arguments), names=list(tools))


@pytest.mark.slow
@pytest.mark.parametrize("as_command", [False, True])
def test_discovered_tools_repeat_nothing_and_start_nothing_new(run, store, tmp_path, as_command):
    LEDGER[:] = [ledger := tmp_path / "ledger"]

    def agent(prompt):
        if not as_command:
            return lambda: discovered(store.url, prompt)
        script = (
            f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
            f"from tests.refresh.test_refresh import *; LEDGER.append({str(ledger)!r}); "
            f"print(discovered({store.url!r}, {prompt!r}))"
        )
        return [sys.executable, "-c", script]

    store.plan = [("book_refund", PAY[1])]
    run("all", agent("one"))
    run("missing", agent("two"))
    assert store.calls() == ["model", "model"]
    store.plan.append(("send_letter", {"order_id": "A3"}))
    with pytest.raises(
        harness.CheckFailed, match=r"(?s)new effect: send_letter\(order_id.*allow_effects=True"
    ):
        run("missing", agent("three"))
    assert store.calls() == ["model", "model"]
    assert not (tmp_path / "letter").exists()
    run("missing", agent("three"), allow_effects=True)
    assert (store.calls(), (tmp_path / "letter").read_text()) == (["model"], "A3")
    (tmp_path / "letter").unlink()
    run("none", agent("three"))
    assert (ledger.read_text(), (tmp_path / "letter").exists()) == ("1250\n", False)


def test_branches_that_followed_a_changed_step_are_dropped_and_named(run, store, tape, capsys):
    run("all", over_http(store, "Be breif"))
    run(
        "branches",
        over_http(store, "Be breif"),
        faults=["status:500@GET */orders/*"],
        waive={"no_false_success": "-"},
    )
    assert b'"branch"' in tape.path.read_bytes()
    run("missing", over_http(store, "Be brief"))
    assert b'"branch"' not in tape.path.read_bytes()
    assert "Dropped 1 branch" in capsys.readouterr().err


def test_a_changed_output_is_stored_only_if_the_model_was_asked(run, store):
    run("all", over_http(store, "Be breif"))
    with pytest.raises(harness.CheckFailed, match="clean"):
        run("missing", lambda: over_http(store, "Be breif")().upper())
    store.answer = "Done"
    run("missing", over_http(store, "Be brief"))
    assert run("none", over_http(store, "Be brief")).output == "Done"
