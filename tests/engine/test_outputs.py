"""Which differences between two outputs are a run's own ids and times, and which are real."""

from datetime import UTC, datetime, timedelta

import pytest

from harness.core.exchange import FunctionReply
from harness.engine.matching.volatile import Rules
from harness.engine.outputs import OutputAligner, Times, Traffic

THEN = datetime(2026, 3, 1, 9, 30, 5, 250_000, UTC)
NOW = datetime(2026, 4, 2, 14, 0, 20, 750_000, UTC)
HOUR = timedelta(hours=1)
A, B = "3f0c1c52-8f0e-4b0a-9a52-0c6f1d2e7a11", "9d41b7e0-22aa-4c31-8b77-5e0a9c3d4f22"
C, QUOTED = "5b2e8a14-6c3d-4e9f-a0b1-7d8c9e0f1a33", "c7a9e3d2-41b5-4f60-b3c8-2a1d0e9f8b44"
CREATED = THEN + timedelta(seconds=0.5)
REPLY = {"id": QUOTED, "ticket_id": "ab12cd34", "created": CREATED.timestamp(), "duration": 12.5}


def aligner(*volatile):
    traffic = [Traffic("function", None, FunctionReply(REPLY), None)]
    return OutputAligner(Times(THEN, 3.0, NOW, 1.0, 5000.0), Rules(volatile), lambda: traffic)


