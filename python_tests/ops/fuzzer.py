"""Calls at the extension's boundary, each of which must give a right result or raise.

A round draws an op, with sizes that are often 0 or 1, and holds its result and gradients to the reference in float64.
Each kernel call that this made is then repeated with one argument spoilt, and must be refused or change nothing.
"""

import random
from collections import Counter
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from fsl_fast import InputError, heads, ops
from fsl_fast.ops import cpu, dispatch, native
from fsl_fast.ops.rows import row_gram, row_products, row_sums
from python_tests.ops import plain
from python_tests.ops.cases import lay_out, relative_error

SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 65]
FEW = SIZES[:9]
HUGE = [2**31, 2**32 + 1, 2**40, 2**62]
DTYPES = [torch.float16, torch.float32, torch.float64, torch.int8, torch.int32, torch.int64]
INDICES = (torch.int32, torch.int64)
SPOILT_FOR_EACH = 10


class Draw(random.Random):
    def values(self, *shape):
        return lay_out(self.choice(["contiguous", "padded", "stepped", "transposed"]), torch.randn(shape))

    def maps(self, batch, channels, height, width):
        return self.values(batch, height, width, channels).permute(0, 3, 1, 2)

    def flip(self):
        return self.random() < 0.5

    def episodes(self):
        count, ways, rows = self.choice(FEW), self.randint(1, 7), self.randint(1, 40)
        labels = torch.cat([torch.arange(ways).repeat(count, 1), torch.randint(ways, (count, self.choice(FEW)))], 1)
        labels = labels[:, torch.randperm(labels.shape[1])]
        query = torch.randint(rows, (count, self.choice(SIZES)))
        return ops.Episodes(torch.randint(rows, labels.shape), labels, query, ways, torch.randint(99, (count,))), rows

    def ending(self):
        return {"slope": self.choice([0.0, 0.1, 1.0]), "pool": self.choice(["none", "floor", "ceil", "overlapping"])}


# Each gives a function, and the floating-point tensors that it takes.


def prototype_logits(draw):
    (episodes, rows), metric = draw.episodes(), draw.choice(["euclidean", "cosine"])
    return lambda x: ops.prototype_logits(x, episodes, metric), [draw.values(rows, draw.choice(SIZES)) + 3]


def transduce(draw):
    (episodes, rows), count, size, passes = draw.episodes(), draw.randint(1, 3), draw.choice(SIZES), draw.choice(FEW)
    banks = [draw.values(rows, draw.choice(SIZES)) + 3 for _ in range(count)]

    @torch.no_grad()  # its gradient is the reference's
    def run(weight, bias, *banks):
        return ops.transduce(banks[:count], banks[count:], weight, bias, episodes, passes)

    return run, [0.1 * torch.randn(size), torch.randn(()), *banks, *[draw.values(rows, size) for _ in banks]]


def dn4_logits(draw):
    (episodes, rows), k = draw.episodes(), draw.choice(FEW)
    return lambda x: ops.dn4_logits(x, episodes, k), [draw.values(rows, draw.choice(SIZES[:12]), draw.choice(SIZES))]


def solver(draw):
    (episodes, rows), width, epochs = draw.episodes(), draw.choice(SIZES), draw.randint(0, 2)
    count, items = episodes.support.shape
    given = {
        "start": torch.randn(count, episodes.ways, width + 1),
        "order": torch.randint(items, (count, epochs, items)),
    }
    schedule = {"cosine": draw.flip(), "epochs": epochs, "batch": draw.choice([*FEW, 2**62])}
    solve, options = draw.choice(
        [
            (ops.logistic_logits, {}),
            (ops.ridge_logits, {}),
            (ops.sgd_logits, schedule),
            (ops.sgd_logits, schedule | given),
        ]
    )
    return lambda x: solve(x, episodes, **options), [draw.values(rows, width)]


def tim_logits(draw):
    (episodes, rows), metric = draw.episodes(), draw.choice(["euclidean", "cosine"])
    head = heads.create("alpha-tim", alpha=draw.choice([1, 0.5, 3]), steps=draw.randint(0, 3), metric=metric)
    return lambda x: head([x], episodes), [draw.values(rows, draw.choice(SIZES[3:]))]


def row_kernels(draw):
    (episodes, rows), width, k = draw.episodes(), draw.choice([*SIZES, 100]), draw.choice(SIZES[:12])
    places, centred = episodes.query, draw.flip()

    @torch.no_grad()
    def run(bank, vectors, weights, origin):
        origin = origin if centred else None
        found = *row_products(bank, places, vectors, origin), row_sums(bank, places, weights, origin)
        return torch.cat([one.flatten() for one in (*found, row_gram(bank, places))])

    others = (k, width), (k, places.shape[1]), (1, width)
    return run, [draw.values(rows, width), *(draw.values(len(places), *shape) for shape in others)]


