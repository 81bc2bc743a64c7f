import base64
import json
import random

import pytest

from harness.engine.secrets.ids import id_placeholder
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.rules import is_distinctive, is_secret_name

TAIL = "a1B2c3D4e5F6g7H8i9J0" * 2
PREFIXES = "sk- sk-proj- sk-ant-api03- AIza ya29. ghp_ github_pat_ glpat- xoxb-12- sk_live_ hf_ gsk_ xai-"
KEYS = [prefix + TAIL for prefix in PREFIXES.split()] + [
    "AKIA" + "A1B2C3D4E5F6G7H8",
    ".".join(["eyJ" + "hbGciOiJIUzI1NiJ9", "eyJ" + "zdWIiOiIxIn0", TAIL]),
    "\n".join(["-----BEGIN RSA " + "PRIVATE KEY-----", TAIL, TAIL, "-----END RSA " + "PRIVATE KEY-----"]),
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
@pytest.mark.parametrize("around", ["@", "Use @.", "(@)", "a\\n@", "q=a%20@&b", "é @ é"])
def test_key_shapes(key, around):
    assert Redactor({}).text(around.replace("@", key)) == around.replace("@", "__SECRET_1__")


def test_a_private_key_that_is_cut_off():
    assert Redactor({}).text(KEYS[-1].rpartition("\n")[0]) == "__SECRET_1__"


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("postgres://app:§@db:5432/x", "pw"),
        ("see https://app:§@host/ now", "p@ss"),
        ("https://§@host/repo.git", TAIL),
        ("(https://host/?a=1&api_key=§).", "test"),
        ('<a href="/x?a=1&amp;access_token=§">', "abc"),
        ("https://host/#access_token=§&a=1", "abc"),
        ("https://host/?key=§", TAIL),
        ("https://host/?X-Amz-Signature=§", TAIL),
        ("https://host/?next=https://other/?token=§", TAIL),
        ("password=§&user=a", "p%26w"),
        ("user%5Bpassword%5D=§", "pw"),
        ("sent Bearer § twice", "hunter2-hunter2"),
        ("Authorization: Basic §\nAccept: */*", base64.b64encode(b"someone:hunter2-hunter2").decode()),
        ("Cookie: lang=en; sid=§", TAIL),
        ("export DB_PASSWORD=§", "hunter2-hunter2"),
        ("Client(api_key='§')", TAIL),
        ("got {'user': 'a', 'password': '§'}", "pw"),
        ('{"a": [{"clientSecret": "§"}]}', 'p\\"w'),
        ('{"password": ["§", "§"], "b": "c"}', "pw"),
        ('{"password": {"$type": "Secret", "value": "§"}}', "pw"),
        ('{"password": "§', "pw"),
        (
            json.dumps(
                {"body": json.dumps({"password": "§", "a": "b"}, ensure_ascii=False)}, ensure_ascii=False
            ),
            "pw",
        ),
    ],
)
def test_positions_in_text(template, secret):
    redactor = Redactor({})
    redacted = redactor.text(template.replace("§", secret))
    may_be_id = template.endswith(("?key=§", "?token=§"))
    assert redacted == template.replace("§", id_placeholder(secret) if may_be_id else "__SECRET_1__")
    assert Redactor({}).text(redacted) == redacted


INNOCENT = [
    {"max_tokens": 5, "input_tokens": "5", "eos_token": "</s>"},
    {"properties": {"password": {"type": "string", "description": "Yours"}}, "required": ["password", "a"]},
    {"properties": {"api_key": {"$ref": "#/$defs/Key"}, "secret": {"anyOf": [{"type": "null"}]}}},
    {"logprobs": [{"token": "Hello"}, {"token": " secret"}]},
    {"token": "ETH", "key": "color", "auth": "oauth2", "sig": "f(x)", "pwd": "/home/a/project1"},
    {"token": "0x" + "a1b2" * 10, "key": "reports/2024/a1b2c3d4e5.pdf"},
    {"key": "3f2b8c1e-9a4d-4e7b-8c55-0d1f2a3b4c5d", "authorization": "approved", "cookie": "oat"},
    dict.fromkeys(["next_page_token", "nextPageToken", "NextToken", "idempotency_key"], TAIL),
    dict.fromkeys(["prompt_cache_key", "signature", "thoughtSignature", "public_key", "session_id"], TAIL),
    {"password": "", "api_key": None, "secret": True, "has_password": "yes"},
    "task-force-on-climate-related-disclosures-2024 risk-a1b2c3d4e5f6g7h8i9j0 sk-learn-compatible-models",
    "The bearer of bad news sends a Bearer token, or Bearer authentication. Password: required.",
    "OpenAI(api_key=api_key, password=os.environ['X'], token=self.token_v2)",
    f"https://host:8000/a@b?key=color&pageToken={TAIL}&code=US&api_key={{key}} ssh://git@host/x",
]


@pytest.mark.parametrize("value", INNOCENT, ids=range(len(INNOCENT)))
def test_innocent_values_are_left_alone(value):
    redactor = Redactor({})
    assert redactor.json(value) is value
    assert redactor.text(json.dumps(value)) == json.dumps(value)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_base64_is_left_alone(encode):
    noise = encode(random.Random(1).randbytes(600_000)).decode()
    image = f"data:image/png;base64,{noise}-sk-{TAIL}AIza{TAIL}=="
    assert Redactor({}).text(image) is image


def test_variable_names():
    secret = (
        "OPENAI_API_KEY HF_TOKEN PGPASSWORD AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID MY_KEY API_KEY_2 DB_PASS"
    )
    plain = "PWD OLDPWD TOKENIZERS_PARALLELISM SSH_AUTH_SOCK KEYBOARD_LAYOUT API_KEY_FILE GPG_KEY MAX_TOKENS"
    assert [name for name in secret.split() if not is_secret_name(name)] == []
    assert [name for name in plain.split() if is_secret_name(name)] == []


def test_which_values_are_distinctive():
    assert all(map(is_distinctive, ["hunter2-hunter2", "my-secret-value", "passw0rd", "correcthorse"]))
    assert not any(
        map(is_distinctive, ["test", "password", "postgres", "not-needed", "your-api-key", "abc123"])
    )
