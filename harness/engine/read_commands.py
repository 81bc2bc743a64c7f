"""Finds the commands of a shell tool that changed nothing whenever they were recorded."""

import json
from collections.abc import Callable, Hashable, Iterable

from harness.core.exchange import Exchange, FunctionRequest, Request
from harness.core.tools import short_name

RequestKey = Callable[[FunctionRequest], Hashable]


class ReadCommands:
    """The requests that count as reads because of what was observed.

    A call has to be classified before it is matched. So a command that changed something even once, as
    `mkdir -p` does the first time, is an effect every time. `key` makes requests equal if they match.
    """

    def __init__(self, exchanges: Iterable[Exchange] = (), key: RequestKey | None = None) -> None:
        self._key = key or _exact_key
        calls = [(step.request, step.reach) for step in exchanges if type(step.request) is FunctionRequest]
        reads = [request for request, reach in calls if reach and reach.changed_nothing]
        self._tools = {short_name(request.name) for request in reads}
        self._keys = set(map(self._key, reads))
        for request, reach in calls if reads else ():
            if not (reach and reach.changed_nothing) and short_name(request.name) in self._tools:
                self._keys.discard(self._key(request))

    def __contains__(self, request: Request) -> bool:
        if not self._keys or type(request) is not FunctionRequest:
            return False
        return short_name(request.name) in self._tools and self._key(request) in self._keys


def _exact_key(request: FunctionRequest) -> Hashable:
    return short_name(request.name), json.dumps(request.arguments, sort_keys=True)
