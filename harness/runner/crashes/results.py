"""What an agent returned or raised, on its way out of its fork."""

import pickle
import traceback
from contextlib import suppress
from dataclasses import dataclass

import cloudpickle

from harness.core.exchange import Json, Raised
from harness.core.plain import plain
from harness.runner.driving.result import Result
from harness.taps.functions import Unstorable, decode_error, describe, encode_error


@dataclass(frozen=True)
class Packed:
    copy: bytes | None
    """None if the output or the error holds what cannot be copied."""
    output: Json
    error: Raised | None
    traceback: str


def pack(result: Result) -> Packed:
    copy, error = None, result.error
    with suppress(Exception):
        copy = cloudpickle.dumps(result)
    if error is None:
        return Packed(copy, describe(result.output), None, "")
    return Packed(copy, None, encode_error(error), "".join(traceback.format_tb(error.__traceback__)))


def unpack(packed: Packed) -> Result:
    result = None
    with suppress(Exception):  # Many exceptions cannot be made again from their arguments.
        result = pickle.loads(packed.copy or b"")
    if packed.error is None:
        return Result(result.output if result else plain(packed.output), described=packed.output)
    error = result.error if result and str(result.error) == packed.error.message else _rebuilt(packed.error)
    error.add_note(f"In the agent's own process:\n{packed.traceback.rstrip()}")
    return Result(error=error)


def _rebuilt(raised: Raised) -> BaseException:
    try:
        return decode_error(raised)
    except Unstorable:
        return RuntimeError(f"{raised.type}: {raised.message}")
