"""The ops under autograd, torch.func, torch.compile, autocast and export."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fsl_fast import ops
from python_tests.ops.calls import CALLS, layer, over_calls, train_layer
from python_tests.ops.cases import make_episodes, relative_error, with_gradients

ROWS = 9


def scoring(call):
    """(function, inputs)"""
    episodes = make_episodes([2, 1, 2], 3, rows=ROWS)
    return lambda bank: call.run(bank, episodes), [call.bank(ROWS)]


def evaluating():
    mean, var = torch.randn(5), torch.rand(5) + 0.5
    return lambda *p: ops.linear_bn_relu(*p, mean.to(p[0].dtype), var.to(p[0].dtype), False), layer()


DIFFERENTIABLE = {
    **{
        name: lambda call=call: scoring(call)
        for name, call in CALLS.items()
        if call.differentiable and name != "transduce-one-pass"
    },
    "linear_bn_relu-training": lambda: (train_layer, layer()),
    "linear_bn_relu-evaluating": evaluating,
    "convolution": lambda: (
        lambda x, weight, bias, skip: ops.conv3x3(x, weight, bias, skip, 0.1, "ceil"),
        [torch.randn(shape) for shape in [(2, 3, 3, 4), (2, 3, 3, 3), (2,), (2, 2, 3, 4)]],
    ),
    "normalisation": lambda: (
        lambda z, gamma, beta, skip: ops.bn_pool_relu(z, gamma, beta, skip=skip, slope=0.1, pool="floor"),
        [torch.randn(shape) for shape in [(2, 3, 3, 4), (3,), (3,), (2, 3, 3, 4)]],
    ),
}


@pytest.fixture(params=DIFFERENTIABLE)
def differentiable(request, seeded_and_native):
    run, inputs = DIFFERENTIABLE[request.param]()
    return run, [tensor.requires_grad_() for tensor in inputs]


def on_reference(run, *arguments):
    with ops.backend("reference"):
        return run(*arguments)


@pytest.mark.filterwarnings("ignore:Input #.* requires gradient and is not a double")
@pytest.mark.native
def test_gradcheck_of_the_kernels(differentiable):
    # Finite differences of a float32 function are coarse; test_accuracy.py holds these gradients to float64.
    assert gradcheck(*differentiable, eps=1e-3, atol=2e-2, rtol=2e-2)


def test_gradcheck_of_the_references_to_second_order(differentiable):
    run, inputs = differentiable
    inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    with ops.backend("reference"):
        assert gradcheck(run, inputs, fast_mode=True)
        assert gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.native
def test_double_backward_through_the_kernels(differentiable):
    run, inputs = differentiable

    def second():
        first = torch.autograd.grad((run(*inputs) / 10).sin().sum(), inputs, create_graph=True)
        return torch.cat([g.flatten() for g in torch.autograd.grad(sum(g.square().sum() for g in first), inputs)])

    assert relative_error(second(), on_reference(second)) < 1e-4


def test_function_transforms_and_forward_mode(differentiable):
    run, (first, *rest) = differentiable
    direction, upstream = torch.randn_like(first), torch.randn_like(run(first, *rest))

    def loss(x):
        return (run(x, *rest) * upstream).sum()

    (gradient,) = torch.autograd.grad(loss(first), first)
    assert_close(
        torch.func.vmap(torch.func.grad(loss))(torch.stack([direction, first]))[1], gradient, atol=1e-4, rtol=1e-4
    )
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(loss(forward_ad.make_dual(first, direction))).tangent
    assert_close(slope, (gradient * direction).sum(), atol=1e-3, rtol=1e-4)


@over_calls(lambda call: not call.differentiable)
def test_solvers_are_constants_to_autograd(call, each_backend):
    run, (bank,) = scoring(call)
    assert not run(bank.requires_grad_()).requires_grad
    assert_close(torch.func.grad(lambda x: run(x).square().sum() * x[0, 0])(bank)[0, 0], run(bank).square().sum())


class Recorder(TorchDispatchMode):
    """Keeps the arguments of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fsl_fast":
            self.calls[operator] = args
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "logistic_logits", "ridge_logits", "sgd_logits"])
@pytest.mark.native
def test_opcheck(name):
    run, inputs = DIFFERENTIABLE[name]() if name in DIFFERENTIABLE else scoring(CALLS[name])
    with Recorder() as recorder:
        output = run(*[tensor.requires_grad_() for tensor in inputs])
        if output.requires_grad and name != "transduce":  # whose backward is the reference's
            output.sum().backward()
    assert recorder.calls
    for operator, arguments in recorder.calls.items():
        forward = not operator.name().endswith("backward")
        leaves = tree_map_only(
            torch.Tensor,
            lambda t, forward=forward: t.detach().clone().requires_grad_(forward and t.requires_grad),
            arguments,
        )
        torch.library.opcheck(operator, leaves)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.native
def test_compiles_whole(compiler):
    episodes = make_episodes([2, 1, 2], 3, rows=12)

    def step(mean, var, *parameters):
        bank = ops.linear_bn_relu(*parameters, mean, var, True) + parameters[0][:, :1]
        return sum(
            call.run(bank.view(12, 4, 3) if name == "dn4_logits" else bank, episodes)
            for name, call in CALLS.items()
            if name != "transduce"
        )

    def run(function):
        running = torch.zeros(12), torch.ones(12)
        return *with_gradients(lambda *p: function(*running, *p), parameters, upstream), *running

    parameters, upstream = layer(outputs=12), torch.randn(2, 3, 3)
    assert_close(run(torch.compile(step, backend=compiler, fullgraph=True)), run(step), atol=1e-4, rtol=1e-4)


@over_calls()
def test_autocast_leaves_scores_in_float32(call, each_backend):
    run, (bank,) = scoring(call)
    with torch.autocast("cpu", torch.bfloat16):
        found = run(bank)
    assert_close(found, run(bank))


@pytest.mark.parametrize("width", [9, 140], ids=["narrow", "wide"])
@pytest.mark.native
def test_autocast_halves_the_layer_and_its_head_gets_gradients(width):
    episodes, upstream = make_episodes([2, 1, 2], 3), torch.randn(2, 3, 3)
    parameters = layer(31, width, width)

    def step(*parameters):
        with torch.autocast("cpu", torch.bfloat16):
            bank = train_layer(*parameters)
            assert bank.dtype == torch.bfloat16
            return ops.prototype_logits(bank, episodes)

    def exact(x, weight, *vectors):
        return ops.prototype_logits(train_layer(x, weight, *vectors), episodes)

    # From the same rounded inputs, which keeps most ReLUs on the same side.
    rounded = [(tensor.bfloat16() if tensor.ndim == 2 else tensor).double() for tensor in parameters]
    truth = on_reference(with_gradients, exact, rounded, upstream)
    found, plain = with_gradients(step, parameters, upstream), on_reference(with_gradients, step, parameters, upstream)
    for i in 0, 1, 2, 4, 5:  # not the bias, whose gradient is zero
        assert found[i].dtype == torch.float32
        assert relative_error(found[i], truth[i]) < min(0.05, 2 * relative_error(plain[i], truth[i]))


def test_export_records_the_reference(differentiable):
    run, inputs = differentiable
    module = type("Step", (torch.nn.Module,), {"forward": lambda self, *inputs: run(*inputs)})()
    program = torch.export.export(module, tuple(inputs))
    assert "fsl_fast" not in str(program.graph)
    assert_close(program.module()(*inputs), run(*inputs))
