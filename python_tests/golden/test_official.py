"""Our outputs and gradients against those of the papers' own code, on the same weights and images."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from fsl_fast import adapt, heads, ops
from fsl_fast.adapt.lane import Start
from fsl_fast.backbones import VECTOR
from fsl_fast.model import Model
from python_tests.golden.cases import VECTORS, batch, images, noise, official, seeded_backbone, seeded_method

TOLERANCE = 1e-11  # of the largest entry, in float64
FLOAT32_TOLERANCE = 2e-5


@dataclass(frozen=True)
class Case:
    method: str
    backbone: str
    size: int = 84
    shape: tuple = (2, 3, 2, 2)  # episodes, ways, shots, queries
    settings: dict = field(default_factory=dict)
    head: str | None = None
    adapter: str | None = None
    loss_factor: float = 1.0

    def build(self):
        return seeded_method(self.method, self.backbone, self.size, self.shape[1], **self.settings)

    def first_episode(self):
        return batch(self.size, 1, *self.shape[1:])


FULL = {"projector": "full"}
CHUNKED = {**FULL, "projector_layout": "chunked"}
# The official BOIL never recognises its head, and divides the mean loss by the number of episodes again.
OFFICIAL_BOIL = {**FULL, "inner_rate": 0.001, "head_rate": 0.001, "inner_steps": 5, "test_steps": 5}
CASES = {
    "baseline-conv64f-full": Case("baseline", "conv64f", settings=FULL),
    "baselinepp-conv64f-full": Case("baseline++", "conv64f", settings=FULL),
    "rfs-conv64f-full": Case("rfs", "conv64f", settings=FULL),
    "anil-conv64f-full": Case("anil", "conv64f", settings=FULL, adapter="batch-statistics"),
    "mtl-conv64f-full": Case("mtl", "conv64f", settings=FULL),
    "maml-conv64f-full": Case("maml", "conv64f", 32, settings=FULL, adapter="maml:statistics=query"),
    "boil-conv64f-full": Case(
        "boil", "conv64f", 32, settings=OFFICIAL_BOIL, adapter="maml:statistics=query", loss_factor=0.5
    ),
    "protonet-conv64f-full": Case("protonet", "conv64f", settings=FULL),
    "protonet-resnet10-none": Case("protonet", "resnet10", 64, (1, 3, 2, 2)),
    "dn4-conv64f-none": Case("dn4", "conv64f"),
    "dn4-resnet12-full": Case("dn4", "resnet12", 32, settings=CHUNKED),
    "can-conv64f-none": Case("can", "conv64f"),
    "can-resnet12-full": Case("can", "resnet12", 32, settings=CHUNKED),
    "relationnet-resnet10-none": Case("relationnet", "resnet10", 128, (1, 2, 2, 1), head="relation:statistics=query"),
}
BACKBONE_SIZES = {"conv64f": 84, "resnet10": 224, "resnet12": 84, "resnet18": 84}
WITH_STORED_DRAWS = ["baseline-conv64f-full", "baselinepp-conv64f-full"]
TESTED_ALONE = ["finetune-resnet10", "tmhfs-test", "tmhfs-train-frozen", "tmhfs-tune", "tmhfs-views"]


def assert_same(ours, theirs, tolerance=TOLERANCE):
    ours = ours.detach().numpy() if isinstance(ours, torch.Tensor) else np.array(ours)
    assert ours.shape == theirs.shape
    assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def assert_same_gradients(method, theirs, unrecorded=()):
    """Each gradient is known by its length and by its product with a random vector."""
    gradients = {key: value.grad for key, value in method.named_parameters() if value.requires_grad}
    assert gradients.keys() - set(unrecorded) == set(theirs["grad_keys"])
    flat = {key: gradients[key].flatten().numpy() for key in theirs["grad_keys"]}
    assert_same([np.linalg.norm(gradient) for gradient in flat.values()], theirs["grad_norm"])
    assert_same(
        [gradient @ noise(f"probe.{key}", gradient.shape) for key, gradient in flat.items()], theirs["grad_dot"]
    )


@torch.no_grad()
def scores(backbone, head, adapter, drawn):
    pixels, episode = drawn.images.to(next(backbone.parameters())), drawn.episodes
    if adapter:
        queries = pixels[episode.query[0]] if adapter.transductive else None
        backbone = adapter(
            backbone, adapt.SupportSet(pixels[episode.support[0]], episode.labels[0], episode.ways, 0, queries)
        )
    return head(backbone.extract(pixels, head.needs), episode)[0]


def scores_of(case):
    method = case.build()
    model = Model(method.backbone, method.recipe.preprocessing(), method.head, method.adapter)
    head, adapter = model.choose_head(case.head).double(), model.choose_adapter(case.adapter)
    return scores(method.backbone, head, adapter and adapter.double(), case.first_episode())


def test_every_vector_has_a_test():
    tested = {"inputs", *CASES, *(f"backbone-{name}" for name in BACKBONE_SIZES), *TESTED_ALONE}
    assert {path.stem for path in VECTORS.iterdir()} == tested


@pytest.mark.parametrize(("name", "size"), BACKBONE_SIZES.items())
@torch.no_grad()
def test_backbone(name, size):
    assert_same(seeded_backbone(name)(images(size)[::8]), official(f"backbone-{name}")["features"])


@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradients(name):
    case, theirs = CASES[name], official(name)
    method, drawn = case.build().train(), batch(case.size, *case.shape)
    loss = case.loss_factor * method.loss(drawn)
    loss.backward()
    assert_same(loss, theirs["loss"])
    # The official relation module has one convolution over both maps, where ours has one for each.
    assert_same_gradients(method, theirs, unrecorded=["head.of_class.weight", "head.of_query.weight"])


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(("baseline", "rfs", "relationnet"))])
def test_logits(name):
    assert_same(scores_of(CASES[name]), official(name)["logits"])


@pytest.mark.parametrize("name", WITH_STORED_DRAWS)
@torch.no_grad()
def test_logits_of_a_head_trained_by_sgd(name):
    case, theirs = CASES[name], official(name)
    method, drawn = case.build(), case.first_episode()
    head, draws = method.head, {key: torch.from_numpy(theirs[key]) for key in ("start", "order")}
    vectors = method.backbone(drawn.images)
    logits = ops.sgd_logits(vectors, drawn.episodes, head.cosine, head.epochs, head.batch, head.lr, **draws)
    assert_same(logits[0], theirs["logits"])


def test_logits_of_rfs():
    ours, theirs = scores_of(CASES["rfs-conv64f-full"]), official("rfs-conv64f-full")
    assert_same(ours, theirs["logits_converged"], 1e-8)
    assert_allclose(ours, theirs["logits"], rtol=0, atol=2e-4)  # scikit-learn stops early by default


def test_relations():
    name = "relationnet-resnet10-none"
    assert_same(scores_of(CASES[name]).sigmoid(), official(name)["relations"])


def fine_tuned_scores(backbone, head, epochs, drawn, theirs):
    """From the classifier's start and the order of minibatches that the official code was given."""
    adapter = adapt.create("finetune", epochs=epochs)
    draws = [torch.from_numpy(theirs[key]) for key in ("start_weight", "start_bias", "order")]
    adapter.draw = lambda support_set, _: Start(support_set, *draws, dropout_seed=0)
    return scores(backbone, head, adapter, drawn)


