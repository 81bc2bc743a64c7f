"""Checks on how a run ended and what it gave back."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from harness.checks.verdict import PASS, Verdict, fail
from harness.core.errors import UsageError
from harness.core.exchange import Json
from harness.core.journal import Journal
from harness.core.plain import NotData, plain
from harness.core.text import brief, clip, listed
from harness.dialects.values import parse
from harness.engine.matching.differences import word_diff

_SHOWN = 5


def output_of(journal: Journal) -> Json:
    return plain(journal.ended.output) if journal.ended else None


def completed(journal: Journal) -> Verdict:
    ended = journal.ended
    if ended is None:
        return fail("The run never ended.")
    return PASS if ended.status == "completed" else fail(f"The run is {ended.status}: {ended.reason}.")


def hits(value: Json, targets: Sequence[str]) -> list[str]:
    texts = list(_texts(decoded(value)))
    return [target for target in targets if any(map(_whole(target).search, texts))]


def found(value: Json, targets: Sequence[str], exactly: bool, min_recall: float) -> Verdict:
    there = hits(value, targets)
    missing = [target for target in targets if target not in there]
    extra = _extras(decoded(value), targets) if exactly else []
    lines = []
    if len(there) < min_recall * len(targets) - 1e-9:
        floor = f", under the minimum recall of {min_recall:.0%}" if min_recall < 1 else ""
        lines.append(f"Found {len(there)} of {len(targets)} targets{floor}. Missing: {_names(missing)}.")
    if extra:
        lines.append(f"Found what is not a target: {_names(extra)}.")
    return fail("\n".join([*lines, f"Looked in: {brief(value, 200)}"])) if lines else PASS


def output_matches(journal: Journal, schema: Any) -> Verdict:
    output = output_of(journal)
    if (opaque := next(not_data(output), None)) is not None:
        return fail(_cannot_compare(opaque))
    if hasattr(schema, "model_validate_json"):
        errors = _model_errors(schema, output)
    elif isinstance(schema, Mapping):
        errors = _schema_errors(schema, output)
    else:
        raise UsageError(f"output_matches takes a JSON Schema (a dict) or a pydantic model, not {schema!r}.")
    return fail(_lines("The output does not fit the schema:", errors)) if errors else PASS


def output_equals(journal: Journal, expected: Json, ignore_order: bool, exclude: Sequence[str]) -> Verdict:
    """`expected` is encoded, as the journal's output is."""
    classes = list(_classes(expected))
    expected, output = (
        plain(_opened(one, classes)) for one in (expected, journal.ended and journal.ended.output)
    )
    got = output if isinstance(expected, str) else decoded(output)
    changes = changes_between(_unlike_any(expected), got, ignore_order, exclude)
    return fail(_lines("The output differs ([-expected-]{+got+}):", changes)) if changes else PASS


def changes_between(
    expected: Json, got: Json, ignore_order: bool = False, exclude: Sequence[str] = ()
) -> list[str]:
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
                shown = f"{brief(old)} is there a different number of times"
            elif isinstance(new, NotData):
                shown = _cannot_compare(new)
            elif isinstance(old, str) and isinstance(new, str):
                shown = word_diff(old, new)
            else:
                shown = "" if old is notpresent else f"[-{brief(old)}-]"
                shown += "" if new is notpresent else f"{{+{brief(new)}+}}"
            changes.append(f"at {clip(level.path(root='$') or '$')}: {shown}")
    return sorted(changes)


def not_data(value: Json) -> Iterator[NotData]:
    if isinstance(value, NotData):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from not_data(item)


def _classes(encoded: Json) -> Iterator[str]:
    if isinstance(encoded, dict) and "$type" in encoded:
        yield encoded["$type"]
    if isinstance(encoded, dict | list):
        for item in encoded.values() if isinstance(encoded, dict) else encoded:
            yield from _classes(item)


