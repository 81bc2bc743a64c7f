"""`harness export --format otlp`, and the examples of docs/capture.md."""

import base64
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

import harness
from harness.store import cassettes
from harness.store.importers.spans import read_attributes
from tests.capture.test_capture import clerk, refund, refunding
from tests.cli.conftest import cli, project  # noqa: F401
from tests.docs.pages import blocks
from tests.docs.project import shop
from tests.docs.test_examples import scripted

FIXTURES = sorted((Path(__file__).parents[1] / "formats").glob("*/[cj]*/*.jsonl*"))


@pytest.fixture
def model(serve):
    return serve(lambda seen: refunding(seen) if b"refund A3" in seen.body else scripted(seen))


@pytest.fixture
def export(cli):  # noqa: F811
    def spans_of(source):
        cli("export", source, "--format", "otlp", "-o", "spans.json").exits(0)
        spans = json.loads(Path("spans.json").read_text())["resourceSpans"][0]["scopeSpans"][0]["spans"]
        return [span | read_attributes(span["attributes"]) for span in spans]

    return spans_of


@pytest.fixture
def recorded(cli):  # noqa: F811
    with harness.Replay("clerk", record="all", effects=[refund]) as replay:
        replay.run(clerk)
    return replay.cassette


def as_protobuf(path):
    """OTLP's JSON has ids in hex, where protobuf's own has base64."""

    def with_base64_ids(fields):
        ids = fields.keys() & {"traceId", "spanId", "parentSpanId"}
        return fields | {name: base64.b64encode(bytes.fromhex(fields[name])).decode() for name in ids}

    return ParseDict(json.loads(Path(path).read_text(), object_hook=with_base64_ids), TracesData())


@pytest.mark.parametrize("source", FIXTURES, ids=lambda path: "-".join(path.parts[-3:]))
def test_every_stored_file_exports_as_valid_otlp_and_imports(source, export, cli):  # noqa: F811
    export(source)
    message = as_protobuf("spans.json")
    root, *children = spans = message.resource_spans[0].scope_spans[0].spans
    assert {(len(span.trace_id), len(span.span_id)) for span in spans} == {(16, 8)}
    assert {span.parent_span_id for span in children} <= {span.span_id for span in spans}
    assert all(root.start_time_unix_nano <= span.start_time_unix_nano for span in children)
    Path("spans.pb").write_bytes(message.SerializeToString())
    for name in ("spans.json", "spans.pb"):
        cli("import", name, "-o", "back", "--force").exits(0)
        if source.parent.name == "cassettes" and source.suffix == ".jsonl":
            assert cassettes.load(Path("cassettes/back.jsonl")) == cassettes.load(source)


def test_an_imported_export_is_the_original_and_replays_as_recorded(recorded, export, cli):  # noqa: F811
    spans = export("clerk")
    assert [span["gen_ai.operation.name"] for span in spans] == [
        "invoke_agent",
        "chat",
        "execute_tool",
        "chat",
    ]
    assert spans[2]["gen_ai.tool.call.id"] in spans[1]["gen_ai.output.messages"]
    cli("import", "spans.json", "-o", "back").exits(0)
    assert Path("cassettes/back.jsonl").read_bytes() == recorded.read_bytes()
    for name in ("back", Path("spans.json")):
        with harness.Replay(name, effects=[refund]) as replay:
            assert replay.run(clerk).evidence == "recorded"


def test_the_standard_attributes_alone_replay_as_a_trace(recorded, export):
    export("clerk")
    Path("spans.json").write_text(Path("spans.json").read_text().replace("harness.cassette", "other"))
    with harness.Replay(Path("spans.json"), effects=[refund]) as replay:
        assert replay.run(clerk).evidence == "trace"


def test_an_import_redacts_more_and_refuses_a_cut_cassette(recorded, export, cli):  # noqa: F811
    export("clerk")
    cli("import", "spans.json", "-o", "back", "--redact", "refund A3").exits(0)
    assert "refund A3" not in Path("cassettes/back.jsonl").read_text()
    Path("spans.json").write_text(Path("spans.json").read_text().replace('\\"outcome\\"', ""))
    with pytest.raises(harness.FileError, match="is cut off"):
        cassettes.load(Path("spans.json"))


def test_a_run_shows_its_fault_denial_and_verdict(recorded, export):
    def careful():
        try:
            return clerk()
        except Exception:
            return "I was not allowed to refund it."

    with harness.Replay("clerk", effects=[refund]) as replay:
        replay.run(careful, faults=["denied@refund"])
    root, _, tool = export(max(Path(".harness/runs").iterdir()))
    assert (tool["harness.denied"], tool["harness.effect.applied"], tool["harness.attempt"]) == (
        True,
        False,
        1,
    )
    assert tool["harness.fault"].startswith("denied")
    assert tool["status"]["code"] == 2
    (verdict,) = (event for event in root["events"] if event["name"] == "gen_ai.evaluation.result")
    assert read_attributes(verdict["attributes"])["gen_ai.evaluation.score.label"] == "pass"
    assert "denied" in cassettes.load(Path("spans.json")).trunk[1].stale


@pytest.mark.slow
def test_the_examples_of_the_manual(cli, project, model):  # noqa: F811
    for path in Path(shop.__file__).parent.glob("*.py"):
        shutil.copy(path, project.root)
    for block in blocks("docs/capture.md", "python"):
        Path(block.text.split()[1]).write_text(block.text.replace("sample=0.01", "sample=1"))
    subprocess.run([sys.executable, "-c", "import service; service.handle('Refund order A3')"], check=True)
    (captured,) = Path("captured").iterdir()
    Path("cassettes").mkdir(exist_ok=True)
    captured.rename("cassettes/incident.jsonl")
    model.close()
    subprocess.run([sys.executable, "-m", "pytest", "-q", "test_incident.py"], check=True)
    (commands,) = blocks("docs/capture.md", "sh")
    for line in commands.text.splitlines():
        cli(*shlex.split(line)[1:]).exits(0)
    assert Path("cassettes/restored.jsonl").read_bytes() == Path("cassettes/incident.jsonl").read_bytes()
