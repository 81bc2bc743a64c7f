"""Runs each stress job in a process and a project of its own. Exits with 1 if any fails."""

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

from ci.stresses.parts import Broken

_SIZES = {"concurrency": 200, "kills": 200, "recorders": 20, "full_disk": 20, "leaks": 1000}
_PATIENCE = 1800


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/stress", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"Of {', '.join(_SIZES)}. By default, all.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--size", type=int, default=0, metavar="N", help="Calls, kills or runs for each job.")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.jobs) - set(_SIZES):
        parser.error(f"there is no job called {min(unknown)}. Choose from {', '.join(_SIZES)}.")
    if given.here:
        return _do(given.jobs[0], given.size, given.seed)
    flags = [f"--seed={given.seed}", f"--size={given.size}"]
    failed = [job for job in given.jobs or _SIZES if not _passes(job, flags)]
    print(f"Failed: {', '.join(failed)}" if failed else "Every job passed.")
    return 1 if failed else 0


def _do(job: str, size: int, seed: int) -> int:
    try:
        for line in importlib.import_module(f"ci.stresses.{job}").stress(size or _SIZES[job], seed):
            print(f"  {line}", flush=True)
    except Broken as error:
        print(f"  FAILED: {error}")
        return 1
    return 0


def _passes(job: str, flags: list[str]) -> bool:
    print(job, flush=True)
    began, checkout = time.monotonic(), Path(__file__).resolve().parents[2]
    with tempfile.TemporaryDirectory(prefix="stress-") as folder:
        Path(folder, "pyproject.toml").write_text("[tool.harness.prices]\nscripted = {input=1, output=5}\n")
        Path(folder, "tmp").mkdir()
        environment = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
        environment |= {"PYTHONPATH": str(checkout), "TMPDIR": f"{folder}/tmp"}
        command = [sys.executable, "-m", "ci.stresses", "--here", job, *flags]
        with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as process:
            try:
                process.wait(_PATIENCE)
            except subprocess.TimeoutExpired:
                print(f"  FAILED: it had not ended after {_PATIENCE} s.")
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    print(f"  ({time.monotonic() - began:.0f} s)", flush=True)
    return process.returncode == 0


if __name__ == "__main__":
    sys.exit(main())
