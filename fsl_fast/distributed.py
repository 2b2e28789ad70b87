"""Several processes on one job, as torchrun starts them. For a process on its own, each function does the plain thing.

All processes hold the same state and take the same branches. Only the first, the leader, writes to the job's folder.
"""

from __future__ import annotations

import os
import uuid
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fsl_fast.common.errors import InputError, out_of_memory
from fsl_fast.common.progress import logger
from fsl_fast.common.team import Team

T = TypeVar("T")
R = TypeVar("R")

# In a study one process may wait days for another's run. A dead process is noticed by its closed connections.
PATIENCE = timedelta(days=20)

_together: ContextVar[bool] = ContextVar("together", default=False)


@contextmanager
def joined() -> Iterator[None]:
    """Within the block, `train`, `evaluate` and `study` share their work among the processes that torchrun started.

    Every process must make the same calls.

    Example:
        with fsl_fast.distributed.joined():
            fsl_fast.train("miniimagenet", "runs/rfs")
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    backend = "gloo"
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
        if int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus:  # NCCL refuses two processes on one GPU
            backend = "cpu:gloo,cuda:nccl"
    store, own, count = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still holds the addresses of the dead processes.
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    dist.init_process_group(backend, store=store, rank=own, world_size=count, timeout=PATIENCE)
    was_disabled, logger.disabled = logger.disabled, logger.disabled or dist.get_rank() > 0
    try:
        with _working(together=True):
            yield
            wait()
    finally:
        logger.disabled = was_disabled
        dist.destroy_process_group()


@contextmanager
def _working(together: bool) -> Iterator[None]:
    token = _together.set(together)
    try:
        yield
    finally:
        _together.reset(token)


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if out_of_memory(error):
            raise
        raise InputError(
            f"Process {rank()} lost touch with another ({str(error).splitlines()[0]}). "
            "Start the job again to continue it; `train` needs `resume=True`."
        ) from error


def rank() -> int:
    return dist.get_rank() if _together.get() else 0


def size() -> int:
    return dist.get_world_size() if _together.get() else 1


def leads() -> bool:
    return rank() == 0


def gather(value: T) -> list[T]:
    """Each process's value, in order of rank. Tensors must be on the CPU."""
    values: list[Any] = [value] * size()
    if len(values) > 1:
        with _exchanging():
            dist.all_gather_object(values, value)
    return values


def team() -> Team:
    return Team(rank(), size(), gather)


def wait() -> None:
    gather(None)


def require_same(what: str, value: object) -> None:
    values = gather(value)
    if others := [str(number) for number, found in enumerate(values) if found != values[0]]:
        raise InputError(f"Process {', '.join(others)} has other {what} than process 0: give every machine the same.")


def by_leader(work: Callable[[], T]) -> T:
    """What `work` returns, or the mistake that it finds, in all processes. The leader runs it, as if on its own."""
    if size() == 1:
        return work()
    outcome: Any = None
    if leads():
        try:
            with _working(together=False):
                outcome = work()
        except InputError as error:
            outcome = error
    if isinstance(outcome := gather(outcome)[0], InputError):
        raise outcome
    return outcome


@contextmanager
def held_by_leader(context: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """The leader enters the context, such as a folder's lock. All processes enter and leave the block together."""
    with ExitStack() as stack:
        by_leader(lambda: stack.enter_context(context()))
        yield
        wait()


def share_out(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`work` of each item, done by whichever process is free next, as if that were on its own."""
    if size() == 1:
        return list(map(work, items))
    counter, store, own = by_leader(uuid.uuid4).hex, dist.distributed_c10d._get_default_store(), {}
    with _working(together=False):
        while (place := store.add(counter, 1) - 1) < len(items):
            own[place] = work(items[place])
    done = ChainMap(*gather(own))
    return [done[place] for place in range(len(items))]


def average_gradients(parameters: Sequence[Tensor], loss: Tensor) -> Tensor:
    """Replace each gradient by its mean over the processes, and return the mean loss.

    DistributedDataParallel would overlap this with the backward pass, but does not support the `torch.autograd.grad`
    of MAML's and ATA's inner loops.
    """
    if size() == 1:
        return loss
    loss, gradients = loss.detach().clone(), []
    for parameter, *used in zip(parameters, *gather([one.grad is not None for one in parameters]), strict=True):
        if any(used):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
    _exchange([loss, *gradients], lambda flat: dist.all_reduce(flat.div_(size())))
    return loss


def copy_from_leader(tensors: Iterable[Tensor]) -> None:
    if size() > 1:
        _exchange(list(tensors), lambda flat: dist.broadcast(flat, 0))


@torch.no_grad()
def _exchange(tensors: list[Tensor], collective: Callable[[Tensor], object]) -> None:
    """In place, and in one message for each dtype."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.flatten() for tensor in alike])
        with _exchanging():
            collective(flat)
        for tensor, piece in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(piece.view(tensor.shape))
