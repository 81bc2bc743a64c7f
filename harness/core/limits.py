"""How much the harness takes in. docs/limits.md states each of these, and what happens past it."""

import gc

from harness.core.errors import HarnessError
from harness.core.exchange import Json

MIB = 1 << 20

BODY = 256 * MIB
"""A request, a reply, an MCP message or a command's output, both as sent and decompressed."""
HEAD = 1 * MIB
"""A request's or a reply's first line and headers, through the proxy."""
LINE = 1024 * MIB
"""A line of a cassette, a journal or a snapshot. It holds two of the largest bodies in base64."""
UNPACKED = 512 * MIB
"""A gzipped vcrpy file."""

NESTING = 100
"""JSON that is read for its meaning, and a function's values. Every later step recurses into them."""
STORED_NESTING = 150
"""A function's value as JSON, where an object takes a level for its type and another for its fields."""
FILE_NESTING = 200
"""JSON or YAML in a file. The room above the other two is for the record around a value."""
VALUES = 2_000_000
"""The containers and objects in one value of a function, each as often as it is referred to."""

ALIAS_GROWTH, ALIAS_ALLOWANCE = 50, 8 * MIB
"""YAML aliases may expand a file to this many times its size, plus this."""

CHAIN = 100_000
"""How many requests in a row may each be stored as what it adds to the one before."""
REPEATS = 16 * MIB
"""What one such chain may gain by using a part of an earlier request more than once."""
EXPANDED = 2048 * MIB
"""The memory that one file's requests may take by copying from earlier ones, or its bodies by unpacking."""

SEND_LESS = "Have the agent send less, or make that call outside the run."


class PastLimit(HarnessError):
    """Not a ValueError, which lenient readers take for bad syntax and pass over."""


def in_mib(limit: int) -> str:
    return f"{limit / MIB:,g} MiB"


def too_large(what: str) -> PastLimit:
    return PastLimit(f"{what} is larger than the limit of {in_mib(BODY)}")


def too_deep(what: str, limit: int) -> PastLimit:
    return PastLimit(f"{what} is nested more than {limit} levels deep")


def may_be_deeper(text: str, limit: int) -> bool:
    """A test of a JSON text that spares most values `is_deeper`."""
    return text.count("[") + text.count("{") > limit


def is_deeper(parsed: Json, limit: int) -> bool:
    """Whether anything lies inside more than `limit` containers. Only for what a JSON parser has built."""
    level, depth = [parsed], 0
    # The contents of a whole level in one call, so that no Python runs for each value.
    while depth <= limit and (level := gc.get_referents(*level)):
        depth += 1
    return depth > limit
