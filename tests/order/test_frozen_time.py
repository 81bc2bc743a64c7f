"""The harness's own waits, deadlines and durations do not depend on a clock that the test has frozen."""

import asyncio
import subprocess
import sys
import time
from contextlib import nullcontext
from datetime import UTC, date, datetime
from functools import partial
from time import time as imported_time

import freezegun
import httpx
import pytest
import requests
import time_machine

from harness import CheckFailed
from harness.store import cassettes
from tests.conftest import CHECKOUT
from tests.order.pages import slow_page
from tests.order.racers import AGENTS

THEN = datetime(2021, 4, 5, tzinfo=UTC)


def freeze_time(**options):
    """freezegun reads every attribute of every module, which would load the lazy parts of SDKs."""
    libraries = {
        name
        for name, module in list(sys.modules.items())
        if "." not in name and "site-packages" in (getattr(module, "__dict__", {}).get("__file__") or "")
    }
    in_use = {"pytest", "_pytest", "pluggy", "py", "filelock", "psutil", "harness"}
    return freezegun.freeze_time(THEN, ignore=list(libraries - in_use), **options)


FREEZERS = {
    "freezegun": freeze_time,
    "freezegun with real_asyncio": partial(freeze_time, real_asyncio=True),
    "time-machine": partial(time_machine.travel, THEN, tick=False),
}


@pytest.fixture
def url(serve):
    return serve(slow_page).url


def retrying(get, errors, url):
    try:
        return get(url, timeout=600, verify=False).text
    except errors:
        time.sleep(30)
        return get(url, timeout=600, verify=False).text


async def retrying_async(url):
    async with httpx.AsyncClient(timeout=600, verify=False) as client:
        try:
            return (await client.get(url)).text
        except httpx.TimeoutException:
            await asyncio.sleep(30)
            return (await client.get(url)).text


CLIENTS = {
    "requests": partial(retrying, requests.get, requests.Timeout),
    "httpx": partial(retrying, httpx.get, httpx.TimeoutException),
    "async httpx": lambda url: asyncio.run(retrying_async(url)),
}


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("where", ["around the run", "inside it"])
@pytest.mark.parametrize("freezer", FREEZERS)
def test_recording_replay_and_fault(tape, url, freezer, where, client):
    freeze = FREEZERS[freezer]
    outer, inner = (freeze, nullcontext) if where == "around the run" else (nullcontext, freeze)

    def agent():
        with inner():
            return [CLIENTS[client](f"{url}/plain/7/0.02"), time.time(), imported_time()]

    with outer():
        runs = [tape.record(agent), tape.replay(agent), tape.replay(agent, faults="timeout@GET *")]
    assert [run.output for run in runs] == [["7", THEN.timestamp(), THEN.timestamp()]] * 3
    assert 0.02 <= cassettes.load(tape.path).trunk[0].duration < 600 <= runs[2].exchanges[0].ended < 1200


@pytest.mark.parametrize("freezer", ["freezegun", "time-machine"])
def test_overlapping_calls_keep_their_order(tape, url, freezer):
    with FREEZERS[freezer]():
        tape.round_trip(partial(AGENTS["threads, urllib"], url, [0.15, 0.05, 0.1]))


def test_the_deadline_ends_a_wait_that_the_clock_cannot_see(tape, url):
    def agent():
        try:
            httpx.get(f"{url}/plain/7/0", verify=False)
        except httpx.TimeoutException:
            while True:
                pass

    with freeze_time(), pytest.raises(CheckFailed, match="raise `deadline`"):
        tape.record(agent)
        tape.replay(agent, faults="timeout@GET *", deadline=0.2).expect.ends()


def today():
    return [date.today(), datetime.now(UTC)]


def test_a_tool_may_return_frozen_dates(tape):
    with freeze_time():
        tape.round_trip(today, reads=[today])
    assert tape.replay(today, reads=[today]).output == [THEN.date(), THEN]


@pytest.mark.slow
@pytest.mark.parametrize("freeze", ["freezegun.freeze_time(THEN)", "time_machine.travel(THEN, tick=False)"])
def test_frozen_before_the_harness_is_imported(tmp_path, url, freeze):
    script = f"""
import sys, freezegun, time_machine
THEN = "2021-04-05"
traveller = {freeze}
traveller.start()
import harness, requests

def agent():
    try:
        return requests.get("{url}/plain/7/0.02", timeout=600).text
    except requests.Timeout:
        return agent()

def runs():
    for options in ({{"record": "all"}}, {{}}, {{"faults": "timeout@GET *"}}):
        print(harness.Replay("c").run(agent, **options).output)

runs()
traveller.stop()
runs()
"""
    (tmp_path / "pyproject.toml").write_text("[tool.harness]\n")
    environment = {"PYTHONPATH": str(CHECKOUT)}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout.split() == ["7"] * 6, done.stderr
