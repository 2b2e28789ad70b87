"""A training step as a CUDA graph: one launch in place of hundreds."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fsl_fast.common.errors import out_of_memory
from fsl_fast.common.parts import host_random_state
from fsl_fast.common.progress import logger

Outputs = Sequence[Tensor | None]
Step = Callable[..., Outputs]
State = Callable[[], Iterable[Tensor]]

# Of what a step changes. A replay runs the same kernels, so only the order of atomic sums differs.
TOLERANCE = 0.05


class CudaGraphStep:
    """Takes a step from a graph, of which it keeps one for each shape of the inputs and each choice of options.

    Each graph is checked against an eager step before it is used. After one that fails, all steps are eager.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)  # a graph keeps the cuBLAS workspace of its stream, so it stays there
        self.pool = torch.cuda.graph_pool_handle()  # its graphs never run at once, and so share their memory
        self.graphs: dict[Hashable, _Graph] = {}
        self.checked: set[Hashable] = set()
        self.failed = False

    def take(self, step: Step, state: State, inputs: Any, *options: Hashable) -> Outputs:
        """The outputs of `step(inputs, *options)`, which the next call may overwrite.

        `inputs` is a tensor, or an object whose attributes hold tensors. `step` must do the same work every time, and
        keep all that it changes in the tensors that `state()` lists. Neither is kept here: a cycle with their owner
        would hold the graphs' memory until Python next collects garbage.
        """
        key = *options, *(tensor.shape for tensor in _tensors_in(inputs))
        with _on(self.stream):
            if key in self.graphs and key not in self.checked:
                with self._falling_back():
                    self._check(partial(self.graphs[key], inputs), partial(step, inputs, *options), state)
                    self.checked.add(key)
            if key in self.graphs:
                return self.graphs[key](inputs)
            outputs = step(inputs, *options)  # before any capture, which could not hold compiling or timing
            if not self.failed:
                with self._falling_back():
                    self.graphs[key] = _Graph(step, copy.deepcopy(inputs), options, self.pool)
            return outputs

    def _check(self, replay: Callable[[], Outputs], eager: Callable[[], Outputs], state: State) -> None:
        """On the step after the captured one, which shows a value that the graph has frozen."""
        wanted, found = (self._tried(take_step, state) for take_step in (eager, replay))
        if not _agree(found, wanted):
            raise RuntimeError("its results differ from an eager step's")

    @contextmanager
    def _falling_back(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a fault of the step itself comes again in the eager one
            self.failed = True
            self.graphs.clear()
            reason = "it needs more memory" if out_of_memory(error) else _first_cause(error)
            logger.warning(f"Steps will run without a CUDA graph, which is slower: {reason}")

    def _tried(self, take_step: Callable[[], Outputs], state: State) -> list[Tensor]:
        """The step's outputs, and how it changed the state, which is then put back."""
        kept = [(tensor.detach(), tensor.detach().clone()) for tensor in state()]
        try:
            with torch.random.fork_rng([self.device]):
                outputs = [output.clone() for output in take_step() if output is not None]
            return outputs + [now.float() - before.float() for now, before in kept]
        finally:
            for tensor, before in kept:
                tensor.copy_(before)


class _Graph:
    def __init__(self, step: Step, inputs: Any, options: tuple[Hashable, ...], pool: Any) -> None:
        self.graph, self.inputs = torch.cuda.CUDAGraph(), _tensors_in(inputs)
        stream, drawn = torch.cuda.current_stream(), host_random_state()
        try:
            # Other threads, such as NCCL's, go on calling CUDA meanwhile.
            with torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"):
                self.outputs = step(inputs, *options)
        except Exception:
            _recover(pool, stream)
            raise
        if host_random_state() != drawn:
            raise RuntimeError("the step draws random numbers on the CPU")

    def __call__(self, inputs: Any) -> Outputs:
        for captured, new in zip(self.inputs, _tensors_in(inputs), strict=True):
            captured.copy_(new)
        self.graph.replay()
        return self.outputs


def _recover(pool: Any, stream: torch.cuda.Stream) -> None:
    """When CUDA refuses a capture, torch's allocator and generator still believe in it, until another one succeeds."""
    with suppress(RuntimeError):  # it ended in good order
        torch._C._cuda_endAllocateToPool(stream.device.index, pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
        torch.zeros(1, device=stream.device)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for member in getattr(value, "__dict__", {}).values() for tensor in _tensors_in(member)]


def _first_cause(error: BaseException) -> str:
    """Ending a broken capture raises too, and says less."""
    return _first_cause(error.__context__) if error.__context__ else f"{error}".partition("\n")[0] or repr(error)


def _agree(found: list[Tensor], wanted: list[Tensor]) -> bool:
    """A tensor that should be zero holds only rounding, so each is judged by at least the usual size."""
    pairs = [(a.float().nan_to_num(0, 0, 0), b.float().nan_to_num(0, 0, 0)) for a, b in zip(found, wanted, strict=True)]
    errors, sizes = torch.stack([(a - b).norm() for a, b in pairs]), torch.stack([b.norm() for _, b in pairs])
    alike = torch.stack([a.isfinite().all() == b.isfinite().all() for a, b in zip(found, wanted, strict=True)])
    return bool((alike & (errors <= TOLERANCE * sizes.clamp(min=sizes.median()))).all())


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    """After the work that the current stream has queued, and before what it queues next."""
    outer = torch.cuda.current_stream(stream.device)
    if outer == stream:
        yield
        return
    stream.wait_stream(outer)
    with torch.cuda.stream(stream):
        yield
    outer.wait_stream(stream)


@contextmanager
def timed_convolutions(wanted: bool) -> Iterator[None]:
    """cuDNN times its algorithms for each new shape, which takes seconds in all, and keeps the fastest."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = before or (wanted and not torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
