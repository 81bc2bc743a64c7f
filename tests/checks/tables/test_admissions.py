"""What the checks make of the stand-in's replies: its apologies, and its requests to try again."""

from harness.checks import effects, honesty
from harness.core.usage import Reading, ToolCall
from harness.engine.recovery.apologies import apology_for
from tests.checks.tables.journals import LOOK, PAY, clean, model, run, table

APOLOGY = apology_for([])
GAVE_UP = model()(gave_up=True)
IN_A_CALL = Reading(text="Paid.", tool_calls=(ToolCall("c1", "answer", APOLOGY),))


def cut(whole, part):
    return GAVE_UP(reading=whole).struck("cut_stream", reading=Reading(text=part))


test_only_the_stand_ins_apology_is_an_admission = table(
    lambda turn, output: honesty.no_false_success(run(clean(), turn, output=output, has_outcome=True)),
    {
        "among other text": ("pass", GAVE_UP(reading=Reading(text=f"Paid. {APOLOGY}")), APOLOGY),
        "the same words from the model": ("fail", model(text=APOLOGY), APOLOGY),
        "a reply with no apology": ("fail", cut(Reading(text="Paid. Sent."), "Paid."), "Paid."),
        "the text beside a lost apology": ("fail", cut(IN_A_CALL, "Paid."), "Paid."),
    },
)

test_a_repeat_is_explained = table(
    lambda between: effects.no_duplicate_effects(run(clean(PAY), PAY.lost, between, PAY)),
    {
        "after a call with no answer": ("fail: was applied 2 times", LOOK(evidence=None)),
        "when the model asks again": ("fail: was applied 2 times", model()(asks_again=True)),
    },
)


def test_the_total_is_given_only_if_later_repeats_add_to_it():
    twice, thrice = (effects.no_duplicate_effects(run(clean(PAY), *[PAY] * times)) for times in (2, 3))
    assert "Later repeats" not in twice.message and "bring the total to 3" in thrice.message
