"""Credentials that a tool returns by themselves, in tables or in code. All of them are made up."""

import pytest

import harness
from harness.core.exchange import FunctionReply, FunctionRequest
from harness.engine.secrets.getters import returns_secret
from tests.engine.test_secret_forms import MIXED, scrubber


def get_password(account):
    return "plum-tree-lantern"


def log_in(phrase):
    return "in"


def test_a_password_that_a_tool_returns_is_not_stored_and_the_run_replays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text("[tool.harness]\n")
    for record in ("all", "none"):
        with harness.Replay("login", reads=[get_password, log_in], record=record) as replay:
            replay.run(lambda: log_in(get_password("db"))).expect.called(log_in)
    assert not [path for path in tmp_path.rglob("*.jsonl") if "plum-tree" in path.read_text()]


@pytest.mark.parametrize(
    ("tool", "argument", "result", "expected"),
    [
        ("Vault.get_secret_value", "db", "PlumTreeLantern", True),
        ("fetchApiKey", "", MIXED, True),
        ("get_token", "", MIXED, True),
        ("getenv", "SHOP_TOKEN", "shop-2031-abc", True),
        ("getenv", "SHOP_REGION", "europe-west-12", False),
        ("get_next_token", "", MIXED, False),
        ("reset_password", "ada", "reset_email_sent", False),
        ("get_password", "ada", "No such user is known.", False),
        ("search", "API_KEY", "settings/base.py:12", False),
    ],
)
def test_which_results_are_secrets(tool, argument, result, expected):
    assert returns_secret(FunctionRequest(f"shop:{tool}", {"name": argument}), result) is expected


@pytest.mark.parametrize(
    ("value", "is_kept"),
    [
        (f'os.environ["API_KEY"] = "{MIXED}"', False),
        (f'"passwd" => "{MIXED}"', False),
        (f"MAIL_PW={MIXED}", False),
        ({"credentials": {"pw": MIXED}}, False),
        ({"secrets": {"stripe": MIXED}}, False),
        ({"DD-APPLICATION-KEY": MIXED}, False),
        ({"privateKeyData": MIXED}, False),
        ({"api_keys": [{"id": MIXED}]}, True),
        ({"credentials": {"client_id": MIXED}}, True),
    ],
    ids=range(9),
)
def test_places_in_code_and_tables(value, is_kept):
    assert (MIXED in str(scrubber().reply(FunctionReply(value)).value)) is is_kept
