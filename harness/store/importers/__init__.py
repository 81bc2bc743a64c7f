"""Imports what other tools stored: traces in many formats, rows of messages, and vcrpy's files.

An importer reads a file into records. The records then go through these modules, in this order:

    base           the `Importer` interface
    files, sql     read records from JSON, protobuf, vcrpy's files and databases
    containers     finds the spans in a record (`spans`), or its messages (`message_lists`)
    grouping       collects the records of each trace, and joins calls that have no root span
    vocabularies   reads a span as a model call (`replies`) or a tool run, with the quirks in `sources`
    doubles        merges the spans that describe one call
    assembly       builds a `Trace`, or refuses it
    conversion     makes a redacted, priced cassette of it

`batch` drives them. Only the choice of an importer is loaded until a file is really imported.
"""

from contextlib import closing
from pathlib import Path

from harness.core.cassette import Cassette
from harness.store.importers.base import Importer, Refused
from harness.store.importers.files import is_foreign, is_trace, refuse_writing
from harness.store.vcrpy.reading import Secrets

__all__ = ["Importer", "Refused", "is_foreign", "is_trace", "load", "refuse_writing"]


def load(path: Path, redact: Secrets = ()) -> Cassette:
    """Load a file that holds one run. `redact` lists secrets in addition to those found automatically."""
    from harness.store.importers.batch import Batch

    with closing(Batch(redact)) as batch:
        batch.add_file(path)
        return batch.only_cassette()
