"""Runs the tests against each mutant, and lists the survivors that equivalent.txt does not explain.

mutmut's own runner starts pytest for each mutant. Here the tests are collected once, and each mutant is a
fork that runs only those that reach its line, quickest first, up to the first failure.
"""

import argparse
import gc
import json
import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from glob import glob
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol
from mutations import mutants_of

SOURCES = [
    *(path for path in sorted(glob("harness/checks/*.py")) if Path(path).stem not in ("timeline", "wording")),
    *(f"harness/engine/matching/{name}.py" for name in ("matcher", "bindings", "volatile", "keys")),
    "harness/engine/recovery/freshness.py",
    "harness/engine/sources.py",
]
TESTS = ["tests/checks/tables", "tests/checks/test_called.py", "tests/engine/matching"]
EQUIVALENT = Path(__file__).with_name("equivalent.txt")
KILLERS = Path(".pytest_cache/killers.json")
"""The test that last caught each mutant, to be tried first."""
SLOWEST = 0.5
"""Seconds of CPU. A slower test is left out."""


def in_fork(work, seconds):
    """What `work` hands to its argument, or None if it runs out of time or memory."""
    reading, writing = os.pipe()
    folder = tempfile.mkdtemp()
    if not (pid := os.fork()):

        def finish(result):
            with open(writing, "w") as pipe:
                json.dump(result, pipe)
            os._exit(0)

        try:
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
            resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
            signal.alarm(seconds * 30)
            work(finish, Path(folder))
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading) as pipe:
        text = pipe.read()
    os.waitpid(pid, 0)
    shutil.rmtree(folder, ignore_errors=True)
    return json.loads(text) if text else None


class Hunt:
    def __init__(self, mutants, options):
        self.mutants, self.options = mutants, options
        self.killers = json.loads(KILLERS.read_text()) if KILLERS.exists() else {}
        self.explained = set(EQUIVALENT.read_text().splitlines())
        self.survivors = []
        self.on_failure = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        if self.on_failure and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            self.on_failure(item.nodeid)

    def pytest_runtestloop(self, session):
        self.items = {item.nodeid: item for item in session.items}
        self.folders = session.config._tmp_path_factory
        costs = {}
        for name in self.items:  # This also imports all that the forks will need.
            began = time.process_time()
            if not self.passes(name):
                pytest.exit(f"{name} fails with no mutant. Mend that first.", 2)
            costs[name] = time.process_time() - began
        gc.freeze()
        quick = sorted((name for name in costs if costs[name] < SLOWEST), key=costs.get)
        reach = in_fork(lambda finish, folder: finish(self.trace(quick, folder)), 600)
        lately = Counter()
        for mutant in self.mutants:
            lines = reach.get(mutant.path, {})
            reaching = {name for line in mutant.lines for name in lines.get(str(line), ())}
            known = self.killers.get(mutant.name)
            tests = sorted(
                reaching, key=lambda name: (name != known, costs[name] / (1 + lately[mutant.function, name]))
            )
            self.killers[mutant.name] = killer = self.killer_of(mutant, tests) if tests else ""
            lately[mutant.function, killer] += 1
            if not killer:
                self.survivors.append(mutant.name)
            if not killer and mutant.name not in self.explained:
                print(mutant.name, flush=True)
        return True

    def passes(self, name):
        return not any(report.failed for report in runtestprotocol(self.items[name], log=False))

    def trace(self, tests, folder):
        """The tests that run each line. One that fails in a fork would seem to catch every mutant."""
        self.folders._basetemp = folder
        paths = {str(Path(one.path).resolve()): one.path for one in self.mutants}
        reach, seen = {}, set()

        def note(frame, event, argument):
            if path := paths.get(frame.f_code.co_filename):
                seen.add((path, frame.f_lineno))
                return note

        threading.settrace(note)
        sys.settrace(note)
        for name in tests:
            seen.clear()
            for path, line in list(seen) if self.passes(name) else ():
                reach.setdefault(path, {}).setdefault(line, []).append(name)
        return reach

    def killer_of(self, mutant, tests):
        def work(finish, folder):
            self.folders._basetemp, self.on_failure = folder, finish
            try:
                mutant.apply()
            except Exception:  # A fault of this script must not count as a catch.
                finish("")
            for name in tests:
                if time.process_time() < self.options.seconds:
                    self.passes(name)
            finish("")

        killer = in_fork(work, int(self.options.seconds) + 3)
        return "never ends" if killer is None else killer


def main():
    parser = argparse.ArgumentParser(prog="ci/mutate", description=__doc__)
    parser.add_argument("sources", nargs="*", default=SOURCES, help="by default, the checks and the matcher")
    parser.add_argument("--tests", nargs="+", default=TESTS, help="files or folders of quick tests")
    parser.add_argument("--seconds", type=float, default=2, help="CPU time after which a mutant has survived")
    parser.add_argument("--again", action="store_true", help="skip those that were caught, or are explained")
    options = parser.parse_args()
    if missing := [path for path in options.sources if not Path(path).is_file()]:
        parser.error(f"{missing[0]} is not a file. Give a path such as {SOURCES[-1]}.")
    hunt = Hunt([one for path in options.sources for one in mutants_of(path)], options)
    total, settled = len(hunt.mutants), []
    if options.again:
        hunt.mutants = [one for one in hunt.mutants if not hunt.killers.get(one.name)]
        settled = [one.name for one in hunt.mutants if one.name in hunt.explained]
        hunt.mutants = [one for one in hunt.mutants if one.name not in settled]
    if pytest.main([*options.tests, "-qq", "--tb=line", "-p", "no:cacheprovider"], [hunt]):
        return 2
    KILLERS.parent.mkdir(exist_ok=True)
    KILLERS.write_text(json.dumps(hunt.killers))
    if options.sources == SOURCES:
        explanations = {line for line in hunt.explained if line and not line.startswith("#")}
        for line in sorted(explanations - {*hunt.survivors, *settled}):
            print(f"No longer a survivor, so take it out of {EQUIVALENT.name}: {line}")
    unexplained = [name for name in hunt.survivors if name not in hunt.explained]
    survived = len(hunt.survivors) + len(settled)
    print(f"{total} mutants: {total - survived} caught, {survived - len(unexplained)} equivalent, ", end="")
    print(f"{len(unexplained)} unexplained.")
    return 1 if unexplained else 0


if __name__ == "__main__":
    sys.exit(main())
