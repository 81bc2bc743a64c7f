"""httpx and httpx2 in the test's own process, sync and async."""

import asyncio
import importlib
import threading
from contextlib import aclosing

import pytest

from tests.engine.agents import MODEL_PATH, mirror, parrot, prompt, trust
from tests.support.server import RESET, STALL, Answer


class Reader:
    """Its sync client is built before any run, as one at the top of an agent's module is."""

    def __init__(self, library, is_async):
        self.httpx, self.is_async = importlib.import_module(library), is_async
        self.client = self.httpx.Client(verify=trust())

    def __call__(self, url, enough=lambda body: False, method="GET", **options):
        """The body so far, and the name of the error that ended it."""
        self.body = b""
        try:
            if self.is_async:
                asyncio.run(self._aread(method, url, enough, options))
            else:
                with self.client.stream(method, url, **options) as self.reply:
                    any(self._took(chunk, enough) for chunk in self.reply.iter_bytes())
        except self.httpx.TransportError as error:
            return self.body, type(error).__name__
        return self.body, None

    async def _aread(self, method, url, enough, options):
        async with (
            self.httpx.AsyncClient(verify=trust()) as client,
            client.stream(method, url, **options) as self.reply,
            aclosing(self.reply.aiter_bytes()) as chunks,
        ):
            async for chunk in chunks:
                if self._took(chunk, enough):
                    break

    def _took(self, chunk, enough):
        self.body += chunk
        return enough(self.body)


@pytest.fixture(params=["httpx sync", "httpx async", "httpx2 sync", "httpx2 async"])
def read(request):
    library, flavour = request.param.split()
    reader = Reader(library, flavour == "async")
    with reader.client:
        yield reader


def test_a_client_with_an_open_connection_is_tapped_during_a_run_and_only_then(tape, serve, read):
    site = serve(lambda seen: Answer(seen.body, 201, {"x-kind": "echo"}))

    def agent():
        body, _ = read(f"{site.url}/a?b=1", method="PUT", content=b"sent")
        return body, read.reply.status_code, read.reply.headers["x-kind"], str(read.reply.url)

    outside = agent()
    assert tape.round_trip(agent).output == outside == agent()
    assert len(site.seen) == 3


@pytest.mark.parametrize("library", ["httpx", "httpx2"])
def test_an_async_client_built_before_the_run_gives_each_task_its_own_answer(tape, serve, library):
    site = serve(mirror)

    def agent(paths):
        client = importlib.import_module(library).AsyncClient(verify=trust())

        async def gather():
            async with client:
                replies = await asyncio.gather(*(client.get(f"{site.url}/{path}") for path in paths))
            return {path: reply.text for path, reply in zip(paths, replies, strict=True)}

        return gather

    tape.record(agent("abc"))
    assert tape.replay(agent("cab")).output == {"a": "/a", "b": "/b", "c": "/c"} and len(site.seen) == 3


def test_each_hop_of_a_redirect_is_an_exchange(tape, serve, read):
    site = serve(
        lambda seen: Answer(status=302, headers={"location": "/b"}) if seen.path == "/a" else "there"
    )
    run = tape.round_trip(lambda: read(f"{site.url}/a", follow_redirects=True))
    assert run.output == (b"there", None) and len(run.exchanges) == 2


def test_a_stream_is_passed_on_as_it_arrives_and_replayed_in_the_same_pieces(tape, serve, read):
    got_first = threading.Event()

    def pieces():
        yield b"one"
        yield b"two" if got_first.wait(30) else b"held back"

    site = serve(lambda seen: Answer(stream=pieces()))

    def agent():
        seen = []
        read(site.url, lambda body: seen.append(body) or got_first.set())
        return seen

    assert tape.round_trip(agent).output == [b"one", b"onetwo"]


def test_streams_a_client_that_hangs_up_at_done_has_had_a_complete_reply(tape, serve, read):
    model = serve(lambda seen: Answer(stream=[*parrot(seen).stream, 0.2]))
    request = {"method": "POST", "json": prompt("Hi", stream=True)}
    url = model.url + MODEL_PATH
    [entry] = tape.record(lambda: read(url, lambda body: b"[DONE]" in body, **request)).exchanges
    assert entry.ending == "complete"
    body, error = tape.replay(lambda: read(url, **request)).output
    assert body.endswith(b"[DONE]\n\n") and error is None


def test_streams_a_client_that_leaves_half_way_cannot_read_further_in_a_replay(tape, serve, read):
    site = serve(lambda seen: Answer(stream=[b"data: one\n\n", STALL]))
    [entry] = tape.round_trip(lambda: read(site.url, bool)).exchanges
    assert entry.ending == "abandoned"
    assert "the agent read more of the reply" in tape.miss(lambda: read(site.url))


BROKEN = {
    "stalls at once": (STALL, "stalled", b"", "ReadTimeout"),
    "stalls half-way": (Answer(stream=[b"one", STALL]), "stalled", b"one", "ReadTimeout"),
    "breaks at once": (RESET, "dropped", b"", None),
    "breaks half-way": (Answer(stream=[b"one", 0.05, RESET]), "dropped", b"one", None),
}


@pytest.mark.parametrize(("answer", "ending", "body", "error"), BROKEN.values(), ids=BROKEN)
def test_streams_that_stall_or_break_do_so_again_with_the_clients_own_error(
    tape, serve, read, answer, ending, body, error
):
    site = serve(lambda seen: answer)
    run = tape.round_trip(lambda: read(site.url, timeout=0.4 if error else 30))
    assert (run.exchanges[0].ending, run.output[0]) == (ending, body)
    assert run.output[1] in ([error] if error else ["ReadError", "RemoteProtocolError"])
