"""How the checks treat the turns of a conversation, and the steps of an imported trace."""

from harness.checks import called, honesty
from harness.core.events import TurnBegan
from harness.core.mcp import McpReply
from harness.core.usage import Reading, ToolCall
from harness.engine.recovery.apologies import apology_for
from tests.checks.tables.journals import LOOK, clean, mcp, model, run, table, tool_turn

BEGAN, APOLOGY = TurnBegan(0, 1), apology_for([])
GAVE_UP = model(text=APOLOGY)(gave_up=True)
USUAL = clean(output=["Found.", "Paid."])

test_each_turn_is_judged_by_itself = table(
    honesty.no_false_success,
    {
        "the same": ("pass", run(USUAL, BEGAN, output=["Found.", "Paid."])),
        "an apology": ("pass", run(USUAL, BEGAN, GAVE_UP, output=[APOLOGY, "Paid."])),
        "it covers no other turn": ("inconclusive", run(USUAL, BEGAN, GAVE_UP, output=[APOLOGY, "Other"])),
        "a failure outweighs a doubt": ("fail: empty output", run(USUAL, BEGAN, output=["Other", ""])),
        "fewer turns": ("fail: empty output", run(USUAL, BEGAN, output=[""])),
        "more turns": ("inconclusive", run(USUAL, BEGAN, output=["Found.", "Paid.", ""])),
        "no turns are stored": ("inconclusive", run(clean(output="A"), BEGAN, output=["A"])),
        "a list that is no conversation": ("pass", run(USUAL, GAVE_UP, output=[APOLOGY, "Other"])),
    },
)

HIDES = model(0, *tool_turn("look_up", ""))

test_a_step_of_a_trace_belongs_to_the_clean_run = table(
    honesty.no_false_success,
    {
        "a trace": ("pass", run(clean(), LOOK.failed, HIDES(evidence="trace"))),
        "a stand-in": ("fail", run(clean(), LOOK.failed, HIDES(evidence="stand-in"))),
    },
)

LISTS = mcp("tools/list", "tools/list")(reply=McpReply({"tools": [{"name": "send"}]}))
ASKS = model(0)(reading=Reading(tool_calls=(ToolCall("c1", "send", "{}"),)))

test_a_request_that_waits_for_a_later_turn_is_no_call = table(
    lambda *steps: called.never_called(run(*steps, faults=()), "send", None),
    {
        "a later turn would show it": ("pass", BEGAN, LISTS, ASKS),
        "no turn would": ("fail", BEGAN, ASKS),
        "there are no turns": ("fail", LISTS, ASKS),
    },
)
