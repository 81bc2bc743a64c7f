"""The tap for Python functions, and the JSON in which their arguments, results and exceptions are kept."""

from .calls import tap
from .classes import Unstorable, name_of
from .decoding import decode, decode_error
from .encoding import describe, encode, encode_error
from .resolve import resolve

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
