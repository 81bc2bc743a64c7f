"""Skipping changes nothing for a sound agent: its replay gives what its recording gave."""

import asyncio
import dataclasses
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from datetime import UTC, date, datetime, timedelta

import cachetools
import httpx
import pydantic
import pytest
import requests
import tenacity

HOUR = 3600


def poll(condition, seconds=5, interval=0.25):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if condition():
            return True
        time.sleep(interval)
    return False


def start_daemon(work):
    threading.Thread(target=work, daemon=True).start()


# Each of these is started before the run, and finishes a while after the agent has asked for it.

SCRIPT = 'until [ -e "$0.asked" ]; do sleep 0.05; done; sleep 0.7; touch "$0"'


def ask_for(path):
    path.with_suffix(".asked").touch()


def a_process(path):
    subprocess.Popen(["sh", "-c", SCRIPT, path]).returncode = 0


def an_unrelated_process(path):
    subprocess.run(["sh", "-c", f"({SCRIPT}) &", path], check=True)


def a_daemon_thread(path):
    def work():
        for _ in range(300):
            is_asked = path.with_suffix(".asked").exists()
            time.sleep(0.7 if is_asked else 0.15)
            if is_asked:
                return path.touch()

    start_daemon(work)


@pytest.mark.slow
@pytest.mark.parametrize("calls_afterwards", [True, False])
@pytest.mark.parametrize("start", [a_process, an_unrelated_process, a_daemon_thread])
def test_polling_for_work_from_before_the_run(tape, url, tmp_path, start, calls_afterwards):
    def agent(path):
        httpx.get(url)
        ask_for(path)
        is_done = poll(path.exists)
        return httpx.get(f"{url}/{is_done}").is_success and is_done if calls_afterwards else is_done

    for run in (tape.record, tape.replay):
        start(path := tmp_path / run.__name__)
        assert run(lambda path=path: agent(path)).output is True


@pytest.mark.slow
@pytest.mark.parametrize("start", [a_process, a_daemon_thread])
def test_one_sleep_that_is_long_enough_for_work_from_before_the_run(tape, url, tmp_path, start):
    def agent():
        httpx.get(url)
        ask_for(path)
        time.sleep(20)
        return path.exists()

    tape.record(lambda: httpx.get(url).is_success)
    start(path := tmp_path / "done")
    assert tape.replay(agent).output


@pytest.mark.slow
def test_a_timeout_on_a_daemon_thread_from_before_the_run(tape, url):
    def work():
        steps = 4
        while steps := steps - 1:
            time.sleep(0.2)
        results.put(True)

    tape.record(lambda: httpx.get(url).is_success)
    results = queue.Queue()
    start_daemon(work)
    assert tape.replay(lambda: httpx.get(url).is_success and results.get(timeout=5)).output


@pytest.mark.slow
def test_a_command_polls_for_the_tests_thread(tape, url, tmp_path):
    source = (
        "import os, sys, time, urllib.request\n"
        "urllib.request.urlopen(sys.argv[1]).read()\n"
        "open(sys.argv[2] + '.asked', 'w').close()\n"
        "print(any(os.path.exists(sys.argv[2]) or time.sleep(0.3) for _ in range(4)))"
    )
    path, asked = tmp_path / "done", tmp_path / "done.asked"
    for run in (tape.record, tape.replay):
        start_daemon(lambda: poll(asked.exists, 60, 0.02) and (time.sleep(0.3) or path.touch()))
        assert run([sys.executable, "-c", source, url, path]).output.strip() == "True"
        path.unlink()
        asked.unlink()


def test_a_single_sleep_is_skipped_beside_the_tests_heartbeat_and_idle_process(tape, url, request):
    def beat():
        while not stop.wait(30):
            pass

    tape.record(lambda: httpx.get(url).is_success and None)
    stop = threading.Event()
    request.addfinalizer(stop.set)
    start_daemon(beat)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        run = tape.replay(lambda: httpx.get(url).is_success and time.sleep(HOUR))
    assert run._finished.spec.mode.seconds_skipped > HOUR - 10


def with_a_ttl_cache(url):
    fetch = cachetools.cached(cachetools.TTLCache(8, ttl=0.3))(lambda: httpx.get(url).text)
    return [fetch(), fetch(), time.sleep(0.35), fetch()]


def with_tenacity(url):
    @tenacity.retry(wait=tenacity.wait_fixed(0.1), stop=tenacity.stop_after_delay(20))
    def fetch():
        replies.append(httpx.get(url).text)
        assert len(replies) == 3

    replies = []
    fetch()
    return replies


