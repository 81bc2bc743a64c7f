"""Typed remote calls between the harness's own processes.

An API is an abstract class. One process passes an implementation of it to `serve`, and another calls its
methods through a `Client`:

    pid = client.call(ForkServerApi.fork, state)

The type checker verifies the arguments and the result on both sides against the abstract method. Messages are
pickled, which is safe because they travel over a socket pair that no other process can reach.
"""

import pickle
import threading
from abc import ABC, ABCMeta
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Concatenate, Generic, ParamSpec, TypeVar, cast

from harness.taps.inside.scope import OUTSIDE, RunEnded, entered

Api = TypeVar("Api", bound=ABC)
Arguments = ParamSpec("Arguments")
Reply = TypeVar("Reply")


class Client(Generic[Api]):
    """The calling end of a connection. Any thread may use it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.RLock()
        self._request_id = 0
        self._is_calling = False

    def call(
        self,
        method: Callable[Concatenate[Api, Arguments], Reply],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Reply:
        """Run a method of the API in the other process, and return its result or raise its error.

        Raise `RunEnded` if that process has gone.

        A finalizer or a signal handler may make a call while its thread is already waiting for a reply. Such
        a nested call is sent, but it gets no reply and returns None.
        """
        reply: Reply
        with entered(OUTSIDE), self._lock:
            is_nested, self._is_calling = self._is_calling, True
            try:
                if is_nested:
                    self._connection.send((None, method.__name__, args, kwargs))
                    return cast(Reply, None)
                self._request_id += 1
                self._connection.send((self._request_id, method.__name__, args, kwargs))
                reply_id = None
                while reply_id != self._request_id:  # Skip replies to calls that an exception interrupted.
                    reply_id, reply, error = self._connection.recv()
            except (EOFError, ConnectionError):
                raise RunEnded from None
            finally:
                self._is_calling = is_nested
        if error is not None:
            raise error
        return reply


def serve(
    connection: Connection, api: ABCMeta, handler: ABC, should_answer: Callable[[], bool] = lambda: True
) -> None:
    """Answer a client's requests with `handler` until the client's process has gone.

    Only the abstract methods of `api` can be called. A request is dropped if `should_answer` returns False.
    """
    assert isinstance(handler, api)
    methods = {name: getattr(handler, name) for name in api.__abstractmethods__}
    with connection, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            request_id, name, args, kwargs = connection.recv()
            if not should_answer():
                continue
            reply = error = None
            try:
                reply = methods[name](*args, **kwargs)
            except (Exception, RunEnded) as raised:
                error = raised
            if request_id is not None:
                connection.send((request_id, reply, error))
