"""An exported graph, run in onnxruntime beside Pillow and PyTorch."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from PIL import Image

from fsl_fast.common.job_options import Decoding
from fsl_fast.common.progress import bar
from fsl_fast.deploy.onnx_graphs import Embedder, Feeds
from fsl_fast.deploy.summary import Measured
from fsl_fast.images.reading import UnreadableImage, read_image
from fsl_fast.runtime.onnx_model import open_session

MOST_IMAGES = 64
LONGEST_SIDE = 1024  # all the images are held at once
MADE_SIZES = ((31, 57), (64, 64), (150, 97), (333, 500), (640, 480), (224, 225))
TIMED_ROUNDS, SHORTEST_ROUND = 5, 0.02  # seconds; Windows counts a thread's time in steps of 0.016


@dataclass(frozen=True)
class Trial:
    feeds: Feeds
    expected: list[np.ndarray]


def sample_images(paths: Sequence[str], decoding: Decoding) -> list[Image.Image]:
    """Evenly spaced, and so from every class, among those that can still be read."""
    images = []
    for place in np.linspace(0, len(paths) - 1, min(len(paths), MOST_IMAGES)).round().astype(int):
        with suppress(UnreadableImage):
            images.append(read_image(paths[place], decoding))
            images[-1].thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return images


def made_images() -> list[Image.Image]:
    """Blotches of several sizes, for when there are no real images."""
    noise = np.random.default_rng(0).integers(0, 256, (len(MADE_SIZES), 12, 12, 3), np.uint8)
    return [Image.fromarray(pixels).resize(size) for pixels, size in zip(noise, MADE_SIZES, strict=True)]


def prepare_trials(graph: Embedder, images: Sequence[Image.Image]) -> list[Trial]:
    """The images at their own sizes, and last a batch of three that need no resizing."""
    side = graph.model.preprocessing.resize
    at_size = np.stack([np.asarray(images[place % len(images)].resize((side, side))) for place in range(3)])
    every = [*graph.trials(images), graph.batch_trial(at_size)]
    return [Trial(feeds, [x.numpy() for x in graph.expected(feeds)]) for feeds in _tracked("PyTorch", every)]


def measure(whole: onnx.ModelProto, trials: Sequence[Trial], title: str) -> Measured:
    content = whole.SerializeToString()
    onnx.checker.check_model(content, full_check=True)
    session = open_session(content)
    outputs = [session.run(None, trial.feeds) for trial in _tracked(title, trials)]
    differences = [
        [difference(*pair) for pair in zip(results, trial.expected, strict=True)]
        for trial, results in zip(trials, outputs, strict=True)
    ]
    got = np.concatenate([results[0] for results in outputs[:-1]])
    wanted = np.concatenate([trial.expected[0] for trial in trials[:-1]])
    return Measured(
        size=len(content),
        seconds=latencies([content], trials[-1].feeds)[0],
        differences=np.max(differences, 0).tolist(),
        agreement=float(np.mean(got.argmax(1) == wanted.argmax(1))),
        cosine=least_cosine(got, wanted),
    )


def least_cosine(got: np.ndarray, wanted: np.ndarray) -> float:
    lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(wanted, axis=1)
    return float(np.min((got * wanted).sum(1) / lengths.clip(min=1e-30)))


def difference(got: np.ndarray, wanted: np.ndarray) -> float:
    """Features have no fixed scale, so their error is relative to the largest."""
    return np.abs(got - wanted).max() / max(1, np.abs(wanted).max())


def latencies(files: Sequence[bytes], feeds: Feeds) -> list[float]:
    """The seconds that each takes on one thread, to label one image.

    They take turns, and only the thread's own time counts, so that a busy machine favours none of them.
    """
    single = {name: x[:1] if name in ("images", "queries") else x for name, x in feeds.items()}
    sessions = [open_session(content, threads=1) for content in files]
    rounds = [[_seconds(session, single) for session in sessions] for _ in range(TIMED_ROUNDS)]
    return np.median(rounds, 0).tolist()


def _seconds(session: Any, feeds: Feeds) -> float:
    start, runs = time.thread_time(), 0
    while (elapsed := time.thread_time() - start) < SHORTEST_ROUND:
        session.run(None, feeds)
        runs += 1
    return elapsed / runs


def _tracked(title: str, items: Sequence[Any]) -> Iterator[Any]:
    with bar(f"Checking in {title}", len(items)) as advance:
        for item in items:
            yield item
            advance()
