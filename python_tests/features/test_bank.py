import os

import pytest
import torch

from fsl_fast.features.bank import open_bank

SHAPES = [(5,), (2, 3, 7)]
NAMES = ["a", "b", "c"]


def features_of(names):
    return [
        torch.stack([torch.arange(torch.Size(shape).numel()).view(shape) + float(ord(n)) for n in names])
        for shape in SHAPES
    ]


def fill(identity="model", names=NAMES):
    """The names that had to be added, once the bank is seen to hold the right features for all."""
    with open_bank(identity, SHAPES) as bank:
        missing = sorted(bank.missing(names))
        if missing:
            bank.add(missing, features_of(missing))
        rows = [bank.rows[name] for name in names]
        torch.testing.assert_close([x[rows] for x in bank.features()], features_of(names), rtol=0, atol=0)
    return missing


def only_file(cache):
    (path,) = (cache / "banks").iterdir()
    return path


def test_only_new_images_are_missing():
    assert fill() == NAMES
    assert fill() == []
    assert fill(names=["d", "b"]) == ["d"]
    assert fill("another model") == NAMES


def test_a_temporary_bank_leaves_nothing(private_cache):
    assert fill(None) == fill(None) == NAMES
    assert not any(private_cache.iterdir())


@pytest.mark.parametrize("offset", [3, 33, 70, 200])
def test_a_corrupt_record_is_made_again(private_cache, offset):
    fill()
    content = bytearray(only_file(private_cache).read_bytes())
    content[len(content) // 3 + offset] ^= 1
    only_file(private_cache).write_bytes(content)
    assert fill() == ["b"]
    assert fill() == []


def test_a_record_cut_short_is_made_again(private_cache):
    fill()
    os.truncate(only_file(private_cache), only_file(private_cache).stat().st_size - 10)
    assert fill() == ["c"]
    assert fill() == []


def test_two_writers_keep_their_own_rows():
    with open_bank("model", SHAPES) as bank:
        assert bank.missing(["z"]) == {"z"}
        fill()
        bank.add(["z"], features_of(["z"]))
        assert bank.rows == {"z": 3}
    assert fill(names=[*NAMES, "z"]) == []


def test_the_cap_evicts_the_least_recently_used(private_cache, monkeypatch):
    fill("old")
    os.utime(only_file(private_cache), (0, 0))
    monkeypatch.setenv("FSL_FAST_CACHE_GB", str(1.5 * only_file(private_cache).stat().st_size / 2**30))
    fill("new")
    assert fill("new") == []
    assert fill("old") == NAMES


def test_a_cache_that_cannot_be_written_does_not_stop_the_job(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FSL_FAST_CACHE", str(tmp_path / "file"))
    assert fill() == NAMES
