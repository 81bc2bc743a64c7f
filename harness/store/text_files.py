"""Decodes the bytes of a saved file. Keep the imports few: the pytest plugin loads this at start-up."""

import codecs
import json

from harness.core.errors import FileError


def decode(data: bytes, name: str, *, allow_utf16: bool = False, may_be_cut: bool = False) -> str:
    """Return the text of a UTF-8 file, without its BOM. Raise a FileError that names the file otherwise.

    `allow_utf16` is for recordings, which are documented to be readable as UTF-16 too. `may_be_cut` is for
    files that a killed process can leave with an incomplete last character, which is then dropped.
    """
    encoding = json.detect_encoding(data) if allow_utf16 else "utf-8-sig"
    try:
        return codecs.getincrementaldecoder(encoding)().decode(data, final=not may_be_cut)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FileError(
            f"{name}, line {line}: this is not UTF-8 text. Save it as UTF-8, or restore an undamaged copy."
        ) from None
