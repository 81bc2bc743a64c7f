"""What is fuzzed. A target's `read` may refuse an input as the product does, and must not raise otherwise."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from zlib import crc32

import httpx

from ci.fuzzers.bench import VALUES, Bench
from ci.fuzzers.wire import Dialect, Stream
from harness.cli import harness as command
from harness.core.errors import CannotFire, CheckFailed, FileError, HarnessError, UsageError
from harness.core.fault import parse_fault
from harness.core.limits import PastLimit
from harness.core.plain import plain
from harness.dialects import sse
from harness.engine.toolbox import Toolbox
from harness.report import traces
from harness.runner.scenarios.targets import Targets, kinds_with
from harness.state import snapshots
from harness.store import cassettes, vcrpy
from harness.store.lines import parse_json
from harness.taps.functions.classes import Unstorable
from harness.taps.functions.decoding import decode
from harness.taps.functions.encoding import describe, encode

__all__ = ["TARGETS", "Bench"]

CASSETTES = Path(__file__).resolve().parents[2] / "cassettes"


class Target:
    def __init__(self, bench):
        self.bench = bench


def saved(data, name="input.jsonl"):
    Path(name).write_bytes(data)
    return Path(name)


def look_at(path, data, seed):
    """One of the commands that read a file. The input chooses it, so that a failure can be repeated."""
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
    name = "input.jsonl"

    def seeds(self):
        return [
            path.read_bytes()
            for path in (self.bench.cassette, CASSETTES / "refund.jsonl", CASSETTES / "filing.jsonl")
        ]

    def read(self, data):
        path = saved(data, self.name)
        try:
            cassette = cassettes.load(path)
        except FileError:
            return
        cassettes.save(Path("again.jsonl"), cassette)
        assert len(cassettes.load(Path("again.jsonl")).trunk) == len(cassette.trunk)
        look_at(path, data, self.bench.cassette)


class Vcrpy(Cassette):
    name = "input.yaml"

    def seeds(self):
        import yaml

        plain = vcrpy.export(cassettes.load(self.bench.cassette), "yaml").text
        document = yaml.safe_load(plain)
        as_json = json.dumps(document, default=lambda binary: binary.decode("latin-1"))
        return [plain.encode(), as_json.encode()]


class Replay(Target):
    """The cassette's reader again, as far as a run takes it."""

    def seeds(self):
        return [self.bench.cassette.read_bytes()]

    def read(self, data):
        faults = ([], [], ["status:500@model#2"], ["lost_reply@refund"], ["timeout@look_up#2"])
        with suppress(HarnessError, CheckFailed, httpx.TransportError):
            self.bench.run(saved(data), faults=faults[crc32(data) % len(faults)])


class Mcp(Target):
    """Whatever a server says, the files of the recording must open."""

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
            b"".join(sse.frame(json.dumps({"jsonrpc": "2.0", **one})) for one in messages)
            for messages in ([progress, {"id": 1, "result": result}], [question, failed])
        ]

    def read(self, data):
        saved(data, "events")
        with suppress(CheckFailed, PastLimit):
            self.bench.run(Path("mcp.jsonl"), self.bench.mcp_agent, record="all")
            traces.load(Path("mcp.jsonl"), {}).listed.as_text()
        traces.load(max(Path(".harness/runs").glob("*.jsonl")), {})


class Journal(Target):
    def seeds(self):
        assert self.bench.cassette
        return [path.read_bytes() for path in sorted(Path(".harness/runs").glob("*.jsonl"))[-2:]]

    def read(self, data):
        look_at(saved(data), data, self.bench.cassette)


class Snapshot(Target):
    """Only loaded: to look or to revert would run the commands and touch the paths that it names."""

    def seeds(self):
        assert self.bench.cassette
        return [max(Path(".harness/state").glob("*.jsonl")).read_bytes()]

    def read(self, data):
        assert self.bench.cassette
        with suppress(HarnessError):
            snapshots.load(saved(data, ".harness/state/.input"))


class Fault(Target):
    def __init__(self, bench):
        self._targets, self._kinds = Targets(cassettes.load(bench.cassette).trunk, Toolbox()), kinds_with(())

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
    one.__name__.lower(): one
    for one in (Cassette, Replay, Journal, Snapshot, Vcrpy, Fault, Stream, Mcp, Dialect, Value)
}
