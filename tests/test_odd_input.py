"""One case for each kind of input that has broken a reader."""

import json
from datetime import UTC, datetime

import pytest

from harness import FileError, UsageError
from harness.core.cassette import Cassette, Header
from harness.core.exchange import Exchange, HttpReply, HttpRequest
from harness.core.mcp import McpReply, McpRequest, failure
from harness.core.plain import plain
from harness.state import snapshots
from harness.store import cassettes, journals, vcrpy
from harness.taps.functions.classes import Unstorable
from harness.taps.functions.decoding import decode


@pytest.mark.parametrize(
    "value",
    [
        {"$type": "Issue", "fields": [{"name": "State"}]},
        {"$type": "Feed", "entries": [1, [2]]},
        {"$type": "Feed", "entries": None},
    ],
)
def test_a_type_tag_that_is_not_ours_is_data(value):
    assert plain(value) == value


def test_a_fraction_with_an_exponent_is_not_worked_out():
    with pytest.raises(Unstorable, match="does not fit its type"):
        decode({"$type": "fraction", "value": "1e999999999"})


def test_a_file_that_is_cut_off_in_a_first_line_after_a_blank_one(tmp_path):
    (tmp_path / "run.jsonl").write_text('\n{"')
    with pytest.raises(FileError, match="line 2: the file is cut off"):
        journals.load(tmp_path / "run.jsonl")


def holding(*exchange):
    return Cassette(Header(datetime.now(UTC), "1", "task"), (Exchange(0, *exchange),))


def test_half_a_surrogate_pair_in_the_name_of_an_mcp_servers_field(tmp_path):
    reply = McpReply(
        None, failure({"code": 1, "message": "No", "\udcb8": 1}), ({"method": "a", "\udcb8": 1},)
    )
    cassettes.save(
        tmp_path / "c.jsonl", holding("mcp", McpRequest("mcp:a", {}, "office", "tools/call"), reply)
    )
    assert cassettes.load(tmp_path / "c.jsonl").trunk[0].reply == reply


def test_half_a_surrogate_pair_in_a_header_that_is_exported():
    request = HttpRequest("GET", "https://shop.test/", (), "none", None)
    cassette = holding("http", request, HttpReply(200, (("server", "\ud800"),), ()))
    with pytest.raises(UsageError, match=r"Export to a \.json file"):
        vcrpy.export(cassette, "yaml")
    assert vcrpy.export(cassette, "json").written == 1


def test_a_snapshot_whose_watch_holds_the_wrong_types(tmp_path):
    spec = {"label": "out", "path": "out", "exclude": [{"": 1}], "max_copy": 1}
    watches = [{"kind": "folder", "spec": spec, "things": "0" * 64}]
    header = {"type": "snapshot", "version": 1, "taken_at": 1, "watches": watches}
    (tmp_path / "s.jsonl").write_text(json.dumps(header))
    with pytest.raises(FileError, match="a watch is not described in full"):
        snapshots.load(tmp_path / "s.jsonl")
