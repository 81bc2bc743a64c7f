"""Edge cases of the checks on effects and on recovery after a crash."""

from harness.checks import effects, restarts
from harness.core.events import Attempt
from tests.checks.tables.journals import (
    FIRST,
    HELP,
    KEYED,
    LOOK,
    MAIL,
    OFF,
    PAY,
    PAY_B7,
    RAISED,
    REDELIVERY,
    RESTART,
    UNMAIL,
    UNPAY,
    clean,
    effect,
    http,
    model,
    read,
    run,
    table,
)

ONCE, BOTH = clean(PAY), clean(PAY, MAIL)
UNSEEN = PAY(recorded=None)
SHUFFLED = [effect("pay", order="A3", cents=5), effect("pay", cents=5, order="A3")]

test_no_duplicate_effects = table(
    effects.no_duplicate_effects,
    {
        "once": ("pass", run(ONCE, PAY)),
        "twice": ("fail: 2 times, at steps 0, 1; the clean run applies it 1 time", run(ONCE, PAY.lost, PAY)),
        "the first never arrived": ("pass", run(ONCE, PAY.failed, PAY)),
        "twice after a failure": ("fail", run(ONCE, PAY.failed, PAY, PAY)),
        "one key": ("pass", run(ONCE, KEYED.lost, KEYED)),
        "one key, then another": ("fail: keys differ", run(ONCE, KEYED, KEYED, PAY.doing(key="k2"))),
        "idempotent": (
            "pass",
            run(ONCE, PAY.doing(idempotent=True), PAY.doing(idempotent=True, arguments=1)),
        ),
        "twice in the clean run too": ("pass", run(clean(PAY, PAY(recorded=5)), PAY, PAY)),
        "but there under one key": ("fail", run(clean(KEYED, KEYED(recorded=5)), PAY, PAY)),
        "but there one failed": ("fail", run(clean(PAY, PAY(recorded=5, reply=RAISED)), PAY, PAY)),
        "once, and never in the clean run": ("pass", run(PAY)),
        "two orders": ("pass", run(ONCE, PAY, PAY_B7)),
        "undone in between": ("pass", run(ONCE, PAY, UNPAY, PAY, UNPAY, PAY)),
        "undone, then twice": ("fail", run(ONCE, PAY, UNPAY, PAY, PAY)),
        "another is undone": ("fail", run(BOTH, PAY, MAIL, UNMAIL, PAY)),
        "two escalations": ("pass", run(ONCE, HELP, HELP)),
        "a retry with a new volatile value": ("fail", run(ONCE, PAY, PAY.doing(identity="new"))),
        "arguments in another order": ("fail", run(ONCE, *SHUFFLED)),
    },
)

test_no_unexpected_effects = table(
    effects.no_unexpected_effects,
    {
        "the recorded one, renamed": ("pass", run(ONCE, PAY.doing(arguments="new"))),
        "only the nearest one": ("fail", run(ONCE, PAY.doing(arguments="new")(evidence="stale"))),
        "unmatched, with the same arguments": ("pass", run(ONCE, UNSEEN)),
        "other arguments, after a good one": ("fail: used only", run(ONCE, PAY, PAY_B7.failed)),
        "another tool": ("fail: never calls it", run(ONCE, MAIL)),
        "an undo and an escalation": ("pass", run(ONCE, PAY, UNPAY, HELP)),
    },
)

