"""Runs each target under atheris, one process at a time, and keeps an input for each kind of failure."""

import argparse
import gc
import os
import random
import subprocess
import sys
import tempfile
import traceback
from contextlib import chdir
from pathlib import Path
from types import FunctionType

from ci.fuzzers.mutation import mutated

# Each target, and the parts of the harness whose coverage guides it. Instrumenting them all is slow.
GUIDES = {
    "cassette": ("store", "core"),
    "replay": ("store", "engine.matching", "taps.functions", "taps.mcp"),
    "journal": ("store", "core", "report"),
    "snapshot": ("store.lines", "state.snapshots", "state.watches"),
    "vcrpy": ("store.vcrpy",),
    "fault": ("core.fault", "core.tools", "faults"),
    "stream": ("dialects.sse", "dialects.eventstream", "dialects.jsonrpc", "dialects.mcp"),
    "mcp": ("taps.mcp", "core.mcp", "dialects.mcp", "store.payloads"),
    "dialect": ("dialects", "engine.bodies"),
    "value": ("taps.functions", "core.plain"),
}
NAMES = tuple(GUIDES)


def main():
    parser = argparse.ArgumentParser(prog="ci/fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"Default: all of {', '.join(NAMES)}.")
    parser.add_argument("--seconds", type=int, default=60, help="For each target. Default: 60.")
    parser.add_argument("--folder", type=Path, default=Path(".harness/fuzz"), help="For inputs and failures.")
    parser.add_argument("--again", type=Path, metavar="FILE", help="Only give TARGET this input.")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.targets) - set(NAMES):
        parser.error(f"there is no target {min(unknown)}. Choose from {', '.join(NAMES)}.")
    if given.again and len(given.targets) != 1:
        parser.error("--again needs the one target that failed.")
    folder = given.folder.resolve()
    if given.again:
        return again(given.targets[0], given.again.read_bytes())
    if given.inside:
        return fuzz(given.targets[0], folder, given.seconds)
    return max([supervise(name, folder, given.seconds) for name in given.targets or NAMES])


def supervise(name, folder, seconds):
    """libFuzzer ends the process that it runs in, so each target gets its own."""
    failures, log = folder / name / "failures", folder / name / "log"
    failures.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", __spec__.name, name, "--inside", f"--folder={folder}"]
    with log.open("wb") as output:
        code = subprocess.call([*command, f"--seconds={seconds}"], stdout=output, stderr=output)
    done = [line for line in log.read_text("utf-8", "replace").splitlines() if line.startswith("Done ")]
    print(f"{name}: {done[-1] if done else f'ended early with status {code}: see {log}'}", flush=True)
    found = sorted(failures.iterdir())
    for path in found:
        print(f"  ci/fuzz {name} --again {path}", flush=True)
    return int(bool(code or found))


def again(name, data):
    from ci.fuzzers.targets import TARGETS, Bench

    with tempfile.TemporaryDirectory() as work, chdir(work), Bench() as bench:
        TARGETS[name](bench).read(data)
    print("It passes. Delete the file.")
    return 0


def fuzz(name, folder, seconds):
    import atheris

    from ci.fuzzers.targets import TARGETS, Bench

    corpus, failures, work = (folder / name / part for part in ("corpus", "failures", "work"))
    for path in (corpus, work):
        path.mkdir(exist_ok=True)
    os.chdir(work)
    target = TARGETS[name](Bench())

    def one(data):
        try:
            target.read(data)
        except Exception as error:
            path = failures / kind_of(error)
            if not path.exists() or len(data) < path.stat().st_size:
                path.write_bytes(data)

    def mutate(data, most, seed):
        chance = random.Random(seed)
        return (mutated(data, chance) if chance.random() < 0.8 else atheris.Mutate(data, most))[:most]

    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
        one(seed)  # This also imports what the harness loads only when it needs it.
    guides = tuple(f"harness.{part}" for part in GUIDES[name])
    for thing in gc.get_objects():
        if type(thing) is FunctionType and str(thing.__module__).startswith(guides):
            atheris.instrument_func(thing)
    limits = [f"-max_total_time={seconds}", "-timeout=60", "-rss_limit_mb=3000", "-max_len=65536"]
    atheris.Setup(["fuzz", str(corpus), f"-artifact_prefix={failures}/", *limits], one, custom_mutator=mutate)
    atheris.Fuzz()


def kind_of(error):
    """Its type, and the last function of ours that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    last = next((one for one in reversed(frames) if "harness" in Path(one.filename).parts[-5:]), frames[-1])
    return f"{type(error).__name__}-{Path(last.filename).stem}-{last.name.strip('<>')}"


if __name__ == "__main__":
    sys.exit(main())
