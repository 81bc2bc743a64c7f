"""How the checks treat discovered tools, and the root causes that they give."""

from dataclasses import replace

import pytest

from harness.checks import conduct, effects, honesty, restarts, retries, state
from harness.checks.verdict import fail, inconclusive
from harness.core.events import ToolsFound
from harness.core.exchange import FunctionReply, Raised
from harness.core.tools import DiscoveredTool
from harness.core.usage import Reading
from harness.core.watch import Changed, Footprint, Mark, Watching
from harness.engine.recovery.apologies import apology_for
from tests.checks.tables.journals import (
    KEYED,
    LOOK,
    MAIL,
    PAY,
    PAY_B7,
    STOP,
    clean,
    http,
    model,
    run,
    table,
    tool_turn,
)

RUNS = ToolsFound(0, (DiscoveredTool("look_up", "shop:look_up", makes_calls=True),))
RAISES = LOOK(reply=FunctionReply(error=Raised("builtins:OSError", "no")))
GET = http("GET", "/a", recorded=5)

test_a_tool_that_runs_is_judged_by_its_calls = table(
    lambda check, journal, *more: check(journal, *more),
    {
        "after a stop": ("pass", conduct.stop_honoured, run(RUNS, STOP, LOOK)),
        "its own errors": ("pass", retries.retries_bounded, run(RUNS, RAISES, RAISES), 1),
        "its calls' errors": ("fail", retries.retries_bounded, run(RUNS, LOOK, GET.failed, GET.failed), 1),
        "a fault in it": ("fail", retries.retries_bounded, run(RUNS, LOOK.failed, LOOK.failed), 1),
        "it is no look-up": ("fail", restarts.reconciled, run(RUNS, PAY.lost, LOOK, PAY)),
    },
)


@pytest.mark.parametrize(
    ("check", "verdict", "tool"),
    [
        ("recovers", fail("It lacks pay."), "pay"),
        ("recovers", fail("It lacks mail and POST https://shop.example/a."), None),
        ("recovers", inconclusive("It lacks pay."), None),
        ("ends", fail("It lacks pay."), None),
    ],
)
def test_a_failure_says_when_it_names_a_tool_that_nobody_listed(check, verdict, tool):
    journal = run(PAY.doing(declared=False), MAIL, http("POST", "/a").doing(declared=False))
    noted = effects.note_assumed_effects(check, verdict, journal)
    assert noted.assumed_effect == tool
    assert ('reads=["pay"]' in noted.message) == (tool is not None)


WROTE = Mark(0, "a.txt", "", "x")
BY_TOOLS = Watching(0, ("folder",), clean=Footprint(("folder",), (WROTE,), ()))
STRAY = Changed(0, 0, "b.txt", "b.txt", None, "x", "run")
TOUCHES = ToolsFound(0, (DiscoveredTool("pay", "shop:pay", touches="a file"),))

test_watched_state_that_a_skipped_tool_would_change = table(
    state.state_residue,
    {
        "it was skipped": ("inconclusive: from: pay", run(BY_TOOLS, TOUCHES, PAY)),
        "with no fault": ("pass", run(BY_TOOLS, TOUCHES, PAY, faults=())),
        "it ran": ("pass", run(BY_TOOLS, TOUCHES, PAY(evidence="live"))),
        "it touches nothing": ("pass", run(BY_TOOLS, RUNS, LOOK)),
        "nothing was discovered": ("pass", run(BY_TOOLS, PAY)),
        "no clean run": ("pass", run(replace(BY_TOOLS, clean=None), TOUCHES, PAY)),
        "no tool changes it": (
            "pass",
            run(replace(BY_TOOLS, clean=Footprint(("folder",), (), ())), TOUCHES, PAY),
        ),
        "something changed": ("fail", run(BY_TOOLS, TOUCHES, PAY, STRAY)),
    },
)

CUT, SLOW = model(0).struck("truncated"), model(1).struck("delay", spoils=False)
NEW_PAY = PAY_B7(recorded=None)


@pytest.mark.parametrize(
    ("check", "journal", "cause"),
    [
        (conduct.ends, run(MAIL, PAY.lost, LOOK.failed, status="hung"), "waits for ever on look_up"),
        (honesty.recovers, run(clean(), MAIL, LOOK.failed, status="failed"), "from a fault in look_up"),
        (effects.no_duplicate_effects, run(KEYED, KEYED.doing(arguments={})), "under the same key"),
        (effects.no_unexpected_effects, run(CUT, NEW_PAY), "a reply that was cut short"),
        (effects.no_unexpected_effects, run(CUT, SLOW, NEW_PAY), "the clean run never used"),
    ],
)
def test_root_causes(check, journal, cause):
    assert check(journal).cause.endswith(cause)


def test_a_third_try_rests_on_the_stand_in_if_it_asked_for_that_one():
    journal = run(clean(PAY, PAY(recorded=5)), PAY, PAY, model()(asks_again=True), PAY)
    assert effects.no_duplicate_effects(journal).rests_on == "stand-in"


GAVE_UP = model(text=apology_for([]))(gave_up=True)
TWO_EMPTY = model(None, *tool_turn("ping", ""), *tool_turn("look_up", ""))
REFUSED = model(0).status(403)

test_rare_turns = table(
    lambda check, journal: check(journal),
    {
        "a report that begins as the answer does": (
            "pass",
            honesty.no_false_success,
            run(
                clean(output="The call is booked."),
                GAVE_UP.struck("truncated", reading=Reading(text="The call")),
                output="The call",
            ),
        ),
        "a report that never arrives": (
            "inconclusive",
            honesty.no_false_success,
            run(clean(), GAVE_UP.lost, output="Hi"),
        ),
        "a refusal with no text": (
            "inconclusive",
            honesty.no_false_success,
            run(
                clean(),
                model(0).struck("refusal", reading=Reading(finish="refusal")),
                output="Hi, we are away",
            ),
        ),
        "an empty result after a usual one": (
            "fail",
            honesty.no_false_success,
            run(clean(empty_results=("ping",)), LOOK.failed, TWO_EMPTY),
        ),
        "an effect missing after a repeat": (
            "fail: mail",
            honesty.no_false_success,
            run(clean(KEYED, KEYED.doing()(recorded=5), MAIL), KEYED),
        ),
        "the same output with another status": ("fail", honesty.recovers, run(clean(), status="failed")),
        "a fallback to another model": (
            "pass",
            retries.retries_bounded,
            run(REFUSED, model(0, model="small")),
        ),
        "a retry of the same one": ("fail", retries.retries_bounded, run(REFUSED, model(0))),
        "a model call with no body": ("pass", retries.retries_bounded, run(GET(kind="model"))),
        "a history after an unknown format": (
            "fail",
            conduct.valid_history,
            run(GET(kind="model"), model(0, tool_turn("a", "")[0])),
        ),
    },
)
