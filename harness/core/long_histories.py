"""Holds a long message history once, however many requests resend it.

Requests share their messages, but each has a list of them, and those lists grow with the square of a run's
length. So a request with a long history keeps only the two ends of its list, where agents rewrite a prompt or
move a cache marker. The middle is a part of one list that the whole conversation shares, and the request
builds its body again whenever that is read.
"""

from operator import indexOf, is_

from harness.core.exchange import HttpRequest, Json, defer_body

MIN_ITEMS = 128
"""A shorter history is left as it is."""
_HEAD, _TAIL = 8, 16
_MAX_TAIL = 96
"""A history that differs from the shared list further back than this starts a new one."""


class _SharedList:
    """The middle of a conversation's history. Items are only ever added to it."""

    __slots__ = ("items", "latest")

    def __init__(self) -> None:
        self.items: list[Json] = []
        self.latest: tuple[list[Json], dict[str, Json]] = [], {}
        """The tail of the request that was read last, and its body."""


class _Body:
    """Builds the body of one request."""

    __slots__ = ("_field", "_fields", "_head", "_length", "_shared", "_tail")

    def __init__(self, body: dict[str, Json], field: str, shared: _SharedList, length: int) -> None:
        self._fields, self._field = {**body, field: None}, field
        self._shared, self._length = shared, length
        self._head, self._tail = body[field][:_HEAD], body[field][_HEAD + length :]
        shared.latest = self._tail, body

    def __call__(self) -> Json:
        tail, body = self._shared.latest
        if tail is not self._tail:
            items = self._shared.items[: self._length]
            items[:0] = self._head
            items += self._tail
            body = {**self._fields, self._field: items}
            self._shared.latest = self._tail, body
        return body


class LongHistories:
    """The long histories of one run or one file."""

    def __init__(self) -> None:
        # Each is found by the id of its first item, which it keeps alive.
        self._lists: dict[int, _SharedList] = {}

    def share(self, request: HttpRequest, *, appends_to: Json = None) -> HttpRequest:
        """Make a new request share its history with earlier ones, if it is long. Return the same request.

        `appends_to` is an earlier body to whose lists this one is known only to add items.
        """
        body = request.body
        if type(body) is not dict:
            return request
        field, longest = None, MIN_ITEMS - 1
        for name, value in body.items():
            if type(value) is list and len(value) > longest and name != "tools":
                field, longest = name, len(value)
        if field is None:
            return request
        items = body[field]
        shared = self._lists.get(id(items[_HEAD]))
        length = 0 if shared is None else _shared_length(shared, items, field, appends_to)
        if shared is None or (length < len(shared.items) and longest - _HEAD - length > _MAX_TAIL):
            shared, length = _SharedList(), 0
            self._lists[id(items[_HEAD])] = shared
        if length == len(shared.items):
            shared.items += items[_HEAD + length : -_TAIL]
            length = len(shared.items)
        defer_body(request, _Body(body, field, shared, length))
        return request


def _shared_length(shared: _SharedList, items: list[Json], field: str, appends_to: Json) -> int:
    """Return how many items of the shared list this history has after its head."""
    tail, latest = shared.latest
    if latest is appends_to and len(latest.get(field, ())) == _HEAD + len(shared.items) + len(tail):
        return len(shared.items)
    return _common_items(shared.items, items[_HEAD:])


def _common_items(old: list[Json], new: list[Json]) -> int:
    """Return for how many items two lists begin with the very same objects."""
    if all(map(is_, old, new)):
        return min(len(old), len(new))
    return indexOf(map(is_, old, new), False)


class NewItems:
    """Takes the resent items out of each body, so that a search of all of a run's requests stays linear."""

    def __init__(self) -> None:
        self._lists: dict[str, list[Json]] = {}

    def of(self, body: Json) -> Json:
        """Return a body without the items with which its lists began in an earlier body."""
        if type(body) is not dict:
            return body
        fields = dict(body)
        for name, value in body.items():
            if type(value) is list:
                fields[name] = value[_common_items(self._lists.get(name, []), value) :]
                self._lists[name] = value
        return fields
