"""An episode as small pictures, for episode.html."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from fsl_fast.common.files import atomic, cache_folder, trim
from fsl_fast.data import ImageSet, Tasks
from fsl_fast.data.workers import in_threads

SIDE = 56  # of a picture, as in page.css
MOST_WAYS, MOST_SUPPORT, MOST_QUERIES = 10, 5, 15
CACHED_BYTES = 2**26


class EpisodePictures:
    """Of the first of `tasks`. An image is its index in `images`, and `strip` holds those in `shown`, in that order."""

    def __init__(self, images: ImageSet, tasks: Tasks) -> None:
        support, labels, queries = tasks.episodes.support[0], tasks.episodes.labels[0], tasks.episodes.query[0]
        self.answers = tasks.answers[0].numpy()
        self.size = len(support) + len(queries)
        self.classes = []  # for each: its name, its support images, and its query images by their place in the episode
        for label, number in enumerate(tasks.classes[0, :MOST_WAYS]):
            examples = support[labels == label][:MOST_SUPPORT].tolist()
            places = np.flatnonzero(self.answers == label)[:MOST_QUERIES].tolist()
            self.classes.append((images.classes[number], examples, {place: int(queries[place]) for place in places}))
        self.shown = [image for _, examples, _ in self.classes for image in examples]
        self.shown += [image for _, _, asked in self.classes for image in asked.values()]
        self.strip = _strip(images, self.shown)

    def wrong(self, predictions: Sequence[int]) -> int:
        return int((self.answers != predictions).sum())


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
