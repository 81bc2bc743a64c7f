"""Describes what is inside an argument whose own description is only a name: an open file or a lambda."""

import ast
import functools
import hashlib
import io
import linecache
import os
import stat
from types import CodeType, FunctionType
from typing import Any

from harness.core.exchange import Json
from harness.taps.portable_paths import portable

from . import heap
from .encoding import describe

_BLOCK_SIZE = 1 << 20
_DIGEST_SIZE = 8


def content_of(value: Any) -> Json:
    """Return JSON that tells this file or lambda from others, or None for any other value."""
    if type(value) is FunctionType and value.__code__.co_name == "<lambda>":
        captured = heap.closure_of(value).items()
        constants = {name: describe(item) for name, item in captured if type(item) in (str, int, float, bool)}
        return {"code": _digest_of_source(value.__code__), **constants}
    if type(value) in (io.TextIOWrapper, io.BufferedReader, io.BufferedRandom, io.BufferedWriter, io.FileIO):
        return _file_content(value)
    return None


def _file_content(file: Any) -> Json:
    """Describe a file that is read by its bytes, and one that is written by its name."""
    if file.closed or not isinstance(name := getattr(file, "name", None), str) or name.startswith("<"):
        return None
    if not file.readable() or not hasattr(os, "pread") or not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return {"name": portable(name)}
    digest, offset = hashlib.blake2b(digest_size=_DIGEST_SIZE), 0
    while block := os.pread(file.fileno(), _BLOCK_SIZE, offset):  # This leaves the file's position alone.
        digest.update(block)
        offset += len(block)
    return {"size": offset, "digest": digest.hexdigest()}


@functools.lru_cache(maxsize=256)
def _digest_of_source(code: CodeType) -> str:
    """Return a digest of a lambda's source, since its bytecode differs between versions of Python."""
    places = [
        (line, column)
        for line, end_line, column, end_column in code.co_positions()
        if line and column is not None and (line, column) != (end_line, end_column)
    ]
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # It is a notebook's cell, or the file has changed.
        tree = ast.parse("")
    lambdas = [
        node for node in ast.walk(tree) if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
    ]
    # Of several on one line, it is the last that begins before its own code does.
    begun = [node for node in lambdas if not places or (node.lineno, node.col_offset) <= min(places)]
    if begun:
        text = ast.unparse(max(begun, key=lambda node: node.col_offset))
    else:
        constants = [item for item in code.co_consts if not isinstance(item, CodeType)]
        text = repr([code.co_code, code.co_names, constants])
    return hashlib.blake2b(text.encode(), digest_size=_DIGEST_SIZE).hexdigest()
