import base64
import json
import random
import re
from itertools import pairwise
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.errors import UsageError
from harness.core.exchange import Chunk, HttpReply
from harness.core.placeholders import PLACEHOLDER
from harness.engine.rewrite import rewrite_text
from harness.engine.secrets.redaction import Redactor, highest_number

KEY = "sk-" + "a1B2c3D4e5" * 4
WORD = "hunter2-" * 2 + "x"
ODD = 'p/ä ss"+&\\w0rd'
ONE, TWO, THREE = (f"__SECRET_{n}__" for n in (1, 2, 3))
seeded = settings(derandomize=True, database=None, max_examples=150, deadline=None)


def reply(*parts, headers=()):
    return HttpReply(200, headers, tuple(Chunk(n, part.encode()) for n, part in enumerate(parts)), True)


def streamed(redactor, text, points):
    parts = [text[a:b] for a, b in pairwise([0, *sorted(points), None])]
    stream = reply(*(f"data: {json.dumps({'id': 'c', 'delta': {'arguments': part}})}\n\n" for part in parts))
    return "".join(
        json.loads(chunk.data[6:])["delta"]["arguments"] for chunk in redactor.reply(stream).chunks
    )


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("authorization", f"Bearer {WORD}", f"Bearer {ONE}"),
        ("authorization", "SSWS test", f"SSWS {ONE}"),
        ("proxy-authorization", "test", ONE),
        ("x-api-key", "test", ONE),
        ("x-shop-token", "abc", ONE),
        ("ocp-apim-subscription-key", "abc", ONE),
        ("cookie", 'a=1; b="two"; c=; d=1', f'a={ONE}; b="{TWO}"; c=; d={ONE}'),
        ("set-cookie", "sid=a=b; Path=/; HttpOnly", f"sid={ONE}; Path=/; HttpOnly"),
        ("location", "/in?access_token=abc&a=1", f"/in?access_token={ONE}&a=1"),
        ("idempotency-key", KEY[3:], KEY[3:]),
        ("x-idempotency-key", KEY[3:], KEY[3:]),
        ("x-ratelimit-remaining-tokens", "1999", "1999"),
        ("www-authenticate", 'Bearer realm="api"', 'Bearer realm="api"'),
        ("access-control-allow-credentials", "true", "true"),
    ],
)
def test_headers(name, value, expected):
    assert Redactor({}).headers(((name, value),)) == ((name, expected),)
    assert Redactor({}).headers(((name, expected),)) == ((name, expected),)


@pytest.mark.parametrize("pair", [f"someone:{WORD}", f"{WORD}:"])
def test_the_password_inside_basic_is_learned(pair):
    redactor = Redactor({})
    redactor.headers((("authorization", "Basic " + base64.b64encode(pair.encode()).decode()),))
    assert redactor.text(f"someone {WORD}") == f"someone {TWO}"


def test_a_secret_is_replaced_before_the_place_that_gives_it_away():
    assert Redactor({}).json({"a": f"is {WORD}", WORD: 1, "z": [{"password": [WORD]}]}) == {
        "a": f"is {ONE}",
        ONE: 1,
        "z": [{"password": [ONE]}],
    }
    headers = Redactor({}).headers((("x-echo", WORD), ("x-api-key", WORD)))
    assert headers == (("x-echo", ONE), ("x-api-key", ONE))
    new = Redactor({}).reply(reply(json.dumps({"access_token": WORD}), headers=(("x-echo", WORD),)))
    assert (new.headers, json.loads(new.body)) == ((("x-echo", ONE),), {"access_token": ONE})


def test_short_and_common_values_are_redacted_only_where_they_stand():
    redactor = Redactor({"OPENAI_API_KEY": "test"})
    headers = redactor.headers((("x-api-key", "test"), ("cookie", "ui=en; tz=America/New_York")))
    assert headers == (("x-api-key", "__SECRET_OPENAI_API_KEY__"), ("cookie", f"ui={ONE}; tz={TWO}"))
    prose = "test the password in en, America/New_York"
    assert redactor.json({"password": "password", "a": prose}) == {"password": THREE, "a": prose}
    assert redactor.variables == {"OPENAI_API_KEY"}


