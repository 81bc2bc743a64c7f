"""The built-in importers, which read JSON, OTLP protobuf and vcrpy's files, and the choice between them.

Traces are read one record at a time, so a file of JSON lines or a long array is never in memory as a whole.
"""

import gzip
import inspect
import io
import json
import re
import shlex
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, cast

from harness.core import limits
from harness.core.cassette import Cassette
from harness.core.errors import FileError
from harness.core.exchange import Json
from harness.core.lazy import lazy_regex
from harness.dialects.traced.messages import is_message
from harness.store import vcrpy
from harness.store.file_starts import GZIP, as_ascii, is_ours, read_start
from harness.store.importers.base import FORMATS, IMPORTERS, Importer, Refused, WireRecording
from harness.store.lines import display_path, line_error
from harness.store.vcrpy.reading import Secrets

EXPORT_AGAIN = "Export it again."

_TRACE_FIELD = lazy_regex(
    rb"""(?i)"(?:resource_?(?:spans|logs)|batches|(?:context\.)?(?:span|trace)_?id|observations|run_type
    |span_attributes|role|traj|messages|tool_calls)"\s*: | "type":\s*"(?:human|ai)" """,
    re.VERBOSE,
)
_TRACE_ID = lazy_regex(r'(?i)"(?:trace_?id|root_span_id)"\s*:\s*"([^"]{1,200})"')
_NOT_SPACE = lazy_regex(r"[^\s\ufeff\x1e]")
_NEXT_RECORD = lazy_regex(r"\n(?=[{\[])")
_LONGEST_TOKEN = 16  # An error this close to the end of the buffer may only mean that more must be read.


class VcrpyImporter(Importer):
    """Reads vcrpy's YAML and JSON. It is asked last, and takes a damaged file by its suffix."""

    def recognises(self, path: Path, start: bytes) -> bool:
        return vcrpy.is_vcrpy(path)

    def read(self, path: Path) -> Iterator[WireRecording]:
        yield WireRecording(stem(path), partial(self._load, path))

    def _load(self, path: Path, redact: Secrets) -> Cassette:
        try:
            return vcrpy.load(path, redact)
        except FileError as error:
            if vcrpy.begins_like_vcrpy(path) or path.suffix in (".yaml", ".yml"):
                raise
            raise FileError(
                f"{display_path(path)} is in no known format. The harness imports {FORMATS}. Export the run "
                f"in one of those, or add an importer (see docs/extending.md).\n"
                f"If it is a damaged recording: {error}"
            ) from None


class JsonImporter(Importer):
    """Reads traces from JSON: one value, an array, or values that follow each other."""

    def recognises(self, path: Path, start: bytes) -> bool:
        start = as_ascii(start)
        is_json = start.lstrip().startswith((b"{", b"["))
        return is_json and bool(_TRACE_FIELD.search(start)) and not vcrpy.begins_like_vcrpy(path)

    def read(self, path: Path) -> Iterator[Json]:
        with _opened(path) as file:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            yield from _JsonReader(path, io.TextIOWrapper(file, encoding)).records()


class ProtobufImporter(Importer):
    """Reads OTLP spans or logs as protobuf: the bodies of one or more posts, or a collector's file."""

    def recognises(self, path: Path, start: bytes) -> bool:
        # Both begin with field 1 and soon have field 2. A collector writes a length before each message.
        return re.match(rb"(?s)(\0...)?\n[^\0].*?\x12", start) is not None

    def read(self, path: Path) -> Iterator[Json]:
        try:
            from google.protobuf.message import DecodeError
            from opentelemetry.proto.trace.v1 import trace_pb2  # noqa: F401
        except ImportError:
            raise FileError(
                f"{display_path(path)} is OTLP protobuf, which needs an extra: "
                "pip install 'replay-harness[otlp]'"
            ) from None
        with _opened(path) as file:
            try:
                yield from map(_decode_resource, _resources(file))
            except (DecodeError, ValueError):
                raise FileError(
                    f"{display_path(path)} is damaged or cut off: it is not OTLP protobuf. {EXPORT_AGAIN}"
                ) from None


def importer_for(path: Path) -> Importer | None:
    """Return the importer that reads a file, or None if it is the harness's own or nothing recognises it."""
    if is_ours(path) or (start := read_start(path, limits.MIB)) is None:
        return None
    importers = (kind() for kind in reversed(IMPORTERS) if not inspect.isabstract(kind))
    return next((importer for importer in importers if importer.recognises(path, start)), None)


def is_foreign(path: Path) -> bool:
    """Return whether a file is another tool's, such as a trace or a vcrpy file."""
    return importer_for(path) is not None


def is_trace(path: Path) -> bool:
    """Return whether a file holds traces, as opposed to being the harness's or vcrpy's."""
    return not isinstance(importer_for(path), VcrpyImporter | None)


def refuse_writing(path: Path) -> None:
    """Raise a FileError if `path` is another tool's file, since the harness never overwrites one."""
    vcrpy.refuse_writing(path)
    if is_trace(path):
        raise FileError(
            f"{display_path(path)} is a trace, which the harness never writes to. Convert it to a cassette "
            f"and use that: harness import {shlex.quote(display_path(path))} -o NAME"
        )


