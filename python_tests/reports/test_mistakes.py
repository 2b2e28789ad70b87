import re

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

import fsl_fast
from fsl_fast.data import open_images, sampling
from fsl_fast.reports import mistakes


@pytest.mark.parametrize("imbalance", [None, 0.5])
def test_the_confusion_matrix_is_by_the_images_own_classes(small_run, stripes, tmp_path, imbalance, monkeypatch):
    shape = {"way": 3, "shot": 1, "query": 3, "episodes": 30, "seed": 4, "imbalance": imbalance}
    (row,) = fsl_fast.evaluate(small_run, stripes / "test", out=tmp_path, **shape)
    images = open_images(stripes / "test")
    cell = mistakes.Cell(row, images, tmp_path)
    episodes, predictions = cell.tasks()[:].episodes, np.array(list(cell.predictions()))
    true = images.labels[episodes.query]
    given = np.take_along_axis(images.labels[episodes.support], predictions, 1)  # at one shot, label i is image i
    monkeypatch.setattr(sampling, "BLOCK_IMAGES", 250)  # eight episodes at a time
    counts = cell.confusion()
    assert (counts == confusion_matrix(true.ravel(), given.ravel())).all()
    assert 100 * counts.trace() / counts.sum() == pytest.approx(row["accuracy"])


def test_of_many_classes_the_least_accurate_are_shown(monkeypatch):
    monkeypatch.setattr(mistakes, "MOST_CLASSES", 2)
    counts = np.array([[5, 3, 2, 0], [0, 10, 0, 0], [1, 5, 4, 0], [0, 0, 0, 0]])
    table = mistakes._matrix(counts, ["a", "b", "c", "never drawn"])
    lines = [re.findall(r"<t[hd][^>]*>([^<]*)", line) for line in table.split("<tr>")[1:]]
    assert lines == [["", "a", "c", "all others"], ["a", "50", "20", "30"], ["c", "10", "40", "50"]]
    assert "2 least accurate of 3" in table
