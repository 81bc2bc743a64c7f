"""A cassette keeps replaying as days pass: expiry times move ahead, and fixed dates stay beside today's."""

import json
import time
from datetime import UTC, date, datetime, timedelta
from email.utils import formatdate, parsedate_to_datetime

import httpx
import jwt
import pytest

from tests.engine.agents import by_httpx, chat, mirror, parrot, trust
from tests.support.server import Answer

HOUR, MONTH = 3600, timedelta(days=30)
FORMS = {
    "seconds": (int, float),
    "milliseconds": (lambda at: int(at * 1000), lambda value: value / 1000),
    "text": (lambda at: str(int(at)), float),
    "iso": (
        lambda at: datetime.fromtimestamp(at, UTC).isoformat().replace("+00:00", "Z"),
        lambda value: datetime.fromisoformat(value).timestamp(),
    ),
    "http": (lambda at: formatdate(at, usegmt=True), lambda value: parsedate_to_datetime(value).timestamp()),
}


class Clock:
    """The time that the agent and its servers see. It is a month behind until `catch_up`."""

    def __init__(self, tape):
        self._tape, self._behind = tape, MONTH

    def now(self):
        return time.time() - self._behind.total_seconds()

    def today(self):
        return date.fromtimestamp(self.now())

    def catch_up(self):
        header, rest = self._tape.path.read_text().split("\n", 1)
        recorded_at = datetime.fromisoformat(json.loads(header)["recorded_at"]) - self._behind
        header = json.dumps({**json.loads(header), "recorded_at": recorded_at.isoformat()})
        self._tape.path.write_text(f"{header}\n{rest}")
        self._behind = timedelta()


@pytest.fixture
def clock(tape):
    return Clock(tape)


@pytest.mark.parametrize("lifetime", [HOUR, -HOUR], ids=["valid", "already expired"])
@pytest.mark.parametrize("form", FORMS)
def test_an_expiry_is_as_far_ahead_as_it_was(tape, serve, clock, form, lifetime):
    write, read = FORMS[form]
    site = serve(lambda seen: {"session": {"expiresAt": write(clock.now() + lifetime)}})

    def agent():
        return read(json.loads(by_httpx(site.url))["session"]["expiresAt"]) > clock.now()

    tape.record(agent)
    clock.catch_up()
    assert tape.replay(agent).output == (lifetime > 0)


def test_an_expiry_that_the_agent_passes_on_still_matches(tape, serve, clock):
    model = serve(parrot)

    def quote():
        return {"valid_until": datetime.fromtimestamp(clock.now() + HOUR, UTC), "made": "2020-01-01"}

    def agent():
        offer = quote()
        chat(model, f"Explain {offer['valid_until'].isoformat()}")
        return offer["valid_until"].timestamp() > clock.now(), offer["made"]

    tape.record(agent, reads=[quote])
    clock.catch_up()
    assert tape.replay(agent, reads=[quote]).output == (True, "2020-01-01")


def test_an_expiry_that_is_the_answer_stays_as_recorded(tape, serve, clock):
    site = serve(lambda seen: {"expires": clock.today().isoformat()})
    recorded = tape.record(lambda: json.loads(by_httpx(site.url)))
    clock.catch_up()
    assert tape.replay(lambda: json.loads(by_httpx(site.url))).output == recorded.output


def test_a_lifetime_counts_from_today(tape, serve, clock):
    site = serve(lambda seen: {"created_at": int(clock.now()), "expires_in": HOUR})

    def agent():
        return sum(json.loads(by_httpx(site.url)).values()) > clock.now()

    tape.record(agent)
    clock.catch_up()
    assert tape.replay(agent).output is True


def test_a_cookie_has_not_expired(tape, serve, clock):
    def respond(seen):
        expires = formatdate(clock.now() + HOUR, usegmt=True)
        return Answer("ok", headers={"set-cookie": f"sid=made-up-0123456789; Expires={expires}; Path=/"})

    site = serve(respond)

    def agent():
        with httpx.Client(verify=trust()) as client:
            attributes = client.get(site.url).headers["set-cookie"].split("; ")
        return parsedate_to_datetime(attributes[1].removeprefix("Expires=")).timestamp() > clock.now()

    tape.record(agent)
    clock.catch_up()
    assert tape.replay(agent).output is True


def test_a_jwt_has_not_expired(tape, serve, clock):
    site = serve(lambda seen: {"access_token": jwt.encode({"exp": int(clock.now()) + HOUR}, "k" * 32)})

    def agent():
        token = json.loads(by_httpx(site.url + "/login"))["access_token"]
        by_httpx(site.url + "/me", headers={"authorization": f"Bearer {token}"})
        return jwt.decode(token, options={"verify_signature": False})["exp"] > clock.now()

    tape.record(agent)
    clock.catch_up()
    assert tape.replay(agent).output is True


@pytest.mark.parametrize("layout", [[(0, 1)], [(1, 0)], [(1,), (0,)], [(1,), (2,), (0, 1)]])
def test_a_fixed_date_stays_beside_todays(tape, serve, clock, layout):
    site = serve(lambda seen: {"served": str(recording_day)})
    recording_day = clock.today()

    def agent(fixed=date(2020, 5, 17)):
        dates = [clock.today(), fixed, clock.today() + timedelta(days=7)]
        for positions in layout:
            by_httpx(site.url, [str(dates[position]) for position in positions])

    tape.record(agent, volatile=["date"])
    clock.catch_up()
    tape.replay(agent, volatile=["date"]).expect.completed()
    assert "move together" in tape.miss(lambda: agent(date(2020, 5, 18)), volatile=["date"])


def test_a_fixed_date_cannot_change_while_todays_stays(tape, serve):
    site = serve(mirror)
    tape.record(lambda: by_httpx(site.url, [str(date.today()), "2020-05-17"]), volatile=["date"])
    message = tape.miss(lambda: by_httpx(site.url, [str(date.today()), "2020-05-18"]), volatile=["date"])
    assert "while another stayed" in message


@pytest.mark.parametrize(
    ("text", "volatile", "is_noted"),
    [("%Y-%m-%d", [], True), ("%B %d, %Y", [], True), ("%Y-%m-%d", ["date"], False), ("%Y", [], False)],
)
def test_a_recording_that_holds_todays_date_says_so(tape, serve, capsys, text, volatile, is_noted):
    model = serve(parrot)
    tape.round_trip(lambda: chat(model, f"Today is {date.today():{text}}."), volatile=volatile)
    assert capsys.readouterr().err.count('add "date" to `volatile`') == is_noted
