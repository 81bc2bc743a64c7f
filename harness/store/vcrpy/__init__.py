"""Imports and exports vcrpy's files.

    documents  recognises a vcrpy file, and parses its YAML or JSON safely
    layouts    finds the requests and replies in each of the layouts that vcrpy has used
    repair     restores the content types, encodings and stream frames that vcrpy drops
    reading    builds a redacted, priced cassette from them
    writing    exports a cassette

vcrpy and PyYAML are imported only when such a file is read or written.
"""

from harness.store.vcrpy.documents import (
    SUFFIXES,
    begins_like_vcrpy,
    import_command,
    is_vcrpy,
    refuse_writing,
)
from harness.store.vcrpy.reading import load
from harness.store.vcrpy.writing import export

__all__ = ["SUFFIXES", "begins_like_vcrpy", "export", "import_command", "is_vcrpy", "load", "refuse_writing"]
