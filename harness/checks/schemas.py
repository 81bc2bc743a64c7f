"""Validates a value against a JSON Schema, and refuses a schema that would check less than it seems to.

JSON Schema ignores a keyword or a format that it does not know. jsonschema is imported only when needed.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, time
from difflib import get_close_matches
from typing import Any

from harness.core.errors import UsageError
from harness.core.exchange import Json
from harness.core.text import clip

_OTHER_KEYWORDS = frozenset(
    {
        *("$anchor", "$comment", "$defs", "$dynamicAnchor", "$id", "$schema", "$vocabulary", "definitions"),
        *("then", "else", "minContains", "maxContains", "exclusiveMinimum", "exclusiveMaximum"),
        *("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"),
        *("contentEncoding", "contentMediaType", "contentSchema", "discriminator", "nullable"),
    }
)
"""The keywords that annotate, or that another keyword reads, and so have no validator of their own."""
_ANNOTATING_FORMATS = frozenset(
    {"int32", "int64", "float", "double", "binary", "byte", "password", "path", "file-path", "directory-path"}
)
_TIME = r"\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)"
_LABEL = r"[A-Z\d](?:[A-Z\d-]{0,61}[A-Z\d])?"
_FORMATS: dict[str, tuple[str, Callable[[str], object]]] = {
    "date-time": (rf"\d{{4}}-\d\d-\d\dT{_TIME}", datetime.fromisoformat),
    "time": (_TIME, time.fromisoformat),
    "duration": (
        r"P(?=.)(?:\d+Y)?(?:\d+M)?(?:\d+W)?(?:\d+D)?(?:T(?=.)(?:\d+H)?(?:\d+M)?(?:\d+(?:\.\d+)?S)?)?",
        str,
    ),
    "uri": (r"[A-Z][A-Z\d+.-]*:[^\s<>\"]*", str),
    "uri-reference": (r"[^\s<>\"]*", str),
    "hostname": (rf"{_LABEL}(?:\.{_LABEL})*\.?", str),
}
"""The common formats that jsonschema checks only with extra packages: each one's shape, and its parser."""


def schema_errors(schema: Mapping[str, Any], instance: Json) -> list[tuple[list[str | int], str]]:
    """Return the path and the message of each way in which a value does not fit a schema."""
    from jsonschema import Draft202012Validator, FormatChecker, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    validator_class = validator_for(schema, default=Draft202012Validator)
    formats = FormatChecker()
    for name, (shape, parse) in _FORMATS.items():
        formats.checks(name, raises=ValueError)(_format_check(shape, parse))
    keywords = list(validator_class.VALIDATORS)
    if schema.keys().isdisjoint(keywords):
        _reject_misspelt_keywords(schema, keywords)
        raise UsageError(
            "output_matches: this JSON Schema has no keyword, so any output would fit it. Write it like "
            '{"type": "object", "required": ["id"], "properties": {"id": {"type": "string"}}}.'
        )
    try:
        validator_class.check_schema(dict(schema))
        for part in _subschemas(schema, validator_class):
            _reject_misspelt_keywords(part, keywords)
            _reject_unchecked_part(part, keywords, list(formats.checkers))
        # The registry is empty because the default one fetches each $ref from the network.
        validator = validator_class(dict(schema), registry=Registry(), format_checker=formats)
        return [(list(error.absolute_path), error.message) for error in validator.iter_errors(instance)]
    except (SchemaError, Unresolvable) as error:
        cause = getattr(error, "message", str(error))
        raise UsageError(f"output_matches: the JSON Schema is invalid: {clip(cause, 200)}") from None


def _format_check(shape: str, parse: Callable[[str], object]) -> Callable[[object], bool]:
    def check(value: object) -> bool:
        if not isinstance(value, str):
            return True  # A format says nothing about other types.
        return re.fullmatch(shape, value.upper()) is not None and parse(value.upper()) is not None

    return check


def _subschemas(schema: Mapping[str, Any], validator_class: Any) -> Iterator[Mapping[str, Any]]:
    """Yield a schema and all those inside it."""
    from referencing.jsonschema import specification_with

    specification = specification_with(validator_class.ID_OF(validator_class.META_SCHEMA))
    pending = [schema]
    while pending:
        part = pending.pop()
        yield part
        pending += [inner for inner in specification.subresources_of(part) if isinstance(inner, Mapping)]


def _reject_misspelt_keywords(schema: Mapping[str, Any], keywords: list[str]) -> None:
    by_lower_case = {keyword.lower(): keyword for keyword in keywords}
    for name in schema.keys() - keywords - _OTHER_KEYWORDS:
        close = get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.75)
        if close and not str(name).startswith("x-"):
            meant = by_lower_case[close[0]]
            raise UsageError(f"output_matches: JSON Schema has no keyword {name!r}. Did you mean {meant}?")


def _reject_unchecked_part(schema: Mapping[str, Any], keywords: list[str], formats: list[str]) -> None:
    for name in schema.keys() - keywords - _OTHER_KEYWORDS:
        value = schema[name]
        if isinstance(value, Mapping) and "type" in value and not str(name).startswith("x-"):
            raise UsageError(
                f"output_matches: JSON Schema has no keyword {name!r}, so it would be ignored. If it is a "
                'field of the output, put it under "properties".'
            )
    wanted = schema.get("format")
    if wanted is not None and wanted not in formats and wanted not in _ANNOTATING_FORMATS:
        close = get_close_matches(wanted, formats, n=1)
        advice = f"Did you mean {close[0]}?" if close else 'Use "pattern" instead.'
        raise UsageError(f"output_matches: the format {wanted!r} cannot be checked. {advice}")
