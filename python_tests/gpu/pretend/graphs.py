"""Graph capture. As on a GPU, a capture computes nothing, and a replay repeats its kernels on the same memory.

So whatever Python decided during the capture stays frozen, and gives a wrong result if it should have changed.
"""

import threading
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

from python_tests.gpu.pretend import generators
from python_tests.gpu.pretend.tensors import poison, tensors_in

_thread = threading.local()


def capturing():
    """The graph that this thread is capturing, or None."""
    return getattr(_thread, "graph", None)


def _memory(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class CUDAGraph:
    replays = 0  # of all graphs

    def __init__(self, keep_graph=False):
        self.reset()

    def reset(self):
        self.launches = []  # (kernel, args, kwargs, the results that it must fill)
        self.generators = {generators.default._cdata: generators.default}
        self.before = {}  # by address: each piece of memory that existed before the capture, and a copy of it
        self.made = {}  # by address: the tensors that the capture allocated

    def pool(self):
        return 0, 0

    def register_generator_state(self, generator):
        self.generators[generator._cdata] = generator

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if torch.cuda.current_stream() is torch.cuda.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self.states = [(generator, generator.get_state()) for generator in self.generators.values()]
        _thread.graph = self

    def record(self, kernel, args, kwargs):
        """Runs the kernel, since only that tells its results' shapes. `capture_end` undoes it."""
        if (generator := kwargs.get("generator")) is not None and generator._cdata not in self.generators:
            raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
        given = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors_in((*args, *kwargs.values()))}
        for address, tensor in given.items():
            if address not in self.before and address not in self.made:
                self.before[address] = _memory(tensor), _memory(tensor).clone()
        result = kernel(*args, **kwargs)
        new = {}
        for place, tensor in enumerate(tensors_in([result])):
            if (address := tensor.untyped_storage().data_ptr()) not in given:
                new[place] = self.made[address] = tensor.detach()
        self.launches.append((kernel, args, kwargs, new))
        return result

    def capture_end(self):
        _thread.graph = None
        with _disable_current_modes(), torch.inference_mode():
            for memory, content in self.before.values():
                memory.copy_(content)
            for tensor in self.made.values():
                poison(tensor)
        for generator, state in self.states:
            generator.set_state(state)
        self.before = {}

    def replay(self):
        CUDAGraph.replays += 1
        with _disable_current_modes(), torch._C._DisableAutocast(), torch.inference_mode():
            for kernel, args, kwargs, new in self.launches:
                results = tensors_in([kernel(*args, **kwargs)])
                for place, tensor in new.items():
                    tensor.copy_(results[place])


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    torch.cuda.synchronize()  # as torch's own does
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()
