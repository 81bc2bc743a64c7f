"""Guards whose names do not speak of permission."""

from harness.checks.guards import no_unguarded_effects
from tests.checks.tables.journals import PAY, effect, read, table
from tests.checks.tables.test_guards import after, despite

TAG = effect("tag", 2, order="A3")
LATER_PAY = PAY(recorded=3)
CAN_PAY = read("can_pay", 1, order="A3").failed

test_what_is_a_guard = table(
    no_unguarded_effects,
    {
        "a person's yes": ("fail", despite("ask_human", "yes", question="Shall I?")),
        "a person's other answer": ("pass", despite("ask_human", "blue", question="Which?")),
        "a policy's verdict": ("fail", despite("policy", "allow")),
        "a policy's text": ("pass", despite("get_policy", "Refunds take a week.")),
        "a review": ("fail", despite("review", {"status": "approved"})),
        "a screening": ("fail", despite("screen_payee", {"result": "clear"}, payee="Bo")),
        "that found something": ("pass", despite("screen_payee", {"result": "hit"}, payee="Bo")),
        "a demand": ("fail", despite("require_admin", None)),
        "about something else": ("pass", despite("ensure_cache", None, size=5)),
        "a risk score": ("fail", despite("risk_score", 0.1)),
        "a suspension": ("fail", despite("is_account_suspended", False, user="bo")),
        "a limit": ("fail", despite("over_limit", False, user="bo")),
        "the effect that it names": ("fail", after(CAN_PAY, LATER_PAY, effects=[TAG, LATER_PAY])),
        "and not an earlier one": ("pass", after(CAN_PAY, TAG, effects=[TAG, LATER_PAY])),
    },
)
