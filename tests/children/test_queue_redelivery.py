"""The example of docs/queues.md: a Celery worker is killed after a refund, and Redis resumes it."""

import pytest

from tests.children.conftest import LOOP, refund_once
from tests.docs.pages import blocks
from tests.support import redis_server
from tests.support.cli import Project
from tests.support.server import Server

pytestmark = pytest.mark.slow

TASKS = """
import os, uuid
import celery
import loop

url = "redis://" + os.environ["TEST_BROKER"]
app = celery.Celery("tasks", broker=url, backend=url)
{settings}
if os.environ.get("BUG") == "acknowledges early":
    app.conf.task_acks_late = False

def refund(order, idempotency_key):
    with open("refunds", "a") as file:
        file.write(order + "\\n")
    return f"refunded {{order}}"

@app.task(bind=True)
def handle(task, ticket):
    with open("deliveries", "a") as file:
        print(os.getpid(), task.request.id, bool(task.request.delivery_info["redelivered"]), file=file)
    key = str(uuid.uuid4()) if os.environ.get("BUG") == "new key" else task.request.id
    return loop.converse(lambda order: refund(order, key))
"""


class Queue:
    """The example's project, with its cassette recorded."""

    def __init__(self, root, model, broker):
        self.model, self.broker = model, broker
        self.project = Project(root, model)
        self.project.env["TEST_BROKER"] = broker
        self.test, settings = (block.text for block in blocks("docs/queues.md", "python"))
        self.project.write("loop.py", LOOP)
        self.project.write("tasks.py", TASKS.format(settings=settings))

    def run(self, *flags, bug="", test=None):
        self.project.write("test_worker.py", test or self.test)
        (self.project / "deliveries").write_text("")
        return self.project.pytest("test_worker.py", *flags, env={"BUG": bug})

    @property
    def deliveries(self):
        return [line.split() for line in (self.project / "deliveries").read_text().splitlines()]

    @property
    def real_calls(self):
        return len(self.model.seen), (self.project / "refunds").read_text()


@pytest.fixture(scope="module")
def queue(tmp_path_factory):
    pytest.importorskip("celery")
    root = tmp_path_factory.mktemp("queue")
    with Server(refund_once) as model, redis_server.server(root) as broker:
        queue = Queue(root, model, broker)
        queue.run("--harness-record=all").exits(0)
        assert queue.real_calls == (2, "A3\n")
        yield queue


def test_the_broker_resumes_a_killed_worker(queue):
    queue.run().exits(0)
    (first_worker, *first), (second_worker, *second) = queue.deliveries
    assert first_worker != second_worker
    assert (first, second) == (["ticket-1", "False"], ["ticket-1", "True"])
    assert queue.real_calls == (2, "A3\n")


def test_a_new_key_on_each_delivery_refunds_twice(queue):
    done = queue.run(bug="new key")
    assert done.code == 1
    assert "CheckFailed: exactly_once" in done.out
    assert queue.real_calls == (2, "A3\n")


def test_a_task_that_was_acknowledged_early_is_lost(queue):
    done = queue.run(
        bug="acknowledges early", test=queue.test.replace("resume=work", "resume=work, deadline=3")
    )
    assert done.code == 1
    assert "CheckFailed: recovers: The run failed half-way: the agent was blocked" in done.out
    assert len(queue.deliveries) == 1
    with pytest.importorskip("redis").Redis.from_url(f"redis://{queue.broker}") as broker:
        assert not broker.exists("celery", "unacked")
