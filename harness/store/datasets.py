"""Reads the cases of a data set, and gives each an id that does not depend on its place in the file.

`_rows` chooses the reader. Each reader yields the fields of every case, with where it found them.
"""

import csv
import hashlib
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from harness.core.errors import FileError
from harness.core.lazy import lazy_regex
from harness.core.text import clip, count, listed
from harness.store import cassettes
from harness.store.lines import display_path
from harness.store.text_files import decode

_DELIMITERS = ",;\t|"
_PLAIN_LABEL = lazy_regex(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,59}")
_FENCED = lazy_regex(r"```\w*\n(.*\n)```", re.DOTALL)
_LINE_BREAK = lazy_regex(r"\r\n?")


class Row(NamedTuple):
    """The fields of one case, and its place in the file, such as "line 3"."""

    place: str
    fields: object


class Case(dict[str, Any]):
    """The fields of one case. A name also finds a field that differs from it only in its capitals."""

    id = ""
    """The `id` field, or else a name made from the other fields."""

    @property
    def label(self) -> str:
        """The id in a form that is safe in a pytest id, a shell command and a file name."""
        return self.id if _PLAIN_LABEL.fullmatch(self.id) else _slug_with_digest(self.id, self.id)

    def __missing__(self, name: str) -> Any:
        if (key := self._key(name)) is not None:
            return self[key]
        near = get_close_matches(str(name), list(self), 1)
        hint = f"Did you mean {near[0]!r}?" if near else f"It has: {listed(list(self), 20)}."
        raise KeyError(f"The case {clip(self.id, 60)} has no field {name!r}. {hint}")

    def __contains__(self, name: object) -> bool:
        return self._key(name) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        """Return a field, or `default` if the case does not have it."""
        key = self._key(name)
        return default if key is None else self[key]

    def _key(self, name: object) -> str | None:
        if isinstance(name, str) and super().__contains__(name):
            return name
        return next((key for key in self if key.casefold() == str(name).casefold()), None)


def load(path: Path) -> list[Case]:
    """Return a data set's cases in order. Raise a FileError that names the place of whatever is wrong."""
    name = display_path(path)
    cases: list[Case] = []
    places: dict[str, str] = {}
    for place, fields in _rows(path):
        if not isinstance(fields, dict):
            raise FileError(
                f"{name}, {place}: a case has named fields, but this is {clip(repr(fields), 60)}. "
                'Write it like {"input": "...", "target": "..."}.'
            )
        case = Case({str(key).strip(): value for key, value in fields.items()})
        own_id = _as_text(case.get("id"))
        case.id = own_id or _id_from_content(case)
        if not any(_as_text(value) for key, value in case.items() if key.casefold() != "id"):
            raise FileError(f"{name}, {place}: this case has no content. Fill it in, or remove it.")
        if (earlier := places.setdefault(case.label, place)) != place:
            cause = f"the id {clip(own_id, 60)!r}" if own_id else "the same content"
            raise FileError(
                f"{name}: {earlier} and {place} have {cause}. Remove one, or give each an `id` of its own."
            )
        cases.append(case)
    if not cases:
        raise FileError(f"{name} has no cases, so it would test nothing. Add some below the field names.")
    return cases


def groups(cases: list[Case], field: str) -> list[str]:
    """Return each case's group in a breakdown by `field`. Values that differ only in capitals are one."""
    values = [_as_text(case.get(field)) for case in cases]
    spellings = {value.casefold(): value for value in sorted(values)}
    return [spellings[value.casefold()] for value in values]


def _rows(path: Path) -> Iterator[Row]:
    readers = {
        ".csv": _csv_rows,
        ".tsv": _csv_rows,
        ".json": _json_rows,
        ".jsonl": _jsonl_rows,
        ".ndjson": _jsonl_rows,
        ".yaml": _yaml_rows,
        ".yml": _yaml_rows,
    }
    name = display_path(path)
    if path.is_dir():
        return _cassette_rows(path)
    if (reader := readers.get(path.suffix.lower())) is None:
        raise FileError(f"{name} is not a CSV, JSON, JSONL or YAML file. Save or export it as one of those.")
    try:
        text = decode(path.read_bytes(), name, allow_utf16=True)
    except OSError as error:
        raise FileError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    text = _LINE_BREAK.sub("\n", text)
    if fenced := _FENCED.fullmatch(text.rstrip()):  # It was pasted with its Markdown code fence.
        text = f"\n{fenced[1]}"
    return reader(text, name)


def _cassette_rows(folder: Path) -> Iterator[Row]:
    """Yield a case for each imported trace in a folder, named after its file."""
    files = sorted(folder.glob("*.jsonl"))
    if not files:
        name = display_path(folder)
        raise FileError(f"{name} holds no cassettes. Import some traces: harness import FILE -o {name}/")
    for file in files:
        if (trace := (cassettes.peek(file) or cassettes.load(file).header).trace) is None:
            raise FileError(
                f"{display_path(file)} was not imported from a trace, so it does not say what its input was. "
                "Move it out of this folder, or list the cases in a file."
            )
        own = {"id": file.stem, "input": trace.input, "turns": list(trace.turns), "cassette": file}
        yield Row(file.name, {"trace_id": trace.id, **trace.metadata, **own})


