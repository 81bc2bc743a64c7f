"""Recognises a tool whose whole result is a secret, by the tool's name or by the name that it looks up."""

import re

from harness.core.exchange import FunctionRequest, Json, Request
from harness.core.lazy import lazy_regex
from harness.engine.secrets import rules

_GETS = lazy_regex(r"(?:^|_)(?:get|fetch|read|load|look_?up|retrieve|reveal|generate)").search
_LOOKS_UP_SETTINGS = lazy_regex(r"env|config|setting|param|secret|vault|credential|keyring").search


def returns_secret(request: Request | None, result: Json) -> bool:
    """Return whether a function's result is a credential, as that of `get_password("db")` is."""
    if not isinstance(request, FunctionRequest) or not isinstance(result, str):
        return False
    tool = rules.words(re.split(r"[:.]", request.name)[-1])
    role = rules.role_of(tool.removesuffix("_value"))
    is_lookup = _LOOKS_UP_SETTINGS(tool) and any(
        isinstance(name, str) and rules.is_secret_name(name) and not rules.is_setting(name, result)
        for name in request.arguments.values()
    )
    if not (is_lookup or role in ("secret", "token") or tool.endswith(("vault", "keyring"))):
        return False
    # A sentence is a report about the secret, and `reset_password` may return a word such as "email_sent".
    is_value = rules.is_distinctive(result) and len(result.split()) == 1 and not result.startswith(("{", "["))
    is_certain = is_lookup or (role == "secret" and _GETS(tool))
    return is_value and bool(is_certain or rules.looks_random(result.strip()))
