"""Limits on the size and depth of input. docs/limits.md lists them, and says what happens beyond each."""

import gc

from harness.core.errors import HarnessError
from harness.core.exchange import Json

MIB = 1 << 20

BODY = 256 * MIB
"""The largest request, reply, MCP message or command output, both as sent and after decompression."""
HEAD = 1 * MIB
"""The largest first line and headers of a request or a reply that passes through the proxy."""
LINE = 1024 * MIB
"""The longest line in a cassette, a journal or a snapshot. It fits two of the largest bodies in base64."""
UNPACKED = 512 * MIB
"""The largest size of a gzipped vcrpy file after decompression."""
TRACE_RECORD = 512 * MIB
"""The largest JSON value or protobuf resource in a file of traces. Each item of an array counts alone."""
TRACE = 256 * MIB
"""The most that the spans or messages of one trace may take up."""
TRACE_MESSAGES, TRACE_SPANS = 5_000, 20_000
"""The most messages in one imported list, and the most spans in one trace."""

NESTING = 100
"""The deepest nesting in parsed JSON and in a function's values. Every later step recurses into them."""
STORED_NESTING = 150
"""The deepest nesting in an encoded function value. An object takes two levels: its type and its fields."""
FILE_NESTING = 200
"""The deepest nesting in a JSON or YAML file. The extra levels leave room for the record around a value."""
VALUES = 2_000_000
"""The most containers and objects in one function value, counting each as often as it is referenced."""

ALIAS_GROWTH, ALIAS_ALLOWANCE = 50, 8 * MIB
"""YAML aliases may expand a file to ALIAS_GROWTH times its size, plus ALIAS_ALLOWANCE bytes."""

CHAIN = 100_000
"""The most requests in a row that may each be stored as a delta from the previous one."""
REPEATS = 16 * MIB
"""How much a chain of deltas may grow by using a part of an earlier request more than once."""
EXPANDED = 2048 * MIB
"""The most memory that one file may take up by expanding its deltas or decompressing its bodies."""

SEND_LESS = "Have the agent send less, or make that call outside the run."
"""The advice that ends a message about a call that is too large."""


class PastLimit(HarnessError):
    """Some input exceeds a limit.

    This is deliberately not a ValueError, which lenient parsers would take for bad syntax and ignore.
    """


def in_mib(limit: int) -> str:
    """Format a number of bytes in MiB."""
    return f"{limit / MIB:,g} MiB"


def too_large(what: str) -> PastLimit:
    """Return the error for something that is larger than `BODY`."""
    return PastLimit(f"{what} is larger than the limit of {in_mib(BODY)}")


def too_deep(what: str, limit: int) -> PastLimit:
    """Return the error for something that is nested more than `limit` levels deep."""
    return PastLimit(f"{what} is nested more than {limit} levels deep")


def may_be_deeper(text: str, limit: int) -> bool:
    """Return whether JSON text could be nested too deeply. It is a cheap test to run before `is_deeper`."""
    return text.count("[") + text.count("{") > limit


def is_deeper(parsed: Json, limit: int) -> bool:
    """Return whether anything is nested in more than `limit` containers. Use it only on parsed JSON."""
    level, depth = [parsed], 0
    # get_referents returns the contents of a whole level at once, so no Python code runs per value.
    while depth <= limit and (level := gc.get_referents(*level)):
        depth += 1
    return depth > limit
