"""The head solvers against scikit-learn and torch.optim."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression, Ridge
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsl_fast import Episodes, ops
from fsl_fast.common.devices import solver_dtype
from fsl_fast.ops import linear_head
from fsl_fast.ops.draws import draw_order, draw_start
from fsl_fast.ops.logistic_logits import fit_logistic
from fsl_fast.ops.ridge_logits import fit_ridge
from fsl_fast.ops.sgd_logits import cosine_input, fit_sgd
from python_tests.ops import plain
from python_tests.ops.cases import make_episodes, relative_error

pytestmark = pytest.mark.usefixtures("each_backend")


def clustered(shots, width, scale=1.0):
    """One episode over non-negative, correlated features whose classes overlap."""
    labels = torch.arange(len(shots)).repeat_interleave(torch.tensor(shots))
    everyone = torch.cat([labels, torch.randint(len(shots), (20,))])
    shared = torch.randn(len(everyone), 6) @ torch.randn(6, width) / 3
    bank = (0.4 * torch.randn(len(shots), width)[everyone] + shared + torch.randn(len(everyone), width) + 1).relu()
    rows = torch.arange(len(bank))[None]
    return scale * bank, Episodes(rows[:, : len(labels)], labels[None], rows[:, len(labels) :], len(shots))


def parts(bank, episodes):
    return bank[episodes.support[0]].double(), episodes.labels[0], bank[episodes.query[0]].double()


SHAPES = pytest.mark.parametrize(
    ("shots", "width", "scale"),
    [
        pytest.param([5] * 5, 640, 0.03, id="unit-length"),
        pytest.param([5] * 5, 640, 10.0, id="raw"),
        pytest.param([1, 9, 2], 33, 1.0, id="unequal"),
        pytest.param([50] * 5, 20, 3.0, id="50-shot-inseparable"),
        pytest.param([1] * 94, 100, 1.0, id="94-way"),
        pytest.param([50] * 94, 48, 1.0, id="94-way-50-shot", marks=pytest.mark.full),
    ],
)


@SHAPES
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_logistic_matches_scikit_learn(shots, width, scale):
    bank, episodes = clustered(shots, width, scale)
    support, labels, query = parts(bank, episodes)
    model = LogisticRegression(C=0.7, solver="newton-cg", tol=1e-12, max_iter=1000).fit(support.numpy(), labels.numpy())
    wanted = torch.from_numpy(model.predict_proba(query.numpy()))
    assert relative_error(ops.logistic_logits(bank, episodes, 0.7)[0].softmax(-1), wanted) < 1e-5


def test_two_classes_match_scikit_learn_at_twice_c():
    bank, episodes = clustered([4, 7], 12)
    support, labels, query = parts(bank, episodes)
    model = LogisticRegression(C=2.0, solver="newton-cg", tol=1e-12).fit(support.numpy(), labels.numpy())
    assert_close(
        ops.logistic_logits(bank, episodes)[0].softmax(-1), torch.from_numpy(model.predict_proba(query.numpy())).float()
    )


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_fitted_logistic_weights_are_stationary(scale):
    support, labels, _ = parts(*clustered([5, 3, 8], 40, scale))
    weight, bias = (tensor.requires_grad_() for tensor in fit_logistic(support, labels, 3))
    F.cross_entropy(support @ weight.T + bias, labels, reduction="sum").backward()
    assert relative_error(-weight.grad, weight) < 1e-5
    assert bias.grad.abs().max() < 1e-8


@SHAPES
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_ridge_matches_scikit_learn(shots, width, scale):
    bank, episodes = clustered(shots, width, scale)
    support, labels, query = parts(bank, episodes)
    wanted = Ridge(alpha=0.3).fit(support.numpy(), F.one_hot(labels).double().numpy()).predict(query.numpy())
    assert relative_error(ops.ridge_logits(bank, episodes, 0.3)[0], torch.from_numpy(wanted)) < 1e-6


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize(
    ("shots", "width", "epochs", "settings"),
    [
        pytest.param([5] * 5, 64, 100, {}, id="700-steps"),
        pytest.param([2, 1, 1], 9, 1, {}, id="first-step"),
        pytest.param([2, 1, 1], 9, 2, {}, id="second-step"),
        pytest.param([9, 4], 5, 4, {"batch": 5, "lr": 0.1, "dampening": 0.0, "weight_decay": 0.1}, id="narrow"),
        pytest.param([2, 2], 9, 4, {"batch": 99, "momentum": 0.0}, id="no-momentum"),
        pytest.param([1] * 201, 8, 1, {"batch": 50}, id="201-way"),
    ],
)
def test_sgd_takes_the_steps_of_torch_optim(shots, width, epochs, settings, cosine):
    bank, episodes = clustered(shots, width)
    start = torch.randn(1, len(shots), width + 1) / width**0.5
    order = torch.rand(1, epochs, sum(shots)).argsort()
    wanted = plain.sgd_head(*parts(bank, episodes), start[0].double(), order[0], cosine, **settings)
    found = ops.sgd_logits(bank, episodes, cosine, epochs, start=start, order=order, **settings)
    assert relative_error(found[0], wanted) < 1e-6


def test_seeds_alone_decide_start_and_order():
    bank, episodes = torch.randn(31, 20), make_episodes([3, 2, 2], 4, count=3)
    start = draw_start(episodes.seeds, episodes.labels, 3, 20)
    order = torch.stack([draw_order(episodes.seeds, epoch, 7) for epoch in range(5)], 1)
    seeded = ops.sgd_logits(bank, episodes, epochs=5)
    unseeded = Episodes(episodes.support, episodes.labels, episodes.query, 3)
    zero = Episodes(episodes.support, episodes.labels, episodes.query, 3, torch.zeros(3, dtype=torch.int64))
    assert_close(ops.sgd_logits(bank, unseeded, epochs=5, start=start, order=order), seeded)
    assert torch.equal(ops.sgd_logits(bank, unseeded, epochs=5), ops.sgd_logits(bank, zero, epochs=5))
    assert relative_error(ops.sgd_logits(bank, unseeded, epochs=5), seeded) > 0.1


def test_draws_are_uniform_and_independent():
    seeds = torch.cat([torch.arange(1000), torch.arange(1, 1001) << 32])
    start = draw_start(seeds, torch.arange(2).expand(2000, 2), 2, 16).flatten(1) * 4
    assert_close(start.histc(10, -1, 1) / start.numel(), torch.full((10,), 0.1).double(), atol=0.005, rtol=0)
    assert (start.T.corrcoef() - torch.eye(34)).abs().max() < 0.1
    assert len(start.unique(dim=0)) == 2000
    firsts = 5 * draw_order(seeds, 0, 5)[:, 0] + draw_order(seeds, 1, 5)[:, 0]
    assert_close(firsts.bincount() / 2000, torch.full((25,), 0.04), atol=0.016, rtol=0)


@pytest.mark.parametrize(
    ("solve", "fit", "prepare"),
    [
        (ops.logistic_logits, fit_logistic, torch.clone),
        (ops.ridge_logits, fit_ridge, torch.clone),
        (
            lambda *given: ops.sgd_logits(*given, cosine=True, epochs=4),
            lambda *given: fit_sgd(*given, torch.tensor(0), cosine=True, epochs=4),
            cosine_input,
        ),
    ],
    ids=["logistic_logits", "ridge_logits", "sgd_logits"],
)
def test_one_support_fits_to_the_same_scores(solve, fit, prepare):
    bank, episodes = clustered([3, 1, 4], 30)
    weight, bias = fit(bank[episodes.support[0]], episodes.labels[0], 3)
    assert_close(prepare(bank[episodes.query[0]]) @ weight.mT + bias, solve(bank, episodes)[0])


class Dtypes(TorchDispatchMode):
    """Notes the dtype of every result."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.seen |= {tensor.dtype for tensor in tree_leaves(result) if torch.is_tensor(tensor)}
        return result


