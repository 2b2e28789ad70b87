"""Whether a call on a GPU goes to its kernel: only once the kernel has agreed with the reference on a call of its
class, and unless the reference was clearly faster.

A class of call keeps the dtypes, widths and options, and rounds the sizes that count examples.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from typing import Any, Literal

import torch

from fsl_fast.common.errors import out_of_memory
from fsl_fast.common.progress import logger
from fsl_fast.ops import dispatch, trials
from fsl_fast.ops.gpu import verdicts
from fsl_fast.ops.trials import Call, EpisodeSizes, Input

# The most numbers in an input. A check holds about ten such tensors in float64. A timing must outgrow the L2 cache.
CHECKED_NUMBERS, TIMED_NUMBERS = 2**22, 2**25
# The reference is chosen if it takes less than this share of the kernel's time.
CLEARLY_FASTER = 0.8
# A call that takes longer than this many seconds hides the host's work of launching it.
LONG_CALL = 5e-3
TIMING_SECONDS, TIMING_RUNS = 0.05, 7
KEPT_CHOICES = 4096

# The verdicts. Any other says what is wrong with the kernel.
KERNEL, SLOWER = "kernel", "the reference is faster"

_choices: dict[tuple[Any, ...], str] = {}  # by the exact form of the call
_unsettled: dict[tuple[Any, ...], str] = {}  # by class: what this process does where a trial gave no verdict
_reported: set[tuple[str | None, str]] = set()


class _NotNow(Exception):
    """There is no verdict yet, and no trial can run."""


def approves(device: torch.device, form: tuple[Any, ...], compiling: bool) -> bool:
    """Whether the kernel takes a call of this form, which holds the fields of a `Call` as plain tuples."""
    key = os.environ.get("FSL_FAST_CACHE"), device, form
    verdict = _choices.get(key)
    if verdict is None:
        op, inputs, sizes, options = form
        call = Call(op, tuple(one and Input(*one) for one in inputs), sizes and EpisodeSizes(*sizes), options)
        try:
            verdict = _verdict(call, device, compiling or _recording(device))
        except _NotNow:
            return False
        if len(_choices) >= KEPT_CHOICES:
            _choices.clear()
        _choices[key] = verdict
    if verdict == SLOWER:
        # A timing must not decide a result that has to be reproducible. And no graph can hold logistic regression's
        # reference, which reads on the host whether it has converged.
        needs_kernel = form[0] == "logistic_logits" and (compiling or _recording(device))
        return needs_kernel or torch.are_deterministic_algorithms_enabled()
    return verdict == KERNEL


dispatch.check_first_uses("cuda", approves)


def _recording(device: torch.device) -> bool:
    """Whether calls are being captured or traced, so that a trial's would be too."""
    modes = torch._C._TorchDispatchModeKey
    traced = any(torch._C._get_dispatch_mode(mode) is not None for mode in (modes.FAKE, modes.PROXY))
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return traced or capturing


def _verdict(call: Call, device: torch.device, recording: bool) -> str:
    verdict = _ask(device, "check", resized(call, timed=False), recording)
    if verdict == KERNEL:
        verdict = _ask(device, "time", resized(call, timed=True), recording)
    if verdict not in (KERNEL, SLOWER):
        _report(call, verdict)
        if not recording:
            _require_usable(device, call.op)
    return verdict


def _ask(device: torch.device, verb: Literal["check", "time"], call: Call, recording: bool) -> str:
    def trial() -> str:
        if recording:
            raise _NotNow
        with torch.cuda.device(device if device.type == "cuda" else -1):
            verdict = _check(call, device) if verb == "check" else _race(call, device)
        if device.type == "cuda" and verdict in (KERNEL, SLOWER):
            torch.cuda.empty_cache()  # jobs size their batches by the memory that is free
        return verdict

    key = os.environ.get("FSL_FAST_CACHE"), device, verb, call
    if key in _unsettled:
        return _unsettled[key]
    try:
        return verdicts.remembered(device, f"{verb} {call}", trial)
    except _NotNow:
        raise
    except Exception as error:  # it tells nothing of the kernel, so the next process asks again
        if verb == "check" and _lacks_memory(error):
            raise _NotNow from None
        logger.debug(f"Could not {verb} {call}: {error!r}")
        _unsettled[key] = f"could not be checked ({_brief(error)})" if verb == "check" else KERNEL
        return _unsettled[key]


def _lacks_memory(error: Exception) -> bool:
    return out_of_memory(error) or "out of memory" in str(error)  # as Triton and the CUDA library put it


def _brief(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines)[:300]}"


def _failure(error: Exception) -> str:
    """The verdict on a kernel that raised this. A lack of memory, or of room for Triton's files, gives none."""
    if _lacks_memory(error) or isinstance(error, OSError):
        raise error
    return f"failed ({_brief(error)})"


def _check(call: Call, device: torch.device) -> str:
    comparison = trials.compare(call, device)
    if comparison.failure:
        return _failure(comparison.failure)
    if comparison.ok:
        return KERNEL
    return f"disagrees with its reference (error {comparison.error:.0e}, where {comparison.tolerance:.0e} is allowed)"


def _report(call: Call, fault: str) -> None:
    key = os.environ.get("FSL_FAST_CACHE"), call.op
    if key in _reported:
        return
    _reported.add(key)
    folder = verdicts.folder()
    again = f" To try the kernel again, delete {folder}." if folder else ""
    logger.warning(
        f"On this GPU the kernel of {call.op} {fault}, for {call.first}. Such calls use the PyTorch reference, which"
        f" gives the right results more slowly.{again}"
    )


