"""Agents that use overlapping calls in the order in which they finish.

Each takes a base URL and the seconds that each call lasts, and returns the calls' numbers. To get one as a
command, run `python -m tests.order.racers NAME URL SECONDS...`.
"""

import asyncio
import sys
import threading
import time
import urllib.request
from concurrent import futures
from functools import partial


def fetch(url, number, seconds):
    """A tool."""
    time.sleep(seconds)
    return number


async def afetch(url, number, seconds):
    """An async tool."""
    await asyncio.sleep(seconds)
    return number


def by_urllib(url, number, seconds, form="plain"):
    with urllib.request.urlopen(f"{url}/{form}/{number}/{seconds}") as reply:
        return int(reply.read().split()[-1])


def by_httpx(url, number, seconds, form="plain"):
    import httpx

    return int(httpx.get(f"{url}/{form}/{number}/{seconds}", verify=False).text.split()[-1])


async def by_async_httpx(url, number, seconds, form="plain"):
    import httpx

    async with httpx.AsyncClient(verify=False) as client:
        return int((await client.get(f"{url}/{form}/{number}/{seconds}")).text.split()[-1])


async def by_either(url, number, seconds):
    return await (afetch if number % 2 else by_async_httpx)(url, number, seconds)


def threads_as_completed(call, url, lengths):
    with futures.ThreadPoolExecutor(len(lengths)) as pool:
        pending = [pool.submit(call, url, *job) for job in enumerate(lengths)]
        return [future.result() for future in futures.as_completed(pending)]


def threads_first_completed(call, url, lengths):
    order = []
    with futures.ThreadPoolExecutor(len(lengths)) as pool:
        pending = {pool.submit(call, url, *job) for job in enumerate(lengths)}
        while pending:
            done, pending = futures.wait(pending, return_when=futures.FIRST_COMPLETED)
            order += [future.result() for future in done]
    return order


def threads_with_a_list(call, url, lengths):
    """The earlier a call ends, the more work its thread does before it appends, so it is easily overtaken."""
    order = []

    def work(number, seconds):
        result = call(url, number, seconds)
        sum(range(300_000 if seconds == min(lengths) else 0))
        order.append(result)

    threads = [threading.Thread(target=work, args=job) for job in enumerate(lengths)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return order


def tasks_as_completed(call, url, lengths):
    async def main():
        tasks = [asyncio.create_task(call(url, *job)) for job in enumerate(lengths)]
        return [await task for task in asyncio.as_completed(tasks)]

    return asyncio.run(main())


AGENTS = {
    "threads, functions": partial(threads_as_completed, fetch),
    "threads, httpx": partial(threads_first_completed, by_httpx),
    "threads, httpx streams": partial(threads_with_a_list, partial(by_httpx, form="stream")),
    "threads, urllib": partial(threads_with_a_list, by_urllib),
    "threads, urllib streams": partial(threads_as_completed, partial(by_urllib, form="stream")),
    "tasks, functions": partial(tasks_as_completed, afetch),
    "tasks, httpx": partial(tasks_as_completed, by_async_httpx),
    "tasks, httpx streams": partial(tasks_as_completed, partial(by_async_httpx, form="stream")),
    "tasks, functions and httpx": partial(tasks_as_completed, by_either),
}

if __name__ == "__main__":
    from tests.order import racers

    print(racers.AGENTS[sys.argv[1]](sys.argv[2], [float(seconds) for seconds in sys.argv[3:]]))
