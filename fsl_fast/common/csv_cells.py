"""Names in the cells of a CSV table, kept from running as formulas in a spreadsheet. Imports no torch."""

from __future__ import annotations

import re

# With any apostrophes before it, so that a name which begins with one of its own also comes back as it was.
FORMULA = re.compile(r"'*[-+=@\t\r]")


def not_a_formula(cell: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def unguarded(cell: str) -> str:
    """The name of which `not_a_formula` makes `cell`."""
    return cell.removeprefix("'") if FORMULA.match(cell) else cell
