"""Quick looks at a whole JSON text, which spare most of them the search value by value.

Each may suspect a clean text. None may pass one in which `rules` would find a secret.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from harness.core.exchange import Json
from harness.core.fast_json import dumps, loads
from harness.dialects import sse
from harness.engine.secrets.rules import key_shapes

_ENDS_A_NAME = re.compile(
    r"""[^"]{0,100}+"+\s*+:|(?>(?:[^"\\]|\\.){0,100})"\s*+:"""
    r"""|[\w-]{0,40}+(?:\\*+["'])?(?>(?:[ \t]|\\++t)*)[:=]"""
).match
_PARAMETER = re.compile(r"""["?&#](?:amp;)?[\w.%\[\]-]{1,86}+=""").search
_COUNTS = ('tokens"', "tokens_details")  # In every model's usage.


def may_hold_secret(text: str, stems: Sequence[str], *, own_names: bool) -> bool:
    """`own_names` says that some of the stems are the user's."""
    if ("@" in text and "://" in text) or ("=" in text and _PARAMETER(text)):
        return True
    narrow = text.encode("ascii", "replace")
    lowered = narrow.lower().decode()
    named = lowered[: max(lowered.rfind(":"), lowered.rfind("=")) + 1]  # A name stands before one of those.
    for stem in filter(named.__contains__, stems):
        at = -1
        while (at := named.find(stem, at + 1)) >= 0:
            if _ENDS_A_NAME(text, at) and (own_names or not named.startswith(_COUNTS, at)):
                return True
    return "bearer " in lowered or "-----begin " in lowered or bool(key_shapes(text, narrow))


def joined(stream: str) -> str | None:
    """JSON of what a stream's events say at each place, put together. None unless each is a JSON object."""
    documents = sse.json_data(stream)
    if documents is None:
        return None
    places: defaultdict[object, list[str]] = defaultdict(list)
    try:
        for document in documents:
            _gather(loads(document), (), places)
    except (ValueError, RecursionError):
        return None
    return dumps(["".join(texts) for texts in places.values() if len(texts) > 1]).decode()


def _gather(value: Json, place: tuple[object, ...], places: defaultdict[object, list[str]]) -> None:
    """Parallel streams are told apart as `rewrite` does: by an index, or else by their position."""
    if type(value) is dict:
        indexes = [item for item in value.items() if type(item[1]) is int and item[0][-5:].lower() == "index"]
        if indexes:
            if place and type(place[-1]) is int:
                place = (*place[:-1], 0)
            place = (*place, *sorted([item for item in indexes if item[1]]))
    for slot, item in value.items() if type(value) is dict else enumerate(value):
        if type(item) is str:
            places[place, slot].append(item)
        elif type(item) is dict or type(item) is list:
            _gather(item, (*place, slot), places)