def linear_bn_relu(draw):
    rows, training = draw.choice(SIZES), draw.flip()
    inputs, outputs = draw.choice([(130, 127), *[(draw.choice(SIZES), draw.choice(SIZES))] * 7])
    running = torch.randn(outputs), torch.rand(outputs)

    def run(x, *parameters):
        return ops.linear_bn_relu(x, *parameters, *[one.to(x, copy=True) for one in running], training, eps=0.1)

    return run, [draw.values(rows, inputs), draw.values(outputs, inputs), *torch.randn(3, outputs)]


def conv3x3(draw):
    batch, sides = draw.choice(FEW), draw.choices(SIZES[:13], k=2)
    (inputs, outputs), ending, tile = draw.choices(SIZES, k=2), draw.ending(), draw.choice(cpu.conv3x3.TILES)
    tensors = [draw.maps(batch, inputs, *sides), draw.maps(outputs, inputs, 3, 3) / 8, torch.randn(outputs)]
    # Winograd's rounding can move a ReLU's gate or a pooling's winner, so gradients are of the convolution alone.
    differentiated = draw.flip()

    def run(*tensors):
        with mock.patch.object(cpu.conv3x3, "tile_for", lambda *_: tile), torch.set_grad_enabled(differentiated):
            return ops.conv3x3(*tensors, **({} if differentiated else ending))

    return run, [*tensors, draw.maps(batch, outputs, *sides)][: draw.randint(2, 4)]


def bn_pool_relu(draw):
    shape, ending = (draw.choice(FEW), draw.choice(SIZES), *draw.choices(SIZES[:12], k=2)), draw.ending()

    def run(z, gamma, beta, skip=None):
        return ops.bn_pool_relu(z, gamma, beta, skip=skip, eps=0.1, **ending)

    return run, [draw.maps(*shape), *torch.randn(2, shape[1]), draw.maps(*shape)][: draw.randint(3, 4)]


def resize(draw):
    height, width, other = draw.choices(SIZES[1:], k=3)
    image = torch.randint(256, (height, width, 3), dtype=torch.uint8)
    size = (other, width) if draw.flip() else (height, other)

    def run():
        if dispatch.current_backend() == "reference":
            return plain.resize(image, *size).double()
        native.call("resize", image, found := image.new_zeros(*size, 3))
        return found.double()

    return run, []


OPS = [prototype_logits, transduce, dn4_logits, solver, solver, linear_bn_relu, conv3x3, bn_pool_relu, resize]
OPS += [tim_logits, row_kernels]


def results_of(run, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = run(*leaves)
    if not output.requires_grad:
        return [output]
    upstream = torch.arange(output.numel()).sin().view(output.shape).to(output)
    return [output, *torch.autograd.grad(output, leaves, upstream, materialize_grads=True)]


def copied(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def resized(tensor, axis, size):
    """Cut short, or padded with zeros."""
    other, kept = tensor.new_zeros(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]), min(size, tensor.shape[axis])
    other.narrow(axis, 0, kept).copy_(tensor.narrow(axis, 0, kept))
    return other


def stretched(tensor, axis, size):
    """An axis of any size, in the memory of one slice."""
    if size * max(1, resized(tensor, axis, 1).numel()) >= 2**60:  # torch cannot count such a tensor's bytes
        size = 2**31
    return resized(tensor, axis, 1).expand(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])


def means_another_call(name, leaves, place, axis, size):
    """Whether an axis is one that no other argument restates, so that changing it asks a different, fair question."""
    tensor = leaves[place]
    if name in ("conv3x3", "bn_pool_relu", "bn_pool_relu_backward"):
        pooled = [leaf for leaf in leaves if isinstance(leaf, bool)][-1]
        optional = {"conv3x3": (3, 4), "bn_pool_relu": (4,), "bn_pool_relu_backward": (5,)}[name]
        near = abs(size - tensor.shape[axis]) <= 2  # an odd side is pooled down or up
        return (place in optional and axis == 0) or (pooled and tensor.ndim == 4 and axis in (1, 2) and near)
    if name.startswith("bn_overlap"):
        return tensor.ndim == 4 and axis in (1, 2) and abs(size - tensor.shape[axis]) <= 1
    if name.startswith("row_"):
        return (place, axis) == ((0, 1) if name == "row_gram" else (3, 0)) or (place, axis) == (0, 0)
    if name == "resize":
        return axis < 2
    if name == "transduce":
        return axis == 1 and place < (len(leaves) - 8) // 2
    if name == "dn4_logits_backward":
        return (place, axis) == (4, 4)
    if name == "sgd_logits" and place in (6, 7):
        return axis == 0
    return name.endswith("_logits") and place == 0 and axis == tensor.ndim - 1


