"""What each result got wrong: its confusion matrix, and its first episode."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsl_fast.data import ImageSet, LazyTasks
from fsl_fast.data.sampling import blocks
from fsl_fast.reports.comparisons import episodes_of, grouped, protocol_of
from fsl_fast.reports.episode import EpisodePictures
from fsl_fast.reports.labels import protocol_label, system_label
from fsl_fast.store.folders import each_line
from fsl_fast.store.results import Row, journal_path, tasks_of

MOST_CLASSES = 40


class Matrix(NamedTuple):
    names: list[str]  # of the classes that are shown
    percentages: list[list[int]]  # [true, predicted], with a last column for the classes that are not shown
    class_count: int


@dataclass(frozen=True)
class Cell:
    """A result, with the images that it was measured on and the results folder that holds its predictions."""

    row: Row
    images: ImageSet
    folder: Path

    def label(self) -> str:
        return f"{self.row['model']}, {system_label(self.row)}: {self.row['accuracy']:.2f}%"

    def tasks(self) -> LazyTasks:
        return tasks_of(self.row, self.images)

    def predictions(self) -> Iterator[list[int]]:
        """Of each episode, or of fewer where they have been deleted since."""
        return islice(each_line(journal_path(self.folder, self.row)), self.row["episodes"])

    def confusion(self) -> np.ndarray | None:
        """[true, predicted] counts of queries, by the set's classes. None if some predictions are gone."""
        stored, classes = self.predictions(), len(self.images.classes)
        counts = np.zeros((classes, classes), np.int64)
        for tasks in blocks(self.tasks()):
            predictions = np.array(list(islice(stored, len(tasks))))
            if len(predictions) < len(tasks):
                return None
            true = np.take_along_axis(tasks.classes.numpy(), tasks.answers.numpy(), 1)
            predicted = np.take_along_axis(tasks.classes.numpy(), predictions, 1)
            np.add.at(counts, (true, predicted), 1)
        return counts

    def matrix(self) -> Matrix | None:
        counts = self.confusion()
        return None if counts is None else least_accurate(counts, self.images.classes)


class Group(NamedTuple):
    """The results that were measured on the same episodes."""

    heading: str
    episode: EpisodePictures | None
    cells: list[Cell]


def group_by_episodes(cells: Sequence[Cell]) -> list[Group]:
    protocols = {protocol_of(cell.row) for cell in cells}
    groups = []
    for alike in grouped(cells, lambda cell: episodes_of(cell.row)).values():
        first = alike[0]
        heading = f"{first.row['data']}, {first.row['shot']}-shot"
        if len(protocols) > 1:
            heading += f", {protocol_label(first.row)}"
        episode = EpisodePictures(first.images, first.tasks()[:1]) if first.images.has_pixels else None
        groups.append(Group(heading, episode, alike))
    return groups


def least_accurate(counts: np.ndarray, names: Sequence[str]) -> Matrix:
    """The part of a confusion matrix that fits on the page. Classes that never occurred are left out."""
    totals = counts.sum(1)
    percentages = 100 * counts / np.maximum(totals, 1)[:, None]
    occurred = np.flatnonzero(totals + counts.sum(0))
    worst_first = occurred[np.argsort(percentages.diagonal()[occurred], kind="stable")]
    kept = np.sort(worst_first[:MOST_CLASSES])
    shown = percentages[np.ix_(kept, kept)]
    if len(kept) < len(occurred):
        shown = np.column_stack([shown, percentages[kept].sum(1) - shown.sum(1)])
    return Matrix([names[number] for number in kept], np.rint(shown).astype(int).tolist(), len(occurred))
