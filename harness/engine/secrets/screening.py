"""Fast checks on a whole JSON text, which let most texts skip the value-by-value search for secrets.

A check may flag a clean text, but must never pass a text in which the rules would find a secret.
"""

from collections import defaultdict
from collections.abc import Sequence

from harness.core.exchange import Json
from harness.core.fast_json import dumps, loads
from harness.core.lazy import lazy_regex
from harness.dialects import sse
from harness.engine.secrets import file_forms
from harness.engine.secrets.base64_text import begins_as_text
from harness.engine.secrets.vendors import key_at, long_words

_ENDS_A_NAME = lazy_regex(
    r"""[^"]{0,100}+"+\s*+:|(?>(?:[^"\\]|\\.){0,100})"\s*+:"""
    r"""|[\w-]{0,40}+(?:\\*+["']\]?)?(?>(?:[ \t]|\\++t)*)[:=]"""
).match
_PARAMETER = lazy_regex(r"""["?&#](?:amp;)?[\w.%\[\]-]{1,86}+=""").search
_ACCOUNT_NAME = lazy_regex(r"-(?:org|project|workspace|account|tenant|subscription)").search
# These contain a stem, but are ordinary words or the counts in every model's usage.
_IS_HARMLESS = lazy_regex(r"""tokens(?:"(?!\s*+:\s*+["\[{])|_details)|pat[a-z]""").match


def may_hold_secret(text: str, stems: Sequence[str], *, own_names: bool) -> bool:
    """Return whether the text needs the full search. `own_names` says that some stems are the user's."""
    if ("@" in text and "://" in text) or ("=" in text and _PARAMETER(text)):
        return True
    ascii_text = text.encode("ascii", "replace")
    lowered = ascii_text.lower().decode()
    # A field name must come before a ":" or "=".
    named = lowered[: max(lowered.rfind(":"), lowered.rfind("=")) + 1]
    for stem in filter(named.__contains__, stems):
        position = -1
        while (position := named.find(stem, position + 1)) >= 0:
            if (own_names or not _IS_HARMLESS(lowered, position)) and _ENDS_A_NAME(text, position):
                return True
    if "bearer " in lowered or "-----begin " in lowered or file_forms.may_apply(lowered):
        return True
    if _ACCOUNT_NAME(lowered):
        return True
    return any(key_at(text, start) or begins_as_text(text, start) for start in long_words(text, ascii_text))


def joined_deltas(stream: str) -> str | None:
    """Return a JSON list of the strings that result from joining a stream's deltas.

    Return None unless every event is a JSON object.
    """
    documents = sse.json_data(stream)
    if documents is None:
        return None
    places: defaultdict[object, list[str]] = defaultdict(list)
    try:
        for document in documents:
            _collect_strings(loads(document), (), places)
    except (ValueError, RecursionError):
        return None
    return dumps(["".join(texts) for texts in places.values() if len(texts) > 1]).decode()


def _collect_strings(value: Json, place: tuple[object, ...], places: defaultdict[object, list[str]]) -> None:
    """Add each string in `value` to `places`, under its place in the document.

    Parallel streams are separated in the same way as in `rewrite`: by an index field, or else by position.
    """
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
            _collect_strings(item, (*place, slot), places)
