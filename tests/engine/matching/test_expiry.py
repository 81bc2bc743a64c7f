"""Which times in a recorded reply are moved as the cassette ages, and by how much."""

import base64
import json
import time
from datetime import UTC, datetime

import pytest

from harness.core.cassette import Cassette, Header, Outcome
from harness.core.exchange import FunctionReply
from harness.core.watch import Footprint
from harness.engine.matching import expiry
from harness.engine.matching.expiry import Expiries
from tests.engine.matching.bench import RECORDED_AT, answered, call, chat, post, text_reply

HOUR, DAY = 3600, 86_400
SOON = RECORDED_AT + HOUR  # 2025-06-15T16:06:40Z
WROTE = Footprint((f"tokens-{SOON}",), ())


def aged(age, output=None):
    header = Header(datetime.fromtimestamp(RECORDED_AT, UTC), "0", "task")
    cassette = Cassette(header, (), None if output is None else Outcome("completed", output, WROTE))
    return Expiries(cassette, datetime.fromtimestamp(RECORDED_AT + age, UTC))


def refreshed(value, age=HOUR, output=None, started=0):
    return aged(age, output).refresh(answered(call("log_in"), started=started), FunctionReply(value)).value


@pytest.mark.parametrize(
    ("recorded", "moved"),
    [
        (SOON, SOON + HOUR),
        (SOON + 0.5, SOON + HOUR + 0.5),
        (SOON * 1000, (SOON + HOUR) * 1000),
        (f"{SOON}.25", f"{SOON + HOUR}.25"),
        ("2025-06-15T16:06:40.5Z", "2025-06-15T17:06:40.5Z"),
        ("2025-06-15 16:06", "2025-06-15 17:06"),
        ("2025-06-15T11:06:40-05:00", "2025-06-15T12:06:40-05:00"),
        ("Sun, 15 Jun 2025 16:06:40 GMT", "Sun, 15 Jun 2025 17:06:40 GMT"),
        ("2025-06-15", "2025-06-16"),
        ("2025-13-45", "2025-13-45"),
        ({"N": str(SOON)}, {"N": str(SOON + HOUR)}),
        ({"S": str(SOON)}, {"S": str(SOON + HOUR)}),
        ({"seconds": SOON}, {"seconds": SOON + HOUR}),
        ({"value": SOON}, {"value": SOON + HOUR}),
        ({"order": SOON}, {"order": SOON}),
    ],
)
def test_an_expiry_time_moves_and_keeps_its_form(recorded, moved):
    assert refreshed({"expires_at": recorded}) == {"expires_at": moved}


def test_seconds_are_kept_where_the_time_has_them():
    assert refreshed({"expiry": "2025-06-15T16:06:40"}, HOUR + 1) == {"expiry": "2025-06-15T17:06:41"}
    assert refreshed({"expiry": "2025-06-15T16:06Z"}, HOUR + 1) == {"expiry": "2025-06-15T17:06Z"}


@pytest.mark.parametrize("scale", [1, 1000], ids=["seconds", "milliseconds"])
@pytest.mark.parametrize(
    ("lifetime", "age", "started", "moves"),
    [
        (HOUR, 359, 0, False),
        (HOUR, 360, 0, True),
        (1, 1, 0, True),
        (0, HOUR, 0, False),
        (10, HOUR, 10, False),
        (2 * DAY, DAY, 0, True),
        (2 * DAY + 1, DAY, 0, False),
    ],
)
def test_only_a_time_that_has_come_near_moves(lifetime, age, started, moves, scale):
    end = RECORDED_AT + lifetime
    assert refreshed({"exp": end * scale}, age, started=started) == {"exp": (end + age * moves) * scale}


def test_a_time_of_issue_moves_only_with_a_lifetime():
    token = {"issued_at": RECORDED_AT, "paid_at": RECORDED_AT, "expires_in": HOUR}
    assert refreshed(token) == token | {"issued_at": SOON}
    assert refreshed(token | {"expires_in": "never"})["issued_at"] == RECORDED_AT


def test_a_reported_time_stays_unless_it_came_with_a_credential():
    assert refreshed({"exp": SOON}, output=f"Until {SOON}") == {"exp": SOON}
    assert refreshed({"exp": SOON}, output="Done") == {"exp": SOON + HOUR}
    assert refreshed({"exp": SOON, "token": "__SECRET_1__"}, output=SOON)["exp"] == SOON + HOUR


def test_times_move_in_headers_in_text_and_in_a_generators_items():
    def reply(end):
        return text_reply(f"<Id>{SOON}</Id><Expires>{end}</Expires>", ("x-expires", str(end)))

    assert aged(HOUR).refresh(answered(post()), reply(SOON)) == reply(SOON + HOUR)
    assert aged(HOUR).refresh(answered(chat()), reply(SOON)) == reply(SOON)
    assert aged(HOUR).refresh(answered(post()), None) is None
    items = aged(HOUR).refresh(answered(call("list")), FunctionReply(items=({"exp": SOON},))).items
    assert list(items) == [{"exp": SOON + HOUR}]


def test_a_moved_time_can_be_turned_back():
    expiries = aged(HOUR)
    expiries.refresh(answered(call("log_in")), FunctionReply({"exp": SOON}))
    assert expiries.to_today(f"{SOON} {RECORDED_AT}") == [(0, 10, str(SOON + HOUR))]
    assert expiries.to_recorded(f"{SOON + HOUR} {SOON}") == [(0, 10, str(SOON))]


@pytest.mark.parametrize(
    "name",
    ["validUntil", "VALID_UNTIL", "valid-to", "Good-Thru", "NOT_AFTER", "NotOnOrAfter", "Exp", "REFRESH_AT"],
)
def test_an_expiry_is_known_by_its_name_in_any_style(name):
    expiry._is_expiry.cache_clear()
    assert refreshed({name: SOON, "paid": SOON}) == {name: SOON + HOUR, "paid": SOON}
    assert refreshed(f"<{name}>{SOON}</{name}>") == f"<{name}>{SOON + HOUR}</{name}>"


def test_a_time_with_no_zone_is_utc_on_any_machine(monkeypatch):
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "JST-9")
            time.tzset()
            assert refreshed({"expiry": "2025-06-15 16:06"}) == {"expiry": "2025-06-15 17:06"}
    finally:
        time.tzset()


def claims_after(claims, age):
    packed = base64.b32encode(json.dumps([{}, claims]).encode()).decode().rstrip("=")
    token = refreshed(f"Bearer __SECRET_1_JWT_{packed}__", age).removesuffix("__").rpartition("_")[2]
    return json.loads(base64.b32decode(token + "=" * (-len(token) % 8)))[1]


def test_a_jwt_is_issued_anew_but_not_in_the_future():
    claims = {"sub": "bo", "exp": SOON, "iat": RECORDED_AT + 5, "nbf": RECORDED_AT - 5.5}
    assert claims_after(claims, HOUR) == {"sub": "bo", "exp": SOON + HOUR, "iat": SOON, "nbf": SOON - 5.5}


@pytest.mark.parametrize(
    "claims", [{"iat": RECORDED_AT}, {"exp": str(SOON)}, {"exp": RECORDED_AT}, {"exp": SOON + 2 * DAY}]
)
def test_a_jwt_that_is_not_about_to_expire_stays(claims):
    assert claims_after(claims, HOUR) == claims
