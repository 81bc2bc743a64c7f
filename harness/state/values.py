"""A database's values as JSON, and back without loss."""

import json
from collections.abc import Callable, Iterable
from datetime import date, datetime, time
from decimal import Decimal
from uuid import UUID

from harness.core.exchange import Json

_READERS: dict[str, Callable[[str], object]] = {
    "bytes": bytes.fromhex,
    "float": float,
    "Decimal": Decimal,
    "UUID": UUID,
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
}


def encode(value: object) -> Json:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return {"bytes": value.hex()}
    return {type(value).__name__: str(value)}


def decode(value: Json) -> object:
    if not isinstance(value, dict):
        return value
    [(kind, text)] = value.items()
    if kind not in _READERS:
        raise ValueError(f"a value of type {kind} cannot be written back")
    return _READERS[kind](text)


def spelled(value: Json) -> str:
    if isinstance(value, dict):
        [(kind, text)] = value.items()
        return f"x'{text}'" if kind == "bytes" else str(text)
    return json.dumps(value, ensure_ascii=False)


def row_name(table: str, key: Iterable[tuple[str, Json]]) -> str:
    return f"{table}({', '.join(f'{column}={spelled(value)}' for column, value in key)})"
