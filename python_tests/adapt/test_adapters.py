import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fsl_fast import InputError, adapt, backbones
from fsl_fast.backbones import LOGITS, VECTOR

SMALL = {"finetune": {"epochs": 2}, "maml": {"width": 64, "ways": 3, "steps": 3, "rate": 0.1, "head_rate": 0.2}}


def make_case(name, dropout=0.0, **options):
    torch.manual_seed(0)
    adapter = adapt.create(name, **SMALL.get(name, {}), **options).double()
    support, queries = torch.randn(2, 5, 3, 16, 16, dtype=torch.float64)
    support_set = adapt.SupportSet(
        support, torch.tensor([0, 1, 2, 1, 0]), 3, 7, queries if adapter.transductive else None
    )
    return adapter, backbones.create("conv64f", dropout=dropout).double().eval(), support_set, queries


@pytest.mark.parametrize("name", adapt.ADAPTERS)
def test_adapting_leaves_no_trace(name):
    adapter, backbone, support_set, queries = make_case(name, dropout=0.1)
    digests, chance = (backbone.digest(), adapter.digest()), torch.get_rng_state()
    first = adapter(backbone, support_set)(queries)
    adapter(backbone, replace(support_set, support=queries, seed=8))
    assert torch.equal(adapter(backbone, support_set)(queries), first)
    assert (backbone.digest(), adapter.digest()) == digests
    assert torch.equal(torch.get_rng_state(), chance)
    assert not torch.allclose(first, backbone(queries))


@pytest.mark.parametrize("name", adapt.ADAPTERS)
def test_renaming_classes_only_permutes_the_logits(name):
    adapter, backbone, support_set, queries = make_case(name)
    renamed = torch.tensor([2, 0, 1])
    plain, other = (
        adapter(backbone, support_set),
        adapter(backbone, replace(support_set, labels=renamed[support_set.labels])),
    )
    assert_close(other(queries), plain(queries))
    if adapter.classifies:
        assert_close(other.extract(queries, [LOGITS])[0][:, renamed], plain.extract(queries, [LOGITS])[0])


def test_fine_tuning_follows_the_published_updates():
    adapter, backbone, support_set, queries = make_case("finetune")
    torch.manual_seed(support_set.seed)
    body, head, velocities = copy.deepcopy(backbone).train(), torch.nn.Linear(64, 3).double(), {}
    for _ in range(2):
        order = torch.randperm(5)
        for chosen in (order[:4], order[4:]):
            body.zero_grad(), head.zero_grad()
            F.cross_entropy(head(body(support_set.support[chosen])), support_set.labels[chosen]).backward()
            with torch.no_grad():
                for w in body.parameters():
                    w -= 0.01 * w.grad
                for w in head.parameters():
                    g = w.grad + 0.001 * w
                    velocities[w] = 0.9 * velocities[w] + 0.1 * g if w in velocities else g
                    w -= 0.01 * velocities[w]
    vectors = body.eval()(queries)
    assert_close(adapter(backbone, support_set).extract(queries, [VECTOR, LOGITS]), [vectors, head(vectors)])


@pytest.mark.parametrize("statistics", ["support", "query"])
def test_maml_scores_under_the_named_batchs_statistics(statistics):
    adapter, backbone, support_set, queries = make_case("maml", statistics=statistics)
    body, head = copy.deepcopy(backbone).train(), copy.deepcopy(adapter.start)
    optimizer = torch.optim.SGD([{"params": body.parameters()}, {"params": head.parameters(), "lr": 0.2}], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(head(body(support_set.support)), support_set.labels).backward()
        optimizer.step()
    batch = support_set.support if statistics == "support" else queries
    assert adapter.transductive == (statistics == "query")
    assert_close(adapter(backbone, support_set).extract(batch[:1], [LOGITS])[0], head(body(batch))[:1])


def test_batch_statistics_are_training_modes():
    adapter, backbone, support_set, queries = make_case("batch-statistics")
    assert_close(
        adapter(backbone, support_set)(queries), backbone.train()(torch.cat([support_set.support, queries]))[5:]
    )


def test_fine_tuning_refuses_maps_of_one_pixel():
    with pytest.raises(InputError, match="resnet10 cannot be fine-tuned at 32 px"):
        adapt.create("finetune").check(backbones.create("resnet10"), 32, 5)


@pytest.mark.parametrize(("name", "rate"), [("conv64f", 0.01), ("timm/test_vit", 1e-6)])
def test_the_default_rate_of_fine_tuning_follows_the_network(name, rate):
    backbone = backbones.create(name, pretrained=False, **{"size": 32} if name != "conv64f" else {})
    support_set = adapt.SupportSet(torch.randn(4, 3, 32, 32), torch.arange(4) % 2, 2, seed=0)
    by_default, asked, faster = (
        adapt.create("finetune", epochs=1, lr=lr)(backbone, support_set) for lr in (None, rate, 0.1)
    )
    assert by_default.body.digest() == asked.body.digest() != faster.body.digest()
