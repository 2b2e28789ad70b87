import copy
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fsl_fast
from fsl_fast import InputError, adapt, backbones
from fsl_fast.adapt import lane, memory, schedule
from fsl_fast.adapt.chance import DropoutNoise, StackedDropBlock, StackedDropout
from fsl_fast.adapt.stack import can_stack
from fsl_fast.backbones.layers import DropBlock
from fsl_fast.evaluation import scoring

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def groups_of_three(monkeypatch):
    monkeypatch.setenv("FSL_FAST_GROUP", "3")


def make_backbone(name, **options):
    torch.manual_seed(0)
    backbone = backbones.create(name, pretrained=False, **options).double().eval()
    for layer in backbone.modules():
        if isinstance(layer, DropBlock):
            layer.steps += DropBlock.RAMP // 2  # a new one drops next to nothing
    return backbone


def make_support_sets(count, size):
    """Five images, so that an epoch ends on a minibatch of one."""
    labels = torch.tensor([0, 1, 2, 1, 0])
    images = torch.randn(count, 5, 3, size, size, dtype=torch.float64)
    return [adapt.SupportSet(support, labels[torch.randperm(5)], 3, 10 + g) for g, support in enumerate(images)]


def states(networks):
    return [network.state_dict() for network in networks]


@pytest.mark.parametrize(
    ("name", "size", "options", "stacks"),
    [
        ("conv64f", 16, {"dropout": 0.2}, True),
        ("resnet10", 33, {}, True),
        ("resnet12", 16, {"dropout": 0.3}, True),
        ("resnet12-mct", 10, {}, True),
        pytest.param("resnet18", 9, {"dropout": 0.1}, True, marks=pytest.mark.full),
        ("timm/test_efficientnet", 33, {}, True),
        ("timm/test_resnet", 33, {"dropout": 0.2}, False),
        ("timm/test_vit", 32, {"size": 32}, False),
    ],
)
def test_each_episode_of_a_group_equals_its_run_alone(name, size, options, stacks):
    backbone, support_sets = make_backbone(name, **options), make_support_sets(2, size)
    adapter = adapt.create("finetune", epochs=1, lr=0.001)
    with mock.patch.object(lane, "Stack", wraps=lane.Stack) as stack:
        together = states(adapter.each(backbone, support_sets))
    assert len(stack.call_args.args[1]) == (2 if stacks else 1)
    assert_close(together, states(adapter(backbone, support_set) for support_set in support_sets), rtol=1e-9, atol=1e-9)


def test_an_episode_ignores_its_place_its_groups_size_and_a_neighbour_that_diverges():
    backbone, support_sets = make_backbone("conv64f", dropout=0.2), make_support_sets(3, 16)
    adapter = adapt.create("finetune", epochs=3)
    support_sets[1].support[0] = torch.nan
    first, diverged, last = states(adapter.each(backbone, support_sets))
    assert diverged["weight"].isnan().all()
    assert_close(states(adapter.each(backbone, support_sets[::-2])), [last, first], rtol=1e-9, atol=1e-9)


def test_a_network_that_joins_channels_is_not_stacked():
    class Joining(backbones.Backbone):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Conv2d(3, 3, 1), torch.nn.Conv2d(6, 4, 1)

        def run(self, images, depth):
            return self.second(torch.cat([images, self.first(images)], 1)).mean((2, 3)), []

    assert not can_stack(Joining(), 4)


def test_stacked_drop_block_is_drop_block_for_each_episode():
    plain, x = DropBlock(0.3), torch.randn(3, 2 * 4, 7, 6)
    plain.steps += DropBlock.RAMP // 2
    noise_source = DropoutNoise([5, 6], CPU)
    stacked = StackedDropBlock(copy.deepcopy(plain), noise_source)(x)
    assert (stacked == 0).any()
    for own, got, noise in zip(x.chunk(2, 1), stacked.chunk(2, 1), noise_source.noises[0], strict=True):
        with mock.patch("torch.rand", return_value=noise.movedim(-1, 1)):
            assert_close(got, copy.deepcopy(plain)(own))


def test_stacked_dropout_keeps_the_mean_and_draws_afresh():
    noise_source, ones = DropoutNoise([5, 6], CPU), torch.ones(4, 2 * 16, 9, 9)
    layer, passes = StackedDropout(torch.nn.Dropout(0.25), noise_source), []
    for _ in range(2):
        noise_source.redraw(4)
        noise_source.rewind()
        passes += layer(ones).chunk(2, 1)
    passes = torch.stack(passes)
    assert_close(passes.unique(), torch.tensor([0, 4 / 3]))
    assert abs(passes.mean() - 1) < 0.02 and len(passes.unique(dim=0)) == 4


