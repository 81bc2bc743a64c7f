"""Checks on a run's status and output.

An object that cannot be stored as data, such as a generator, appears in the output as a `NotData`
placeholder. It equals nothing and fits no schema. deepdiff is imported only when needed.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.checks.messages import indented_list
from harness.checks.schemas import schema_errors
from harness.checks.tokens import whole_tokens
from harness.checks.verdict import PASS, Verdict, fail
from harness.core.errors import UsageError
from harness.core.exchange import Json
from harness.core.journal import Journal
from harness.core.plain import NotData, plain
from harness.core.text import brief, clip, listed
from harness.dialects.values import parse
from harness.engine.matching.differences import word_diff

CLASS = "(class)"
"""The key under which a difference shows an object's class."""


def output_of(journal: Journal) -> Json:
    """Return the run's output as plain JSON, or None if the run has not ended."""
    return plain(journal.ended.output) if journal.ended else None


def completed(journal: Journal) -> Verdict:
    """Check that the run ended with the status "completed"."""
    ended = journal.ended
    if ended is None:
        return fail("The run never ended.")
    if ended.status != "completed":
        return fail(f"The run ended as {ended.status}: {ended.reason}.")
    return PASS


def targets_found(value: Json, targets: Sequence[str]) -> list[str]:
    """Return the targets that appear in a value as whole tokens."""
    texts = list(_texts(decode_json_text(value)))
    return [
        target for target in targets if any(target in text and whole_tokens(target, text) for text in texts)
    ]


def found(value: Json, targets: Sequence[str], exactly: bool, min_recall: float) -> Verdict:
    """Check that a value contains the targets, or at least the fraction `min_recall` of them.

    With `exactly`, the value may not contain anything else that looks like a target. That is each item of a
    flat list. In other outputs it is each token that is spelled like a target, if every target has a digit,
    and otherwise each piece between commas, semicolons and line ends.
    """
    present = targets_found(value, targets)
    missing = [target for target in targets if target not in present]
    extra = _extra_items(decode_json_text(value), targets) if exactly else []
    lines = []
    if len(present) < min_recall * len(targets) - 1e-9:
        detail = f", under the minimum recall of {min_recall:.0%}" if min_recall < 1 else ""
        lines.append(
            f"Found {len(present)} of {len(targets)} targets{detail}. Missing: {_describe_names(missing)}."
        )
    if extra:
        lines.append(f"Found items that are not targets: {_describe_names(extra)}.")
    if not lines:
        return PASS
    lines.append(f"Looked in: {brief(value, 200)}")
    return fail("\n".join(lines))


def output_matches(journal: Journal, schema: Any) -> Verdict:
    """Check that the output fits a JSON Schema or a pydantic model."""
    output = output_of(journal)
    if (opaque := next(opaque_values(output), None)) is not None:
        return fail(_describe_opaque(opaque))
    if hasattr(schema, "model_validate_json"):
        errors = _model_errors(schema, output)
    elif isinstance(schema, Mapping):
        errors = _schema_errors(schema, output)
    else:
        raise UsageError(f"output_matches takes a JSON Schema (a dict) or a pydantic model, not {schema!r}.")
    if errors:
        return fail(f"The output does not fit the schema:{indented_list(errors)}")
    return PASS


def output_equals(journal: Journal, expected: Json, ignore_order: bool, exclude: Sequence[str]) -> Verdict:
    """Check that the output equals `expected`, which must be encoded like the journal's output."""
    output = journal.ended.output if journal.ended else None
    # An object may be compared with plain data. Two objects of one shape must be of one class too.
    shapes = set(_shapes(expected)) & set(_shapes(output))
    classes = list(_type_names(expected))
    expected, output = (plain(_expose(value, classes, shapes)) for value in (expected, output))
    if not isinstance(expected, str):
        output = decode_json_text(output)
    if changes := changes_between(_make_opaque_unequal(expected), output, ignore_order, exclude):
        return fail("The output differs ([-expected-]{+got+}):" + indented_list(changes))
    return PASS


def changes_between(
    expected: Json, got: Json, ignore_order: bool = False, exclude: Sequence[str] = ()
) -> list[str]:
    """Return one line for each difference between two values. `exclude` takes deepdiff paths."""
    from deepdiff import DeepDiff
    from deepdiff.helper import notpresent

    diff = DeepDiff(
        expected,
        got,
        view="tree",
        ignore_order=ignore_order,
        report_repetition=ignore_order,
        exclude_paths=list(exclude) or None,
        ignore_private_variables=False,
        threshold_to_diff_deeper=0,
    )
    changes = []
    for kind, levels in diff.items():
        for level in levels:
            old, new = level.t1, level.t2
            if kind == "repetition_change":
                shown = f"{brief(old)} appears a different number of times"
            elif isinstance(new, NotData):
                shown = _describe_opaque(new)
            elif isinstance(old, str) and isinstance(new, str):
                shown = word_diff(old, new)
            else:
                shown = "" if old is notpresent else f"[-{brief(old)}-]"
                shown += "" if new is notpresent else f"{{+{brief(new)}+}}"
            changes.append(f"at {clip(level.path(root='$') or '$')}: {shown}")
    return sorted(changes)


