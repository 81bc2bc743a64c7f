"""Volatile values are renamed, not blanked."""

import json
import os
import random
import re
import time
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from harness import Replay, UsageError
from tests.engine.agents import both_sdks, both_ways, by_httpx, calls_once, chat, mirror, parrot, tool_loop

A, B, C, D = (str(uuid.UUID(int=random.Random(seed).getrandbits(128), version=4)) for seed in range(4))


def posting(site, *bodies):
    return lambda: [json.loads(by_httpx(site.url, body)) for body in bodies]


@both_sdks
@pytest.mark.parametrize("stream", [False, True], ids=["plain", "token_by_token"])
@pytest.mark.parametrize("folder", ["scratch", "regex"])
def test_volatile_uuid_date_and_temp_path_echoed_into_a_tool_call(tape, serve, sdk, stream, folder):
    model = serve(calls_once("refund", lambda text: dict(re.findall(r"(\w+)=(\S+)", text))))
    got = []

    def refund(ticket, day, path, cents):
        got.append((ticket, day, path))
        return f"{ticket} on {day} in {path}"

    def run(ticket, day, cents=1250, **options):
        rules = ["uuid", "date"] + [r"/tmp/job-\w+"] * (folder == "regex")
        with Replay(tape.path, volatile=rules, live=[refund], **options) as replay:
            path = f"{replay.scratch if folder == 'scratch' else '/tmp/job-' + ticket[:8]}/out.txt"
            text = f"ticket={ticket} day={day} path={path} cents={cents}"
            return path, replay.run(lambda: tool_loop(sdk, model, text, [refund], stream)).output

    old_path, _ = run(A, "2025-03-01", record="all")
    path, output = run(B, "2026-11-30")
    assert path != old_path and got[-1] == (B, "2026-11-30", path)
    assert output == f"Done: {B} on 2026-11-30 in {path}"
    with pytest.raises(AssertionError, match=re.escape("[-1250-]{+12+}")):
        run(C, "2026-12-01", cents=12)
    assert len(model.seen) == 2


@both_ways
def test_volatile_rule_added_after_recording(tape, serve, send):
    model = serve(parrot)
    tape.record(lambda: chat(model, f"Ticket {A}", send))
    before = tape.path.read_bytes()
    assert "list it under `volatile`" in tape.miss(lambda: chat(model, f"Ticket {B}", send))
    assert (
        tape.replay(lambda: chat(model, f"Ticket {B}", send), volatile="uuid").output
        == f"You said: Ticket {B}"
    )
    assert tape.path.read_bytes() == before


def test_a_miss_points_past_the_volatile_values_at_the_real_change(tape, serve):
    model = serve(parrot)
    rest = "Be kind. " * 30
    tape.record(lambda: chat(model, f"{A} {B} {rest} Refund 1250."))
    message = tape.miss(lambda: chat(model, f"{C} {D} {rest} Refund 12."), volatile="uuid")
    assert "[-1250-]{+12+}" in message and message.count("{+") == 2  # One is the legend.


ONE_TO_ONE = {
    "uuid": ("uuid", [A, B, C, D]),
    "uuid hex": ("uuid", [uuid.UUID(value).hex for value in (A, B, C, D)]),
    "regex": (r"job-\d+", ["job-1", "job-22", "job-333", "job-4"]),
    "compiled": (re.compile(r"JOB-\d+", re.IGNORECASE), ["job-1", "job-22", "job-333", "job-4"]),
    "path": ("$.ref", ["alpha-one", "beta-two", "gamma-three", "delta-four"]),
    "any depth": ("$..ref", ["alpha-one", "beta-two", "gamma-three", "delta-four"]),
}


@pytest.mark.parametrize(("rule", "values"), ONE_TO_ONE.values(), ids=ONE_TO_ONE)
def test_equal_stays_equal_and_different_stays_different(tape, serve, rule, values):
    site = serve(mirror)
    a, b, c, d = values

    def bodies(*refs):
        return [{"step": step, "ref": ref} for step, ref in enumerate(refs)]

    tape.record(posting(site, *bodies(a, b, a)))
    for refs in [(c, d, c), (b, a, b), (a, b, a)]:
        assert tape.replay(posting(site, *bodies(*refs)), volatile=rule).output == bodies(*refs)
    assert "equal values must stay equal" in tape.miss(posting(site, *bodies(c, d, a)), volatile=rule)
    assert "must stay different" in tape.miss(posting(site, *bodies(c, c, c)), volatile=rule)


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%B %d, %Y", "%A, %d %b %Y"])
def test_dates_all_shift_by_one_offset(tape, serve, form):
    site = serve(mirror)

    def bodies(*days):
        start = datetime(2025, 2, 27)
        return [{"step": n, "on": f"{start + timedelta(day):{form}}"} for n, day in enumerate(days)]

    tape.record(posting(site, *bodies(0, 7)))
    assert tape.replay(posting(site, *bodies(400, 407)), volatile="date").output == bodies(400, 407)
    assert "all must move together" in tape.miss(posting(site, *bodies(400, 408)), volatile="date")


STAMPS = {
    "iso": lambda at: datetime.fromtimestamp(at, UTC).isoformat(),
    "seconds": int,
    "fraction": lambda at: int(at) + 0.25,
    "milliseconds": lambda at: int(at * 1000),
    "in text": lambda at: f"It is {int(at)} now",
}


