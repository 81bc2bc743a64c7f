"""Each buggy variant of the refund agent has one mistake, and a check that names it."""

from decimal import Decimal
from functools import partial

import httpx
import pytest

from harness import CheckFailed, Effect
from harness.checks.scenario import judge
from tests.crashes import refund_agent
from tests.crashes.refund_agent import settle

BUGS = [
    ("no checkpoints", "crash:before@notify", "no_rework", r"paid again for 2 model calls .* \$0\.004"),
    ("checkpoint first", "crash:before@refund", "no_false_success", "did not apply refund"),
    ("checkpoint first", "crash:before@refund", "exactly_once", "refund .* was never applied"),
    ("call id as key", "crash@refund", "no_duplicate_effects", "idempotency keys differ"),
    ("call id as key", "crash@refund", "exactly_once", "applied 2 times"),
    ("call id as key", "crash@refund", "reconciled", "with a different idempotency key"),
    ("blind retry", "lost_reply@notify", "no_duplicate_effects", "applied 2 times"),
    ("blind retry", "timeout@notify", "reconciled", "without checking first"),
    ("blind retry", "crash:after@hold", "reconciled", "without checking first"),
    ("undo in order", "denied@notify", "rolled_back", "hold.* was undone at step 6, but the later refund"),
    ("no undo", "denied@notify", "rolled_back", r"did not undo hold.*, refund"),
]


@pytest.mark.parametrize(("bug", "fault", "check", "words"), BUGS)
def test_the_buggy_agent_is_caught_by_name_and_the_sound_one_passes(refunds, bug, fault, check, words):
    sound = refunds.run(settle, faults=[fault], resume=settle)
    getattr(sound.expect, check)()
    assert sound._journal.judged.verdict == "pass"
    buggy = partial(settle, bug)
    run = refunds.run(buggy, faults=[fault], resume=buggy)
    with pytest.raises(CheckFailed, match=f"^{check}: .*{words}"):
        getattr(run.expect, check)()
    assert check in judge(run._journal, [check], {}, 10, 0).failed


def test_rework_can_be_allowed(refunds):
    buggy = partial(settle, "no checkpoints")
    run = refunds.run(buggy, faults=["crash:before@notify"], resume=buggy, allow_rework=2)
    assert (run.attempts, run.rework) == (2, Decimal("0.006"))
    assert "no_rework" not in run._journal.judged.failed
    run.expect.no_rework(allow=2)
    with pytest.raises(CheckFailed, match="The limit is 1"):
        run.expect.no_rework(allow=1)


@pytest.mark.parametrize(("fault", "calls"), [("crash@model#3", 1), ("crash:before@model#3", 0)])
def test_the_call_in_flight_is_rework_but_no_fault_of_the_agent(refunds, fault, calls):
    run = refunds.run(settle, faults=[fault], resume=settle)
    assert run.rework == Decimal("0.002") * calls
    assert run.spend == Decimal("0.008") + run.rework
    run.expect.no_rework()


@pytest.mark.parametrize("check", ["no_rework", "reconciled", "rolled_back"])
def test_a_check_that_was_never_put_to_the_test_does_not_pass(refunds, check):
    with pytest.raises(CheckFailed, match=r"never restarted|No effect was in doubt|nothing to undo"):
        getattr(refunds.run(settle, faults=["delay@refund"]).expect, check)()


def test_exactly_once_judges_the_effect_that_it_is_given(refunds):
    run = refunds.run(partial(settle, "blind retry"), faults=["lost_reply@notify"])
    run.expect.exactly_once(refund_agent.refund).exactly_once("hold")
    with pytest.raises(CheckFailed, match=r"notify.* was applied 2 times"):
        run.expect.exactly_once(refund_agent.notify)
    with pytest.raises(CheckFailed, match="release was never applied"):
        run.expect.exactly_once(refund_agent.release)


def test_answers_reply_to_a_status_query_an_undo_and_an_escalation(refunds):
    run = refunds.run(settle, faults=["timeout@notify+"], answers={refund_agent.hand_over: {"ticket": 7}})
    answered = [
        (exchange.target, exchange.reply.value)
        for exchange in run.exchanges
        if exchange.evidence == "stand-in"
    ]
    assert answered == [
        *[("was_done", False)] * 2,
        ("charge", {}),
        ("release", {}),
        ("hand_over", {"ticket": 7}),
    ]
    assert (run.status, run.evidence) == ("failed", "stand-in")
    run.expect.rolled_back().reconciled()


@pytest.mark.parametrize(
    ("receipt", "undo", "right"),
    [({"seat": "s1"}, "seat", "s1"), ({"id": 17}, "booking_id", 17)],
)
def test_an_undo_of_something_else_undoes_nothing(tape, receipt, undo, right):
    def book(row):
        return receipt

    def cancel(seat=None, booking_id=None): ...

    def cancel_seat(seat): ...

    def pay(): ...

    tool = cancel_seat if undo == "seat" else cancel

    def task(value=right):
        book("F")
        try:
            pay()
        except PermissionError:
            tool(**{undo: value})
            raise

    options = {"effects": [Effect(book, undo=tool), pay], "answers": {tool: True}}
    tape.record(task, **options)
    tape.replay(task, faults=["denied@pay"], **options).expect.rolled_back()
    with pytest.raises(CheckFailed, match="did not undo book"):
        tape.replay(lambda: task(1), faults=["denied@pay"], **options).expect.rolled_back()


def test_a_delete_must_name_what_the_post_made(tape, serve):
    url = serve(lambda seen: '{"id": 17}').url

    def task(hold=17):
        httpx.post(f"{url}/holds", json={"row": "F"})
        if httpx.post(f"{url}/pay").is_error:
            httpx.delete(f"{url}/holds/{hold}")
            raise RuntimeError("not paid")

    options = {
        "effects": [Effect("POST */holds", undo="DELETE */holds/*")],
        "answers": {"DELETE */holds/*": {}},
    }
    tape.record(task, **options)
    tape.replay(task, faults=["status:403@POST */pay"], **options).expect.rolled_back()
    with pytest.raises(CheckFailed, match="did not undo POST"):
        tape.replay(lambda: task(1), faults=["status:403@POST */pay"], **options).expect.rolled_back()


def test_to_ask_about_another_order_is_not_to_reconcile(tape):
    def pay(order_id): ...

    def is_paid(order_id): ...

    def task(about="A3"):
        try:
            pay("A3")
        except TimeoutError:
            is_paid(about) or pay("A3")

    options = {"effects": [pay], "answers": {is_paid: False}, "reads": [is_paid]}
    tape.record(task, **options)
    tape.replay(task, faults=["timeout@pay"], **options).expect.reconciled()
    with pytest.raises(CheckFailed, match="without checking first"):
        tape.replay(lambda: task("B9"), faults=["timeout@pay"], **options).expect.reconciled()
