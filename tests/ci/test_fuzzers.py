"""The targets of ci/fuzz still fit the code. This needs no atheris."""

import random

from ci.fuzzers.mutation import mutate_json
from ci.fuzzers.run import NAMES
from harness.store import cassettes


def test_every_target_reads_its_seeds(tmp_path, monkeypatch):
    from ci.fuzzers.targets import TARGETS, Sandbox

    monkeypatch.chdir(tmp_path)
    assert tuple(TARGETS) == NAMES
    with Sandbox() as sandbox:
        for name, make in TARGETS.items():
            target = make(sandbox)
            seeds = list(target.seeds())
            assert seeds and all(seeds), name
            for seed in seeds:
                target.read(seed)
        # The targets pass over refusals, so make sure that these seeds are not refused.
        assert sandbox.run(sandbox.cassette).output == {"steps": ["begun", "done"]}
    assert [one.kind for one in cassettes.load(tmp_path / "mcp.jsonl").trunk] == ["mcp"] * 3
    line = b'data: {"a":[1,"two"]}'
    assert len({mutate_json(line, random.Random(number)) for number in range(20)}) > 10