@pytest.mark.parametrize("each_backend", ["reference"], indirect=True)
class TestWhereFloat64IsSlow:
    @pytest.fixture(autouse=True)
    def on_such_a_device(self, monkeypatch):
        monkeypatch.setattr(linear_head, "solver_dtype", lambda device: torch.float32)

    @pytest.mark.parametrize(("shots", "width"), [([5] * 5, 640), ([1, 9, 2], 33), ([50] * 5, 20), ([1] * 30, 100)])
    @pytest.mark.parametrize(
        ("solve", "offset"),
        [
            (ops.logistic_logits, 100),
            (partial(ops.logistic_logits, c=30.0), 0),
            (partial(ops.ridge_logits, penalty=0.1), 100),
            (partial(ops.sgd_logits, epochs=5), 0),
            (partial(ops.sgd_logits, cosine=True, epochs=5), 0),
        ],
        ids=["logistic_logits", "logistic_logits-c=30", "ridge_logits", "sgd_logits", "sgd_logits-cosine"],
    )
    def test_float32_alone_gives_the_scores_of_float64(self, solve, offset, shots, width):
        bank, episodes = clustered(shots, width)
        bank = F.normalize(bank) + offset
        with Dtypes() as dtypes:
            found = solve(bank, episodes)
        assert torch.float64 not in dtypes.seen
        assert relative_error(found, solve(bank.double(), episodes)) < 2e-5

    @pytest.mark.parametrize("solve", [ops.logistic_logits, ops.ridge_logits])
    def test_an_ill_conditioned_solve_still_takes_float64(self, solve):
        bank, episodes = clustered([5] * 5, 640, scale=1000.0)
        assert relative_error(solve(bank, episodes), solve(bank.double(), episodes)) < 1e-6

    @pytest.mark.parametrize(
        "fit",
        [fit_logistic, fit_ridge, partial(fit_sgd, seeds=torch.tensor(0), epochs=2)],
        ids=["logistic_logits", "ridge_logits", "sgd_logits"],
    )
    def test_autocast_does_not_halve_a_fit(self, fit):
        support, labels = torch.randn(8, 30), torch.arange(8) % 3
        with torch.autocast("cpu", torch.bfloat16):
            found = fit(support, labels, 3)
        assert_close(found, fit(support, labels, 3), rtol=0, atol=0)

    @pytest.mark.parametrize(
        ("device", "capability", "products", "dtype"),
        [
            ("cpu", None, "ieee", torch.float64),
            ("mps", None, "ieee", torch.float32),
            ("cuda", (9, 0), "ieee", torch.float64),
            ("cuda", (8, 9), "ieee", torch.float32),
            ("cuda", (8, 9), "tf32", torch.float64),
        ],
    )
    def test_which_devices_those_are(self, device, capability, products, dtype, monkeypatch):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=products))
        assert solver_dtype(torch.device(device)) is dtype
