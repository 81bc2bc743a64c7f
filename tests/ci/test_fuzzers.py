"""The targets of ci/fuzz still fit the code. This needs no atheris."""

import random

from ci.fuzzers.mutation import mutated
from ci.fuzzers.run import NAMES


def test_every_target_reads_its_seeds(tmp_path, monkeypatch):
    from ci.fuzzers.targets import TARGETS, Bench

    monkeypatch.chdir(tmp_path)
    assert tuple(TARGETS) == NAMES
    with Bench() as bench:
        for name, make in TARGETS.items():
            target = make(bench)
            seeds = list(target.seeds())
            assert seeds and all(seeds), name
            for seed in seeds:
                target.read(seed)
    line = b'data: {"a":[1,"two"]}'
    assert len({mutated(line, random.Random(number)) for number in range(20)}) > 10