def test_bfloat16_is_an_option_that_changes_the_digest_only_when_chosen():
    plain, named, mixed = (
        adapt.create("finetune", **o) for o in ({}, {"precision": "float32"}, {"precision": "bfloat16"})
    )
    assert plain.options == named.options == {"epochs": 100, "batch": 4, "lr": None, "head_lr": 0.01}
    assert mixed.digest() != plain.digest()


def test_a_lane_keeps_nothing_of_the_episodes_before():
    backbone, support_sets = make_backbone("resnet12", dropout=0.3), make_support_sets(4, 16)
    adapter = adapt.create("finetune", epochs=1, lr=0.001)
    last = states(adapter.each(backbone, support_sets))[-1]
    assert_close(last, adapter(backbone, support_sets[-1]).state_dict(), rtol=1e-9, atol=1e-9)


def test_overlapped_groups_equal_groups_in_turn(monkeypatch):
    backbone, support_sets = make_backbone("conv64f", dropout=0.2), make_support_sets(7, 16)
    adapter = adapt.create("finetune", epochs=2)
    wanted = states(adapter.each(backbone, support_sets))
    monkeypatch.setattr(schedule, "in_turn", schedule.overlapped)
    assert_close(states(adapter.each(backbone, support_sets)), wanted, rtol=0, atol=0)


def test_a_group_that_runs_out_of_memory_is_halved_and_gives_the_same(monkeypatch):
    backbone, support_sets = make_backbone("conv64f", dropout=0.2), make_support_sets(4, 16)
    adapter, sizes = adapt.create("finetune", epochs=2), []
    wanted = states(adapter.each(backbone, support_sets))

    def train(lanes, starts, plain=schedule.train):
        sizes.append(len(starts))
        plain(lanes, starts)
        if len(starts) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(schedule, "train", train)
    monkeypatch.setenv("FSL_FAST_GROUP", "4")
    room = 3
    assert_close(states(adapter.each(backbone, support_sets)), wanted, rtol=1e-9, atol=1e-9)
    assert sizes == [4, 2, 2, 2]
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        next(adapter.each(backbone, support_sets))


def test_the_group_follows_the_free_memory(monkeypatch):
    backbone = backbones.create("conv64f")
    each = memory.episode_bytes(backbone, 32, 4, 100)
    first_maps, pixels = 4 * 64 * 32 * 32 * 4, 100 * 3 * 32 * 32 * 4
    assert 2 * first_maps + pixels < each < memory.episode_bytes(backbone, 32, 8, 100)
    assert [memory.fitting(room * each, each) for room in (0, 11, 1000)] == [1, 4, memory.MOST_AT_ONCE]

    (like,) = make_support_sets(1, 32)
    monkeypatch.delenv("FSL_FAST_GROUP")
    assert memory.group_size(backbone, like, 4) == 1
    monkeypatch.setenv("FSL_FAST_GROUP", "0")
    with pytest.raises(InputError, match="FSL_FAST_GROUP must be a whole number, 1 or more"):
        memory.group_size(backbone, like, 4)


def test_eval_stores_each_episode_of_a_group_and_continues_within_one(small_run, stripes, tmp_path, monkeypatch):
    def evaluate(out):
        options = {"adapter": "finetune:epochs=1", "views": "S,SH", "head": "tuned", "way": 3, "shot": 2, "query": 4}
        return fsl_fast.evaluate(small_run, stripes / "test", episodes=6, device="cpu", out=out, **options)

    monkeypatch.delenv("FSL_FAST_GROUP")
    alone = evaluate(None)
    monkeypatch.setenv("FSL_FAST_GROUP", "3")
    groups, records = [], iter(range(100))

    class Counted(lane.Stack):
        def restart(self, backbone, seeds):
            groups.append(len(set(seeds)))
            super().restart(backbone, seeds)

    def record(trial, scores, plain=scoring.Trial.record):
        if next(records) == 2:
            raise KeyboardInterrupt
        plain(trial, scores)

    monkeypatch.setattr(lane, "Stack", Counted)
    monkeypatch.setattr(scoring.Trial, "record", record)
    with pytest.raises(KeyboardInterrupt):
        evaluate(tmp_path)
    assert evaluate(tmp_path)[0]["per_episode"] == alone[0]["per_episode"]
    assert groups == [1, 3, 1, 3, 1]  # each job first tries its lane on one episode
