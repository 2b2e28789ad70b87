"""Label tables: the user's own `path,label`, and the reader that the public datasets' tables share."""

from __future__ import annotations

import csv
import io
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from fsl_fast.common.csv_cells import unguarded
from fsl_fast.common.errors import InputError, listing
from fsl_fast.data.names import loose, read_text, tidy
from fsl_fast.images.finding import images_under

T = TypeVar("T")

DELIMITERS = ",;\t|"
HEADER_WITHIN = 20  # lines; a title may stand above it
# A column is given as its accepted names, the preferred one first.
PATH = ("path", "file path", "image path", "file name", "file", "image", "image name")
LABEL = ("label", "class", "class name", "category")


def read_columns(table: Path, *columns: Sequence[str]) -> list[list[str]]:
    """The cells of the given columns, for each row that is not blank."""
    lines = io.StringIO(read_text(table)).readlines()
    found = _find_header(lines, columns)
    if found is None:
        wanted = " and ".join(f"'{names[0]}'" for names in columns)
        raise InputError(f"{table} needs a header row with the columns {wanted}. It begins {''.join(lines)[:60]!r}.")
    start, delimiter, header = found
    places = [next(header.index(loose(name)) for name in names if loose(name) in header) for names in columns]
    rows, faults = [], []
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            row = [cells[place].strip() if place < len(cells) else "" for place in places]
            where = f"line {start + 1 + reader.line_num}"
            if "".join(cells[len(header) :]).strip():
                faults.append(f"{where}: more cells than the header has; put quotes around a name with {delimiter!r}")
            elif any("\n" in cell for cell in row):
                faults.append(f"{where}: a cell runs over several lines; look for an unclosed quote")
            elif all(row):
                rows.append(row)
            elif "".join(cells).strip():
                faults.append(f"{where}: no {columns[row.index('')][0]}")
    except csv.Error as error:
        faults.append(f"line {start + 1 + reader.line_num}: {error}; look for an unclosed quote")
    if faults:
        raise InputError(f"Mend or remove these rows of {table}:{listing(faults)}")
    if not rows:
        raise InputError(f"{table} has a header but no rows.")
    return rows


def opening_of(path: Path) -> str:
    """The start of a file, by which a public dataset's table is recognised."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(2048)


def has_columns(path: Path, *columns: Sequence[str]) -> bool:
    return _find_header(opening_of(path).splitlines(), columns) is not None


def _find_header(lines: Sequence[str], columns: Sequence[Sequence[str]]) -> tuple[int, str, list[str]] | None:
    """Its line number, its delimiter and its names."""
    for number, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
            header = [loose(cell) for cell in cells]
            if all(any(loose(name) in header for name in names) for names in columns):
                return number, delimiter, header
    return None


def by_class(labelled: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    members = defaultdict(list)
    for label, source in labelled:
        members[tidy(label)].append(source)
    return dict(members)


def find_by_name(root: Path, labelled: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Members from (label, file name), wherever under `root` the files lie: mirrors divide them up differently."""
    found = {path.rpartition(os.sep)[2]: path for path in reversed(images_under(root))}
    return by_class((label, found.get(name) or f"{root}{os.sep}{name}") for label, name in labelled)


def _locate(base: Path, cell: str) -> str:
    """The file that a cell names, which the table may spell otherwise than the file system does."""
    path = unguarded(cell).replace("\\", "/")
    # Accents are stored apart from their letters on macOS. A name may hold an apostrophe or a backslash of its own.
    spellings = dict.fromkeys([path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD")), cell])
    existing = (spelling for spelling in spellings if len(spellings) > 1 and os.access(base / spelling, os.F_OK))
    return str(base / next(existing, path))


def read_label_table(table: Path) -> dict[str, list[str]]:
    """Paths count from the table's folder, an `images` folder in it or beside it, or a folder named as the table.

    Where none of these has the files, they count from the working directory, as those that `predict` writes do.
    """
    rows = read_columns(table, PATH, LABEL)
    sample = [path for path, _ in rows[:: len(rows) // 200 + 1]]

    def found_in(folder: Path) -> int:
        return sum(os.access(_locate(folder, path), os.F_OK) for path in sample if not Path(path).is_absolute())

    bases = (table.parent, table.parent / "images", table.absolute().parent.parent / "images", table.with_suffix(""))
    base = max(bases, key=found_in)
    if not found_in(base) and found_in(Path.cwd()):
        base = Path.cwd()
    return by_class((unguarded(label), _locate(base, path)) for path, label in rows)