def test_environment():
    settings = {"PWD": "/home/a1", "TLS_KEY": "/etc/tls/a.pem", "ROW_KEY": "customer-name", "X_AUTH": "true"}
    secrets = {"A_TOKEN": WORD, "B_TOKEN": WORD, "MY__KEY": "my-secret-value\n", "UNUSED_KEY": KEY}
    redactor = Redactor({**settings, **secrets, "DATABASE_URL": "postgres://a:pa55-w0rd@db/x"})
    assert redactor.json(list(settings.values())) == list(settings.values())
    assert redactor.text(f"{WORD} my-secret-value pa55-w0rd") == f"__SECRET_A_TOKEN__ __SECRET_MY_KEY__ {ONE}"
    assert redactor.variables == {"A_TOKEN", "B_TOKEN", "MY__KEY"}


def test_a_variable_inside_a_larger_secret_has_turned_up():
    redactor = Redactor({"AWS_ACCESS_KEY_ID": WORD})
    signed = (("authorization", f"AWS4-HMAC-SHA256 Credential={WORD}/x, Signature=ab"),)
    assert redactor.headers(signed) == (("authorization", f"AWS4-HMAC-SHA256 {ONE}"),)
    assert redactor.variables == {"AWS_ACCESS_KEY_ID"}


def test_variables_with_like_names_get_different_placeholders():
    assert Redactor({"A_KEY": KEY, "A__KEY": WORD}).text(f"{KEY} {WORD}") == f"__SECRET_A_KEY__ {ONE}"


@pytest.mark.parametrize(
    "form", [ODD, json.dumps(ODD)[1:-1], quote(ODD), quote_plus(ODD), quote(ODD, safe="").lower()]
)
def test_other_forms_of_a_secret(form):
    redactor = Redactor({})
    redactor.learn(ODD)
    assert rewrite_text(f"<{form}>", redactor.known) == redactor.text(f"<{form}>") == f"<{ONE}>"
    assert redactor.binary(b"\xff\x00" + form.encode() + b"\x80") == b"\xff\x00" + ONE.encode() + b"\x80"


def test_a_secret_is_learned_from_its_encoded_form():
    redactor = Redactor({})
    assert redactor.text(f"https://h/?password={quote(ODD)}") == f"https://h/?password={ONE}"
    assert redactor.json([ODD, json.dumps({"password": ODD})]) == [ONE, json.dumps({"password": ONE})]


def test_numbering_and_restoring():
    redactor = Redactor({"A_KEY": KEY}, first_number=7)
    before = redactor.learned
    assert redactor.learn(WORD) == "__SECRET_7__" and redactor.learned > before
    before = redactor.learned
    assert redactor.learn(WORD) == "__SECRET_7__" and redactor.learn(ONE) == ONE
    assert redactor.learned == before
    text = f"__SECRET_7___x __SECRET_A_KEY__ {ONE}"
    assert rewrite_text(text, redactor.restore) == f"{WORD}_x {KEY} {ONE}"
    assert (highest_number(text), highest_number("none")) == (7, 0)
    assert PLACEHOLDER.findall(text) == ["7", "A_KEY", "1"]


def test_placeholders_pass_through_and_are_never_learned():
    redactor = Redactor({"A_KEY": "__SECRET_A_KEY__"}, [re.compile(r"\d+|SECRET")])
    value = {"password": "__SECRET_9__", "url": "https://a:__SECRET_A_KEY__@h/?api_key=__SECRET_8__"}
    assert redactor.json(value) is value and redactor.learned == 0


def test_known_finds_nothing_new_and_keeps_a_file_valid():
    redactor = Redactor({})
    redactor.learn("12345678")
    line = json.dumps({"a": 12345678, "b": 0.12345678, "c": 9912345678, "password": KEY})
    assert json.loads(rewrite_text(line, redactor.known)) == {**json.loads(line), "a": ONE}


def test_thousands_of_secrets_are_all_found():
    redactor, generator = Redactor({}), random.Random(1)
    secrets = [f"s{n}-" + generator.randbytes(generator.randint(3, 20)).hex() for n in range(3000)]
    placeholders = [redactor.learn(secret) for secret in secrets]
    assert len(set(placeholders)) == 3000
    assert redactor.text(" ".join(secrets)) == " ".join(placeholders)
    assert list(map(redactor.text, secrets)) == placeholders


KEY_SHAPE = "KEY_ONVS2_43"  # "sk-" in base32, and the length.