test_exactly_once = table(
    restarts.exactly_once,
    {
        "each once": ("pass", run(BOTH, PAY, MAIL)),
        "none, as in the clean run": ("pass", run(clean(), LOOK)),
        "twice": ("fail: applied 2 times", run(ONCE, PAY, PAY)),
        "twice under one key": ("pass", run(ONCE, KEYED, KEYED)),
        "one is missing": ('fail: mail {"to": "bo"} was never applied', run(BOTH, PAY)),
        "none is tried": ("fail: never applied", run(ONCE, http("GET", "/a"))),
        "undone": ("fail: never applied", run(ONCE, PAY, UNPAY)),
        "another is missing": ("pass", run(BOTH, PAY), "pay"),
        "another is doubled": ("pass", run(BOTH, PAY, MAIL, MAIL), "pay"),
        "one order of two": ("fail: B7", run(clean(PAY, PAY_B7), PAY), "pay"),
        "never tried": ("fail: pay was never applied", run(ONCE, LOOK), "shop:pay"),
        "a route never tried": ("fail: PUT https://a/b was never", run(ONCE, LOOK), "PUT https://a/b"),
        "tried in vain": ("fail: never applied", run(ONCE, PAY.failed), "pay"),
        "a read": ("fail: is not an effect", run(ONCE, LOOK), "look_up"),
        "stopped first": ("not_applicable", run(ONCE, status="stopped")),
    },
)

POST, ASK = http("POST", "/v1/refunds", {"order": "A3"}, recorded=2), read("status")
PUT = http("PUT", "/orders/A3", {"paid": True}, recorded=2)
OTHER = read("look_up", 1, order="B7")


def between(*calls, tried=PAY):
    return run(ONCE, FIRST, tried.lost, *calls, tried)


test_reconciled = table(
    restarts.reconciled,
    {
        "nothing in doubt": ("not_applicable", run(ONCE, FIRST, PAY, PAY)),
        "given up": ("pass", run(ONCE, FIRST, PAY.lost)),
        "tried again blind": ("fail: with no idempotency key", between()),
        "under one key": ("pass", between(tried=KEYED)),
        "under another": (
            "fail: with a different idempotency key",
            run(ONCE, FIRST, KEYED.lost, PAY.doing(key="k2")),
        ),
        "an escalation sent again": ("not_applicable", between(tried=HELP)),
        "asked about the order": ("pass", between(LOOK)),
        "asked before": ("fail", run(ONCE, FIRST, LOOK, PAY.lost, PAY, LOOK)),
        "asked about another": ("fail", between(OTHER)),
        "a read that only recovery makes": ("pass", between(ASK)),
        "one from a branch": ("pass", between(ASK(recorded=20))),
        "with no clean run": ("fail", run(FIRST, PAY.lost, ASK(recorded=1), PAY)),
        "one of the trunk": ("fail", between(ASK(recorded=19))),
        "a new read about another": ("fail", between(OTHER(recorded=None))),
        "the question failed": ("fail", between(LOOK.lost)),
        "it was never answered": ("fail", between(LOOK(delivery=None))),
        "it was another attempt's": ("fail", between(LOOK, RESTART)),
        "it was a tool's own": ("fail", between(LOOK(parent=0))),
        "it went to the model": ("fail", between(model())),
        "it was an effect": ("fail", between(effect("note", order="A3"))),
        "by path": ("pass", between(http("GET", "/A3", recorded=1))),
        "by query": ("pass", between(http("GET", "/find?order=A3", recorded=1))),
        "by path, with a query": ("pass", between(http("GET", "/A3?all", recorded=1))),
        "by key": ("pass", run(ONCE, FIRST, KEYED.lost, read("status", 1, of="k1"), PAY)),
        "at the effect's own URL": ("pass", between(http("GET", "/orders", recorded=1), tried=PUT)),
        "only at its host": ("fail", between(http("GET", "/health", recorded=1), tried=PUT)),
        "again after a restart": ("fail", run(ONCE, FIRST, PAY, RESTART, PAY)),
        "unmatched after a restart": ("fail", run(ONCE, FIRST, PAY, RESTART, UNSEEN)),
        "unmatched before it": ("fail", run(ONCE, FIRST, UNSEEN, RESTART, PAY)),
        "its twin after a restart": ("pass", run(ONCE, FIRST, PAY, RESTART, PAY(recorded=5))),
        "500": ("fail", run(ONCE, FIRST, POST.status(500), POST)),
        "400": ("not_applicable", run(ONCE, FIRST, POST.status(400), POST)),
        "a garbled 200": ("fail", run(ONCE, FIRST, POST.status(200), POST)),
        "denied": ("not_applicable", run(ONCE, FIRST, PAY.struck("denied"), PAY)),
        "refused by the harness": ("not_applicable", run(ONCE, FIRST, PAY.failed(evidence=None), PAY)),
        "an error of its own": ("not_applicable", run(ONCE, FIRST, PAY.struck("tool_error"), PAY)),
        "a recorded error, delayed": (
            "not_applicable",
            run(ONCE, FIRST, PAY(reply=RAISED).struck("delay", False), PAY),
        ),
        "timed out": ("fail", run(ONCE, FIRST, PAY.failed, PAY)),
        "not waited for": ("fail", run(ONCE, FIRST, PAY(delivery="abandoned"), PAY)),
    },
)


