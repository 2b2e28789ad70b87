"""The verbs that work on a whole table: `study` and `analyze`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import fsl_fast
from fsl_fast.cli.verbs import ADAPTERS, HEADS, BitDepth, Classes, Device, ImageSize, SkipUnreadable, app
from fsl_fast.common.options import parse_pairs

RECIPES = "A TOML file, or table-a1, table-a2, table-a3, table-a4, table-b1, backbones or small."
CHANGES = "Any other setting: lr=0.05, eval.query=5, eval.classes=all, analyze.shot=1, finetune.epochs=10."


@app.command()
def study(
    recipe: Annotated[str, Argument(help=RECIPES)],
    data_root: Annotated[Path, Option(help="The folder that holds the recipe's source and targets.")],
    out: Annotated[Path, Option(help="The study's folder. What it holds is kept, and continued.")],
    dry_run: Annotated[bool, Option("--dry-run", help="List the work, the missing data and the time.")] = False,
    epochs: Annotated[int | None, Option(help="Of every run.")] = None,
    steps: Annotated[int | None, Option(help="The whole length of every run.")] = None,
    backbone: Annotated[str | None, Option(help="Of every run.")] = None,
    image_size: ImageSize = None,
    episodes: Annotated[int | None, Option(help="Of every cell.")] = None,
    shot: Annotated[list[int] | None, Option(help="In place of the recipe's shots. It may repeat.")] = None,
    target: Annotated[list[str] | None, Option(help="Only this one of the recipe's targets. It may repeat.")] = None,
    changes: Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help=CHANGES)] = None,
    bit_depth: BitDepth = None,
    skip_unreadable: SkipUnreadable = False,
    device: Device = None,
) -> None:
    """Train, evaluate and report a whole table. If any of it fails, the rest is done and the exit status is 2."""
    done = fsl_fast.study(**{**locals(), "changes": parse_pairs(changes or [])})
    from fsl_fast.reports.terminal import print_tables

    print_tables(done.sheets)
    raise typer.Exit(2 if done.failures and not dry_run else 0)


@app.command()
def analyze(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="A run folder, a checkpoint, or timm/NAME.")],
    source: Annotated[Path, Option(help="The training images, or a folder with train/.")],
    data: Annotated[list[Path], Option(help="A target. It may repeat.")],
    out: Annotated[Path, Option(help="The folder for the tables and plots.")],
    head: Annotated[str | None, Option(help=f"For the accuracy. By default the model's own; or {HEADS}")] = None,
    adapter: Annotated[str | None, Option(help=f"For the accuracy: {ADAPTERS}")] = None,
    way: int = 5,
    shot: int = 5,
    query: int = 15,
    episodes: int = 600,
    image_size: ImageSize = None,
    seed: int = 0,
    classes: Classes = None,
    bit_depth: BitDepth = None,
    skip_unreadable: SkipUnreadable = False,
    device: Device = None,
) -> None:
    """Measure features on each target: KL from the source, D1, V and r; plot t-SNE, and KL against accuracy."""
    rows = fsl_fast.analyze(**locals())
    from fsl_fast.reports.analysis import analysis_tables
    from fsl_fast.reports.terminal import print_tables

    print_tables(analysis_tables(rows))
