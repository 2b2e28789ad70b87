"""Users' parts from Python. Each test's module is written to a file, as the digests of its code need."""

import copy
import functools
import importlib
import itertools
import os
import sys
import types
from argparse import Namespace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fsl_fast
from fsl_fast import InputError, heads
from fsl_fast.common.module_state import settings_digest
from fsl_fast.methods import METHODS
from fsl_fast.registering import REGISTRIES
from fsl_fast.store.models import load_model
from python_tests.methods.cases import make_batch, make_method

EPISODES = {"way": 3, "shot": 2, "query": 3, "episodes": 4, "device": "cpu"}
HEAD = """
import fsl_fast
from scaling import SCALE

@fsl_fast.register("scaled")
class Scaled(fsl_fast.heads.HEADS["prototype"]):
    def score(self, fitted, queries):
        return SCALE * super().score(fitted, queries)
"""


@pytest.fixture(autouse=True)
def registries_as_they_were():
    before = [dict(registry) for registry in REGISTRIES.values()]
    yield
    for registry, names in zip(REGISTRIES.values(), before, strict=True):
        registry.clear()
        registry.update(names)


def test_a_digest_follows_the_files_that_a_plug_in_imports_and_not_where_they_lie(tmp_path, monkeypatch):
    def digest(folder, scale):
        (tmp_path / folder).mkdir()
        for name, text in {"scaled": HEAD, "scaling": f"SCALE = {scale}"}.items():
            (path := tmp_path / folder / f"{name}.py").write_text(text)
            os.utime(path, (1e9, 1e9))  # as if written before this process began
        with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [str(tmp_path / folder), *sys.path]):
            importlib.import_module("scaled")
            return heads.create("scaled").digest()

    assert digest("here", 1) == digest("there", 1) != digest("edited", 2)


def test_code_without_a_file_never_shares_a_digest_with_its_earlier_form():
    def digest():
        exec(HEAD.replace("from scaling import SCALE", ""), {"__name__": "notebook"})
        return heads.create("scaled").digest()

    assert digest() != digest()
    assert heads.create("scaled").digest() == heads.create("scaled").digest()


def test_a_modules_digest_sees_what_its_weights_do_not(stripes):
    def key(activation, stride=1):
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, stride), activation)
        return fsl_fast.evaluate(network, stripes / "test", image_size=16, **EPISODES)[0]["key"]

    keys = [key(torch.nn.ReLU()), key(torch.nn.Tanh()), key(torch.nn.ReLU(), stride=2)]
    assert len(set(keys)) == 3
    assert key(torch.nn.ReLU()) == keys[0]


def test_a_digest_follows_a_file_that_is_imported_late_and_code_that_was_loaded_before_an_edit(tmp_path):
    late = HEAD.replace("from scaling import SCALE", "").replace("return", "from lib.scaling import SCALE; return 2 *")
    (tmp_path / "lib").mkdir()

    def digest(scale, loaded=late):
        def write(name, text):
            (tmp_path / name).write_text(text)
            os.utime(tmp_path / name, (1e9, 1e9))

        write("scaled.py", late)
        write("lib/scaling.py", f"SCALE = {scale}")
        module = types.ModuleType("scaled")
        module.__file__ = str(tmp_path / "scaled.py")
        with mock.patch.dict(sys.modules, scaled=module), mock.patch.object(sys, "path", [str(tmp_path), *sys.path]):
            exec(compile(loaded, module.__file__, "exec"), vars(module))
            return heads.create("scaled").digest()

    assert digest(1) == digest(1) != digest(-1)
    assert digest(1) != digest(1, loaded=late.replace("2 *", "3 *"))


def test_a_digest_sees_closures_class_attributes_and_plain_objects():
    class Settings:
        power = 1

    def digest(scale=1, shift=0, power=1):
        class Network(torch.nn.Module):
            SHIFT = shift

            def forward(self, images):
                return scale * images.mean((2, 3)) ** self.settings.power + self.SHIFT

        network = Network()
        network.settings, network.settings.power = Settings(), power
        return load_model(network, 8).backbone.digest()

    assert digest() == digest()
    assert len({digest(), digest(scale=2), digest(shift=1), *(digest(power=power) for power in range(2, 30))}) == 31


def test_a_digest_sees_through_wrappers_and_is_steady_beside_ordinary_objects():
    def digest(power=1, scale=1, flag=False):
        def raised(function):
            return functools.wraps(function)(lambda x: function(x) ** power)

        network = torch.nn.Conv2d(3, 2, 1, bias=False)
        network.weight.data.fill_(1)
        network.steps = raised(torch.nn.functional.relu), functools.partial(lambda x, k: x * k * scale, k=1)
        network.pretrained, network.stream, network.device = flag, sys.stderr, torch.device("cpu", next(indices))
        network.arguments = Namespace(names={"a", "b"}, mean=torch.ones(1, 3)[:, 0], edges=torch.eye(2).to_sparse())
        return settings_digest(network)

    indices = itertools.count()
    assert digest() == digest()
    assert len({digest(), digest(power=2), digest(scale=2), digest(flag=True)}) == 4


def test_a_hook_on_a_loaded_model_is_never_ignored(small_run, stripes):
    network = fsl_fast.load(small_run)
    network.register_forward_hook(lambda module, inputs, output: 0 * output)
    with pytest.raises(InputError, match="Sequential"):
        fsl_fast.embed(network, stripes / "test")
    assert not fsl_fast.embed(torch.nn.Sequential(network), stripes / "test", image_size=16)["features"].any()


