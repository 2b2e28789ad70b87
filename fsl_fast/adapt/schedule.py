"""When lanes train, and when their episodes are handed back."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

from fsl_fast.adapt.lane import Lane, Start
from fsl_fast.backbones import Backbone
from fsl_fast.common.parts import seeded


def train(lanes: Sequence[Lane], group: Sequence[Start]) -> None:
    # Only a network that is alone here draws from torch's common stream.
    with seeded(group[0].dropout_seed + 1, lanes[0].backbone.device):
        _take(_steps(lanes, group))


def in_turn(lanes: Sequence[Lane], starts: Iterator[Start]) -> Iterator[Backbone]:
    """Each group is handed back before the next one begins."""
    while group := list(islice(starts, len(lanes) * lanes[0].count)):
        train(lanes, group)
        yield from _results(lanes, len(group))


def overlapped(lanes: Sequence[Lane], starts: Iterator[Start]) -> Iterator[Backbone]:
    """While a GPU trains a group, the host scores the group before it and reads the images of the one after.

    It does so an episode at a time, between which it fills the GPU's queue again.
    """
    at_once = len(lanes) * lanes[0].count
    group, finished = list(islice(starts, at_once)), iter(list[Backbone]())
    while group:
        steps, following = _steps(lanes, group), list[Start]()
        epochs, items = group[0].order.shape
        share = math.ceil(epochs * math.ceil(items / lanes[0].batch) / at_once)
        for _ in range(at_once):
            _take(islice(steps, share))
            if (adapted := next(finished, None)) is not None:
                yield adapted
            if (start := next(starts, None)) is not None:
                following.append(start)
        _take(steps)
        group, finished = following, _results(lanes, len(group))
    yield from finished


def _steps(lanes: Sequence[Lane], group: Sequence[Start]) -> Iterator[object]:
    """Each item is a step of every lane. The last lane in use repeats an episode, if there are too few to fill it."""
    width = lanes[0].count
    filled = [*group, *[group[-1]] * (-len(group) % width)]
    stacks = [filled[first : first + width] for first in range(0, len(filled), width)]
    return zip(*(lane.steps(stack) for lane, stack in zip(lanes, stacks, strict=False)), strict=True)


def _take(steps: Iterator[object]) -> None:
    deque(steps, maxlen=0)


def _results(lanes: Sequence[Lane], count: int) -> Iterator[Backbone]:
    each_lanes = [lane.results() for lane in lanes]  # now, before the lanes train again
    return islice((adapted for results in each_lanes for adapted in results), count)
