"""The fuzz targets for files, fault specs and stored values. wire.py has those for network data.

A target's `seeds` returns valid inputs. Its `read` takes any input. It may reject the input in the way
that the product does, but any other exception is a bug.
"""

import io
import json
from contextlib import closing, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from zlib import crc32

import httpx

from ci.fuzzers.sandbox import VALUES, Sandbox
from ci.fuzzers.wire import Dialect, Stream
from harness.cli import harness as command
from harness.core.errors import CannotFire, CheckFailed, FileError, HarnessError, UsageError
from harness.core.fault import parse_fault
from harness.core.limits import PastLimit
from harness.core.plain import plain
from harness.dialects import sse
from harness.engine.tool_registry import ToolRegistry
from harness.report import traces
from harness.runner.scenarios.targets import Targets, fault_kinds
from harness.state import snapshots
from harness.store import cassettes, vcrpy
from harness.store.importers import Refused
from harness.store.importers.batch import Batch
from harness.store.lines import parse_json
from harness.taps.functions.classes import Unstorable
from harness.taps.functions.decoding import decode
from harness.taps.functions.encoding import describe, encode
from tests.store.importers.exports import EXPORTS, otlp_protobuf

__all__ = ["TARGETS", "Sandbox"]

CASSETTES = Path(__file__).resolve().parents[2] / "cassettes"


class Target:
    def __init__(self, sandbox):
        self.sandbox = sandbox


def write_input(data, name="input.jsonl"):
    Path(name).write_bytes(data)
    return Path(name)


def run_cli(path, data, seed):
    """Run one of the commands that read a file. The input selects it, so that failures are reproducible."""
    commands = (
        ["show", path],
        ["show", path, "--json"],
        ["show", path, "--at", str(len(data) % 9)],
        ["diff", seed, path],
        ["diff", path, seed, "--json"],
        ["view", path, "-o", "page.html"],
        ["export", path, "-o", "exported.yaml"],
    )
    Path("exported.yaml").unlink(missing_ok=True)
    with suppress(HarnessError, SystemExit), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        command(list(map(str, commands[crc32(data) % len(commands)])), standalone_mode=False)


class Cassette(Target):
    """Loads a cassette, saves it again and runs a command on it."""

    name = "input.jsonl"

    def seeds(self):
        return [
            path.read_bytes()
            for path in (self.sandbox.cassette, CASSETTES / "refund.jsonl", CASSETTES / "filing.jsonl")
        ]

    def read(self, data):
        path = write_input(data, self.name)
        try:
            cassette = cassettes.load(path)
        except FileError:
            return
        cassettes.save(Path("again.jsonl"), cassette)
        assert len(cassettes.load(Path("again.jsonl")).trunk) == len(cassette.trunk)
        run_cli(path, data, self.sandbox.cassette)


class Vcrpy(Cassette):
    """Does the same as `Cassette` for vcrpy's formats."""

    name = "input.yaml"

    def seeds(self):
        import yaml

        plain = vcrpy.export(cassettes.load(self.sandbox.cassette), "yaml").text
        document = yaml.safe_load(plain)
        as_json = json.dumps(document, default=lambda binary: binary.decode("latin-1"))
        return [plain.encode(), as_json.encode()]


class Trace(Target):
    """Imports every trace in a file, and checks that each cassette can be saved and loaded again."""

    def seeds(self):
        seeds = [json.dumps(export).encode() for export in EXPORTS.values()]
        with suppress(ImportError):  # Protobuf is an extra.
            seeds.append(otlp_protobuf(EXPORTS["otlp"]))
        return seeds

    def read(self, data):
        with closing(Batch()) as batch:
            with suppress(FileError):
                batch.add_file(write_input(data, "input.trace"))
            for result in map(batch.convert, batch.runs()):
                if not isinstance(result, Refused):
                    cassettes.save(Path("imported.jsonl"), result)
                    assert len(cassettes.load(Path("imported.jsonl")).trunk) == len(result.trunk)


