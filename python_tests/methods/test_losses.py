"""Each loss against its paper's formula, in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fsl_fast.backbones import MAP, Feature
from fsl_fast.methods import PROJECTORS, Projector
from python_tests import oracles
from python_tests.methods.cases import make_batch, make_method


def case(name, size=16, count=2, **settings):
    return make_method(name, size=size, **settings).double(), make_batch(size, count, torch.float64)


def assert_same_loss(method, batch, expected):
    trained = [parameter for parameter in method.parameters() if parameter.requires_grad]
    loss = method.loss(batch)
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, trained), torch.autograd.grad(expected, trained))


def each_episode(batch):
    return zip(batch.episodes.support, batch.episodes.labels, batch.episodes.query, batch.answers, strict=True)


@pytest.mark.parametrize("variant", PROJECTORS)
def test_projector_variants(variant):
    projector, maps = Projector(variant, 8), torch.randn(5, 2, 3, 8)
    bn = nn.BatchNorm1d(8)
    first, relu, second = projector.first, nn.ReLU(), projector.second
    layers = {
        "none": [],
        "fc": [first],
        "fc-bn": [first, bn],
        "fc-relu": [first, relu],
        "fc-bn-fc": [first, bn, second],
        "fc-relu-fc": [first, relu, second],
        "fc-bn-relu": [first, bn, relu],
        "full": [first, bn, relu, second],
    }[variant]
    plain = nn.Sequential(*layers)
    for training in (True, False):
        assert_close(projector.train(training)(maps), plain.train(training)(maps.view(-1, 8)).view_as(maps))


def test_projector_size_and_chunked_layout():
    assert sum(parameter.numel() for parameter in Projector("full", 640).parameters()) == 821_760
    projector, planes = Projector("fc", 8, chunked=True), torch.randn(5, 8, 3, 3)
    expected = projector.first(planes.view(-1, 8)).view_as(planes)
    assert_close(projector(planes.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), expected)


def test_baseline_plus_plus():
    method, batch = case("baseline++")
    gain, direction = method.classifier.parametrizations.weight.parameters()
    assert_close(gain[:, 0].float(), direction.norm(dim=1).float())
    z = method.backbone(batch.images)
    logits = 2 * gain.T * (z / (z.norm(dim=1, keepdim=True) + 1e-5) @ F.normalize(direction).T)
    assert_same_loss(method, batch, F.cross_entropy(logits, batch.classes))


def test_rfs_distils_through_the_teachers_projector():
    method, batch = case("rfs", projector="full")
    logits = method.classifier(method.projector(method.backbone(batch.images)))
    alone = 0.5 * F.cross_entropy(logits, batch.classes)
    assert_close(method.loss(batch), alone)
    teacher = copy.deepcopy(method)
    nn.init.normal_(teacher.classifier.weight, std=30)
    method.learn_from(teacher)
    taught = (teacher.classifier(teacher.projector(teacher.backbone(batch.images))) / 4).softmax(1)
    divergence = (taught * (taught.log() - (logits / 4).log_softmax(1))).sum(1).mean()
    assert not teacher.training
    assert method.train().state_dict().keys() == teacher.state_dict().keys()
    assert_same_loss(method, batch, alone + 0.5 * 16 * divergence)


def test_protonet():
    method, batch = case("protonet", projector="full")
    z = method.projector(method.backbone(batch.images))
    losses = [
        F.cross_entropy(-(z[query][:, None] - oracles.class_means(z[support], labels)).square().sum(-1), answers)
        for support, labels, query, answers in each_episode(batch)
    ]
    assert_same_loss(method, batch, sum(losses) / 2)


def test_dn4():
    method, batch = case("dn4", projector="full")
    z, losses = F.normalize(method.embed(batch.images).flatten(1, 2), dim=-1), []
    for support, labels, query, answers in each_episode(batch):
        logits = [(z[query] @ z[support[labels == c]].flatten(0, 1).T).topk(3).values.sum((1, 2)) for c in (0, 1)]
        losses.append(F.cross_entropy(torch.stack(logits, 1), answers))
    assert_same_loss(method, batch, sum(losses) / 2)


def test_can():
    method, batch = case("can", size=32)
    z = method.embed(batch.images).flatten(1, 2)
    prototypes = torch.stack([oracles.class_means(z[support], labels) for support, labels, *_ in each_episode(batch)])
    p, f = (x.flatten(0, 1) for x in oracles.can_attended(method.head.kernel, prototypes, z[batch.episodes.query]))
    answers, classes = batch.answers.flatten(), batch.classes[batch.episodes.query].flatten()
    local = 7 * F.cosine_similarity(f, p.mean(2, keepdim=True), dim=-1)
    source = method.classifier(f[torch.arange(len(f)), answers]).mT
    positions = z.shape[1]
    expected = F.cross_entropy(source, classes[:, None].expand(-1, positions))
    assert_same_loss(method, batch, expected + 0.5 * F.cross_entropy(local, answers[:, None].expand(-1, positions)))


@pytest.mark.parametrize(("name", "mirrored_pass"), [("mct", "before"), ("tmhfs", "before"), ("mct", "after")])
def test_mct_and_tmhfs(name, mirrored_pass):
    method, batch = case(name, size=24, count=1, options={"pools": 2}, mirrored_pass=mirrored_pass)
    ((support, labels, query, answers),) = each_episode(batch)
    twin, scale, stages = copy.deepcopy(method), method.head.scale, [MAP, Feature("map", -2)]
    before = copy.deepcopy(method.backbone)
    branches = method.backbone.extract(batch.images, stages)
    with torch.no_grad():
        mirroring = before if mirrored_pass == "before" else copy.deepcopy(method.backbone)
        branches += mirroring.eval().extract(batch.images.flip(-1), stages)
    last = branches[0]
    belief = oracles.mct_belief(scale, [x[support] for x in branches], labels, [x[query] for x in branches], 1)
    prototypes = oracles.mct_prototypes(last[support], labels, last[query], belief)
    scales = oracles.mct_scale(scale, last[query]), oracles.mct_scale(scale, prototypes)
    instance = F.cross_entropy(-oracles.mct_distances(last[query], prototypes, *scales), answers)
    dense = -(last[query].flatten(0, 2)[:, None] - method.class_vectors).square().sum(-1)
    expected = F.cross_entropy(dense, batch.classes[query].repeat_interleave(36)) + 0.2 * instance
    if name == "tmhfs":
        expected = expected + 0.4 * F.cross_entropy(method.classifier(last.mean((1, 2))), batch.classes)
    loss = twin.loss(batch)  # its running statistics are those from before the pass above
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, twin.parameters()), torch.autograd.grad(expected, method.parameters()))


def adapted_loss(method, batch, body_rate, head_rate, steps):
    """Query loss after torch.optim.SGD on copies. With no body rate, features are computed once, all together."""
    losses = []
    for support, labels, query, answers in each_episode(batch):
        body = copy.deepcopy(nn.Sequential(method.backbone, method.projector))
        head = copy.deepcopy((method.adapter or method.head).start)
        groups = [{"params": body.parameters(), "lr": body_rate}, {"params": head.parameters(), "lr": head_rate}]
        optimizer = torch.optim.SGD(groups)

        def logits(rows, body=body, head=head):
            return head(body(batch.images[rows]) if body_rate else body(batch.images)[rows])

        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(logits(support), labels).backward()
            optimizer.step()
        losses.append(F.cross_entropy(logits(query), answers).item())
    return sum(losses) / len(losses)


@pytest.mark.parametrize(("name", "inner"), [("maml", (0.01, 0.01, 5)), ("boil", (0.5, 0, 1)), ("anil", (0, 0.001, 5))])
def test_meta_gradients_are_second_order(name, inner):
    method, batch = case(name, projector="full")
    loss = method.loss(batch)
    assert loss.item() == pytest.approx(adapted_loss(method, batch, *inner), rel=1e-9)
    parameters = list(method.parameters())
    direction = [torch.randn_like(parameter) for parameter in parameters]
    slope = sum((g * d).sum() for g, d in zip(torch.autograd.grad(loss, parameters), direction, strict=True))
    ends = []
    for step in (1e-9, -2e-9):
        for parameter, d in zip(parameters, direction, strict=True):
            parameter.data += step * d
        ends.append(adapted_loss(method, batch, *inner))
    assert slope.item() == pytest.approx((ends[0] - ends[1]) / 2e-9, rel=1e-4)


def test_mtl_scales_frozen_convolutions_at_first_order():
    method, batch = case("mtl", count=1)
    conv, transfer = method.backbone.stages[1][0].conv, method.transfers[1]
    frozen = conv.weight.clone()
    assert transfer.scale.shape == (64, 64, 1, 1)
    assert not conv.weight.requires_grad
    nn.init.uniform_(transfer.scale), nn.init.uniform_(transfer.shift)
    method.sync_backbone()
    method.sync_backbone()
    assert_close(conv.weight, frozen * transfer.scale)
    assert method.loss(batch).item() == pytest.approx(adapted_loss(method, batch, 0, 0.01, 10), rel=1e-9)
    vectors = torch.randn(7, 64, dtype=torch.float64, requires_grad=True)
    method.embed = lambda images: vectors
    (gradient,) = torch.autograd.grad(method.loss(batch), vectors)
    assert not gradient[:4].any()
    assert gradient[4:].all()


def test_mcts_length_scale_starts_as_published():
    conv = make_method("mct", "resnet12-mct").head.scale.conv
    standard = conv.weight * (512 * 9) ** 0.5
    assert standard.var().item() == pytest.approx(1, rel=0.1)
    assert standard.abs().max() > 3  # a uniform start of that variance stays within 1.74
    assert not conv.bias.any()


def test_mtl_draws_untrained_convolutions_as_published_and_keeps_trained_ones():
    method = make_method("mtl", "resnet10", 32, pretrain=False)
    for transfer in method.transfers:
        standard = transfer.weight * transfer.weight[0].numel() ** 0.5
        assert 0.99 < standard.abs().max() <= 1 + 1e-6
        assert standard.var().item() == pytest.approx(1 / 3, rel=0.05)
    method.backbone.pretrained, trained = True, method.backbone.digest()
    assert type(method)(method.backbone, method.recipe, 7).backbone.digest() == trained
