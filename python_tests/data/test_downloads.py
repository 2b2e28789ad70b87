"""torchvision's own dataset classes run; only the functions that reach the network are replaced."""

import sys
from pathlib import Path
from urllib.error import URLError

import pytest
from scipy.io import savemat
from torchvision import datasets

from fsl_fast.common.errors import InputError
from fsl_fast.data import LAYOUTS, open_images
from fsl_fast.data.downloads import FETCHED, download
from python_tests.data import test_layouts


def replace_network(monkeypatch, name, fetch):
    module = sys.modules[getattr(datasets, FETCHED[name][0]).__module__]
    for function in "download_url", "download_and_extract_archive":
        monkeypatch.setattr(module, function, lambda url, download_root, *_, **__: fetch(download_root), raising=False)
    return module


@pytest.mark.parametrize("name", FETCHED)
def test_what_is_fetched_can_be_opened(name, real_data, tmp_path, monkeypatch):
    expected = {}

    def fetch(root):
        if not expected:
            expected.update(getattr(test_layouts, name)(Path(root), real_data("labels")))
            if name == "flower102":
                savemat(Path(root) / "setid.mat", {"trnid": [1, 2]})

    module = replace_network(monkeypatch, name, fetch)
    monkeypatch.setattr(module, "check_integrity", lambda *_: bool(expected), raising=False)
    folder = download(name, tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == [folder]
    assert len(open_images(folder)) == len(expected)

    monkeypatch.delattr(datasets, FETCHED[name][0])
    assert download(name, tmp_path / "out") == folder


def test_a_failure_leaves_nothing_behind(tmp_path, monkeypatch):
    def fail(root):
        test_layouts.eurosat(Path(root), None)
        raise URLError("no route")

    replace_network(monkeypatch, "eurosat", fail)
    with pytest.raises(InputError, match=r"Could not download eurosat.*no route"):
        download("eurosat", tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_users_folder_is_left_alone(tmp_path):
    (tmp_path / "dtd").mkdir()
    with pytest.raises(InputError, match="does not hold dtd"):
        download("dtd", tmp_path)


def test_the_others_say_where_they_are(tmp_path):
    for name in LAYOUTS.keys() - FETCHED.keys():
        with pytest.raises(InputError, match=f"{name} cannot be downloaded.*Get it from"):
            download(name, tmp_path)
    with pytest.raises(InputError, match="Did you mean 'flower102'"):
        download("flowers102", tmp_path)
