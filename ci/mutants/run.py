"""Runs the tests against each mutant, and lists the survivors that equivalent.txt does not explain.

mutmut's own runner starts pytest again for every mutant. This script collects the tests once and then forks
for each mutant. The fork runs only the tests that reach the mutated line, fastest first, until one fails.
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
from mutations import generate_mutants

SOURCES = [
    *(
        path
        for path in sorted(glob("harness/checks/*.py"))
        if Path(path).stem not in ("timeline", "messages")
    ),
    *(
        f"harness/engine/matching/{name}.py"
        for name in ("matcher", "bindings", "volatile", "keys", "headers", "expiry")
    ),
    "harness/engine/recovery/freshness.py",
    "harness/engine/sources.py",
]
TESTS = ["tests/checks/tables", "tests/checks/test_called.py", "tests/controls", "tests/engine/matching"]
EQUIVALENT = Path(__file__).with_name("equivalent.txt")
KILLERS = Path(".pytest_cache/killers.json")
"""A cache of the test that last caught each mutant. That test is tried first next time."""
SLOW_TEST_SECONDS = 0.5
"""Tests that use this much CPU time or more are left out."""


def run_in_fork(work, seconds):
    """Call `work(finish, folder)` in a child process, and return the value that it passes to `finish`.

    Return None if the child runs out of time or memory.
    """
    read_end, write_end = os.pipe()
    folder = tempfile.mkdtemp()
    if not (pid := os.fork()):

        def finish(result):
            with open(write_end, "w") as pipe:
                json.dump(result, pipe)
            os._exit(0)

        try:
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
            resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
            signal.alarm(seconds * 30)
            work(finish, Path(folder))
        finally:
            os._exit(1)
    os.close(write_end)
    with open(read_end) as pipe:
        text = pipe.read()
    os.waitpid(pid, 0)
    shutil.rmtree(folder, ignore_errors=True)
    return json.loads(text) if text else None


class MutationPlugin:
    """A pytest plugin that replaces the test loop with a loop over mutants."""

    def __init__(self, mutants, options):
        self.mutants, self.options = mutants, options
        self.killers = json.loads(KILLERS.read_text()) if KILLERS.exists() else {}
        self.explained = set(EQUIVALENT.read_text().splitlines())
        self.survivors = []
        self.on_failure = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        """End the current fork at the first test that fails."""
        if self.on_failure and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            self.on_failure(item.nodeid)

    def pytest_runtestloop(self, session):
        """Time the tests, find the lines that each one reaches, and then try every mutant."""
        self.items = {item.nodeid: item for item in session.items}
        self.tmp_path_factory = session.config._tmp_path_factory
        costs = {}
        for name in self.items:  # This also imports all that the forks will need.
            began = time.process_time()
            if not self.passes(name):
                pytest.exit(f"{name} fails without any mutation. Fix it first.", 2)
            costs[name] = time.process_time() - began
        gc.freeze()
        quick = sorted((name for name in costs if costs[name] < SLOW_TEST_SECONDS), key=costs.get)
        coverage = run_in_fork(lambda finish, folder: finish(self.tests_by_line(quick, folder)), 600)
        recent_kills = Counter()
        for mutant in self.mutants:
            lines = coverage.get(mutant.path, {})
            reaching = {name for line in mutant.lines for name in lines.get(str(line), ())}
            known = self.killers.get(mutant.name)
            tests = sorted(
                reaching,
                key=lambda name: (name != known, costs[name] / (1 + recent_kills[mutant.function, name])),
            )
            self.killers[mutant.name] = killer = self.find_killer(mutant, tests) if tests else ""
            recent_kills[mutant.function, killer] += 1
            if not killer:
                self.survivors.append(mutant.name)
            if not killer and mutant.name not in self.explained:
                print(mutant.name, flush=True)
        return True

    def passes(self, name):
        """Run one test, and return whether it passed."""
        return not any(report.failed for report in runtestprotocol(self.items[name], log=False))

    def tests_by_line(self, tests, folder):
        """Return the tests that run each line, by path and then by line number.

        A test that fails in a fork is left out, because it would seem to catch every mutant.
        """
        self.tmp_path_factory._basetemp = folder
        paths = {str(Path(mutant.path).resolve()): mutant.path for mutant in self.mutants}
        coverage, seen = {}, set()

        def trace_line(frame, event, argument):
            if path := paths.get(frame.f_code.co_filename):
                seen.add((path, frame.f_lineno))
                return trace_line

        threading.settrace(trace_line)
        sys.settrace(trace_line)
        for name in tests:
            seen.clear()
            if not self.passes(name):
                continue
            for path, line in list(seen):
                coverage.setdefault(path, {}).setdefault(line, []).append(name)
        return coverage

    def find_killer(self, mutant, tests):
        """Return the name of the first test that catches the mutant, or "" if it survives."""

        def work(finish, folder):
            self.tmp_path_factory._basetemp, self.on_failure = folder, finish
            try:
                mutant.apply()
            except Exception:  # A bug in this script must not count as catching the mutant.
                finish("")
            for name in tests:
                if time.process_time() < self.options.seconds:
                    self.passes(name)
            finish("")

        killer = run_in_fork(work, int(self.options.seconds) + 3)
        return "never ends" if killer is None else killer


def main():
    """Run the mutation tests, and return the exit code."""
    parser = argparse.ArgumentParser(prog="ci/mutate", description=__doc__)
    parser.add_argument("sources", nargs="*", default=SOURCES, help="by default, the checks and the matcher")
    parser.add_argument("--tests", nargs="+", default=TESTS, help="files or folders of quick tests")
    parser.add_argument("--seconds", type=float, default=2, help="CPU time after which a mutant has survived")
    parser.add_argument("--again", action="store_true", help="skip mutants already caught or explained")
    options = parser.parse_args()
    if missing := [path for path in options.sources if not Path(path).is_file()]:
        parser.error(f"{missing[0]} is not a file. Give a path such as {SOURCES[-1]}.")
    plugin = MutationPlugin(
        [mutant for path in options.sources for mutant in generate_mutants(path)], options
    )
    total, settled = len(plugin.mutants), []
    if options.again:
        plugin.mutants = [mutant for mutant in plugin.mutants if not plugin.killers.get(mutant.name)]
        settled = [mutant.name for mutant in plugin.mutants if mutant.name in plugin.explained]
        plugin.mutants = [mutant for mutant in plugin.mutants if mutant.name not in settled]
    if pytest.main([*options.tests, "-qq", "--tb=line", "-p", "no:cacheprovider"], [plugin]):
        return 2
    KILLERS.parent.mkdir(exist_ok=True)
    KILLERS.write_text(json.dumps(plugin.killers))
    if options.sources == SOURCES:
        explanations = {line for line in plugin.explained if line and not line.startswith("#")}
        for line in sorted(explanations - {*plugin.survivors, *settled}):
            print(f"This mutant no longer survives. Remove it from {EQUIVALENT.name}: {line}")
    unexplained = [name for name in plugin.survivors if name not in plugin.explained]
    survived = len(plugin.survivors) + len(settled)
    print(f"{total} mutants: {total - survived} caught, {survived - len(unexplained)} equivalent, ", end="")
    print(f"{len(unexplained)} unexplained.")
    return 1 if unexplained else 0


if __name__ == "__main__":
    sys.exit(main())
