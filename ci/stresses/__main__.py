"""Run each stress job in its own process and temporary project. The exit code is 1 if any job fails."""

import argparse
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from ci.stresses.support import StressFailure

_SIZES = {"concurrency": 200, "order": 200, "kills": 200, "recorders": 20, "full_disk": 20, "leaks": 1000}
_TIMEOUT = 1800


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/stress", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"Default: all of {', '.join(_SIZES)}.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--size", type=int, default=0, metavar="N", help="Calls, kills or runs for each job.")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(_SIZES):
        parser.error(f"there is no job called {min(unknown)}. Choose from {', '.join(_SIZES)}.")
    if args.here:
        return _run_here(args.jobs[0], args.size, args.seed)
    flags = [f"--seed={args.seed}", f"--size={args.size}"]
    failed = [job for job in args.jobs or _SIZES if not _run_in_child(job, flags)]
    print(f"Failed: {', '.join(failed)}" if failed else "Every job passed.")
    return 1 if failed else 0


def _run_here(job: str, size: int, seed: int) -> int:
    try:
        for line in importlib.import_module(f"ci.stresses.{job}").stress(size or _SIZES[job], seed):
            print(f"  {line}", flush=True)
    except StressFailure as error:
        print(f"  FAILED: {error}")
        return 1
    return 0


def _run_in_child(job: str, flags: list[str]) -> bool:
    """Return whether the job passed. Any process that it leaves behind is killed."""
    print(job, flush=True)
    start, checkout = time.monotonic(), Path(__file__).resolve().parents[2]
    with tempfile.TemporaryDirectory(prefix="stress-") as folder:
        Path(folder, "pyproject.toml").write_text("[tool.harness.prices]\nscripted = {input=1, output=5}\n")
        Path(folder, "tmp").mkdir()
        environment = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
        environment |= {"PYTHONPATH": str(checkout), "TMPDIR": f"{folder}/tmp"}
        command = [sys.executable, "-m", "ci.stresses", "--here", job, *flags]
        with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as process:
            try:
                process.wait(_TIMEOUT)
            except subprocess.TimeoutExpired:
                print(f"  FAILED: the job did not finish within {_TIMEOUT} s.")
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    print(f"  ({time.monotonic() - start:.0f} s)", flush=True)
    return process.returncode == 0


if __name__ == "__main__":
    sys.exit(main())
