"""Retries after a reply that says how long to wait. The journals start at midnight, and a call takes 1 s."""

from harness.checks.retries import backs_off, retries_bounded
from tests.checks.tables.journals import http, run, table

GET = http("GET", "/issues", recorded=1)
AT_11_S = "Wed, 01 Jan 2025 00:00:11 GMT"
LAST_YEAR = {"retry_after": "Mon, 01 Jan 2024 00:00:10 GMT", "date": "Mon, 01 Jan 2024 00:00:00 GMT"}

test_a_403 = table(
    retries_bounded,
    {
        "with a wait": ("pass", run(GET.status(403, retry_after="5"), GET(wait=5))),
        "of one second": ("fail", run(GET.status(403, retry_after="1"), GET)),
        "an overlapping try": ("pass", run(GET.status(403, x_ratelimit_remaining="0"), GET(wait=-0.5))),
        "too soon": ("fail: asked for 5 s", run(GET.status(403, retry_after="5"), GET(wait=4))),
        "with no requests left": ("pass", run(GET.status(403, x_ratelimit_remaining="0"), GET)),
        "with some left": ("fail: refused with 403", run(GET.status(403, x_ratelimit_remaining="9"), GET)),
        "a 429 is for backs_off": ("pass", run(GET.status(429, retry_after="5"), GET)),
    },
)


def recorded_wait(seconds, today=0):
    failed = GET.status(429, **LAST_YEAR)(recorded_at=3, duration=2)
    return run(failed, GET(wait=today, recorded_at=5 + seconds))


test_a_date = table(
    backs_off,
    {
        "obeyed, to the second": ("pass", run(GET.status(429, retry_after=AT_11_S), GET(wait=9))),
        "ignored": ("fail: asked for 9 s", run(GET.status(429, retry_after=AT_11_S), GET(wait=8.9))),
        "by the agent's clock": (
            "fail: asked for 9 s",
            run(GET.status(429, retry_after=AT_11_S, date=LAST_YEAR["date"]), GET),
        ),
        "with no zone": ("fail", run(GET.status(429, retry_after="Wed Jan  1 00:00:11 2025"), GET(wait=1))),
        "in another zone": (
            "fail: asked for 9 s",
            run(GET.status(429, retry_after="Wed, 01 Jan 2025 01:00:11 +0100"), GET),
        ),
        "unreadable": ("fail: Wait before each retry", run(GET.status(429, retry_after="soon"), GET)),
        "past": ("pass", run(GET.status(429, retry_after=LAST_YEAR["retry_after"]), GET)),
        "past, and obeyed in the recording": ("pass", recorded_wait(9)),
        "past, and ignored there": ("fail: asked for 9 s", recorded_wait(8)),
        "but obeyed today": ("pass", recorded_wait(0, today=9)),
        "past, with no recorded retry": ("pass", run(GET.status(429, **LAST_YEAR)(recorded_at=0), GET)),
        "nor an answer to it": (
            "pass",
            run(
                GET(recorded=None).status(429, **LAST_YEAR)(recorded_at=0), GET(recorded=None, evidence=None)
            ),
        ),
        "about to pass": (
            "pass",
            run(
                GET.status(429, retry_after="Wed, 01 Jan 2025 00:00:02 GMT", date=LAST_YEAR["date"])(
                    recorded_at=0
                ),
                GET(recorded_at=0),
            ),
        ),
        "nor a recorded failure": ("pass", run(GET.status(429, **LAST_YEAR), GET(recorded_at=0))),
    },
)
