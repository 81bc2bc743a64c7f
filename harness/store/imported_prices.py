"""Prices the calls of an imported recording, which stores no prices of its own."""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.cassette import Header
from harness.core.exchange import Exchange, HttpReply, HttpRequest
from harness.core.text import distinct
from harness.core.usage import usages
from harness.dialects import recognise
from harness.engine.meter import Meter
from harness.store.price_table import look_up, table_version


def with_prices(header: Header, trunk: Sequence[Exchange]) -> Header:
    """Return the header with the models that replied, and their prices on the date of the recording."""
    meter = Meter({}, {}, lambda usage, url: look_up(usage, url, header.recorded_at))
    models: list[str | None] = []
    for exchange in trunk:
        request, reply = exchange.request, exchange.reply
        if (
            isinstance(request, HttpRequest)
            and isinstance(reply, HttpReply)
            and (dialect := recognise(request))
        ):
            reading = dialect.read(request, reply)
            meter.cost(request, reply, "complete", reading)
            models += [usage.model for usage in usages(reading)]
    table = table_version() if models else None
    return replace(header, models=distinct(models), prices=meter.used, price_table=table)
