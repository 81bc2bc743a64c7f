"""Agents behind a real web server, in Celery and RQ workers, and outside `harness serve`."""

import signal
import socket
import sys

import pytest

from harness import CheckFailed
from tests.children.conftest import LOOP, SHOP, refund_once
from tests.cli.test_serve import serving
from tests.support import redis_server
from tests.support.cli import Project, finish, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]

WEB = """
import asyncio, socket, urllib.request, uvicorn
import loop, shop

async def app(scope, receive, send):
    answer = await asyncio.to_thread(loop.converse, shop.refund)
    print(answer, flush=True)
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b""})

async def main():
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="error"))
    serving = asyncio.create_task(server.serve([listener]))
    with open("port.new", "w") as file:
        file.write(f"{listener.getsockname()[1]}")
    __import__("os").replace("port.new", "port")
    await serving

asyncio.run(main())
"""


def test_uvicorn_outside_harness_serve(tmp_path, serve):
    pytest.importorskip("uvicorn")
    model = serve(refund_once)
    project = Project(tmp_path, model)
    for name, source in [("shop.py", SHOP), ("loop.py", LOOP), ("web.py", WEB)]:
        project.write(name, source)
    for flags in (["--record"], []):
        (project / "port").unlink(missing_ok=True)
        with serving(project, "demo", *flags) as (proxy, variables):
            web = project.start(sys.executable, "web.py", env={**variables, "REFUNDS": "refunds"})
            try:
                wait_until(lambda web=web: (project / "port").exists() or web.poll() is not None)
                with socket.create_connection(("127.0.0.1", int((project / "port").read_text()))) as client:
                    client.sendall(b"GET / HTTP/1.0\r\n\r\n")
                    assert b"200" in client.recv(100)
            finally:
                web.terminate()
            assert finish(web).out == "Done: refunded A3\n"
            proxy.send_signal(signal.SIGINT)
            finish(proxy).exits(0)
        assert ((project / "refunds").read_text(), len(model.seen)) == ("A3\n", 2)


@pytest.fixture
def redis_address(tmp_path, monkeypatch):
    pytest.importorskip("redis")
    with redis_server.server(tmp_path) as address:
        monkeypatch.setenv("REDIS_URL", f"redis://{address}")
        yield address


JOBS = """
import loop, shop

def whole_agent():
    return loop.converse(shop.refund)
"""
RQ = """
import os, subprocess, sys, loop, redis, rq

class Worker(rq.Worker):
    # The thread that listens for commands can take a minute to stop.
    subscribe = unsubscribe = lambda self: None

def work(function, *args, in_process=True):
    queue = rq.Queue(connection=redis.Redis.from_url(os.environ["REDIS_URL"]))
    job = queue.enqueue(function, *args)
    if in_process:
        Worker([queue], connection=queue.connection).work(burst=True, logging_level="ERROR")
    else:
        command = ["-m", "rq.cli", "worker", "--burst", "--quiet", "--url", os.environ["REDIS_URL"]]
        command += ["--worker-class", "rq_agent.Worker"]
        subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)
    return job.return_value()
"""


@pytest.mark.parametrize("in_process", [True, False])
@pytest.mark.parametrize("job", ["the agent", "the tool"])
def test_rq(shop, redis_address, in_process, job):
    pytest.importorskip("rq")
    shop.write("jobs.py", JOBS)
    shop.write("rq_agent.py", RQ)
    work, loop = __import__("rq_agent").work, __import__("loop")

    def agent():
        if job == "the agent":
            return work("jobs.whole_agent", in_process=in_process)
        return loop.converse(lambda order: work("shop.refund", order, in_process=in_process))

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        shop.round_trip(agent, live=[redis_address])
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


CELERY = (
    """
import os, subprocess, sys, celery, loop
app = celery.Celery("tasks", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
"""
    + SHOP.replace("def refund", "@app.task(name='refund')\ndef refund")
    + """
@app.task(name="whole_agent")
def whole_agent():
    return loop.converse(refund)

def start_worker():
    flags = ["--concurrency=1", "--without-mingle", "--without-gossip", "--without-heartbeat"]
    command = [sys.executable, "-m", "celery", "-A", "tasks", "worker", *flags]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)

def ask(job):
    if job == "the agent":
        return whole_agent.delay().get()
    return loop.converse(lambda order: refund.delay(order).get())

if __name__ == "__main__":
    worker = start_worker() if sys.argv[2:] != ["no worker"] else None
    try:
        print(ask(sys.argv[1]))
    finally:
        if worker:
            worker.terminate()
            worker.wait()
"""
)


@pytest.mark.parametrize("job", ["the agent", "the tool"])
def test_celery(shop, redis_address, job):
    pytest.importorskip("celery")
    shop.write("tasks.py", CELERY)
    shop.round_trip([sys.executable, "tasks.py", job], live=[redis_address])


@pytest.mark.filterwarnings("ignore::harness.UnseenTool")
def test_a_celery_worker_from_before_the_run_does_not_get_a_replays_task(shop, redis_address):
    pytest.importorskip("celery")
    shop.write("tasks.py", CELERY)
    command = [sys.executable, "tasks.py", "the tool", "no worker"]
    with __import__("tasks").start_worker() as worker:
        try:
            shop.tape.record(command, live=[redis_address])
            with pytest.raises(CheckFailed, match="it would really run"):
                shop.tape.replay(command, live=[redis_address])
        finally:
            worker.terminate()
    assert shop.refunds == 1
