"""Normalises requests so that they can be matched against vcrpy cassettes.

vcrpy's filters drop or overwrite credentials, so credentials are left out of the comparison.
"""

import re

from harness.core.exchange import Json
from harness.core.lazy import lazy_regex
from harness.core.placeholders import PLACEHOLDER
from harness.engine.multipart import part_name
from harness.engine.secrets.rules import role_of

_FILTERED = lazy_regex(
    r"redact|dummy|filter|scrub|fake|hidden|mask|xxx|\*\*\*|^<.*>$|^$", re.IGNORECASE
).search


def without_credentials(fields: Json) -> Json:
    """Return the fields without those that hold credentials.

    Lists are shared with the original and not searched, because filters are never applied to a history.
    """
    if not isinstance(fields, dict):
        return fields
    return {
        name: _without_credential_parts(value) if name == "multipart" else without_credentials(value)
        for name, value in fields.items()
        if not _is_credential(name, value)
    }


def with_whole_numbers(arguments: Json) -> Json:
    """Return the arguments with floats such as 12.0 changed to integers.

    In a vcrpy cassette a function's arguments are known only from the model's JSON, which does not
    distinguish the two.
    """
    if isinstance(arguments, dict):
        return {name: with_whole_numbers(value) for name, value in arguments.items()}
    if isinstance(arguments, list):
        return list(map(with_whole_numbers, arguments))
    if isinstance(arguments, float) and arguments.is_integer():
        return int(arguments)
    return arguments


def _is_credential(name: str, value: Json) -> bool:
    if not isinstance(value, str):
        return False
    role = role_of(name)
    return bool(PLACEHOLDER.fullmatch(value)) or role == "secret" or bool(role and _FILTERED(value))


def _without_credential_parts(parts: Json) -> Json:
    if not isinstance(parts, list):
        return parts
    return [part for part in parts if not _is_credential_part(part)]


def _is_credential_part(part: Json) -> bool:
    name = part_name(part.get("headers")) if isinstance(part, dict) else None
    return name is not None and _is_credential(name, part.get("text"))