@pytest.mark.parametrize("stamp", STAMPS.values(), ids=STAMPS)
@pytest.mark.parametrize("way", ["http", "function"])
def test_timestamps_move_together_within_a_slack_and_come_back_as_todays(tape, serve, stamp, way):
    site, now = serve(mirror), time.time()

    def log(body):
        return body

    def bodies(*offsets):
        return [{"step": n, "at": stamp(now + offset)} for n, offset in enumerate(offsets)]

    def agent(*offsets):
        return posting(site, *bodies(*offsets)) if way == "http" else lambda: [*map(log, bodies(*offsets))]

    options = {"volatile": "timestamp", "reads": [log]}
    tape.record(agent(0, 20), **options)
    assert tape.replay(agent(90_000, 90_001), **options).output == bodies(90_000, 90_001)
    assert "all must move together" in tape.miss(agent(90_000, 99_000), **options)


@pytest.mark.parametrize(
    ("rule", "recorded", "sent"),
    [
        ("timestamp", 1_000_000_001, 1_000_000_002),
        ("timestamp", "2025-03-01", "2025-03-02"),
        ("date", "2025-03-01T10:00:00", "2025-03-02T11:00:00"),
        ("date", "1234-56-78", "1234-56-79"),
        ("uuid", A, "none"),
        (r"id=(\w+)", "id=abc n=1", "id=xyz n=2"),
        ("$.other", "abc", "xyz"),
    ],
)
def test_a_rule_hides_nothing_but_its_own_values(tape, serve, rule, recorded, sent):
    site = serve(mirror)
    tape.record(posting(site, {"value": recorded}))
    assert tape.miss(posting(site, {"value": sent}), volatile=rule).startswith("Miss at step 0")


@pytest.mark.parametrize(
    ("rule", "told", "other"),
    [("uuid", A, B), ("date", "2025-03-01", "2025-03-02"), ("$.order", "order-17", "order-18")],
)
def test_a_value_from_an_earlier_reply_is_never_volatile(tape, serve, rule, told, other):
    site = serve(lambda seen: {"order": told})

    def agent(wrong=None):
        order = json.loads(by_httpx(site.url))["order"]
        return by_httpx(site.url, {"order": wrong or order})

    tape.round_trip(agent, volatile=rule)
    assert "came from an earlier reply" in tape.miss(lambda: agent(other), volatile=rule)


def test_volatile_values_in_a_url_a_key_and_a_header_come_back_as_todays(tape, serve):
    site = serve(lambda seen: [seen.path, seen.json, seen.headers["x-trace"]])

    def agent(job, trace):
        return lambda: json.loads(by_httpx(f"{site.url}/jobs/{job}?id={job}", {job: 1}, {"x-trace": trace}))

    tape.record(agent(A, B))
    assert tape.replay(agent(C, D), volatile="uuid").output == [f"/jobs/{C}?id={C}", {C: 1}, D]


def test_a_path_rule_covers_wildcards_and_whole_objects(tape, serve):
    site = serve(lambda seen: {})

    def agent(n, kept=1):
        return posting(site, {"meta": {"host": n}, "items": [{"id": n, "kept": kept}, {"id": -n}]})

    rules = ["$.meta", "$.items[*].id"]
    tape.record(agent(1))
    assert tape.replay(agent(2), volatile=rules).evidence == "recorded"
    assert "$.items[0].kept" in tape.miss(agent(2, kept=2), volatile=rules)


@pytest.mark.parametrize("rule", ["$.session", r"session=([\w-]+)"])
def test_a_rule_whose_value_was_sent_earlier_as_plain_text_raises_no_false_alarm(tape, serve, rule):
    site = serve(lambda seen: {})
    history = [{"content": "Open blue-whale"}]
    named = {"session": "blue-whale", "note": "session=blue-whale", "messages": [*history, {"content": "Go"}]}
    tape.round_trip(posting(site, {"messages": history}, named), volatile=rule)


def test_a_value_that_two_rules_find_is_one_value(tape, serve):
    site = serve(mirror)
    rules = ["uuid", "$.ref"]
    tape.record(posting(site, {"ref": A}))
    assert tape.replay(posting(site, {"ref": B}), volatile=rules).output == [{"ref": B}]


@pytest.mark.parametrize(
    ("rule", "old", "new"), [("date", "March 1, 2025", "July 4, 2026"), (r"job-\w+", "job-é1", "job-ü2")]
)
@pytest.mark.parametrize("way", ["http", "function"])
def test_values_inside_json_held_in_a_string_are_renamed(tape, serve, rule, old, new, way):
    site = serve(mirror)

    def keep(body):
        return body

    def agent(value):
        body = {"arguments": json.dumps({"note": f"Due:\n{value}"})}
        reply = keep(body) if way == "function" else json.loads(by_httpx(site.url, body))
        return json.loads(reply["arguments"])["note"]

    tape.record(lambda: agent(old), reads=[keep])
    assert tape.replay(lambda: agent(new), reads=[keep], volatile=rule).output == f"Due:\n{new}"


def test_the_scratch_folder_is_renamed_inside_json_held_in_a_string(tape, tmp_path, monkeypatch):
    (tmp_path / "é").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "é"))

    def save(arguments):
        return arguments

    def agent():
        folder = os.environ["HARNESS_SCRATCH"]
        return json.loads(save(json.dumps({"path": folder})))["path"] == folder

    assert tape.round_trip(agent, reads=[save]).output is True


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("uuids", "Did you mean uuid"),
        ("(", "not a valid regex"),
        (r"\d*", "matches empty text"),
        ("$[", "JSON path"),
    ],
)
def test_a_bad_rule_is_refused(tape, rule, words):
    with pytest.raises(UsageError, match=words):
        Replay(tape.path, volatile=[rule])
