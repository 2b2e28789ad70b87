import multiprocessing
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest
import torch

from fsl_fast import InputError
from fsl_fast.data import ImageSet, load_pixels, open_images, pixels, workers
from fsl_fast.images import Preprocessing

SMALL = Preprocessing(size=16, resize=20, mean=(0, 0, 0), std=(1, 1, 1))


@pytest.fixture
def forking(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("only Linux forks")
    monkeypatch.setattr(workers, "_workers", lambda: 4)
    monkeypatch.setattr(workers, "FEWEST_ITEMS_FOR_PROCESSES", 1)


def test_processes_return_results_in_order_whether_or_not_they_fit_their_slots(forking, monkeypatch):
    monkeypatch.setattr(workers, "SLOT_BYTES", 4096)
    found = list(workers.in_processes(lambda n: (os.getpid(), np.full(n, n % 256, np.uint8)), range(600)))
    assert os.getpid() not in {process for process, _ in found}
    assert [array.tolist() for _, array in found] == [[n % 256] * n for n in range(600)]


def test_processes_read_what_threads_do(stripes, request, monkeypatch, tmp_path):
    images = open_images(stripes / "test")
    wanted = load_pixels(images, range(len(images)), SMALL)
    request.getfixturevalue("forking")
    monkeypatch.setenv("FSL_FAST_CACHE", str(tmp_path))
    again = open_images(stripes / "test")
    assert again.fingerprint == images.fingerprint
    assert torch.equal(load_pixels(again, range(len(again)), SMALL), wanted)


def test_a_mistake_in_a_process_keeps_its_message_and_a_kill_gets_one(forking):
    def refuse(item):
        raise InputError(f"{item} is wrong")

    with pytest.raises(InputError, match=r"^a is wrong$"):
        list(workers.in_processes(refuse, "abc"))
    with pytest.raises(InputError, match="was killed"):
        list(workers.in_processes(lambda _: signal.raise_signal(signal.SIGKILL), "abc"))


def test_threads_take_over_where_no_process_can_start(forking, monkeypatch):
    monkeypatch.setattr(os, "fork", mock.Mock(side_effect=OSError(12, "Cannot allocate memory")))
    assert list(workers.in_processes(str.upper, "abc")) == ["A", "B", "C"]


def test_workers_stay_a_bounded_way_ahead():
    begun = []
    results = workers.in_threads(begun.append, range(100_000))
    next(results)
    time.sleep(0.1)
    assert len(begun) <= workers.CHUNKS_AHEAD * workers.MAX_WORKERS * workers.MAX_CHUNK


def test_processes_end_with_a_parent_that_is_killed(forking):
    code = """
import signal
from fsl_fast.data import workers
workers._workers = lambda: 4
results = workers.in_processes(str, range(100_000))
print(next(results), flush=True)
signal.raise_signal(signal.SIGKILL)
"""
    # The output ends only when every process that inherited it has.
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout == "0\n"


def test_kept_pixels_are_decoded_once_for_each_preprocessing(stripes, monkeypatch):
    plain, read = open_images(stripes / "test"), []
    other = Preprocessing(size=16, resize=16, mean=(0, 0, 0), std=(1, 1, 1))
    asked = [([3, 1], SMALL), ([1, 2, 3], SMALL), ([1], other)]
    wanted = [load_pixels(plain, *one) for one in asked]
    decode = ImageSet.read
    monkeypatch.setattr(ImageSet, "read", lambda self, row: read.append(row) or decode(self, row))
    keeping = pixels.keeping_pixels(plain, 16)
    assert all(map(torch.equal, [load_pixels(keeping, *one) for one in asked], wanted))
    assert sorted(read) == [1, 1, 2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the work is not forked")
def test_work_meanwhile_is_done_in_another_process_which_ends_with_the_block(monkeypatch):
    monkeypatch.setattr(workers, "_workers", lambda: 2)
    with workers.meanwhile(lambda: (os.getpid(), torch.ones(300, 300).square().sum().item())) as result:
        process, total = result()
    assert process != os.getpid() and total == 90_000
    before = set(multiprocessing.active_children())
    with pytest.raises(KeyError), workers.meanwhile(lambda: time.sleep(10_000)):
        raise KeyError
    assert set(multiprocessing.active_children()) <= before
