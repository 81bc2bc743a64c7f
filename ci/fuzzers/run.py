"""Run each fuzz target under atheris, one at a time, and keep an input for each kind of failure."""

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

from ci.fuzzers.mutation import mutate_json

# Each target, and the parts of the harness whose coverage guides it. Instrumenting them all is slow.
GUIDES = {
    "cassette": ("store", "core"),
    "replay": ("store", "engine.matching", "taps.functions", "taps.mcp"),
    "journal": ("store", "core", "report"),
    "snapshot": ("store.lines", "state.snapshots", "state.watches"),
    "vcrpy": ("store.vcrpy",),
    "trace": ("store.importers", "dialects.traced"),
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
    parser.add_argument("--seconds", type=int, default=60, help="Time for each target. Default: 60.")
    parser.add_argument("--folder", type=Path, default=Path(".harness/fuzz"), help="Where to keep inputs.")
    parser.add_argument("--again", type=Path, metavar="FILE", help="Run TARGET on this input only.")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.targets) - set(NAMES):
        parser.error(f"there is no target {min(unknown)}. Choose from {', '.join(NAMES)}.")
    if args.again and len(args.targets) != 1:
        parser.error("--again needs the one target that failed.")
    folder = args.folder.resolve()
    if args.again:
        return reproduce(args.targets[0], args.again.read_bytes())
    if args.inside:
        return fuzz(args.targets[0], folder, args.seconds)
    return max([supervise(name, folder, args.seconds) for name in args.targets or NAMES])


def supervise(name, folder, seconds):
    """Fuzz one target in a child process, because libFuzzer exits the process that it runs in."""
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


def reproduce(name, data):
    """Run a target on one saved input."""
    from ci.fuzzers.targets import TARGETS, Sandbox

    with tempfile.TemporaryDirectory() as work, chdir(work), Sandbox() as sandbox:
        TARGETS[name](sandbox).read(data)
    print("It passes. Delete the file.")
    return 0


def fuzz(name, folder, seconds):
    """Fuzz one target in this process. This never returns."""
    import atheris

    from ci.fuzzers.targets import TARGETS, Sandbox

    corpus, failures, work = (folder / name / part for part in ("corpus", "failures", "work"))
    for path in (corpus, work):
        path.mkdir(exist_ok=True)
    os.chdir(work)
    target = TARGETS[name](Sandbox())

    def try_input(data):
        try:
            target.read(data)
        except Exception as error:
            path = failures / failure_name(error)
            if not path.exists() or len(data) < path.stat().st_size:
                path.write_bytes(data)

    def mutate(data, max_size, seed):
        rng = random.Random(seed)
        return (mutate_json(data, rng) if rng.random() < 0.8 else atheris.Mutate(data, max_size))[:max_size]

    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
        try_input(seed)  # This also triggers the harness's lazy imports.
    guides = tuple(f"harness.{part}" for part in GUIDES[name])
    for obj in gc.get_objects():
        if type(obj) is FunctionType and str(obj.__module__).startswith(guides):
            atheris.instrument_func(obj)
    limits = [f"-max_total_time={seconds}", "-timeout=60", "-rss_limit_mb=3000", "-max_len=65536"]
    atheris.Setup(
        ["fuzz", str(corpus), f"-artifact_prefix={failures}/", *limits], try_input, custom_mutator=mutate
    )
    atheris.Fuzz()


def failure_name(error):
    """Name a failure after its exception type and the innermost harness function in its traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    last = next(
        (frame for frame in reversed(frames) if "harness" in Path(frame.filename).parts[-5:]), frames[-1]
    )
    return f"{type(error).__name__}-{Path(last.filename).stem}-{last.name.strip('<>')}"


if __name__ == "__main__":
    sys.exit(main())
