"""Points out a recording that will stop matching tomorrow, because the agent sent today's date."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC

from harness.core.exchange import FunctionRequest, HttpReply, Json
from harness.core.fast_json import dumps
from harness.core.journal import Journal
from harness.core.long_histories import NewItems
from harness.engine.matching.volatile import Finder, Rules, Slot, parse_time

_CONTEXT = 80


def todays_date_notes(journal: Journal, volatile: Sequence[str | re.Pattern[str]]) -> list[str]:
    """Return a note on the first request that holds today's date, unless a rule or a reply explains it."""
    if not journal.started.mode.startswith("record"):
        return []
    days = {journal.started.started_at.astimezone(zone).date() for zone in (UTC, None)}
    user_rules = Finder(Rules(volatile))
    received: list[str] = []
    new_items = NewItems()
    for entry in journal.entries:
        request = entry.request
        if isinstance(request, FunctionRequest):
            sent: Json = request.arguments
        else:
            sent = [request.url, new_items.of(request.body)]
        for rule, found, context in _dates_in(dumps(sent).decode(), {str(day.year) for day in days}):
            day = Slot("date", found.value[:10]) if rule == "timestamp" else found
            if parse_time(day) not in {today.toordinal() for today in days}:
                continue
            is_covered = any(day.value in slot.value for _, _, slot in user_rules.find(context))
            if is_covered or any(found.value in reply for reply in received):
                continue
            return [
                f"Step {entry.index} sends today's date, {found.value}. If the agent reads it from the "
                f'clock, this cassette will stop matching: add "{rule}" to `volatile`.'
            ]
        if reply := entry.answer and entry.answer.reply:
            received.append(reply.body.decode("latin-1") if isinstance(reply, HttpReply) else repr(reply))
    return []


def _dates_in(text: str, years: set[str]) -> Iterator[tuple[str, Slot, str]]:
    """Yield each date in these years, with the name of its `volatile` rule and the text around it."""
    finder = Finder(Rules(["date", "timestamp"]))
    for year in re.finditer("|".join(years), text):  # A long history is searched only near its years.
        context = text[max(year.start() - _CONTEXT, 0) : year.end() + _CONTEXT]
        for _, _, slot in finder.find(context):
            if slot.kind.startswith(("date", "timestamp")):
                yield slot.kind.partition(",")[0], slot, context
