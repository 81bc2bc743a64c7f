"""The support table of docs/clients.md. To write it again: python -m tests.conformance.table"""

import re
from pathlib import Path

from tests.conformance.features import FEATURES, features_of
from tests.conformance.taps import TAPS

PAGE = Path(__file__).resolve().parents[2] / "docs" / "clients.md"
_TABLE = re.compile(r"^\| Client \| Tested .*?\n(?!\|)", re.MULTILINE | re.DOTALL)


def table():
    rows = [["Client", "Tested", *(feature.__name__.capitalize() for feature in FEATURES)]]
    rows.append(["---"] * len(rows[0]))
    for client in dict.fromkeys(tap.client for tap in TAPS):
        taps = [tap for tap in TAPS if tap.client == client]
        cells = ["yes" if all(feature in features_of(tap) for tap in taps) else "-" for feature in FEATURES]
        rows.append([client, ", ".join(tap.where for tap in taps), *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def documented():
    return _TABLE.search(PAGE.read_text(encoding="utf-8"))[0]


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").replace(documented(), table()), encoding="utf-8")
