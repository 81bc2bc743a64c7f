"""All that a stored file holds once it is open, as plain data that can be kept beside it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path

from harness.core.exchange import HttpReply, HttpRequest
from harness.state import snapshots
from harness.store import cassettes, formats, journals

FORMAT_1 = Path(__file__).with_name("1")
FORMAT_2 = Path(__file__).with_name("2")
KINDS = ("cassettes", "journals", "snapshots")
PROMISE = (
    "A file that a release has stored must open, whole, in every later release. Leave the fixture as it is, "
    "and add a migration in harness/store/formats.py."
)


def files_in(folder):
    return [f"{kind}/{path.name}" for kind in KINDS for path in sorted((folder / kind).glob("*.jsonl*"))]


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def assert_whole(fixtures, folder, name):
    """Compare a file in `folder` with what it held when its release opened it."""
    kept = json.loads((fixtures / "accounts" / f"{name.partition('.')[0]}.json").read_bytes())
    if name.startswith("snapshots/"):
        kept["lines"][0]["version"] = formats.VERSIONS["snapshot"]  # A migration raises it.
    assert lost(kept, account_of(folder / name)) == [], PROMISE


def account_of(path):
    if path.parent.name == "cassettes":
        return plain(cassettes.load(path, draft=path.suffix == ".draft"))
    if path.parent.name == "journals":
        journal = journals.load(path)
        return plain([journal.started, *journal.events])
    snapshot = snapshots.load(path)
    lines = [record.model_dump(mode="json") for record in (snapshot.header, *snapshot.records)]
    return {"lines": lines, "things": snapshot.initial_items}


def plain(value):
    """If a field is renamed in the code, give it its old name here: the accounts must not change."""
    if isinstance(value, HttpRequest):
        body = json.dumps([value.headers, value.body], sort_keys=True).encode()
        return f"{value.method} {value.url} {value.form} {digest(body)}"
    if isinstance(value, HttpReply):
        chunks = [[chunk.at, len(chunk.data)] for chunk in value.chunks] if value.streamed else None
        return [value.status, digest(repr(value.headers).encode() + value.body), chunks]
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value) if field.compare}
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value if value is None or isinstance(value, str | int | float) else str(value)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def lost(kept, now, place="$"):
    """What the kept account has and today's lacks. Today's may have more fields."""
    if isinstance(kept, dict) and isinstance(now, dict):
        pairs = [(item, now.get(name, "(absent)"), f"{place}.{name}") for name, item in kept.items()]
    elif isinstance(kept, list) and isinstance(now, list) and len(kept) == len(now):
        pairs = [(item, now[at], f"{place}[{at}]") for at, item in enumerate(kept)]
    else:
        return [] if kept == now else [f"{place}: was {kept!r:.200}, is {now!r:.200}"]
    return [line for pair in pairs for line in lost(*pair)]
