"""The GPU's random numbers, which leave the CPU's stream as it was."""

import functools

import torch

from python_tests.gpu.pretend.tensors import CPU, GPU

CpuGenerator = torch.Generator
_on_gpu = set()  # addresses, since a generator comes back from the dispatcher as another Python object


class _AnyGenerator(type(CpuGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, CpuGenerator)


class Generator(CpuGenerator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")

    def __init__(self, device="cpu"):
        if torch.device(device).type == "cuda":
            _on_gpu.add(self._cdata)
        else:
            _on_gpu.discard(self._cdata)  # an earlier one may have had this address

    @property
    def device(self):
        return GPU if self._cdata in _on_gpu else CPU


default = Generator("cuda")


def check(generator, for_gpu):
    if generator is not None and (generator._cdata in _on_gpu) != for_gpu:
        wanted, found = ("cuda", "cpu") if for_gpu else ("cpu", "cuda")
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")


@functools.cache
def form_with_generator(op):
    """The overload that takes a random op's arguments and a generator, or None if the op draws nothing."""
    if torch.Tag.nondeterministic_seeded in op.tags:
        wanted = {argument.name for argument in op._schema.arguments} | {"generator"}
        for form in (op, *(getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())):
            if {argument.name for argument in form._schema.arguments} == wanted:
                return form
    return None