def with_a_watchdog(url):
    watchdog = threading.Timer(20, (alarms := []).append, ["too slow"])
    watchdog.start()
    for _ in range(2):
        httpx.get(url)
        time.sleep(0.1)
    watchdog.cancel()
    watchdog.join()
    return alarms


async def with_a_timeout_on_a_computation(url):
    def compute():
        end = time.thread_time() + 0.1
        while time.thread_time() < end:
            pass
        return httpx.get(url).text

    await asyncio.sleep(0.05)
    return await asyncio.wait_for(asyncio.to_thread(compute), 20)


async def with_its_own_server(url):
    async def answer(reader, writer):
        await reader.readline()
        await asyncio.sleep(0.1)
        writer.write(b"ok\n")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(b"hello\n")
        line = await asyncio.wait_for(reader.readline(), 20)
        writer.close()
    return [line.decode(), httpx.get(url).text]


@pytest.mark.parametrize(
    "agent",
    [with_a_ttl_cache, with_tenacity, with_a_watchdog, with_a_timeout_on_a_computation, with_its_own_server],
)
def test_a_replay_gives_what_the_recording_gave(tape, url, agent):
    tape.round_trip(lambda: agent(url)).expect.completed()


def test_a_rate_limiter_that_outlives_a_run_does_not_hold_up_the_next(tape, url):
    def agent(interval):
        time.sleep(max(last[0] + interval - time.monotonic(), 0))
        last[0] = time.monotonic()
        return httpx.get(url).text

    last = [time.monotonic()]
    tape.record(lambda: agent(0))
    for _ in range(2):
        tape.replay(lambda: agent(HOUR)).expect.completed()


# Dates


class Moment(datetime):
    pass


class Event(pydantic.BaseModel):
    at: datetime


@dataclasses.dataclass
class Message:
    sent_at: datetime = dataclasses.field(default_factory=datetime.now)


def hours_ahead(moment):
    return round((moment.timestamp() - time.clock_gettime(time.CLOCK_REALTIME)) / HOUR)


def test_dates_follow_the_run_only_on_its_threads_and_until_it_ends(tape, url):
    def agent():
        httpx.get(url)
        for _ in range(100):  # The interpreter caches the method of a call that is made often.
            read()
        time.sleep(HOUR)
        moments = [read(), datetime.now(tz=UTC), Moment.now(), pickle.loads(pickle.dumps(datetime.now))()]
        assert type(moments[2]) is Moment
        assert date.today() - moments[0].date() <= timedelta(days=1)
        moments += [pickle.loads(pickle.dumps(moments[2])), Event(at=datetime.now(UTC)).at, Message().sent_at]
        seen.extend(map(hours_ahead, moments))
        for _ in range(100):
            read()
        asked.set()
        answered.wait()
        raise LookupError

    def read():
        return datetime.now()

    def bystander():
        asked.wait()
        seen.append(hours_ahead(read()))
        answered.set()

    seen, asked, answered = [], threading.Event(), threading.Event()
    tape.record(lambda: httpx.get(url).text)
    start_daemon(bystander)
    with pytest.raises(LookupError):
        tape.replay(agent)
    assert seen == [1, 1, 1, 1, 1, 1, 1, 0]
    assert hours_ahead(read()) == hours_ahead(Message().sent_at) == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_dates_and_times_agree_in_a_forked_child(tape, url):
    def agent(seconds):
        httpx.get(url)
        time.sleep(seconds)
        if not (pid := os.fork()):
            os._exit(abs(datetime.now().timestamp() - time.time()) > 60)
        return os.waitpid(pid, 0)[1]

    tape.record(lambda: agent(0))
    assert tape.replay(lambda: agent(HOUR)).output == 0


@pytest.mark.parametrize("library", ["freezegun", "time_machine"])
def test_a_frozen_date_stays_frozen(tape, url, library):
    module = pytest.importorskip(library)
    frozen = datetime(2030, 1, 1, tzinfo=UTC)

    def agent(seconds):
        httpx.get(url)
        time.sleep(seconds)
        seen.append(datetime.now(UTC))

    seen = []
    tape.record(lambda: agent(0))
    with module.freeze_time(frozen) if library == "freezegun" else module.travel(frozen, tick=False):
        tape.replay(lambda: agent(HOUR))
    assert seen[-1] == frozen
    assert hours_ahead(datetime.now(UTC)) == 0


def test_the_clocks_thread_is_never_listed(tape, url):
    def agent(seconds):
        requests.get(url)
        time.sleep(seconds)
        listed.extend(thread.name for thread in set(threading.enumerate()) - before)

    listed, before = [], set(threading.enumerate())
    tape.record(lambda: agent(0))
    tape.replay(lambda: agent(HOUR))
    assert not [name for name in listed if name.startswith("Dummy")]
