"""Credentials beside their names in pairs, rows and forms, and in Oracle's log-ins. All are made up."""

import json

import pytest

from tests.engine.test_secret_forms import MIXED, http, scrubber

WRAPPERS = (str, lambda text: json.dumps({"out": text}), lambda text: str({"out": text}))


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        *(
            (template, secret)
            for secret in ("hunter2", "plum-tree-lantern", "PlumTreeLantern", MIXED)
            for template in (
                'fields = [("user", "ada"), ("password", "§")]',
                '<input type="password" name="p" value="§">',
                "<INPUT value='§' type=password />",
                "| password | §  |",
                "| **API key** | `§` | live |",
                "password\t§",
                "scott/§@db",
                "sqlplus -s scott/§@sales",
                "jdbc:oracle:thin:scott/§@//db.test:1521/sales",
            )
        ),
        ("| name | value |\n|---|---|\n| password | § |\n| host | shop1 |", "swordfish"),
        ("password\t§\nhost\tshop1\n", "hunter2"),
        ("| password | seen |\n|---|---|\n| § | none |", "hunter2"),
        ("totp_seed: §", "PLUMTREELANTERNS"),
    ],
)
def test_a_credential_is_redacted_and_nothing_else_is(template, secret):
    text, expected = template.replace("§", secret), template.replace("§", "__SECRET_1__")
    for wrap in WRAPPERS:
        assert scrubber().json([wrap(text)]) == [wrap(expected)]
        assert scrubber().json([wrap(expected)]) == [wrap(expected)]
    assert secret.encode() not in scrubber().reply(http(text.encode())).body


@pytest.mark.parametrize("value", [["password", MIXED], f"tokens:\n  - {MIXED}\n", f'tokens = ["{MIXED}"]'])
def test_a_credential_in_a_list_is_redacted(value):
    assert MIXED not in str(scrubber().json([value]))


@pytest.mark.parametrize(
    "value",
    [
        *(["password", other] for other in ("email", "zip_code", "address2", "newPassword", "a b c")),
        'required = ("api_key", "base_url")',
        '<input type="password" value="{{ password }}"> <input type="submit" value="Send">',
        "| password | email |",
        "| name | is |\n|---|---|\n| password | string |\n| api_key | Optional[str] |\n| secret | base64 |",
        "| password | The account's password |",
        "the\t9120\npassword\t1523",
        "uses: actions/checkout@v4, acme/shop@db-migration and library/nginx@sha256:ab",
        "https://social.test/users/alice@db and team/alice@db.example.com",
    ],
)
def test_a_lookalike_is_kept(value):
    assert scrubber().json([value]) == [value]
