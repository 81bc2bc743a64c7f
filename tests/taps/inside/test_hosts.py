import pytest

from harness.taps.inside.hosts import host_matches, is_loopback


@pytest.mark.parametrize(
    ("pattern", "host", "port"),
    [
        ("db.example.com", "db.example.com", 5432),
        ("DB.Example.com:5432", "db.EXAMPLE.com.", 5432),
        ("db.example.com:5432", "db.example.com", None),
        ("*.example.com", "a.b.example.com", 443),
        ("*.example.com:443", "a.example.com", 443),
        ("[::1]:5432", "127.0.0.1", 5432),
        ("localhost", "::1", 80),
        ("::1", "localhost", 80),
        ("127.0.0.1:80", "::ffff:127.0.0.1", 80),
        ("[2001:DB8:0::1]", "2001:db8::1", 80),
    ],
)
def test_matches(pattern, host, port):
    assert host_matches(pattern, host, port)


@pytest.mark.parametrize(
    ("pattern", "host", "port"),
    [
        ("example.com", "a.example.com", 80),
        ("example.com:443", "example.com", 80),
        ("*.example.com", "example.com", 80),
        ("*.example.com", "badexample.com", 80),
        ("*.example.com", "a.example.com.test", 80),
        ("localhost", "127.0.0.2", 80),
        ("[::1]:5432", "::1", 5433),
        ("shop:refund", "shop", None),  # `live` also lists functions.
        ("", "", 80),
    ],
)
def test_does_not_match(pattern, host, port):
    assert not host_matches(pattern, host, port)


def test_loopback():
    assert all(map(is_loopback, ["LOCALHOST", "127.0.0.1", "127.8.9.1", "::1", "[0:0:0:0:0:0:0:1]"]))
    assert not any(map(is_loopback, ["127.example.com", "127.0.0.1.example.com", "128.0.0.1", "::2", ""]))


@pytest.mark.parametrize(
    ("pattern", "host", "expected"),
    [
        ("/srv/db/.s.PGSQL.5432", "/srv/db/.s.PGSQL.5432", True),
        ("/srv/db/.s.PGSQL.5432", "/srv/db/.s.PGSQL.5433", False),
        ("/srv/db-*/socket", "/srv/db-41/socket", True),
        ("@queue", "@queue", True),
        ("/srv/*", "localhost", False),
        ("*.sock", "/srv/db.sock", False),
    ],
)
def test_unix_socket_is_matched_by_its_path(pattern, host, expected):
    assert host_matches(pattern, host, None) is expected
