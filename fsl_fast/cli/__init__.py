"""The command line: argument handling only. Each verb wraps the function of the same name in `fsl_fast`."""

from __future__ import annotations

import atexit
import errno
import gc
import io
import logging
import os
import signal
import sys
from contextlib import ExitStack, redirect_stdout

from fsl_fast.cli import verbs  # noqa: F401 (it adds the commands to the app)
from fsl_fast.cli.commands import app
from fsl_fast.cli.streams import guarded
from fsl_fast.cli.wording import reword, with_flags
from fsl_fast.common.cores import thread_limit
from fsl_fast.common.errors import InputError, out_of_memory

SHARED_VERBS = ("train", "eval", "study")
ONE_MODEL_VERBS = ("fit", "predict", "export", "embed")
BAD_PATH = (errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EACCES)
LESS_MEMORY = {
    "train": "Lower --image-size, or the images of a step (--set batch, or episodes_per_step, way, shot and query)",
    "eval": "Lower --image-size, --episodes, --way, --shot or --query, or use fewer --views",
    "analyze": "Lower --image-size, --episodes, --way, --shot or --query",
    "study": "Lower --image-size, --episodes, or the images of a step (--set batch or episodes_per_step)",
    "fit": "Lower --image-size, or use fewer images or a smaller --model",
    "predict": "Scale very large images down, pass fewer at once with --transductive, or fit at a lower --image-size",
    "embed": "Lower --image-size, or use a smaller model",
    "export": "Use a lower --image-size, or fewer --images",
}


def main() -> None:
    # Before torch is imported. Large tensors then take huge pages, where each 4 kB of a new one costs a page fault.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if threads := thread_limit():  # for torch, and for NumPy's and scikit-learn's pools too
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    _spare_full_collections()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # unwinds, as Ctrl-C does
    logging.getLogger("fsl_fast").addFilter(reword)
    with guarded():
        try:
            with ExitStack() as stack:
                if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["WORLD_SIZE"] != "1":
                    _join(stack)
                app(prog_name="fsl-fast")
        except Exception as error:
            if (message := _message(error)) is None:
                raise
            print(f"Error: {with_flags(message)}", file=sys.stderr)
            sys.exit(2)


def _spare_full_collections() -> None:
    """Each walks the million objects that torch and timm import, for seconds in all.

    Young garbage is still collected. Only the verbs that go through many networks make any that is old and large.
    """
    atexit.register(gc.freeze)
    if any(verb in ONE_MODEL_VERBS for verb in sys.argv[1:2]):
        gc.set_threshold(*gc.get_threshold()[:2], 1_000_000)


def _message(error: Exception) -> str | None:
    """The cause and the fix, if the user can mend it. A fault of the program keeps its traceback."""
    if out_of_memory(error):
        return _memory_message(error)
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError) and error.filename and error.errno in BAD_PATH:
        return f"{error.filename}: {error.strerror}. Mend that path, or pass another."
    if isinstance(error, FileNotFoundError) and "No usable temporary directory" in str(error):  # torch asks on import
        return f"{error.strerror}. Make room, or set TMPDIR to a folder that has some."
    return None


def _memory_message(error: BaseException) -> str:
    while isinstance(error, InputError) and error.__cause__:  # it has blamed something else
        error = error.__cause__
    on_gpu = "CUDA" in str(error) or "_STATUS_ALLOC_FAILED" in str(error)
    advice = LESS_MEMORY.get(sys.argv[1], "Close other programs")
    if on_gpu:
        return f"Out of GPU memory. {advice}; or choose another --device."
    return f"Out of memory. {advice}; or give the job more memory."


def _join(stack: ExitStack) -> None:
    if not any(verb in SHARED_VERBS for verb in sys.argv[1:2]):
        raise InputError(f"Only {', '.join(SHARED_VERBS)} share their work among processes: run this without torchrun.")
    from fsl_fast import distributed

    stack.enter_context(distributed.joined())
    if not distributed.leads():
        stack.enter_context(redirect_stdout(io.StringIO()))
