"""Tables for the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from fsl_fast.reports.labels import printable
from fsl_fast.reports.tables import Table, result_tables
from fsl_fast.store.results import Row

WIDEST = 1000  # a table is never squeezed, which would cut its names and figures short


def print_tables(tables: Sequence[Table]) -> None:
    console = Console(markup=False, highlight=False, emoji=False, width=WIDEST)

    def shown(text: str) -> str:
        return printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)

    for table in tables:
        drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for heading in table.labels:
            drawn.add_column(shown(heading))
        for heading in table.figures:
            drawn.add_column(shown(heading), justify="right")
        for line in table.lines:
            drawn.add_row(*map(shown, line))
        console.print(f"\n{shown(table.title)}\n", style="bold")
        console.print(drawn)
        if table.notes:
            console.print("", *map(shown, table.notes), sep="\n")


def print_results(rows: Sequence[Row]) -> None:
    print_tables(result_tables(rows))
