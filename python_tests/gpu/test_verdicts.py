"""Where the answers of trials are kept, and that no trouble with the cache stops a job."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fsl_fast.common.files import CACHED
from fsl_fast.ops.gpu import verdicts

CPU = torch.device("cpu")


def ask(answer, question="is it sound?"):
    return verdicts.remembered(CPU, question, lambda: answer)


def ask_in_a_new_process(answer, question="is it sound?"):
    verdicts._answers.clear()
    return ask(answer, question)


def test_an_answer_is_kept_in_memory_and_for_the_next_process(private_cache):
    assert [ask(""), ask("no"), ask_in_a_new_process("no"), ask("no", "is it fast?")] == ["", "", "", "no"]
    assert [bool(CACHED.fullmatch(path.name)) for path in (private_cache / "verdicts").iterdir()] == [True, True]


def test_another_cache_knows_nothing(tmp_path, monkeypatch):
    ask("yes")
    monkeypatch.setenv("FSL_FAST_CACHE", str(tmp_path))
    assert ask("no") == "no"


@pytest.mark.parametrize("changed", ["device", "fsl_fast", "torch", "cudnn", "triton", "kernels"])
def test_other_hardware_or_software_is_asked_again(changed, monkeypatch):
    before = verdicts.describe(CPU)
    assert ask("yes") == "yes" and changed in before
    monkeypatch.setattr(verdicts, "describe", lambda device: {**before, changed: "other"})
    assert ask_in_a_new_process("no") == "no"


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe{", b"[]", b"{}", b'{"subject": {}, "answer": "yes"}'])
def test_a_damaged_file_is_replaced(damage, private_cache):
    ask("yes")
    next((private_cache / "verdicts").iterdir()).write_bytes(damage)
    assert [ask_in_a_new_process("no"), ask_in_a_new_process("yes")] == ["no", "no"]


@pytest.mark.parametrize("trouble", ["unwritable", "unfindable"])
def test_without_a_cache_an_answer_lasts_for_the_process(trouble, private_cache, monkeypatch):
    monkeypatch.setattr(verdicts, "_answers", {})
    if trouble == "unwritable":
        (private_cache / "verdicts").write_text("a file is in the way")
    else:
        monkeypatch.delenv("FSL_FAST_CACHE")
        monkeypatch.setitem(sys.modules, "platformdirs", None)
    assert [ask("yes"), ask("no"), ask_in_a_new_process("no")] == ["yes", "yes", "no"]


def test_what_a_trial_raises_is_not_kept():
    def trial():
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        verdicts.remembered(CPU, "is it sound?", trial)
    assert ask("yes") == "yes"


def test_writers_at_once_lose_nothing():
    questions = [str(number % 8) for number in range(32)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, questions, questions))
    assert [ask_in_a_new_process("lost", question) for question in questions] == questions


@pytest.mark.hardware
def test_the_gpu_and_its_driver_are_named():
    facts = verdicts.describe(torch.device("cuda", 0))
    assert facts["device"] == torch.cuda.get_device_name(0)
    assert facts["driver"] not in ("", "for CUDA 0")