def test_fields_in_replies():
    body = '{"password": {"$bytes": "cHc="}, "a": "\\u0073%s", "cookies": {"sid": "%s"}, "n": 1.50}'
    new = Redactor({}).reply(reply(body % (KEY[1:], "a1b2c3d4" * 2)))
    assert new.body.decode() == body.replace("cHc=", ONE).replace("\\u0073", "") % (
        f"__SECRET_2_{KEY_SHAPE}__",
        "__SECRET_3_HEX_16__",
    )
    rows = Redactor({}).reply(reply('{"password": "a"}\n{"password": "b"}\n'))
    assert rows.body.decode() == f'{{"password": "{ONE}"}}\n{{"password": "{TWO}"}}\n'
    clean = reply('{"usage": {"max_tokens": 5}}')
    assert Redactor({}).reply(clean) is clean


@seeded
@given(st.lists(st.integers(0, 200), max_size=60))
def test_secrets_split_at_any_delta(points):
    def arguments(key, password, word):
        return json.dumps({"a": f"use\n{key}", "password": password, "b": f"https://h/?api_key={word}&c=1"})

    redactor = Redactor({})
    redacted = streamed(redactor, arguments(KEY, ODD, WORD), points)
    assert redacted == arguments(f"__SECRET_1_{KEY_SHAPE}__", TWO, THREE)
    assert streamed(redactor, redacted, points) == redacted
    assert redactor.learn("next") == "__SECRET_4__"


@seeded
@given(st.text(min_size=1).map(lambda text: f"s3cr3t-{text}-9"), st.booleans())
def test_any_password_is_removed_from_json_in_a_string(secret, ascii_only):
    text = json.dumps({"note": f"is {secret}", "password": secret}, ensure_ascii=ascii_only)
    redactor = Redactor({})
    assert json.loads(redactor.text(text)) == {"note": f"is {ONE}", "password": ONE}
    assert rewrite_text(ONE, redactor.restore) == secret


def test_extra_names():
    redactor = Redactor({"TENANT": WORD}, ["ssn", "X-Tenant", "$.a[*].homeAddress", "TENANT", "birthplace"])
    assert redactor.headers((("x-tenant", "acme"),)) == (("x-tenant", ONE),)
    assert redactor.text("https://h/?ssn=12&a=1") == f"https://h/?ssn={TWO}&a=1"
    value = {"SSN": 12, "home_address": {"city": "acme"}, "birthplace": "acme", "s": '{"ssn": 12, "n": 12}'}
    expected = {"SSN": TWO, "home_address": {"city": ONE}, "birthplace": ONE}
    expected["s"] = f'{{"ssn": "{TWO}", "n": 12}}'
    assert redactor.json(value) == expected
    assert json.loads(redactor.reply(reply(json.dumps(value))).body) == expected
    assert redactor.text(f"ssn, X-Tenant, TENANT, {WORD}") == "ssn, X-Tenant, TENANT, __SECRET_TENANT__"
    schema = {"properties": {"ssn": {"type": "string", "description": "Nine digits"}}}
    assert redactor.json(schema) is schema


@pytest.mark.parametrize(
    ("entry", "text", "expected"),
    [
        ("pin42", "a pin42.", f"a {ONE}."),
        ("swordfish", "a swordfish.", f"a {ONE}."),
        ("Project Bluebird", "Project Bluebird!", f"{ONE}!"),
        ("a+b(c", "a+b(c", ONE),
        ("a+b=c", "a+b=c", ONE),
        (r"ACME-\d+", "ACME-1 ACME-2 ACME-1", f"{ONE} {TWO} {ONE}"),
        (re.compile(r"pin (\d+)"), "pin 12 of 12", f"pin {ONE} of 12"),
        (re.compile(r"pin \S+"), '{"a":"pin 12", "b":1}', f'{{"a":"{ONE}", "b":1}}'),
        (re.compile(r'"pin": "\d+"'), '{"pin": "12", "b": 1}', f'{{"pin": "{ONE}", "b": 1}}'),
    ],
)
def test_extra_literals_and_patterns(entry, text, expected):
    assert Redactor({}, [entry]).text(text) == expected


@pytest.mark.parametrize("entry", ["", "x*", re.compile("a?"), re.compile(b"a"), "$.*", 3])
def test_a_bad_extra_entry_is_refused(entry):
    with pytest.raises(UsageError, match="Entry 2 of `redact`"):
        Redactor({}, ["ssn", entry])
