"""vcrpy's filters drop or overwrite credentials, so a match against its files leaves those out."""

import re

from harness.core.exchange import Json
from harness.engine.multipart import part_name
from harness.engine.secrets.redaction import PLACEHOLDER
from harness.engine.secrets.rules import role_of

_FILTERED = re.compile(
    r"redact|dummy|filter|scrub|fake|hidden|mask|xxx|\*\*\*|^<.*>$|^$", re.IGNORECASE
).search


def without_credentials(fields: Json) -> Json:
    """Lists stay as they are, and so shared: a history is never a place for a filter."""
    if not isinstance(fields, dict):
        return fields
    return {
        name: _parts(value) if name == "multipart" else without_credentials(value)
        for name, value in fields.items()
        if not _is_credential(name, value)
    }


def with_whole_numbers(arguments: Json) -> Json:
    """A function's arguments are known from the model's JSON alone, which does not tell 12 from 12.0."""
    if isinstance(arguments, dict):
        return {name: with_whole_numbers(value) for name, value in arguments.items()}
    if isinstance(arguments, list):
        return list(map(with_whole_numbers, arguments))
    return int(arguments) if isinstance(arguments, float) and arguments.is_integer() else arguments


def _is_credential(name: str, value: Json) -> bool:
    if not isinstance(value, str):
        return False
    role = role_of(name)
    return bool(PLACEHOLDER.fullmatch(value)) or role == "secret" or bool(role and _FILTERED(value))


def _parts(parts: Json) -> Json:
    return [one for one in parts if not _is_credential_part(one)] if isinstance(parts, list) else parts


def _is_credential_part(part: Json) -> bool:
    name = part_name(part.get("headers")) if isinstance(part, dict) else None
    return name is not None and _is_credential(name, part.get("text"))
