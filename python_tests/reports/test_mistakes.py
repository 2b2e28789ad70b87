import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

import fsl_fast
from fsl_fast.data import open_images, sampling
from fsl_fast.reports import mistakes
from fsl_fast.reports.files import TEMPLATES
from fsl_fast.reports.writing import write_reports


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
    matrix = mistakes.least_accurate(counts, ["a", "b", "c", "never drawn"])
    table = TEMPLATES.get_template("confusion.html").render(matrix=matrix)
    lines = [re.findall(r"<t[hd][^>]*>([^<]*)", line) for line in table.split("<tr>")[1:]]
    assert lines == [["", "a", "c", "all others"], ["a", "50", "20", "30"], ["c", "10", "40", "50"]]
    assert "2 least accurate of 3" in table


def test_stored_features_have_a_confusion_matrix_and_no_pictures(small_run, stripes, tmp_path):
    (row,) = fsl_fast.evaluate(small_run, stripes / "test", out=tmp_path, way=3, shot=1, query=2, episodes=3)
    pictured = (tmp_path / "report.html").read_text()
    images = open_images(stripes / "test")
    write_reports(tmp_path, [mistakes.Cell(row, replace(images, features=np.zeros((len(images), 4))), tmp_path)])
    page = (tmp_path / "report.html").read_text()
    assert re.search(r'<table class="confusion">.*?</table>', pictured, re.DOTALL)[0] in page
    for part in ("<figure", "data:image", "first episode"):
        assert part in pictured
        assert part not in page
