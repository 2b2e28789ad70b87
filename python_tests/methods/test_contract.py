"""What every method in the registry must do."""

import copy
import itertools
import statistics

import pytest
import torch
from torch.testing import assert_close

import fsl_fast
from fsl_fast import Episodes, backbones, ops
from fsl_fast.adapt import SupportSet
from fsl_fast.common.parts import seeded
from fsl_fast.methods import METHODS, PROJECTORS
from fsl_fast.model import Model
from fsl_fast.store import tensor_file
from fsl_fast.store.checkpoints import KIND, LAST
from fsl_fast.store.models import load_model
from fsl_fast.training.trainer import Trainer
from python_tests.methods.cases import make_batch, make_method

BACKBONES = [*backbones.BACKBONES, "timm/test_resnet", "timm/test_vit"]
# Each method meets each projector and each backbone; the quick tests take a quarter of those pairs.
PAIRS = [
    pytest.param(name, projector, backbone, marks=[] if (row + column) % 4 == 0 else [pytest.mark.full])
    for row, name in enumerate(METHODS)
    for column, (projector, backbone) in enumerate(zip(PROJECTORS, itertools.cycle(BACKBONES)))
]


@pytest.mark.parametrize(("name", "projector", "backbone"), PAIRS)
def test_the_loss_reaches_every_trained_part(name, projector, backbone):
    size = 32 if backbone in ("resnet10", "timm/test_resnet", "timm/test_vit") else 16
    method = make_method(name, backbone, size, projector=projector)
    with ops.backend("native"):
        method.loss(make_batch(size, count=1)).backward()
    for key, parameter in method.named_parameters():
        if parameter.requires_grad and not (backbone == "timm/test_vit" and parameter.grad is None):
            assert parameter.grad.isfinite().all(), key
    for part in (method.backbone, *[method.projector] * (projector != "none")):
        assert any(parameter.grad is not None and parameter.grad.any() for parameter in part.parameters())


@pytest.mark.parametrize("name", METHODS)
def test_mixed_precision_gives_nearly_the_same_loss(name):
    method, batch = make_method(name, projector="full"), make_batch(count=1)
    with seeded(0, torch.device("cpu")):  # the same crops, where a loss draws any
        exact = copy.deepcopy(method).loss(batch)
    with seeded(0, torch.device("cpu")), torch.autocast("cpu", torch.bfloat16):
        mixed = method.loss(batch)
    mixed.backward()
    assert mixed.item() == pytest.approx(exact.item(), rel=0.15, abs=0.05)


@pytest.fixture(scope="module", params=METHODS)
def trained(request, train_small, tmp_path_factory):
    """The run folder, the live model that was saved there, and the loss on fixed batches before and after."""
    seen, run = {}, Trainer.run

    def watched(trainer, *arguments, **options):
        with seeded(0, trainer.device):
            batches = [trainer.batch(step) for step in range(6)]

        def loss():
            with seeded(0, trainer.device):
                return statistics.fmean(copy.deepcopy(trainer.method).train().loss(batch).item() for batch in batches)

        before = loss()
        run(trainer, *arguments, **options)
        seen.update(before=before, after=loss(), model=trainer.model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSL_FAST_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(Trainer, "run", watched)
        recipe = METHODS[request.param].recipe_type()
        lr = 0.01 if recipe.optimizer == "sgd" else recipe.lr  # in 12 steps, SGD overshoots at 0.1 and idles at 0.001
        folder = train_small(
            tmp_path_factory.mktemp("run"), request.param, projector="full", steps=12, lr=lr, pretrain=False
        )
    return {**seen, "folder": folder}


def scores(model: Model, queries=(0, 1, 2, 3), renamed=(0, 1, 2)):
    generator = torch.Generator().manual_seed(0)
    support, pool = torch.randn(2, 6, 3, 16, 16, generator=generator)
    labels = torch.tensor(renamed).repeat(2)
    backbone = model.backbone.eval()
    if model.adapter:
        short = "finetune:epochs=1" if model.adapter.name == "finetune" else None
        backbone = model.choose_adapter(short)(backbone, SupportSet(support, labels, 3, 0))
    rows = torch.arange(6 + len(queries))[None]
    with torch.no_grad():
        bank = backbone.extract(torch.cat([support, pool[list(queries)]]), model.head.needs)
        return model.head.eval()(bank, Episodes(rows[:, :6], labels[None], rows[:, 6:], 3))[0].softmax(1)


def test_the_loss_falls(trained):
    assert trained["after"] < trained["before"]


def test_saving_and_loading_change_nothing(trained):
    loaded = load_model(trained["folder"] / LAST)
    assert {role: part.digest() for role, part in loaded.parts().items()} == {
        role: part.digest() for role, part in trained["model"].parts().items()
    }
    assert loaded.preprocessing == trained["model"].preprocessing
    assert_close(scores(loaded), scores(trained["model"]), rtol=0, atol=1e-3)  # the live one is channels-last


def test_the_projector_is_absent_at_test_time(trained, stripes, tmp_path):
    description, tensors = tensor_file.read(trained["folder"] / LAST, KIND)
    spoiled = {
        name: torch.full_like(x, torch.nan) for name, x in tensors.items() if name.startswith("projector.") and x.ndim
    }
    assert spoiled
    tensor_file.write(tmp_path / LAST, KIND, description, tensors | spoiled)
    adapter = "finetune:epochs=1" if description.get("adapter", {}).get("name") == "finetune" else None
    small = {"way": 3, "shot": 2, "query": 3, "episodes": 3, "adapter": adapter}
    whole, without = fsl_fast.evaluate([trained["folder"] / LAST, tmp_path], stripes / "test", **small)
    assert whole["per_episode"] == without["per_episode"]


def test_scores_permute_with_queries_and_classes(trained):
    model = load_model(trained["folder"])
    plain = scores(model)
    assert_close(scores(model, queries=(2, 0, 3, 1)), plain[[2, 0, 3, 1]], rtol=0, atol=1e-3)
    assert_close(scores(model, renamed=(1, 2, 0))[:, [1, 2, 0]], plain, rtol=0, atol=1e-3)
    if not model.head.transductive:
        assert_close(scores(model, queries=(2,)), plain[2:3], rtol=0, atol=1e-3)


def test_a_subclass_is_not_captured_unless_it_says_so():
    class Annealed(METHODS["protonet"]):
        pass

    method = make_method("protonet")
    assert method.capturable
    assert not Annealed(method.backbone, method.recipe, method.classes).capturable