def stem(path: Path) -> str:
    """Return a file's name without the suffixes of its format."""
    return re.sub(r"(?<=.)(\.(jsonl?|ndjson|ya?ml|pb|gz))+$", "", path.name)


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, which may be gzipped, and explain any failure to read it."""
    try:
        with path.open("rb") as file:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(GZIP) else file
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise FileError(f"{display_path(path)} is damaged gzip. {EXPORT_AGAIN}") from None
    except UnicodeError:
        raise FileError(
            f"{display_path(path)} is not UTF-8 or UTF-16 text. Save it as UTF-8, or export it again."
        ) from None
    except limits.PastLimit as error:
        raise FileError(f"{display_path(path)}: {error}. Export it as one trace or span a line.") from None
    except OSError as error:
        raise FileError(f"Cannot read {display_path(path)}: {error.strerror}. Check the path.") from None


def _too_large() -> limits.PastLimit:
    return limits.PastLimit(f"one record is larger than the limit of {limits.in_mib(limits.TRACE_RECORD)}")


class _JsonReader:
    """Reads JSON values from a text file, with only about one of them in memory."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._text, self._position, self._lines_before = "", 0, 0

    def records(self) -> Iterator[Json]:
        """Yield each value, or each item of an array. A damaged line is yielded as `Refused`."""
        while character := self._peek():
            is_first = self._position == self._lines_before == 0
            try:
                if character == "[" and is_first:
                    yield from self._items()
                else:
                    yield self._value()
            except ValueError as error:
                yield self._skip_damage(error)

    def _items(self) -> Iterator[Json]:
        messages: list[Json] = []
        self._position += 1
        try:
            while self._peek() != "]":
                item = self._value()
                if messages or is_message(item):  # A list of messages is one record.
                    messages.append(item)
                else:
                    yield item
                if self._peek() == ",":
                    self._position += 1
        except ValueError as error:
            raise line_error(self._path, self._line(error), _cause(error), EXPORT_AGAIN) from None
        self._position += 1
        if messages:
            yield messages

    def _peek(self) -> str:
        """Move to the next character that is not a space, and return it. Return "" at the end."""
        while (found := _NOT_SPACE.search(self._text, self._position)) is None:
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def _read_more(self) -> bool:
        unread = len(self._text) - self._position
        if unread > limits.TRACE_RECORD:
            raise _too_large()
        if not (more := self._file.read(max(limits.MIB, min(unread, limits.TRACE_RECORD + 1 - unread)))):
            return False
        self._lines_before += self._text.count("\n", 0, self._position)
        self._text, self._position = self._text[self._position :] + more, 0
        return True

    def _value(self) -> Json:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_at_end = error.pos >= len(self._text) - _LONGEST_TOKEN
                if (is_at_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                raise
            except RecursionError:
                raise ValueError(limits.too_deep("it", limits.FILE_NESTING)) from None
            if limits.is_deeper(value, limits.FILE_NESTING):
                raise ValueError(limits.too_deep("it", limits.FILE_NESTING))
            self._position = end
            return value

    def _line(self, error: ValueError | None = None) -> int:
        return self._lines_before + self._text.count("\n", 0, getattr(error, "pos", self._position)) + 1

    def _skip_damage(self, error: ValueError) -> Refused:
        is_indented = self._text[self._position + 1 : self._position + 2] == "\n"
        name = f"{display_path(self._path)}, line {self._line(error if is_indented else None)}"
        while (found := _NEXT_RECORD.search(self._text, self._position)) is None and self._read_more():
            pass
        end = found.end() if found else len(self._text)
        traces = _TRACE_ID.findall(self._text, self._position, end)
        self._position = end
        cause = _cause(error)
        return Refused(name, f"{cause[0].upper()}{cause[1:]}. {EXPORT_AGAIN}", traces=tuple(set(traces)))


def _cause(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"this is not valid JSON, or it is cut off ({error.msg.removesuffix(' at')})"
    return str(error).partition(":")[0]


def _resources(file: IO[bytes]) -> Iterator[bytes]:
    """Yield each `ResourceSpans` or `ResourceLogs`. Both are field 1 of their request."""
    while tag := file.read(1):
        if tag == b"\0":  # The length that a collector writes before a request.
            file.read(3)
            continue
        size = 0
        for shift in range(0, 70, 7):
            (byte,) = file.read(1)
            size |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        if tag == b"\n" and size > limits.TRACE_RECORD:
            raise _too_large()
        if tag != b"\n" or len(data := file.read(size)) < size:
            raise ValueError("not OTLP")
        yield data


def _decode_resource(data: bytes) -> Json:
    """Return a resource as OTLP JSON. Only its content says whether it holds spans or logs."""
    from google.protobuf.json_format import MessageToDict
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.logs.v1.logs_pb2 import ResourceLogs
    from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans

    with suppress(DecodeError):
        resource = ResourceSpans.FromString(data)
        if all(span.trace_id for scope in resource.scope_spans for span in scope.spans):
            return {"resourceSpans": [MessageToDict(resource)]}
    return {"resourceLogs": [MessageToDict(ResourceLogs.FromString(data))]}
