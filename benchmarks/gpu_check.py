"""`make gpu-check`: build, test and time on this machine's GPU, inside 8 minutes and without a network.

Each stage is a process with a time limit, the most valuable first, and the result file is rewritten after each.
The exit status is 1 if a stage failed or the tests did not finish. A missed speed target is only recorded.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from contests import Contest, Run, dn4_logits, linear_bn_relu, logistic_logits, prototype_logits, sgd_logits, transduce

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 460

Row = dict[str, Any]


# A contest, its sizes, those of a rehearsal, and its targets on an H100: over eager, and over the best PyTorch.
Case = tuple[Callable[..., Contest], tuple[Any, ...], tuple[Any, ...], tuple[float, float]]
CASES: dict[str, Case] = {
    "prototype_logits": (prototype_logits, (600, 640), (3, 16), (100, 3)),
    "transduce": (transduce, (32, (18432, 30976) * 2), (2, (24, 40)), (50, 3)),
    "dn4_logits-64": (dn4_logits, (4, 441, 64), (2, 9, 8), (5, 5)),
    "dn4_logits-640": (dn4_logits, (64, 25, 640), (2, 4, 24), (3, 2)),
    "linear_bn_relu-64": (linear_bn_relu, (400_000, 64), (200, 8), (1.3, 1.3)),
    "linear_bn_relu-640": (linear_bn_relu, (128, 640), (16, 24), (1, 1)),
    "sgd_logits": (sgd_logits, (600, 640, 100), (2, 16, 2), (1, 1)),
    "logistic_logits": (logistic_logits, (600, 640), (2, 16), (100, 1)),
}
# Past shared memory. These only ask whether the kernel is still the better default.
LARGE_CASES: dict[str, Case] = {
    "transduce-50-shot": (transduce, (4, (2048,) * 40, 5, 50), (1, (8,) * 3, 5, 7), (1, 1)),
    "transduce-100-way": (transduce, (2, (640,) * 4, 100, 1), (1, (8,), 7, 1), (1, 1)),
    "logistic_logits-50-shot": (logistic_logits, (64, 640, 5, 50), (1, 8, 5, 7), (1, 1)),
}


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def milliseconds(run: Run, seconds: float) -> float:
    """The shortest of the calls that fit in `seconds`, after a first that may compile."""
    run()
    times: list[float] = []
    while not times or sum(times) < seconds:
        wait()
        started = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - started)
    return 1000 * min(times)


def peak_megabytes(run: Run) -> float | None:
    if not torch.cuda.is_initialized():
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def contests(cases: dict[str, Case], device: str) -> Iterator[tuple[str, Contest, tuple[float, float]]]:
    from fsl_fast import ops

    for name, (make, sizes, rehearsal_sizes, targets) in cases.items():
        torch.manual_seed(0)
        with torch.device(device):  # only while it is made, since this context slows every call
            contest = make(ops, *(rehearsal_sizes if device == "cpu" else sizes))
        yield name, contest, targets


def time_ops(device: str, seconds: float, cases: dict[str, Case] = CASES) -> Iterator[Row]:
    from fsl_fast import ops

    for name, contest, targets in contests(cases, device):
        batched = contest.batched(lambda function: function)
        with ops.backend("native"):
            found, wanted = contest.ours(), batched()
            ours, peak = milliseconds(contest.ours, seconds), peak_megabytes(contest.ours)
        with ops.backend("reference"):
            reference = milliseconds(contest.ours, seconds)
        eager, rival = milliseconds(contest.eager, seconds) / contest.eager_share, milliseconds(batched, seconds)
        ratios = eager / ours, min(eager, rival, reference) / ours
        yield {
            "case": name,
            "ms": {"ours": ours, "eager": eager, "batched": rival, "reference": reference},
            "peak_mb": {"ours": peak, "eager": peak_megabytes(contest.eager)},
            "speed_up": ratios,
            "target": targets,
            "target_met": all(ratio >= target for ratio, target in zip(ratios, targets, strict=True)),
            "difference": (difference := float((found - wanted).norm() / wanted.norm())),
            "wrong": not difference < 1e-2,  # the tests hold the accuracy; this shows that both did the same work
        }


def time_compiled(device: str, seconds: float) -> Iterator[Row]:
    for name, contest, _ in contests(CASES, device):
        compiled = contest.batched(
            partial(torch.compile, dynamic=False, backend="eager" if device == "cpu" else "inductor")
        )
        yield {
            "case": name,
            "ms": {"ours": milliseconds(contest.ours, seconds), "compiled": milliseconds(compiled, seconds)},
        }
        torch.compiler.reset()


def time_job(name: str, device: str, seconds: float) -> Iterator[Row]:
    import gpu_jobs  # torchvision is slow to import

    return getattr(gpu_jobs, name)(device)


TIMINGS: dict[str, Callable[[str, float], Iterator[Row]]] = {
    "ops": time_ops,
    "training": partial(time_job, "time_training"),
    "fine-tuning": partial(time_job, "time_fine_tuning"),
    "embedding": partial(time_job, "time_embedding"),
    "compiled": time_compiled,
    "large-shapes": partial(time_ops, cases=LARGE_CASES),
}


def stages(rehearse: bool) -> Iterator[tuple[str, list[str], int]]:
    """Each one's name, command and most seconds."""
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--show-capture=no",
        "-p",
        "no:benchmark",
        "python_tests/gpu",
    ]
    workers = (
        ["-n", "logical", "--maxprocesses", "16", "--dist", "worksteal"]
        if importlib.util.find_spec("xdist") and not rehearse
        else []
    )

    one_thread = ["env", "OMP_NUM_THREADS=1"]  # for each worker, or they would fight over the cores

    def timing(name: str, limit: int) -> tuple[str, list[str], int]:
        return name, [sys.executable, __file__, "--timing", name, *["--rehearse"] * rehearse], limit

    yield "build", [sys.executable, "setup.py", "build_ext", "--inplace"], 120
    yield "tests", [*one_thread, *pytest, *workers, "-m", "hardware and not full"], 130
    yield from (timing("ops", 60), timing("training", 80), timing("fine-tuning", 130), timing("embedding", 80))
    if sanitizer := shutil.which("compute-sanitizer"):
        chosen = ["-m", "hardware and not full", "-k", "doctor or prototypes or transduction or solvers"]
        for tool in "memcheck", "racecheck":
            # Without torch's allocator each tensor is its own allocation, whose ends the sanitizer knows.
            command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, f"--tool={tool}", "--error-exitcode=1"]
            scope = ["--kernel-name", "kns=3fsl"] if tool == "racecheck" else ["--report-api-errors=no"]
            yield tool, [*command, *scope, *pytest, *chosen], 45
    yield from (timing("large-shapes", 30), timing("compiled", 90))
    yield "long-tests", [*one_thread, *pytest, *workers, "-m", "hardware and full"], TOTAL_SECONDS


