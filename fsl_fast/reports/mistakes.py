"""The page's view of each result from inside: its confusion matrix, and its first episode as pictures."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from fsl_fast.common.files import atomic, cache_folder, trim
from fsl_fast.data import ImageSet, LazyTasks, Tasks
from fsl_fast.data.sampling import blocks
from fsl_fast.data.workers import in_threads
from fsl_fast.reports.comparisons import PROTOCOL, episodes_of, fields, grouped
from fsl_fast.reports.page import data_url, text
from fsl_fast.reports.tables import protocol_label, system_label
from fsl_fast.store.folders import each_line
from fsl_fast.store.results import Row, journal_path

SIDE = 56  # of a picture, as in page.css
MOST_CLASSES, MOST_WAYS, MOST_SUPPORT, MOST_QUERIES = 40, 10, 5, 15
CACHED_BYTES = 2**26


@dataclass(frozen=True)
class Cell:
    """A result, with the images that it was measured on and the results folder that holds its predictions."""

    row: Row
    images: ImageSet
    folder: Path

    def tasks(self) -> LazyTasks:
        shape = {name: self.row[name] for name in ("way", "shot", "query", "seed", "imbalance")}
        return LazyTasks(self.images, count=self.row["episodes"], **shape)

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
            labels = tasks.answers.numpy(), predictions
            true, predicted = (np.take_along_axis(tasks.classes.numpy(), one, 1) for one in labels)
            np.add.at(counts, (true, predicted), 1)
        return counts


def mistakes_section(cells: Sequence[Cell]) -> str:
    parts = [
        "<h2>Mistakes</h2>",
        '<p class="note">Open a result for its confusion matrix over all episodes, and for its first episode.</p>',
    ]
    several = len(grouped(cells, lambda cell: fields(cell.row, PROTOCOL))) > 1
    for place, alike in enumerate(grouped(cells, lambda cell: episodes_of(cell.row)).values()):
        row, images, tasks = alike[0].row, alike[0].images, alike[0].tasks()[:1]
        support, queries = _shown(tasks)
        indices = [index for own in support for index in own]
        indices += [int(tasks.episodes.query[0, at]) for own in queries for at in own]
        title = f"{row['data']}, {row['shot']}-shot" + f", {protocol_label(row)}" * several
        # One strip of pictures serves every result on these episodes.
        parts.append(f"<style>#episodes{place} {{ --strip: url({data_url(_strip(images, indices), 'jpeg')}) }}</style>")
        parts.append(f'<section id="episodes{place}"><h3>{text(title)}</h3>')
        for cell in alike:
            name = text(f"{cell.row['model']}, {system_label(cell.row)}: {cell.row['accuracy']:.2f}%")
            if (counts := cell.confusion()) is not None:
                episode = _episode(images, tasks, np.array(next(cell.predictions())), indices)
                inside = f'<div class="pair">{episode}{_matrix(counts, images.classes)}</div>'
            else:
                inside = '<p class="note">Its predictions are no longer in the results folder.</p>'
            parts.append(f"<details{' open' * (cell is cells[0])}><summary>{name}</summary>{inside}</details>")
        parts.append("</section>")
    return "\n".join(parts)


def _matrix(counts: np.ndarray, names: Sequence[str]) -> str:
    totals = counts.sum(1)
    shares = 100 * counts / np.maximum(totals, 1)[:, None]
    asked = np.flatnonzero(totals + counts.sum(0))
    kept = np.sort(asked[np.argsort(shares.diagonal()[asked], kind="stable")[:MOST_CLASSES]])
    headings, shown = [text(names[number]) for number in kept], shares[np.ix_(kept, kept)]
    note = "Of each true class's queries (a row), the percentage given to each class (a column)."
    if cut := len(kept) < len(asked):
        shown = np.column_stack([shown, shares[kept].sum(1) - shown.sum(1)])
        note += f" These are the {len(kept)} least accurate of {len(asked)} classes."
    lines = [
        f"<tr><th>{heading}" + "".join(f"<td style=--v:{share}>{share}" if share else "<td>" for share in line)
        for heading, line in zip(headings, np.rint(shown).astype(int).tolist(), strict=True)
    ]
    top = "".join(f"<th>{heading}" for heading in ["", *headings, *["all others"] * cut])
    return (
        f'<div><p class="note">{note}</p><div class="scroll"><table class="confusion"><thead><tr>{top}</thead>'
        f"<tbody>{''.join(lines)}</tbody></table></div></div>"
    )


def _shown(tasks: Tasks) -> tuple[list[list[int]], list[list[int]]]:
    """For each class of the first episode: its support as images of the set, and its queries as places in it."""
    episodes, labels = tasks.episodes, range(min(tasks.episodes.ways, MOST_WAYS))
    support = [episodes.support[0][episodes.labels[0] == label][:MOST_SUPPORT].tolist() for label in labels]
    return support, [(tasks.answers[0] == label).nonzero()[:MOST_QUERIES, 0].tolist() for label in labels]


def _episode(images: ImageSet, tasks: Tasks, predictions: np.ndarray, strip: list[int]) -> str:
    asked, answers = tasks.episodes.query[0].tolist(), tasks.answers[0].numpy()

    def picture(index: int) -> str:
        return f"<i style=--n:{strip.index(index)}></i>"

    def judged(at: int) -> str:
        if predictions[at] == answers[at]:
            return f"<figure>{picture(asked[at])}</figure>"
        return f'<figure class="wrong">{picture(asked[at])}<figcaption>as {predictions[at] + 1}</figcaption></figure>'

    lines = []
    for label, (support, queries) in enumerate(zip(*_shown(tasks), strict=True)):
        examples = "".join(f"<figure>{picture(index)}</figure>" for index in support)
        name = text(f"{label + 1}. {images.classes[tasks.classes[0, label]]}")
        lines.append(f"<tr><th>{name}<td><div>{examples}</div><td><div>{''.join(map(judged, queries))}</div>")
    wrong, size = int((predictions != answers).sum()), len(asked) + tasks.episodes.support.shape[1]
    note = f"The first episode: {wrong} of {len(asked)} queries are wrong. Each is framed, with the class it was given."
    note += f" {len(strip)} of its {size} images are shown." if len(strip) < size else ""
    return (
        f'<div><p class="note">{note}</p><div class="scroll"><table class="episode">'
        f"<thead><tr><th>class<th>support<th>queries</thead><tbody>{''.join(lines)}</tbody></table></div></div>"
    )


def _strip(images: ImageSet, indices: Sequence[int]) -> bytes:
    """The images side by side as a JPEG. It is cached, since large photos take longer to read than to score."""
    identity = repr([SIDE, *(images.digests[index] for index in indices)])
    path = cache_folder() / "strips" / f"{hashlib.sha256(identity.encode()).hexdigest()}.jpg"
    with suppress(OSError):
        return path.read_bytes()
    pictures = in_threads(lambda index: np.asarray(images.read(index).resize((SIDE, SIDE), reducing_gap=3)), indices)
    content = io.BytesIO()
    Image.fromarray(np.hstack(list(pictures))).save(content, "JPEG", quality=75)
    with suppress(OSError), atomic(path) as partial:
        partial.write_bytes(content.getvalue())
    trim(path.parent, CACHED_BYTES)
    return content.getvalue()