@pytest.mark.parametrize("source", [fsl_fast.load, lambda run: fsl_fast.load(run).backbone])
def test_a_loaded_model_whose_layers_are_changed_counts_as_a_module(source, small_run, stripes, tmp_path):
    network = source(small_run)
    before = fsl_fast.embed(network, stripes / "test", image_size=16)["features"]
    getattr(network, "backbone", network).stages.append(torch.nn.Sigmoid())
    assert abs(fsl_fast.embed(network, stripes / "test", image_size=16)["features"] - before).max() > 0.1
    fitted = fsl_fast.FewShotClassifier(network, head="ridge", image_size=16).fit(stripes / "test")
    fitted.save(tmp_path / "classifier")
    with pytest.raises(InputError, match="model=module"):
        fsl_fast.FewShotClassifier.load(tmp_path / "classifier")
    again = fsl_fast.FewShotClassifier.load(tmp_path / "classifier", model=network)
    assert_close(again.predict_proba(stripes / "val" / "val0"), fitted.predict_proba(stripes / "val" / "val0"))


@pytest.mark.parametrize("name", ["resnet12", "timm/test_vit", "timm/test_resnet"])
def test_a_backbone_that_is_only_used_keeps_its_name(name):
    network = fsl_fast.backbones.create(name, pretrained=False)
    network.train()(torch.zeros(2, 3, 160, 160))
    assert load_model(network).backbone.name == name


@pytest.mark.parametrize("parent", ["prototype", "simpleshot", "mct:passes=1"])
def test_a_subclass_of_a_built_in_head_is_scored_by_its_own_score(parent, small_run, stripes):
    name, colon, options = parent.partition(":")

    @fsl_fast.register("first")
    class First(heads.HEADS[name]):
        def score(self, fitted, queries):
            return -torch.arange(3.0).expand(len(queries[0]), 3)

    for views in "none", "S,SH":
        (row,) = fsl_fast.evaluate(small_run, stripes / "test", head=f"first{colon}{options}", views=views, **EPISODES)
        assert row["per_episode"] == pytest.approx([100 / 3] * 4)
    if name == "mct":
        with pytest.raises(InputError, match="must define `forward`"):
            fsl_fast.evaluate(small_run, stripes / "test", head="first", **EPISODES)


def test_a_users_options_need_no_annotation_and_may_be_negative():
    @fsl_fast.register("mine")
    class Mine(fsl_fast.Head):
        def __init__(self, early=1, *, needed: int, plain=2, shift: float | None = -1.0):
            super().__init__()

    assert heads.create("mine", needed="-3", plain="4").options == {"needed": -3, "plain": 4, "shift": -1}
    for options, cause in [({}, "needs its option needed"), ({"needed": 1, "early": 2}, "keyword-only")]:
        with pytest.raises(InputError, match=cause):
            heads.create("mine", **options)

    @fsl_fast.register("mine")
    class Listed(fsl_fast.Head):
        def __init__(self, *, sizes: tuple[int, ...] = (1, 2)): ...

    with pytest.raises(InputError, match="must be an int, float"):
        heads.create("mine")


def test_an_own_adapter_runs_in_eval_and_fit(small_run, stripes):
    @fsl_fast.register("unchanged")
    class Unchanged(fsl_fast.Adapter):
        def forward(self, backbone, support_set):
            return copy.deepcopy(backbone)

    plain, adapted = fsl_fast.evaluate(small_run, stripes / "test", adapter=["none", "unchanged"], **EPISODES)
    assert plain["per_episode"] == adapted["per_episode"]
    with pytest.raises(InputError, match="classifier that an adapter trains"):
        fsl_fast.evaluate(small_run, stripes / "test", adapter="unchanged", head="tuned", **EPISODES)
    fitted = fsl_fast.FewShotClassifier(small_run, adapter="unchanged", folds=2, device="cpu").fit(stripes / "test")
    assert fitted.estimate_.accuracy > 1 / 6


@pytest.mark.parametrize(
    ("name", "base", "cause"),
    [
        ("prototype", fsl_fast.Head, "already has the head 'prototype'"),
        ("none", fsl_fast.Adapter, "already has the adapter 'none'"),
        ("a:b", fsl_fast.Head, "needs a name"),
        ("mine", torch.nn.Module, "must be a subclass"),
    ],
)
def test_a_wrong_registration_is_refused(name, base, cause):
    with pytest.raises(InputError, match=cause):
        fsl_fast.register(name)(type("Mine", (base,), {"__module__": __name__}))


@pytest.mark.parametrize("name", METHODS)
def test_any_method_takes_an_extra_loss_term(name):
    seen = []

    @fsl_fast.register("extended")
    class Extended(METHODS[name]):
        def extra_loss(self, features, batch):
            seen.append(features)
            return features.square().mean()

    batch, losses, methods = make_batch(), [], (make_method(name), make_method("extended"))
    for method in methods:
        torch.manual_seed(1)
        losses.append(method.objective(batch))
    (features,) = seen
    assert features.requires_grad and len(features) == len(batch.images)
    assert_close(losses[1], losses[0] + features.square().mean())
    losses[1].backward()
    for plain, extended in zip(*(method.backbone.buffers() for method in methods), strict=True):
        assert_close(extended, plain)


def test_callbacks_see_each_point_of_the_curves_and_may_stop_the_run(train_small, tmp_path):
    from fsl_fast.store.curves import read_curves
    from python_tests.processes import assert_same_run

    events = []

    def stop_at_4(event):
        if event.step == 4:
            event.stop()

    whole = train_small(tmp_path / "whole", steps=6, epochs=3, callbacks=[events.append])
    assert [{"step": event.step, **event.values} for event in events] == read_curves(whole)
    stopped = train_small(tmp_path / "stopped", steps=6, epochs=3, callbacks=stop_at_4)
    assert read_curves(stopped)[-1]["step"] == 4
    assert_same_run(train_small(stopped, steps=6, epochs=3, resume=True), whole)
