import json

import pytest

from harness.core.cassette import Declared
from harness.core.tools import DiscoveredTool
from harness.report.effect_changes import RecordingPair
from tests.ci.shop import cassette, http, save, tool

ANN, BOB, ONE, TWO = (f"{digit * 8}-0000-4000-8000-000000000000" for digit in "abcd")
DECLARED = Declared(
    reads=("shop:look_up",), effects=("shop:pay",), keys=(("shop:pay", "ref"),), volatile=("uuid",)
)
REFUND = tool("refund", cents=1025)
CUSTOMERS = tool("look_up", [ANN, BOB])


def post(path="/refunds", reply=None, status=200, headers=(), port=8000, **body):
    return http("POST", path, body, reply, status, headers, port)


def hold_and_confirm(first, second, confirmed):
    holds = [post("/holds", {"id": given}, seat=seat) for seat, given in enumerate((first, second))]
    return [*holds, post(f"/holds/{confirmed}/confirm"), tool("mail", hold_id=confirmed)]


def changes(old, new):
    pair = RecordingPair(cassette(*old), cassette(*new, declared=DECLARED))
    return "\n".join(change.text for change in pair.effect_changes)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ([REFUND], [tool("refund", cents=102500)], "at $.cents: [-1025-]{+102500+}"),
        ([REFUND], [tool("refund", cents=1025, notify=True)], "at $.notify"),
        ([REFUND], [tool("cancel_refund", cents=1025)], "added cancel_refund"),
        ([REFUND], [], "dropped refund(cents=1025)"),
        ([REFUND], [REFUND, REFUND], "added refund(cents=1025)"),
        ([REFUND], [tool("charge", cents=1025)], "added charge"),
        ([post(cents=1)], [post(cents=1, status=400)], "it now fails"),
        ([], [post(cents=1, status=400)], "(which failed)"),
        (
            [post(headers=[("stripe-account", "a")])],
            [post(headers=[("stripe-account", "b")])],
            "stripe-account",
        ),
        ([post(headers=[("idempotency-key", "k")])], [post()], "idempotency-key"),
        ([http("DELETE", "/orders/1")], [http("DELETE", "/orders/2")], "orders/2"),
        (
            [tool("refund", inside=[post(cents=1025)])],
            [tool("refund", inside=[post(cents=102500)])],
            "inside it",
        ),
        ([CUSTOMERS, tool("refund", to=ANN)], [CUSTOMERS, tool("refund", to=BOB)], BOB),
        (hold_and_confirm(7, 8, 7), hold_and_confirm(17, 18, 18), "hold_id"),
    ],
)
def test_a_changed_added_or_dropped_effect_is_found(old, new, words):
    assert words in changes(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([post(headers=[("idempotency-key", "k1")])], [post(headers=[("idempotency-key", "k2")], port=9)]),
        ([tool("refund", idempotency_key="k1")], [tool("refund", idempotency_key="k2")]),
        ([tool("pay", ref="k1")], [tool("pay", ref="k2")]),
        ([tool("pay", ref="k1")], [tool("pay", ref="k2"), tool("pay", ref="k2")]),
        ([tool("refund", note=ONE)], [tool("refund", note=TWO)]),
        ([tool("look_up", order=1), http("GET", "/a")], [tool("look_up", order=2), http("GET", "/b")]),
        ([tool("look_up", inside=[post(query=1)])], [tool("look_up", inside=[post(query=2)])]),
        ([post(cents=1)], [post(cents=1, status=503), post(cents=1)]),
        ([REFUND, post()], [post(), REFUND]),
        ([REFUND], [tool("issue_refund", cents=1025, notify=True, defaults=("notify",))]),
        (
            [tool("a", inside=[post(at="2026-01-01T10:00")])],
            [tool("a", inside=[post(at="2026-02-02T11:00")])],
        ),
        (hold_and_confirm(7, 8, 7), hold_and_confirm(17, 18, 17)),
    ],
)
def test_keys_volatile_values_reads_retries_and_new_ids_are_no_change(old, new):
    assert changes(old, new) == ""


def test_a_tool_that_an_older_recorder_did_not_see_is_not_added():
    old = cassette(post(cents=1), tools=None)
    found = (DiscoveredTool("refund", "shop:refund", touches="a file"),)
    for cents, expected in ((1, []), (2, ["changed"])):
        new = cassette(tool("refund", inside=[post(cents=cents)]), tools=found)
        assert [change.kind for change in RecordingPair(old, new).effect_changes] == expected


def test_the_command_fails_until_that_very_change_is_accepted(cli, project, git):
    save(project, "a", REFUND)
    git("add", ".")
    git("commit", "-m", "first")
    gate = ("gate", "a", "--baseline", "main")
    save(project, "a", tool("refund", cents=102500))
    done = cli(*gate).exits(1)
    assert "[-1025-]{+102500+}" in done.err and "cassettes/a.jsonl --baseline main --accept" in done.err
    cli(*gate, "--tolerance", "effects=1").exits(0)
    cli(*gate, "--reads", "refund").exits(0)
    cli(*gate, "--accept").exits(0)
    assert "102500" in (project / "cassettes/a.accepted-effects.txt").read_text()
    assert "is accepted" in cli(*gate).exits(0).out
    assert "Effects: changed in 1 cassette, and accepted" in cli("diff", "--baseline", "main").out
    save(project, "a", tool("refund", cents=999999))
    cli(*gate).exits(1)


EVALS = """
import os, uuid, pytest
from harness import Effect
from asking import ask

def refund(cents, ref):
    with open("refunds.txt", "a") as file:
        print(cents, file=file)

def look_up(order):
    return order

pytestmark = pytest.mark.replay(reads=[look_up], effects=[Effect(refund, key="ref")])
IS_NEW = "IS_NEW" in os.environ

def test_sound(replay):
    replay.run(lambda: [ask("one"), look_up(IS_NEW), refund(1025, str(uuid.uuid4()))][0])

def test_broken(replay):
    replay.run(lambda: [ask("one"), refund(102500 if IS_NEW else 1025, str(uuid.uuid4()))][0])
"""


@pytest.mark.slow
def test_pytest_fails_a_changed_effect_by_default(cli, project, record, git):
    project.write("test_evals.py", EVALS)
    project.pytest("--harness-record=all").exits(0)
    git("add", ".")
    git("commit", "-m", "first")
    new, baseline = {"IS_NEW": "1"}, "--harness-baseline=main"
    out = project.pytest("--harness-match=relaxed", baseline, "-k", "broken", env=new).exits(1).out
    assert "effects differ" in out
    out = project.pytest("--harness-record=all", baseline, env=new).exits(1).out
    assert "1 failed, 1 passed" in out and "[-1025-]{+102500+}" in out and "store it by" in out
    refunds = (project / "refunds.txt").read_text()
    project.pytest("--harness-record=missing", env=new).exits(0)
    assert (project / "refunds.txt").read_text() == refunds

    [effect] = json.loads(cli("diff", "--baseline", "main", "--json").out)["effects"]
    assert "test_broken" in effect["files"][0] and "ref:" not in effect["text"]
    cli("gate", "cassettes", "--baseline", "main", "--accept").exits(0)
    assert "is accepted" in project.pytest(baseline, env=new).exits(0).out