BY_THEMSELVES = {
    "a new id": ({"id": A}, {"id": B}),
    "the same id twice": ([A, f"see {A}"], [B, f"see {B}"]),
    "an id as a key": ({A: 1}, {B: 1}),
    "a short id": ({"span_id": "0a1b2c3d4e5f"}, {"span_id": "f5e4d3c2b1a0"}),
    "a prefixed id": ("run_Xk29fjQ81mzPa7Lw", "run_Bq73ndR05cyTe2Hs"),
    "the time": (THEN.isoformat(), NOW.isoformat()),
    "the time in a repr": (repr(THEN), repr(NOW)),
    "the time in a log": (f"{THEN:%F %T},250 done", f"{NOW:%F %T},750 done"),
    "the time of day": (f"[{THEN:%T}] done", f"[{NOW:%T}] done"),
    "seconds since 1970": (THEN.timestamp(), NOW.timestamp()),
    "milliseconds": (int(THEN.timestamp() * 1000), int(NOW.timestamp() * 1000)),
    "an expiry": ((THEN + HOUR).isoformat(), (NOW + HOUR).isoformat()),
    "today": ("Report of March 1, 2026", "Report of April 2, 2026"),
    "a duration": ({"timing": {"duration": 2.91}}, {"timing": {"duration": 0.04}}),
    "a latency": ({"latency_ms": 2910}, {"latency_ms": 40}),
    "a duration in words": ("Done in 2.91s.", "Done in 0.04s."),
    "a duration in JSON text": ('{"took": 2910, "n": 1}', '{"took": 40, "n": 1}'),
    "a duration in brackets": ("Paid (2.9s)", "Paid (0.1s)"),
    "a duration after a label": ("Step one: 2.91s", "Step one: 0.04s"),
    "a duration in a step's log": ("[Step 1: Duration 2.91 seconds|", "[Step 1: Duration 0.04 seconds|"),
    "a duration beside a setting": ("Run(timeout=5, elapsed=2.9)", "Run(timeout=5, elapsed=0.1)"),
    "a measured wait": (
        {"wait_time": 2.912345, "n": "Waited for 2.9s"},
        {"wait_time": 0.012345, "n": "Waited for 0.1s"},
    ),
    "minutes that fit": ({"elapsed_minutes": 0.05}, {"elapsed_minutes": 0.001}),
    "a timedelta": (
        {"$type": "timedelta", "value": "P0DT2.910000S"},
        {"$type": "timedelta", "value": "P0DT0.040000S"},
    ),
    "a monotonic clock": ({"start_time": 81.123456}, {"start_time": 4999.123456}),
    "an address": ("<Agent object at 0x7f3a2c1d9e50>", "<Agent object at 0x7f99b01c2d10>"),
    "a printed set": ("{'a', 'b', 'c'}", "{'c', 'a', 'b'}"),
    "a temporary folder": ("/tmp/harness-ab_12cd3/out.txt", "/tmp/harness-zz9k0p1q/out.txt"),
    "a process": ({"pid": 4120}, {"pid": 77}),
}
REAL = {
    "an amount": (12.5, 1250),
    "an amount in words": ("Refund due: $ 12.5", "Refund due: $ 1250"),
    "nothing": (f"Done {A}", ""),
    "an id from a reply": ({"id": QUOTED}, {"id": B}),
    "the same in another form": (QUOTED.replace("-", "").upper(), B.replace("-", "").upper()),
    "a short id from a reply": ({"id": "ab12cd34"}, {"id": "ff00ee11"}),
    "an order": ({"order_id": "A3"}, {"order_id": "B7"}),
    "a long number": ({"order_id": "12345678"}, {"order_id": "87654321"}),
    "a digest": ({"sha": "0a1b2c3d4e5f"}, {"sha": "f5e4d3c2b1a0"}),
    "equal ids that come apart": ([A, A], [B, C]),
    "different ids that merge": ([A, C], [B, B]),
    "a time from a reply": (CREATED.isoformat(), NOW.isoformat()),
    "an old time": ("2020-01-01T00:00:00Z", NOW.isoformat()),
    "another expiry": ((THEN + HOUR).isoformat(), (NOW + 2 * HOUR).isoformat()),
    "another day": ("2026-05-01", "2026-05-02"),
    "a duration from a reply": ({"duration": 12.5}, {"duration": 0.2}),
    "a duration longer than the run": ({"duration": 1.5}, {"duration": 150.0}),
    "days": ({"duration_days": 0.5}, {"duration_days": 0.1}),
    "hours": ({"durationHours": 2}, {"durationHours": 1}),
    "days in words": ("Duration: 0.5 days", "Duration: 0.1 days"),
    "an instruction": ("Wait 0.5s", "Wait 0.1s"),
    "another verb": ("Hold 0.25s", "Hold 0.75s"),
    "a plan": ("Retry in 500 ms", "Retry in 100 ms"),
    "a setting": ({"latency_budget_ms": 500}, {"latency_budget_ms": 100}),
    "a setting as text": ({"timeout": "0.50s"}, {"timeout": "0.10s"}),
    "a value beside a duration": ("elapsed=0.1, price=0.5", "elapsed=0.1, price=0.2"),
    "another thing that was taken": ("Bo took 2 tablets", "Bo took 4 tablets"),
    "a stay in words": ("Duration: 3", "Duration: 1"),
    "a stay": ({"duration": 3}, {"duration": 1}),
    "a score": ({"score": 0.912345}, {"score": 0.123456}),
    "a hexadecimal value": ("0x00ff00aa", "0x00ff00bb"),
    "another set": ("{'a', 'b'}", "{'a', 'c'}"),
    "another order": (["a", "b"], ["b", "a"]),
    "a change beside an id": ({"id": A, "cents": 12}, {"id": B, "cents": 13}),
}


@pytest.mark.parametrize(("stored", "output"), BY_THEMSELVES.values(), ids=BY_THEMSELVES)
def test_values_that_differ_by_themselves_are_swapped(stored, output):
    assert aligner().stored_today(stored, output) == output
    assert aligner().output_as_stored(output, stored) == stored


@pytest.mark.parametrize(("stored", "output"), REAL.values(), ids=REAL)
def test_real_differences_remain(stored, output):
    assert aligner().stored_today(stored, output) != output


@pytest.mark.parametrize(
    ("rule", "stored", "output"),
    [("$.lucky", {"lucky": 7}, {"lucky": 9}), (r"host (\w+)", "on host ada", "on host bo")],
)
def test_volatile_covers_any_other_value(rule, stored, output):
    assert aligner().stored_today(stored, output) == stored
    assert aligner(rule).stored_today(stored, output) == output


def test_volatile_does_not_cover_an_id_from_a_reply():
    assert aligner("uuid", "$..id").stored_today({"id": QUOTED}, {"id": B}) == {"id": QUOTED}