def _opened(encoded: Json, classes: list[str]) -> Json:
    """The same value, in which objects of these classes have their other attributes as fields too."""
    if isinstance(encoded, list):
        return [_opened(item, classes) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    opened = {name: _opened(item, classes) for name, item in encoded.items()}
    if opened.get("$type") in classes and "fields" in opened:
        for name, item in (*opened.get("attributes", {}).items(), *opened.get("private", {}).items()):
            # A lock or a client is not content. Nor is the id that the SDKs put on each reply.
            if not any(not_data(plain(item))) and "cache" not in name.lower() and name != "_request_id":
                opened["fields"][name] = item
    return opened


def _unlike_any(value: Json) -> Json:
    """The same value, but what is not data in it no longer equals others of its type."""
    if isinstance(value, dict):
        return {_unlike_any(name): _unlike_any(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_unlike_any(item) for item in value]
    return f"{value} (not data)" if isinstance(value, NotData) else value


def _cannot_compare(value: NotData) -> str:
    return (
        f"{clip(value)} is not data, so its content cannot be checked. "
        "Make the task return data, such as list(...) of a generator."
    )


def decoded(value: Json) -> Json:
    """A command's output is text, and so is a model's, even when it spells JSON."""
    is_json = isinstance(value, str) and value.lstrip().startswith(("{", "["))
    return parse(value, otherwise=value) if is_json else value


def _texts(value: Json) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None and not isinstance(value, NotData):
        yield value if isinstance(value, str) else json.dumps(value)


def _whole(target: str, body: str | None = None) -> re.Pattern[str]:
    """A3 is not in A30, XA3 or A3-1, and 250 is not in 1,250 or 250.5."""
    before = r"(?<!\w)(?<!\w-)" if re.match(r"\w", target) else ""
    after = r"(?!\w)(?![-.]\d)" if re.search(r"\w$", target) else ""
    if target[0].isdigit():
        before += r"(?<!\d\.)" + (r"(?<!\d,)" if re.match(r"\d{3}(?!\d)", target) else "")
    if re.search(r"(?<!\w)\d{1,3}$", target):
        after += r"(?!,\d{3}(?!\d))"
    return re.compile(before + (body or re.escape(target)) + after)


def _extras(value: Json, targets: Sequence[str]) -> list[str]:
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        claims = list(_texts(value))
    elif all(re.search(r"\d", target) for target in targets):
        # In prose or nested data, a claim is whatever is spelled like a target.
        shapes = {_whole(target, _shape(target)) for target in targets}
        claims = [claim for text in _texts(value) for shape in shapes for claim in shape.findall(text)]
    else:
        pieces = (piece for text in _texts(value) for piece in re.split(r"[,;\n]", text))
        claims = [claim for piece in pieces if (claim := piece.strip(" \t\r.-*"))]
    return sorted(set(claims) - set(targets))


def _shape(target: str) -> str:
    classes = {"digits": r"\d+", "upper": "[A-Z]+", "lower": "[a-z]+"}
    runs = re.finditer(r"(?P<digits>\d+)|(?P<upper>[A-Z]+)|(?P<lower>[a-z]+)|.", target, re.DOTALL)
    return "".join(classes.get(run.lastgroup or "", re.escape(run[0])) for run in runs)


def _model_errors(model: Any, output: Json) -> list[str]:
    from pydantic import ValidationError

    text = output if isinstance(output, str) else json.dumps(output)
    try:
        model.model_validate_json(text, by_name=True)
    except ValidationError as error:
        return [f"at {_path(one['loc'])}: {clip(one['msg'], 160)}" for one in error.errors()]
    return []


def _schema_errors(schema: Mapping[str, Any], output: Json) -> list[str]:
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    kind = validator_for(schema, default=Draft202012Validator)
    _require_keywords(schema, list(kind.VALIDATORS))
    try:
        kind.check_schema(dict(schema))
        # An empty registry, because by default a $ref is fetched from the network.
        validator = kind(dict(schema), registry=Registry(), format_checker=kind.FORMAT_CHECKER)
        errors = list(validator.iter_errors(output if schema.get("type") == "string" else decoded(output)))
    except (SchemaError, Unresolvable) as error:
        cause = getattr(error, "message", str(error))
        raise UsageError(f"output_matches: the JSON Schema itself is wrong: {clip(cause, 200)}") from None
    return [f"at {_path(error.absolute_path)}: {clip(error.message, 160)}" for error in errors]


def _require_keywords(schema: Mapping[str, Any], keywords: list[str]) -> None:
    """JSON Schema passes over a word that it does not know."""
    for name in schema.keys() - keywords:
        if close := get_close_matches(str(name), keywords, n=1, cutoff=0.85):
            raise UsageError(f"output_matches: JSON Schema has no keyword {name!r}. Did you mean {close[0]}?")
    if schema.keys().isdisjoint(keywords):
        raise UsageError(
            "output_matches: this JSON Schema has no keyword, so any output would fit it. Write it like "
            '{"type": "object", "required": ["id"], "properties": {"id": {"type": "string"}}}.'
        )


def _path(steps: Sequence[str | int]) -> str:
    return clip("$" + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps))


def _names(names: list[str]) -> str:
    return listed([clip(name, 60) for name in names], 50)


def _lines(lead: str, lines: list[str]) -> str:
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return "\n  ".join([lead, *lines[:_SHOWN], *more])
