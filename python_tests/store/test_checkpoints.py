import pytest
import torch
from safetensors.torch import save_file

from fsl_fast import InputError
from fsl_fast.store import tensor_file
from fsl_fast.store.checkpoints import BEST
from fsl_fast.store.models import load_model


def cut_short(path, run, patch):
    path.write_bytes((run / BEST).read_bytes()[:-100])


def foreign(path, run, patch):
    save_file({"weight": torch.ones(1)}, path)


def pickled(path, run, patch):
    torch.save({"weight": torch.ones(1)}, path)


def newer(path, run, patch):
    content = tensor_file.read(run / BEST, "checkpoint")
    with patch.context() as later:
        later.setitem(tensor_file.FORMATS, "checkpoint", 2)
        tensor_file.write(path, "checkpoint", *content)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut_short, "not a whole"),
        (foreign, "not written by fsl_fast"),
        (pickled, "import-weights"),
        (newer, "format 2"),
    ],
)
def test_other_files_are_refused_by_name(spoil, message, small_run, tmp_path, monkeypatch):
    spoil(tmp_path / "model.bin", small_run, monkeypatch)
    with pytest.raises(InputError, match=f"model.bin.*{message}"):
        load_model(tmp_path / "model.bin")


def test_the_two_resnet18s_are_told_apart():
    with pytest.raises(InputError, match=r"papers' networks.*timm/resnet18"):
        load_model("resnet18")


def test_naming_a_models_own_head_keeps_what_it_learned(train_small, tmp_path):
    model = load_model(train_small(tmp_path, "mct"))
    inductive = model.choose_head("mct:passes=1")
    assert (model.head.transductive, inductive.transductive) == (True, False)
    assert torch.equal(inductive.scale.conv.weight, model.head.scale.conv.weight)
    with pytest.raises(InputError, match="does not fit what the model learned"):
        model.choose_head("mct:channels=3")
