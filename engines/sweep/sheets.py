"""Reads a table of figures, as a program wrote it or as a spreadsheet saved it again."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from engines.files import UsageError, open_text, read_bounded
from policies.requests import canonical_name

MAX_BYTES = 16 << 20
MAX_ROWS = 20_000
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50  # that may come before the header
_BLANKS = ("", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none")
_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class SheetRow:
    place: str  # the file and the line, for messages
    cells: Mapping[str, str]  # by column, named as by `canonical_name`

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def ratio(self, column: str) -> float | None:
        """A figure that is never in the thousands, so that a comma can only be its decimal mark."""
        return self.parse(column, self.text(column).replace(",", "."))

    def amount(self, column: str, decimal: str) -> float | None:
        """A figure that may have its thousands marked, by whichever sign is not `decimal`."""
        text, mark = self.text(column), "." if decimal == "," else ","
        if re.fullmatch(rf"[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{decimal}]\d*)?", text):
            text = text.replace(mark, "")
        return self.parse(column, text.replace(",", "."))

    def parse(self, column: str, text: str) -> float | None:
        if text.lower() in _BLANKS:
            return None
        digits = re.sub(r"[\s'’]", "", text).rstrip("x×X")
        if not _NUMBER.fullmatch(digits.removesuffix("%")) or len(digits) > 40:
            raise self.mistake(column, "is not a number of 0 or more")
        return float(digits[:-1]) / 100 if digits.endswith("%") else float(digits)

    def mistake(self, column: str, problem: str) -> UsageError:
        return UsageError(f"{self.place}: {column} {self.text(column)[:60]!r} {problem}")


def read_sheet(path: Path, required: Collection[str]) -> list[SheetRow]:
    """The rows below the first line that names all `required` columns."""
    text = _text(path)
    for separator in _SEPARATORS:
        try:
            if (rows := _rows(path, text, separator, required)) is not None:
                return rows
        except csv.Error as error:
            raise UsageError(f"{path} is not a CSV file: {error}") from None
    raise UsageError(f"{path} has no header with the columns {', '.join(required)}")


def _text(path: Path) -> str:
    data = read_bounded(path, MAX_BYTES)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a workbook; save it as CSV")
    return open_text(data, "replace").read().replace("\x1a", "")


def _rows(
    path: Path, text: str, separator: str, required: Collection[str]
) -> list[SheetRow] | None:
    lines = _lines(text, separator)
    for number, cells in lines:
        header = [canonical_name(cell) for cell in cells]
        if all(column in header for column in required):
            break
        if number > _TITLE_ROWS:
            return None
    else:
        return None
    if twice := [name for name in required if header.count(name) > 1]:
        raise UsageError(f"{path}, line {number}: there are two columns named {twice[0]}")
    rows: list[SheetRow] = []
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise UsageError(f"{path}, line {number}: it has more cells than the header")
        if any(cells) and [canonical_name(cell) for cell in cells] != header:
            rows.append(SheetRow(f"{path}, line {number}", dict(zip(header, cells, strict=False))))
        if len(rows) > MAX_ROWS:
            raise UsageError(f"{path} has more than {MAX_ROWS:,} rows")
    return rows


def _lines(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield (
            reader.line_num,
            [normalize("NFKC", cell).strip().strip("\ufeff\u200b\0") for cell in cells],
        )
