"""Headers that look like noise or credentials, but choose a host, a tenant or a client."""

import pytest

from harness.core.cassette import Cassette
from harness.core.exchange import WireRequest
from harness.engine.intake import Intake
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.scrubber import Scrubber
from tests.engine.agents import both_ways, mirror
from tests.engine.matching.bench import Bench, Header, answered, post
from tests.engine.test_secret_forms import HEX, MIXED


def stored(headers, url="https://shop.example/a"):
    intake = Intake(Scrubber(Redactor({}), "/no/scratch-folder"), drop_reasoning=False)
    return intake.request(WireRequest("GET", url, tuple(headers.items()), b""))[1]


@pytest.mark.parametrize(
    ("name", "was", "now", "matches"),
    [
        ("host", "a.example", "b.example", False),
        ("host", "a.example", "shop.example", False),
        ("host", "a.example:1", "A.example:2", True),
        ("host", "shop.example", "Shop.example:443", True),
        ("cookie", "tenant=a", "tenant=b", False),
        ("cookie", f"sid={MIXED}; activeOrgId=7", f"sid={MIXED}; activeOrgId=8", False),
        ("cookie", f"tenant=a; sid={MIXED}", "sid=dummy; tenant=a", True),
        ("cookie", f"account={MIXED}", "account=dummy", True),
        ("cookie", "session_role=a", "session_role=b", True),
        ("x-client-name", "shop", "billing", False),
        ("x-library-name", "central", "east", False),
        ("x-client-name", "shop-python/1.2.0", "shop-python/1.3.0b1", True),
        ("x-client-name", None, "shop-python", True),
        ("x-os-name", "Linux", "Darwin", True),
        ("authorization", "Basic YWxpY2U6b3R0ZXI=", "Basic ZHVtbXk6ZHVtbXk=", True),
        ("x-honeycomb-team", MIXED, "dummy", True),
        ("x-access-code", "4417", "0000", True),
        ("x-session-id", "a", "b", False),
    ],
)
def test_which_changes_miss(name, was, now, matches):
    recorded, sent = (stored({name: value} if value else {}) for value in (was, now))
    assert (Bench(recorded).take(sent) == 0) is matches


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("x-access-code", "4417", "4417"),
        ("x-github-otp", "441792", "441792"),
        ("x-honeycomb-team", HEX, HEX),
        ("cookie", "tenant=a; remember=otter", "otter"),
        ("cookie", f"tenant={HEX}", HEX),
    ],
)
def test_a_credential_in_a_header_is_not_stored(name, value, secret):
    assert secret not in str(stored({name: value}).headers)


@pytest.mark.parametrize("url", ["http://[::1]:80/a", "http://ada:pw@[::1]?a=1"])
def test_the_urls_own_host_is_not_stored(url):
    assert stored({"host": "[::1]"}, url).headers == ()


def test_older_recordings_and_vcrpy_files_match_without_a_host():
    plain, virtual = stored({}), stored({"host": "a.example"})
    assert Bench(plain).take(virtual) == 0  # Like a cassette of format 1, the bench lists no tools.
    assert Bench(virtual, filtered=True).take(plain) == 0
    assert Bench(virtual, filtered=True).take(stored({"host": "b.example"})) is None


def test_a_cookie_that_an_older_recording_redacted_is_redacted_in_its_replay():
    recorded = post(cookie="org=__SECRET_1__; sid=__SECRET_2__")
    redactor = Redactor({}, replayed=Cassette(Header(None, "1.0.0", "task"), (answered(recorded),)))
    assert redactor.headers((("cookie", f"org=a; sid={MIXED}"),)) == recorded.headers


@pytest.mark.slow
@both_ways
def test_a_virtual_host_and_a_tenant_are_compared_in_a_real_run(tape, serve, send):
    site = serve(mirror)

    def agent(headers):
        send(site.url, {}, {"Cookie": "tenant=a"})
        send(site.url, {}, {"Host": "a.example", "Cookie": "tenant=a", **headers})

    tape.round_trip(lambda: agent({}))
    assert "header host" in tape.miss(lambda: agent({"Host": "b.example"}))
    assert "header cookie" in tape.miss(lambda: agent({"Cookie": "tenant=b"}))
    assert "header host" in tape.miss(lambda: send(site.url, {}, {"Host": "b.example", "Cookie": "tenant=a"}))
    assert len(site.seen) == 2