class Replay(Target):
    """Replays a cassette, which reaches code that merely loading it does not."""

    def seeds(self):
        return [self.sandbox.cassette.read_bytes()]

    def read(self, data):
        faults = ([], [], ["status:500@model#2"], ["lost_reply@refund"], ["timeout@look_up#2"])
        with suppress(HarnessError, CheckFailed, httpx.TransportError):
            self.sandbox.run(write_input(data), faults=faults[crc32(data) % len(faults)])


class Mcp(Target):
    """Records an MCP server. Whatever the server sends, the cassette and the journal must load."""

    def seeds(self):
        tool = {"name": "who", "inputSchema": {}, "annotations": {"readOnlyHint": True}}
        result = {
            "protocolVersion": "2025-06-18",
            "tools": [tool],
            "content": [{"type": "text", "text": "Ada"}],
        }
        progress = {"method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}}
        question = {"id": 7, "method": "elicitation/create", "params": {"message": "Sure?"}}
        failed = {"id": 1, "error": {"code": -32600, "message": "No", "data": {}}}
        return [
            b"".join(sse.frame(json.dumps({"jsonrpc": "2.0", **message})) for message in messages)
            for messages in ([progress, {"id": 1, "result": result}], [question, failed])
        ]

    def read(self, data):
        write_input(data, "events")
        with suppress(CheckFailed, PastLimit):
            self.sandbox.run(Path("mcp.jsonl"), self.sandbox.mcp_agent, record="all")
            traces.load(Path("mcp.jsonl"), {}).listing.as_text()
        traces.load(max(Path(".harness/runs").glob("*.jsonl")), {})


class Journal(Target):
    """Runs a command on a journal."""

    def seeds(self):
        assert self.sandbox.cassette
        return [path.read_bytes() for path in sorted(Path(".harness/runs").glob("*.jsonl"))[-2:]]

    def read(self, data):
        run_cli(write_input(data), data, self.sandbox.cassette)


class Snapshot(Target):
    """Only loads a snapshot. Inspecting or reverting it would run its commands and touch its paths."""

    def seeds(self):
        assert self.sandbox.cassette
        return [max(Path(".harness/state").glob("*.jsonl")).read_bytes()]

    def read(self, data):
        assert self.sandbox.cassette
        with suppress(HarnessError):
            snapshots.load(write_input(data, ".harness/state/.input"))


class Fault(Target):
    """Parses a fault spec and arms it against a cassette."""

    def __init__(self, sandbox):
        self._targets, self._kinds = (
            Targets(cassettes.load(sandbox.cassette).trunk, ToolRegistry()),
            fault_kinds(()),
        )

    def seeds(self):
        named = [f"{name}@model" for name in self._kinds]
        odd = [
            "status:429:2.5@model#2+",
            "delay:3@look_up#2",
            "lost_reply@GET */logo",
            "stop:before@tool#3",
            "tool_error@who",
        ]
        return [spec.encode() for spec in (*named, *odd)]

    def read(self, data):
        with suppress(UsageError, CannotFire):
            fault = parse_fault(data.decode(errors="surrogateescape"))
            assert parse_fault(str(fault)) == fault
            self._targets.arm(fault, self._kinds, ())


class Value(Target):
    """Decodes a stored argument or return value of a function."""

    def seeds(self):
        return [json.dumps(encode(value)).encode() for value in VALUES]

    def read(self, data):
        try:
            stored = parse_json(data)
        except (ValueError, HarnessError):
            return
        plain(stored)
        with suppress(Unstorable):
            json.dumps(describe(decode(stored)))


TARGETS = {
    target.__name__.lower(): target
    for target in (Cassette, Replay, Journal, Snapshot, Vcrpy, Trace, Fault, Stream, Mcp, Dialect, Value)
}
