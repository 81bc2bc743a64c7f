"""`time_under`: the run's own clock, with the recorded time of each reply."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest

from harness import CheckFailed, UsageError
from harness.checks.duration import time_under
from harness.core.events import Returned
from harness.store import journals
from tests.support.provider import say


def hello(url, text="Hello"):
    body = {"model": "scripted", "messages": [{"role": "user", "content": text}]}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=30, verify=False)
    return reply.raise_for_status().json()["choices"][0]["message"]["content"]


def retrying(url, pause):
    def agent():
        with contextlib.suppress(httpx.HTTPError):
            return hello(url)
        time.sleep(pause)
        return hello(url)

    return agent


def test_timeouts_and_pauses_count_although_they_are_skipped(tape, serve):
    url = serve(lambda seen: say(seen, "Hi")).url
    tape.record(retrying(url, 1)).expect.time_under(20)
    tape.replay(retrying(url, 1), faults=["timeout@model"]).expect.time_under(60)
    slow = tape.replay(retrying(url, 100), faults=["timeout@model"])
    with pytest.raises(CheckFailed, match=r"took 13\d\.\d s, not under 60 s.*before step 1"):
        slow.expect.time_under(60)


def with_durations(journal, seconds, *, side_by_side):
    for entry in journal.entries:
        began = 0 if side_by_side else entry.index * seconds
        entry.answer = replace(entry.answer, duration=seconds, recorded_at=began)
    return journal


def last_journal(tmp_path):
    return journals.load(
        max(tmp_path.glob(".harness/runs/**/*.jsonl"), key=lambda path: path.stat().st_mtime)
    )


def test_replies_count_as_recorded_and_parallel_ones_count_once(tape, serve, tmp_path):
    url = serve(lambda seen: say(seen, "Hi")).url

    def agent():
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda text: hello(url, text), "abc"))

    tape.round_trip(agent)
    journal = last_journal(tmp_path)
    assert time_under(with_durations(journal, 100, side_by_side=True), 150).result == "pass"
    assert time_under(with_durations(journal, 100, side_by_side=True), 90).result == "fail"
    assert "for replies" in time_under(with_durations(journal, 100, side_by_side=False), 290).message


def test_time_lost_to_a_busy_machine_does_not_count(tape, serve, tmp_path):
    url = serve(lambda seen: say(seen, "Hi")).url
    tape.round_trip(lambda: hello(url))
    journal = last_journal(tmp_path)
    journal.events.append(Returned(50, cpu_wait=49))
    assert time_under(journal, 20).result == "pass"


def test_a_busy_machine_does_not_shorten_a_skipped_sleep(tape, serve, tmp_path, monkeypatch):
    url = serve(lambda seen: say(seen, "Hi")).url
    tape.record(lambda: hello(url))
    monkeypatch.setattr("harness.runner.session.cpu_wait_since", lambda start, real_seconds: real_seconds)
    tape.replay(lambda: time.sleep(5) or hello(url))
    [returned] = [event for event in last_journal(tmp_path).events if isinstance(event, Returned)]
    assert returned.at - returned.cpu_wait > 4.999


def test_a_limit_must_be_a_positive_number(tape, serve):
    url = serve(lambda seen: say(seen, "Hi")).url
    run = tape.record(lambda: hello(url))
    for limit in (0, -1, "5", float("nan")):
        with pytest.raises(UsageError, match="seconds above 0"):
            run.expect.time_under(limit)