def test_fine_tuning():
    theirs = official("finetune-resnet10")
    logits = fine_tuned_scores(seeded_backbone("resnet10"), heads.create("tuned"), 3, batch(64, 1, 3, 2, 2), theirs)
    assert_same(logits, theirs["logits"])


def tmhfs_case(name, **settings):
    theirs = official(name)
    way, shot, query = theirs["way_shot_query"].tolist()
    method = seeded_method("tmhfs", "resnet12-mct", 84, way, **settings)
    torch.nn.init.constant_(method.head.scale.out.bias, float(np.float32(theirs.get("scale_bias", -1))))
    return method, batch(84, 1, way, shot, query), theirs


@torch.no_grad()
def test_tmhfs_transduction():
    method, drawn, theirs = tmhfs_case("tmhfs-test")
    method, pixels = method.float(), drawn.images.float()
    assert_same(method.backbone.extract(pixels[:1], [VECTOR])[0], theirs["vector"], FLOAT32_TOLERANCE)
    ours = scores(method.backbone, method.head, None, drawn).exp()
    assert_same(ours, theirs["probabilities"], FLOAT32_TOLERANCE)


@torch.no_grad()
def test_tmhfs_transduction_over_views():
    method, drawn, theirs = tmhfs_case("tmhfs-views")
    method, pixels = method.float(), drawn.images.float()
    banks = [method.backbone.extract(view, method.head.needs) for view in (pixels, pixels.mT)]
    assert_same(method.head.over_views(banks, drawn.episodes)[0].exp(), theirs["probabilities"], FLOAT32_TOLERANCE)


def test_tmhfs_fine_tuning():
    method, drawn, theirs = tmhfs_case("tmhfs-tune")
    assert_same(fine_tuned_scores(method.backbone, method.head, 1, drawn, theirs).exp(), theirs["probabilities"])


def test_tmhfs_loss_and_gradients():
    weights = {"dense": 0.5, "instance": 0.1, "semantic": 0.5}
    method, drawn, theirs = tmhfs_case("tmhfs-train-frozen", **{f"{k}_weight": v for k, v in weights.items()})
    # BN keeps its usual momentum, so this holds only if the mirrored pass comes before the statistics move.
    loss = method.train().loss(drawn)
    loss.backward()
    assert_same(loss, theirs["loss"])
    assert_same(loss, sum(weight * theirs[part] for part, weight in weights.items()))
    assert_same_gradients(method, theirs)