def _require_usable(device: torch.device, op: str) -> None:
    try:
        _wait(device)
    except RuntimeError as error:  # as after an illegal address, which ends the CUDA context
        raise RuntimeError(
            f"The GPU is unusable for this process since the trial of {op}. Run the command again, and it will do"
            " without a kernel that failed. FSL_FAST_BACKEND=reference does without them all."
        ) from error


def _race(call: Call, device: torch.device) -> str:
    """The reference must be clearly faster by one clock, and no slower by the other.

    One clock includes the host's work, which bounds a short eager call. The other is the GPU's alone, which bounds a
    captured step, or one whose host runs ahead. Which of them the caller will meet is not known here.
    """
    run = trials.runner(call, device)
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # other streams may be fine-tuning
    try:
        kernel = _seconds(lambda: run("native"), device)
    except Exception as error:  # at this size, though not at the smaller one
        return _failure(error)
    reference = _seconds(lambda: run("reference"), device)
    shares = [reference / kernel]
    if shares[0] <= 1 and reference < LONG_CALL and device.type == "cuda":
        shares.append(_gpu_seconds(lambda: run("reference"), reference) / _gpu_seconds(lambda: run("native"), kernel))
    logger.debug(f"{call}: kernel {kernel:.2e} s, reference {reference:.2e} s, shares {shares}")
    return SLOWER if min(shares) < CLEARLY_FASTER and max(shares) <= 1 else KERNEL


def _wait(device: torch.device) -> None:
    torch.zeros(1, device=device).item()


def _seconds(run: Callable[[], None], device: torch.device) -> float:
    """The least of a few runs, since noise only adds. The first may compile, and does not count."""
    times: list[float] = []
    _wait(device)
    while len(times) <= TIMING_RUNS and sum(times[1:]) < TIMING_SECONDS:
        start = time.perf_counter()
        run()
        _wait(device)
        times.append(time.perf_counter() - start)
    return min(times)


def _gpu_seconds(run: Callable[[], None], launching: float) -> float:
    """The GPU is kept spinning while the host queues the call, so that it then runs the kernels back to back."""
    times = []
    for _ in range(3):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(int(4e9 * min(launching, LONG_CALL)))  # in cycles: twice that long at 2 GHz
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return min(times)


def resized(call: Call, timed: bool) -> Call:
    """The call that stands for this one's class: a small one to check, or one near its size to time."""
    sizes, options = None, dict(call.options)
    forms = list(zip(call.inputs, trials.roles(call), strict=True))
    numbers = TIMED_NUMBERS if timed else CHECKED_NUMBERS
    row = sum(math.prod(form.shape[1:]) for form, role in forms if form and role in ("bank", "batch"))
    if call.sizes:
        sizes = _resized_episodes(call, call.sizes, numbers // row, timed)
        together = sizes.items + sizes.queries
        # A check's episodes share their rows, so that their gradients meet.
        rows = together + 3 if not timed else max(together, min(sizes.episodes * together, numbers // row))
    else:
        widest = max(1, row, *[form.shape[0] for form, role in forms if form and role == "weight"])
        # BN's gradient over only a few values is all cancellation.
        fewest = -(-17 // math.prod(call.first.shape[2:]))
        rows = max(fewest, _rounded(call.first.shape[0], max(2, numbers // widest)))
    for name in {"passes", "epochs"} & set(options):
        options[name] = min(options[name], 11 if timed else 3)
    if "batch" in options:
        options["batch"] = _rounded(options["batch"], 1024)
    if options.get("slope", 0) not in (0, 1):
        options["slope"] = 0.1 if options["slope"] < 1 else 2.0
    inputs = [
        form._replace(shape=(rows, *form.shape[1:])) if form and role in ("bank", "batch") else form
        for form, role in forms
    ]
    return Call(call.op, tuple(inputs), sizes, tuple(options.items()))


def _resized_episodes(call: Call, sizes: EpisodeSizes, rows: int, timed: bool) -> EpisodeSizes:
    """`rows` is how many rows of the banks fit in the trial."""
    positions, ways = math.prod(call.first.shape[1:-1]), min(sizes.ways, 256)
    # DN4's work grows with the product of the support's and the queries' descriptors, so those are bounded too.
    most_items = min(1024, rows // 2, 2**14 // positions) if timed else min(256, 2**13 // positions)
    most_queries = min(1024, rows // 2, 2**15 // positions) if timed else min(256, 2**11 // positions)
    fewest_items = ways * -(-dict(call.options).get("k", 1) // positions)
    items = max(fewest_items, _rounded(sizes.items, max(1, most_items)))
    # Rounded together, since their sum chooses the tiles of transduction's Gram matrices.
    queries = max(2, _rounded(sizes.items + sizes.queries, items + most_queries) - items)
    if not timed:
        return EpisodeSizes(2, items, queries, ways)
    most_episodes = min(256, rows // (items + queries), 2**29 // (items * queries * positions**2))
    return EpisodeSizes(max(1, min(most_episodes, 1 << (sizes.episodes - 1).bit_length())), items, queries, ways)


def _rounded(size: int, most: int) -> int:
    """Up to a power of two, or down to `most`. It stays a multiple of 16 or not: Triton compiles a kernel for each."""
    top = min(size if size <= 16 else 1 << (size - 1).bit_length(), most)
    if top < 16:
        return top
    return top - top % 16 if size % 16 == 0 else top - (top % 16 == 0)
