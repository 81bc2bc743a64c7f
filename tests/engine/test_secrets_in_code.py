"""Credentials that are written into source code and deployment files. All of them are made up."""

import pytest

from harness.core.exchange import FunctionReply
from tests.engine.test_secret_forms import MIXED, scrubber


@pytest.mark.parametrize(
    "template",
    [
        "db:\n  password: |\n    §\n",
        "define('DB_PASSWORD', '§');",
        'variable "db_password" {\n  default = "§"\n}',
        'get(url, auth=("ada", "§"))',
        "ada:§@tcp(db:3306)/shop",
        "requirepass §",
    ],
)
def test_only_the_credential_is_redacted(template):
    stored = scrubber().reply(FunctionReply(template.replace("§", MIXED))).value
    before, after = template.split("§")
    assert stored.startswith(f"{before}__SECRET_") and stored.endswith(f"__{after}")
