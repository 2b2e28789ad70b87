"""Real processes that start in milliseconds, since they are forked from a server that has done the imports."""

import multiprocessing
import os
import pkgutil
import resource
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.distributed import TCPStore

from fsl_fast import cli, distributed, runtime
from fsl_fast.store.checkpoints import BEST, LAST, read_checkpoint
from fsl_fast.store.curves import read_curves

_CONTEXT = multiprocessing.get_context("forkserver")
_JOBS = ["fsl_fast.studies.study", "fsl_fast.classifier.estimator"]
_CONTEXT.set_forkserver_preload([*_JOBS, "torch._dynamo", "tensorboard.summary.writer.record_writer", __name__])
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def _main(work, arguments, environment, log):
    os.environ.update(environment)
    torch.set_num_threads(1)
    for stream in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    work(*arguments)


class Process:
    def __init__(self, work, *arguments, **environment):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it goes when the object does)
        everything = work, arguments, {**os.environ, **environment}, self._log.name
        self._process = _CONTEXT.Process(target=_main, args=everything, daemon=True)
        self._process.start()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def ends_with(self, *statuses):
        self._process.join()
        assert self._process.exitcode in statuses, self.output
        return self._process.exitcode


def command(words, *preparations):
    """`fsl-fast WORDS`, after calling each of the preparations."""
    for prepare in preparations:
        prepare()
    sys.argv = ["fsl-fast", *map(str, words)]
    cli.main()


def run(words, *preparations, status=0, **environment):
    process = Process(command, words, *preparations, **environment)
    process.ends_with(status)
    return process.output


def joined(work, *arguments):
    with distributed.joined():
        work(*arguments)


@contextmanager
def team(work, *arguments, size=2, each=lambda rank: {}):
    """Processes in the environment that torchrun would give them, with whatever `each` adds for a rank."""
    store = TCPStore("127.0.0.1", 0, is_master=True)
    shared = {"MASTER_ADDR": store.host, "MASTER_PORT": store.port, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_RESTART_COUNT": 0}
    environments = [{**shared, **LOOPBACK, "RANK": rank, "LOCAL_RANK": rank, **each(rank)} for rank in range(size)]
    yield [Process(work, *arguments, **{name: str(value) for name, value in one.items()}) for one in environments]


def together(work, *arguments, status=0, **options):
    """Each process's output, once all have ended."""
    with team(work, *arguments, **options) as processes:
        for process in processes:
            process.ends_with(status)
    return [process.output for process in processes]


def before_call(owner, name, number, action, rank=None):
    """A preparation: do `action` just before that call of the function, counting from 1.

    A module cannot be sent to another process, so `owner` may be the name of one.
    """
    owner = pkgutil.resolve_name(owner) if isinstance(owner, str) else owner
    plain, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(name)
        if len(calls) == number and rank in (None, distributed.rank()):
            action()
        return plain(*arguments, **options)

    setattr(owner, name, counted)


def send(*numbers):
    for number in numbers:
        signal.raise_signal(number)


def handle_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in a shell's background starts by ignoring it


def fill_disk(room):
    """Writes past this many bytes of any file are cut short and then fail, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))


def send_to(stream, place):
    if place == "full":
        os.dup2(os.open("/dev/full", os.O_WRONLY), stream)
    else:
        reader, writer = os.pipe()
        os.dup2(writer, stream)
        os.close(reader)


def leave_memory(megabytes):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + megabytes * 2**20,) * 2)


def at_image(number, action):
    """A preparation: `action` as the image of that number is labelled."""
    predict_batches = runtime.Classifier.predict_batches

    def interrupted(self, images):
        for count, outcome in enumerate(predict_batches(self, images), 1):
            if count == number:
                action()
            yield outcome

    runtime.Classifier.predict_batches = interrupted


def training(data, out, more=""):
    """Three epochs of four steps, with dropout and validation."""
    small = "--backbone conv64f:dropout=0.1 --projector full --image-size 16 --steps 12 --epochs 3 --way 3 --shot 2"
    small += " --set batch=16 --set query=3 --set val_episodes=6 --device cpu"
    return ["train", "--data", data, "--out", out, *small.split(), *more.split()]


def evaluation(model, data, out, more=""):
    small = "--way 3 --shot 2 --query 3 --episodes 7 --device cpu"
    return ["eval", model, "--data", data, "--out", out, *small.split(), *more.split()]


STUDY = """
source = "."
[train]
backbone = "conv64f"
image_size = 16
steps = 4
epochs = 2
way = 3
shot = 1
query = 2
val_episodes = 2
[eval]
data = ["test", "val"]
way = 3
shot = 2
query = 3
episodes = 4
[[run]]
name = "plain"
batch = 12
[[run]]
name = "tuned"
method = "protonet"
init = "plain"
eval.adapter = "finetune:epochs=1"
"""


def study(root, out):
    recipe = out.with_name("recipe.toml")
    recipe.write_text(STUDY)
    return ["study", recipe, "--data-root", root, "--out", out, "--device", "cpu"]


def assert_same_run(found, wanted):
    for name in LAST, BEST:
        (one, tensors), (other, others) = read_checkpoint(found / name), read_checkpoint(wanted / name)
        torch.testing.assert_close(tensors, others, rtol=0, atol=0)
        assert one.training["progress"] == other.training["progress"]
    assert read_curves(found) == read_curves(wanted)


def predictions(folder):
    """Of every episode under the folder, by the key that names the weights, the images and the options."""
    found = {path.name: path.read_text() for path in folder.glob("**/episodes/*.jsonl")}
    assert found
    return found
