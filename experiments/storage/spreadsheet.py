"""Writing CSV that a spreadsheet opens as it was meant, and never runs."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from experiments.storage.records import write_text

# Leading apostrophes are part of the pattern so that `unescape` undoes `escape` for every text.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?(e[+-]?\d+)?")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([escape(str(cell)) for cell in row] for row in [header, *rows])
    # Excel needs the byte-order mark to see UTF-8, but it trips some other readers, so plain ASCII goes without.
    write_text(path, text.getvalue(), "ascii" if text.getvalue().isascii() else "utf-8-sig")


def escape(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