def run_stage(command: list[str], limit: float, cache: str) -> Row:
    """The lines of JSON that a stage prints are its rows, and they are kept even if it does not finish."""
    paths = {"PYTHONPATH": ROOT, "PATH": sysconfig.get_path("scripts")}  # the latter for cmake and ninja
    variables = {name: os.pathsep.join([str(first), os.environ.get(name, "")]) for name, first in paths.items()}
    variables["FSL_FAST_CACHE"] = cache  # an empty one, so that every trial of a kernel runs
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    started = time.monotonic()
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, start_new_session=True, **output) as process:
        try:
            printed = process.communicate(timeout=limit)[0]
            status = "failed" if process.returncode else "ok"
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(reason, KeyboardInterrupt):
                raise
            printed, status = process.communicate()[0], "out of time"
    rows = [json.loads(line) for line in printed.splitlines() if line.startswith('{"case"')]
    status = "failed" if any(row.get("wrong") for row in rows) else status
    rest = [line[:200] for line in printed.splitlines() if not line.startswith('{"case"')]
    seconds = round(time.monotonic() - started)
    return {"status": status, "seconds": seconds, "rows": rows, "log": rest[-1 if status == "ok" else -40 :]}


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(map(rounded, value))
    return float(f"{value:.3g}") if isinstance(value, float) else value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "gpu-check.json")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU at toy sizes, to try this script itself")
    parser.add_argument("--timing", choices=TIMINGS, help="print the rows of one stage, and do nothing else")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU. --rehearse tries this script without one.")
    if options.timing:
        for row in TIMINGS[options.timing](*(("cpu", 0) if options.rehearse else ("cuda", 0.25))):
            print(json.dumps(rounded(row)), flush=True)
        return 0

    deadline = time.monotonic() + TOTAL_SECONDS
    gpu = "none: a rehearsal, whose figures mean nothing" if options.rehearse else torch.cuda.get_device_name()
    triton = importlib.util.find_spec("triton") and importlib.import_module("triton").__version__
    done: dict[str, Row] = {}
    cache = tempfile.TemporaryDirectory()
    result = {"gpu": gpu, "python": platform.python_version(), "torch": torch.__version__, "triton": triton}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name, command, limit in stages(options.rehearse):
        left = deadline - time.monotonic()
        ready = left > 10 and (name == "build" or done["build"]["status"] == "ok")
        done[name] = stage = run_stage(command, min(limit, left), cache.name) if ready else {"status": "not run"}
        print(f"{name}: {stage['status']}", *stage.get("rows", []), *stage.get("log", []), sep="\n  ", flush=True)
        options.out.write_text(json.dumps({**result, "stages": done}, indent=1) + "\n")
    print(f"Wrote {options.out}")
    proven = done["tests"]["status"] == "ok"
    return int(not proven or any(stage["status"] == "failed" for stage in done.values()))


if __name__ == "__main__":
    sys.exit(main())
