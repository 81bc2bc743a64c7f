"""Replays a cassette that was imported from a trace.

A trace holds a part of each request, and no reply in any wire format. So the usual matcher and sources are
extended, and everything else works as it does for a recording.

- `comparison` reduces a traced request and a live one to the parts that can be compared.
- `tools` gives the traced tool runs the form in which the taps replay them, and compares their arguments.
- `matcher` matches on those parts, with the usual volatile values and secrets.
- `source` writes each reply in the dialect of the live request, and keeps invented signatures from providers.
- `outcome` stands in for the outcome, which a trace does not hold.
"""
