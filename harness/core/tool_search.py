"""What a search for tools is asked for, and what it finds.

Every Python child that may hold a tool loads this module, so it does without `dataclasses`.
"""

from functools import lru_cache
from typing import Literal, NamedTuple


class WantedTool(NamedTuple):
    """A tool that a model request offers, and whose function is to be found."""

    name: str
    parameters: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    """Arguments that the user has asked neither to store nor to match."""
    may_be_dispatched: bool = False
    """Whether to settle for a function that takes a tool's name and arguments, as a trace's replay does."""


class FoundTool(NamedTuple):
    """What a finder has found for a tool. There may be several for one name."""

    name: str
    """The name that the model sees."""
    function: str
    """The name under which its calls are journalled.

    For the kind `name` it is `module:NAME`, with the model's name. Otherwise it is the function's own name.
    """
    kind: Literal["name", "signature", "declared", "schema", "dispatcher"] = "name"
    """How it was found.

    name       a function or a tool object has that name
    signature  none does, but this function of the user's has the same parameters
    dispatcher none does, but this function of the user's takes a tool's name and its arguments
    declared   it is a function that the user has declared, and so was intercepted already
    schema     it only describes the model's output, as a pydantic class does, and runs nothing
    """


@lru_cache(maxsize=1024)
def short_name(name: str) -> str:
    """Drop the module and any enclosing function, so `shop:make.<locals>.Till.refund` is `Till.refund`."""
    return name.rpartition(":")[2].rpartition("<locals>.")[2]