def opaque_values(value: Json) -> Iterator[NotData]:
    """Yield the placeholders in a value that stand for objects which are not data."""
    if isinstance(value, NotData):
        yield value
    elif isinstance(value, dict):
        yield from opaque_values([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from opaque_values(item)


def _type_names(encoded: Json) -> Iterator[str]:
    """Yield the `$type` of every object in an encoded value."""
    if isinstance(encoded, dict):
        if "$type" in encoded:
            yield encoded["$type"]
        yield from _type_names(list(encoded.values()))
    elif isinstance(encoded, list):
        for item in encoded:
            yield from _type_names(item)


def _expose(encoded: Json, classes: list[str], shapes: set[frozenset[str]]) -> Json:
    """Return a copy that has more than the fields of some objects.

    Objects of these classes gain their other attributes. Exceptions and objects of these shapes gain their
    class.
    """
    if isinstance(encoded, list):
        return [_expose(item, classes, shapes) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    exposed = {name: _expose(item, classes, shapes) for name, item in encoded.items()}
    if exposed.get("$type") in classes and "fields" in exposed:
        for name, item in (*exposed.get("attributes", {}).items(), *exposed.get("private", {}).items()):
            # Locks, clients, caches and the id that SDKs put on each reply are not part of the content.
            if not any(opaque_values(plain(item))) and "cache" not in name.lower() and name != "_request_id":
                exposed["fields"][name] = item
    is_exception = "$type" in encoded and "message" in encoded
    if not is_exception and _shape(encoded) not in shapes:
        return exposed
    content = plain(exposed)
    fields = content if isinstance(content, dict) else {"value": content}
    return {"$type": "dict", "fields": {CLASS: class_name(encoded["$type"]), **fields}}


def class_name(tag: str) -> str:
    """Return a class's bare name, so that moving it to another module changes nothing."""
    return re.split("[:.]", tag)[-1]


def _shape(encoded: dict[str, Json]) -> frozenset[str] | None:
    """Return the names of an object's fields, or None for plain data and the standard library's values."""
    if ":" not in str(encoded.get("$type")) or isinstance(plain(encoded), NotData):
        return None
    fields = encoded.get("fields")
    return frozenset(fields if isinstance(fields, dict) else ())


def _shapes(encoded: Json) -> Iterator[frozenset[str]]:
    if isinstance(encoded, dict):
        if (shape := _shape(encoded)) is not None:
            yield shape
        yield from _shapes(list(encoded.values()))
    elif isinstance(encoded, list):
        for item in encoded:
            yield from _shapes(item)


def _make_opaque_unequal(value: Json) -> Json:
    """Return a copy in which no placeholder equals another placeholder of the same type."""
    if isinstance(value, dict):
        return {_make_opaque_unequal(name): _make_opaque_unequal(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_make_opaque_unequal(item) for item in value]
    return f"{value} (not data)" if isinstance(value, NotData) else value


def _describe_opaque(value: NotData) -> str:
    return (
        f"{clip(value)} is not data, so its content cannot be checked. "
        "Make the task return data, such as list(...) of a generator."
    )


def decode_json_text(value: Json) -> Json:
    """Parse a string that holds a JSON object or list, since commands and models return JSON as text.

    Any other value is returned unchanged.
    """
    is_json = isinstance(value, str) and value.lstrip().startswith(("{", "["))
    return parse(value, otherwise=value) if is_json else value


def _texts(value: Json) -> Iterator[str]:
    """Yield every key and scalar in a value as text, except for nulls and placeholders."""
    if isinstance(value, dict):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None and not isinstance(value, NotData):
        yield value if isinstance(value, str) else json.dumps(value)


def _extra_items(value: Json, targets: Sequence[str]) -> list[str]:
    """Return the items that a value lists and that are not targets."""
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        items = list(_texts(value))
    elif all(re.search(r"\d", target) for target in targets):
        # In prose or nested data, anything with the same shape as a target counts as an item.
        shapes = {_shape_pattern(target): target for target in targets}
        items = [
            item
            for text in _texts(value)
            for shape, target in shapes.items()
            for item in whole_tokens(target, text, shape)
        ]
    else:
        pieces = (piece for text in _texts(value) for piece in re.split(r"[,;\n\u3001\uff0c\uff1b]", text))
        items = [item for piece in pieces if (item := piece.strip(" \t\r.-*_\u3002"))]
    return sorted(set(items) - set(targets))


def _shape_pattern(target: str) -> str:
    """Return a regex for text with the same shape as the target, so that the one for A3 matches BC45."""
    classes = {"digits": r"\d+", "upper": "[A-Z]+", "lower": "[a-z]+"}
    runs = re.finditer(r"(?P<digits>\d+)|(?P<upper>[A-Z]+)|(?P<lower>[a-z]+)|.", target, re.DOTALL)
    return "".join(classes.get(run.lastgroup or "", re.escape(run[0])) for run in runs)


def _model_errors(model: Any, output: Json) -> list[str]:
    from pydantic import ValidationError

    text = output if isinstance(output, str) else json.dumps(output)
    try:
        model.model_validate_json(text, by_name=True)
    except ValidationError as error:
        return [f"at {_describe_path(issue['loc'])}: {clip(issue['msg'], 160)}" for issue in error.errors()]
    return []


def _schema_errors(schema: Mapping[str, Any], output: Json) -> list[str]:
    instance = output if schema.get("type") == "string" else decode_json_text(output)
    return [
        f"at {_describe_path(path)}: {clip(message, 160)}"
        for path, message in schema_errors(schema, instance)
    ]


def _describe_path(steps: Sequence[str | int]) -> str:
    return clip("$" + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps))


def _describe_names(names: list[str]) -> str:
    return listed([clip(name, 60) for name in names], 50)