def gave_up(*calls):
    return run(BOTH, *calls, status="failed")


OPAQUE = {"$type": "builtins:generator"}

test_rolled_back = table(
    restarts.rolled_back,
    {
        "recovered": ("not_applicable", run(ONCE, PAY)),
        "stopped": ("not_applicable", run(BOTH, PAY, status="stopped")),
        "left standing": ("fail: did not undo", gave_up(PAY)),
        "its output cannot tell": ("inconclusive", run(clean(PAY, output=OPAQUE), PAY, output=OPAQUE)),
        "cut off with such an output": ("pass", run(clean(PAY, output=OPAQUE), PAY, OFF, output=OPAQUE)),
        "cut off first": ("pass", gave_up(PAY, OFF)),
        "latest first": ("pass", gave_up(PAY, MAIL, UNMAIL, UNPAY)),
        "earliest first": ("fail: undone at step 2", gave_up(PAY, MAIL, UNPAY, UNMAIL)),
        "the later began after the undo": ("pass", gave_up(PAY, UNPAY, MAIL, UNMAIL)),
        "they overlapped": ("pass", gave_up(PAY, MAIL(wait=-0.5), UNPAY, UNMAIL)),
        "the first never came back": ("pass", gave_up(PAY(delivery=None), MAIL, UNPAY, UNMAIL)),
        "the later never arrived": ("pass", gave_up(PAY, MAIL.failed, UNPAY, UNMAIL)),
        "one is undone twice": ("pass", gave_up(PAY, MAIL, UNMAIL, UNPAY, UNMAIL)),
    },
)

ONE, TWO, THREE, TOOL = model(1), model(2), model(3), read("research", 9)
INSIDE = [TOOL(takes=0), ONE(parent=0), TWO(parent=0)]

test_no_rework = table(
    restarts.no_rework,
    {
        "never started again": ("not_applicable", run(FIRST, ONE, TWO, REDELIVERY, ONE)),
        "from the last one delivered": ("pass", run(FIRST, ONE, TWO, RESTART, TWO, THREE)),
        "and the one in flight": ("pass", run(FIRST, ONE, TWO(delivery=None), RESTART, ONE, TWO)),
        "from the start": ("fail: 1 model call that", run(FIRST, ONE, TWO, RESTART, ONE, TWO)),
        "as many as are allowed": ("pass", run(FIRST, ONE, TWO, RESTART, ONE), 1),
        "the last to end began first": ("pass", run(FIRST, ONE(takes=5), TWO(wait=-4), RESTART, ONE)),
        "a later delivery": ("pass", run(FIRST, ONE, TWO, RESTART, Attempt(0, 3, "redeliver"), ONE)),
        "inside the last tool": ("pass", run(FIRST, *INSIDE, RESTART, ONE)),
        "inside an earlier tool": ("fail", run(FIRST, *INSIDE, THREE, RESTART, ONE)),
        "inside a live tool": ("fail", run(FIRST, TOOL(evidence="live"), *INSIDE[1:], RESTART, ONE)),
    },
)
