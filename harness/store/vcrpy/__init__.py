"""vcrpy's files. vcrpy and PyYAML are imported only when such a file is read or written."""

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
