"""The remote side of clerk.py: a shop, and a scripted model that works through a plan for each task."""

import json
import sys
import threading
from pathlib import Path

from harness import Replay
from tests.support.cli import Project
from tests.support.provider import last_user_text, say, tool_results
from tests.sweeps.clerk import Clerk

LOOK = ("get_order", {"order_id": "A3"})
REFUND = ("refund", {"order_id": "A3", "cents": 1250})
PRICES = {"scripted": {"input": 10, "output": 50}}
PLANS = {
    "refund": [[REFUND]],
    "look first": [[LOOK], [REFUND]],
    "poll": [[("export", {})]],
    "together": [[("get_order", {"order_id": "A1"}), REFUND, ("refund", {"order_id": "B7", "cents": 300})]],
    "delegate": [[("delegate", {"task": "refund"})]],
}
# How a sweep's verdicts leave the pytest process that a test has started.
CONFTEST = """
import json, pathlib

ROWS = {}

def pytest_runtest_logreport(report):
    if (about := getattr(report, "harness_scenario", None)) and about["row"]:
        ROWS.setdefault(about["test"].partition("::")[2], []).append(about["row"])

def pytest_terminal_summary():
    pathlib.Path("rows.json").write_text(json.dumps(ROWS))
"""


class Shop:
    def __init__(self):
        self.refunds = []
        self.polls = 0
        self.together = threading.Barrier(1)

    def __call__(self, seen):
        if not seen.path.startswith("/v1/"):
            self.together.wait(60)  # So that parallel calls overlap in every recording, not by luck.
        if seen.path.startswith("/orders/"):
            order = seen.path.rpartition("/")[2]
            return {"id": order, "cents": 1250, "refunded": order in self.refunds}
        if seen.path == "/refunds":
            self.refunds.append(seen.json["order_id"])
            return {"refunded": seen.json["cents"]}
        if seen.path == "/export":
            self.polls += 1
            return {"ready": self.polls % 3 == 0}
        results = tool_results(seen)
        if any(result.startswith("Error") for result in results):
            return say(seen, "Something went wrong, so nothing was refunded.")
        done = len(results)
        for calls in PLANS[last_user_text(seen)]:
            if done <= 0:
                self.together = threading.Barrier(len(calls))
                return say(seen, calls=calls)
            done -= len(calls)
        return say(seen, "All done: the refund is 1250 cents.")


class Counter(Project):
    """A project whose agent is the clerk."""

    def __init__(self, root, server, **how):
        super().__init__(root, server, **how)
        self.server = server
        self.write("clerk.py", Path(__file__).with_name("clerk.py").read_text())

    def tape(self, task, as_a_child=False):
        """Records the sound clerk, in a cassette named after the task."""
        url = self.server.url
        child = ["env", f"MODEL_URL={url}", sys.executable, self / "clerk.py", task]
        with Replay(self / "cassettes" / f"{task}.jsonl", record="all", prices=PRICES) as replay:
            replay.run(child if as_a_child else lambda: Clerk(url=url).run(task))
        self.server.seen.clear()
        return replay.cassette

    def clerk(self, task, *traits):
        return [sys.executable, "clerk.py", task, *traits]

    def sweep(self, cassette, command, *flags):
        done = self.harness("sweep", cassette, "--json", *flags, "--", *command)
        assert done.out, done.err
        return done, json.loads(done.out)["scenarios"]

    def sweep_in_pytest(self, *words, **how):
        """Returns each test's scenarios too, as the closing report has them."""
        self.write("conftest.py", CONFTEST)
        (self / "rows.json").unlink(missing_ok=True)
        done = self.pytest("-q", "--tb=line", *words, **how)
        return done, json.loads((self / "rows.json").read_text())


def failed_checks(rows):
    return {check for row in rows for check in row["failed_checks"]}


def verdicts(rows):
    return {row["id"]: row["verdict"] for row in rows}