def _csv_rows(text: str, name: str) -> Iterator[Row]:
    table = _csv_table(text, name)
    if not table:
        return
    # A title or a note above the field names fills one cell.
    is_wide = [sum(map(bool, cells)) > 1 for _, cells in table]
    start = is_wide.index(True) if any(is_wide) else 0
    if start and (start == len(table) - 1 or sum(is_wide) * 2 < len(table) - start):
        start = 0  # This is one column, some of whose texts hold a comma.
    first_line, names = table[start]
    if repeated := [field for field, times in Counter(filter(None, names)).items() if times > 1]:
        raise FileError(f"{name}, line {first_line}: two columns are called {repeated[0]!r}. Rename one.")
    for line, cells in table[start + 1 :]:
        if cells == names:
            continue  # Two exports were joined.
        last_name = max(number for number, field in enumerate(names) if field)
        if any(cells[last_name + 1 :]):
            raise FileError(
                f"{name}, line {line}: {clip(next(filter(None, cells[last_name + 1 :])), 40)!r} lies beyond "
                f"the {count(last_name + 1, 'column')} that line {first_line} names. Name its column, or put "
                "quotes around a text that holds the separator."
            )
        padded = cells + [""] * (len(names) - len(cells))
        yield Row(f"line {line}", {field: cell for field, cell in zip(names, padded, strict=False) if field})


def _csv_table(text: str, name: str) -> list[tuple[int, list[str]]]:
    """Return each row that is not empty, with its line number."""
    delimiters = _DELIMITERS
    if hint := re.match(r'"?sep=(.)"?[,;\t]*\n', text, re.IGNORECASE):  # Excel names the delimiter so.
        delimiters, text = hint[1], text[hint.end() - 1 :]
    tables = {delimiter: _split(text, delimiter) for delimiter in delimiters}
    table, error = max(tables.values(), key=lambda parsed: _regularity(parsed[0]))
    if error:
        raise FileError(f"{name}, {error}. Close each quoted text, and double any quote inside one.")
    return table


def _split(text: str, delimiter: str) -> tuple[list[tuple[int, list[str]]], str | None]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    table, line, limit = [], 1, csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                table.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        return table, f"line {line}: {error}"
    finally:
        csv.field_size_limit(limit)
    return table, None


def _regularity(table: list[tuple[int, list[str]]]) -> tuple[float, int]:
    """Rate a choice of delimiter by the share of rows that are as wide as the first to have columns."""
    widths = [len(cells) for _, cells in table]
    width = next((width for width in widths if width > 1), 0)
    return widths.count(width), width


def _json_rows(text: str, name: str) -> Iterator[Row]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and text.lstrip().startswith("{"):
            return _jsonl_rows(text, name)
        raise FileError(f"{name}, line {error.lineno}: this is not JSON: {error.msg}. Correct it.") from None
    return _listed_rows(document, name)


def _jsonl_rows(text: str, name: str) -> Iterator[Row]:
    if text.lstrip().startswith("["):
        yield from _json_rows(text, name)
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):
            try:
                yield Row(f"line {number}", json.loads(line))
            except json.JSONDecodeError as error:
                raise FileError(
                    f"{name}, line {number}: this is not JSON: {error.msg}. Put one whole case on each line."
                ) from None


def _yaml_rows(text: str, name: str) -> Iterator[Row]:
    import yaml

    from harness.store.plain_yaml import PlainLoader

    try:
        documents = [document for document in yaml.load_all(text, PlainLoader) if document is not None]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        cause = clip(str(getattr(error, "problem", None) or error), 120)
        raise FileError(f"{name}{place}: this YAML cannot be read: {cause}. Correct it.") from None
    if len(documents) == 1:
        return _listed_rows(documents[0], name)
    return _listed_rows(
        [case for part in documents for case in (part if isinstance(part, list) else [part])], name
    )


def _listed_rows(document: object, name: str) -> Iterator[Row]:
    """Yield the cases of a list, of the one list in an object, or of an object that has them by id."""
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        lists = [value for value in lists if all(isinstance(case, dict) for case in value)]
        if isinstance(document.get("cases"), list):
            document = document["cases"]
        elif len(lists) == 1:
            document = lists[0]
        elif all(isinstance(case, dict) for case in document.values()):
            document = [{"id": key, **case} for key, case in document.items()]
    if not isinstance(document, list):
        raise FileError(f"{name} holds no list of cases. Make it a list, or put one under the key `cases`.")
    return (Row(f"case {number}", fields) for number, fields in enumerate(document, 1))


def _as_text(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)
    return unicodedata.normalize("NFC", value.strip())


def _id_from_content(case: Case) -> str:
    """Return an id that the order of the columns, an empty new column and the file's format do not change."""
    content = sorted((key.casefold(), text) for key, value in case.items() if (text := _as_text(value)))
    beginning = _as_text(case.get("input")) or next((text for _, text in content), "")
    return _slug_with_digest(beginning, json.dumps(content))


def _slug_with_digest(text: str, identity: str) -> str:
    letters = unicodedata.normalize("NFKD", text[:200]).encode("ascii", errors="ignore").decode()
    slug = re.sub(r"[^a-z0-9]+", "-", letters.lower()).strip("-")[:24].rstrip("-")
    return f"{slug or 'case'}-{hashlib.sha256(identity.encode(errors='backslashreplace')).hexdigest()[:8]}"