def spoil(draw, name, leaves):
    """Change the list in one way, and name that."""
    tensors = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
    place = draw.choice(tensors)
    tensor = leaves[place]
    axis = draw.randrange(tensor.ndim)
    kind = draw.choice(["size", "size", "size", "huge", "all huge", "layout", "dtype", "axes", "index", "number"])
    if kind == "size":
        size = max(0, draw.choice([0, 1, tensor.shape[axis] - 1, tensor.shape[axis] + 1, 2 * tensor.shape[axis]]))
        if means_another_call(name, leaves, place, axis, size):
            return spoil(draw, name, leaves)
        leaves[place] = resized(tensor, axis, size)
    elif kind == "huge":
        leaves[place] = stretched(tensor, axis, draw.choice(HUGE))
    elif kind == "all huge":  # so that the shapes still agree
        size = draw.choice(HUGE)
        for other in tensors:
            if tensor.shape[axis] in leaves[other].shape:
                leaves[other] = stretched(leaves[other], leaves[other].shape.index(tensor.shape[axis]), size)
    elif kind == "layout":
        order = draw.sample(range(tensor.ndim - 1), tensor.ndim - 1)
        order.insert(draw.choice([axis, *[tensor.ndim - 1] * 3]), tensor.ndim - 1)
        room = tensor.new_zeros([tensor.shape[a] + 2 for a in order]).permute(*map(order.index, range(tensor.ndim)))
        leaves[place] = room[(slice(1, -1),) * tensor.ndim].copy_(tensor)
    elif kind == "dtype":
        leaves[place] = tensor.to(draw.choice([dtype for dtype in DTYPES if dtype != tensor.dtype]))
    elif kind == "axes":
        leaves[place] = draw.choice([tensor.unsqueeze(axis), resized(tensor, axis, 1).squeeze(axis)])
    elif kind == "index":
        indices = [leaves[p] for p in tensors if leaves[p].dtype in INDICES and leaves[p].ndim > 1]
        if not (indices := [one.view(-1) for one in indices if one.numel()]):
            return spoil(draw, name, leaves)
        chosen = draw.choice(indices)
        extremes = torch.iinfo(chosen.dtype)
        chosen[draw.randrange(len(chosen))] = draw.choice([-1, 1000, 2**31 - 1, extremes.min, extremes.max])
    else:
        if not (numbers := [p for p, leaf in enumerate(leaves) if type(leaf) is int]):
            return spoil(draw, name, leaves)
        place = draw.choice(numbers)
        is_batch = name == "sgd_logits" and place == numbers[-1]  # which may be any size
        leaves[place] = draw.choice([-1, -(2**63), *([] if is_batch else [*HUGE, 2**63 - 1])])
    return f"{kind} of argument {place}"


def assert_same(found, wanted, tolerance, context):
    assert found.shape == wanted.shape, context
    assert not found.numel() or relative_error(found, wanted, scale=wanted.numel() ** 0.5) <= tolerance, context


def fuzz(call, calls, seed):
    """Make at least this many calls to `call`, a stand-in for `native.call`. Returns their count by outcome."""
    draw, outcomes = Draw(seed), Counter()
    torch.manual_seed(seed)

    def counted(name, *arguments):
        outcomes[name, "made"] += 1
        call(name, *arguments)
        outcomes[name, "answered"] += 1

    def recorded(name, *arguments):
        leaves, structure = pytree.tree_flatten(arguments)
        before = [copied(leaf) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        counted(name, *arguments)
        made.append((name, structure, before, [copied(leaf) if torch.is_tensor(leaf) else leaf for leaf in leaves]))

    while sum(count for (_, outcome), count in outcomes.items() if outcome == "made") < calls:
        made, op = [], draw.choice(OPS)
        run, tensors = op(draw)
        try:
            with ops.backend("native"), mock.patch.object(native, "call", recorded):
                found = results_of(run, tensors)
        except InputError:
            continue
        with ops.backend("reference"):
            wanted = results_of(run, [tensor.double() for tensor in tensors])
        for one, other in zip(found, wanted, strict=True):
            assert_same(one, other, 1e-3, (op.__name__, [tensor.shape for tensor in tensors]))

        for name, structure, before, after in made * SPOILT_FOR_EACH:
            leaves = [copied(leaf) if torch.is_tensor(leaf) else leaf for leaf in before]
            change = spoil(draw, name, leaves)
            try:
                counted(name, *pytree.tree_unflatten(leaves, structure))
            except ValueError:
                continue
            context = name, change, [getattr(leaf, "shape", leaf) for leaf in leaves]
            assert not change.startswith(("huge", "all huge", "dtype", "axes", "number")), context
            for leaf, right in zip(leaves, after, strict=True):
                if torch.is_tensor(leaf) and leaf.is_floating_point() and leaf.shape == right.shape:
                    assert_same(leaf.nan_to_num(), right.nan_to_num().double(), 1e-5, context)
    return outcomes
