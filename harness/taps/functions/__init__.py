"""The tap for Python functions, and the JSON in which their arguments, results and exceptions are stored.

Finding a tool:
    unwrapping       Finds the plain function behind what the user has declared.
    discovery        The run's `Finder`, which looks for the tools that a model request names.
    search           Looks through the heap for the functions behind those names.
    search_cache     Shares the result of a search among the scenarios of a sweep.
    tool_objects     Recognises any framework's tool object, and finds the functions behind it.
    signatures       Compares a function's parameters with a tool's schema.
    frameworks       A table of what cannot be inferred about particular frameworks.
    heap             Lists and reads objects without running their code.
    renamed_classes  Finds the class that has taken the place of one which a cassette names.

Intercepting a call:
    interception     Adds the routes for a declared function, and for what a search has found.
    redirect         Replaces a code object wherever it is used, so every reference to it is intercepted.
    routing          Decides which tool, if any, a call of that code belongs to.
    tool             Holds a declared function and decides which of its arguments identify a call.
    receivers        Describes the object that a method acts on. Uses `attribute_use`.
    contents         Describes an argument that is an open file or a lambda.
    discovered       A `Tool` that was not declared. The run decides how each of its calls is handled.
    calls            Drives each call of a function, coroutine, generator or async generator.
    recording        Reports what the real body does.
    playback         Performs a recorded reply or a fault in place of the body.
    generators       Tracks what the agent sends or throws into a generator.
    traced           Turns what a trace holds of a tool's run into a result or an exception.
    locks            A lock that a forked process can still take.

Storing values:
    encoding         Turns values into JSON. `encode` is for results, which must be rebuilt. `describe` is for
                     arguments and outputs, which only need to be compared.
    decoding         Rebuilds values from that JSON.
    classes          Names classes and finds them again.
    object_state     Reads and writes an object's attributes without running its class's code.
    scalars, exceptions, pydantic_values, http_values
                     Each handles one family of types, in both directions.

Two rules hold throughout:

- A cassette is untrusted data. Decoding calls no function or constructor that it names, and imports nothing
  beyond a fixed list of standard modules.
- A call that cannot be replayed faithfully fails the run. The tap reports the problem to the port and does
  not rely on an exception, which the agent might catch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .classes import Unstorable, name_of
    from .decoding import decode, decode_error
    from .encoding import describe, encode, encode_error
    from .interception import tap
    from .unwrapping import resolve

__all__ = [
    "Unstorable",
    "decode",
    "decode_error",
    "describe",
    "encode",
    "encode_error",
    "name_of",
    "resolve",
    "tap",
]

# A child process that finds no tools needs none of these, so each is loaded when it is first used.
_MODULES = {
    "Unstorable": "classes",
    "decode": "decoding",
    "decode_error": "decoding",
    "describe": "encoding",
    "encode": "encoding",
    "encode_error": "encoding",
    "name_of": "classes",
    "resolve": "unwrapping",
    "tap": "interception",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
