"""Stand-ins for `ops.native.call` that run each kernel in another process, so that any test can run on any target."""

import os
import pickle
import shutil
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import cmake
import ninja
import pytest
import torch
from torch.utils import _pytree as pytree

REPLAY = Path(__file__).parent / "replay"
SANITIZERS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -DFSL_ADDRESS_SANITIZER"
AVX2 = "-mavx2 -mfma"


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            reason = f"{program} is not installed (Debian: qemu-user, g++-aarch64-linux-gnu)"
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def build_replay(folder, vector_bytes, flags, compiler="c++", engine=False):
    ninja_program = Path(ninja.BIN_DIR) / "ninja"
    options = {"CXX_COMPILER": compiler, "CXX_FLAGS": flags, "MAKE_PROGRAM": ninja_program}
    configure = [Path(cmake.CMAKE_BIN_DIR) / "cmake", "-GNinja", "-S", REPLAY, "-B", folder]
    configure += [f"-DVECTOR_BYTES={vector_bytes}", f"-DENGINE={engine}"]
    configure += [*(f"-DCMAKE_{name}={value}" for name, value in options.items())]
    subprocess.run(configure, check=True)
    subprocess.run([ninja_program, "-C", folder], check=True)
    return folder / "replay"


@contextmanager
def _serving(command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield server
    assert server.returncode == 0, "the kernels' process failed; its report is on stderr"


def _memory(tensor):
    """The bytes from the tensor's first element to its last, as an array over the same memory."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided([extent if tensor.numel() else 0], [1]).numpy().view("uint8")


def _encode(argument):
    if isinstance(argument, torch.Tensor):
        kind = 2 if argument.is_floating_point() else int(not argument.dtype.is_signed)  # as in DLPack
        header = [kind, 8 * argument.itemsize, argument.ndim, *argument.shape, *argument.stride()]
        return struct.pack(f"{len(header)}q", *header) + _encode(_memory(argument).tobytes())
    if isinstance(argument, bytes):
        return _encode(len(argument)) + argument
    if isinstance(argument, (list, tuple)):
        return (_encode(len(argument)) if isinstance(argument, list) else b"") + b"".join(map(_encode, argument))
    return struct.pack("d" if isinstance(argument, float) else "q", argument)


@contextmanager
def replayed(*command):
    """Calls go to replay.cpp, on three threads."""

    def receive():
        return server.stdout.read(*struct.unpack("q", server.stdout.read(8)))

    def call(name, *arguments):
        server.stdin.write(_encode((name.encode(), 3, *arguments)))
        server.stdin.flush()
        refusal = receive()
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(arguments)):
            memoryview(_memory(tensor))[:] = receive()
        if refusal:
            raise ValueError(refusal.decode())

    with _serving(command) as server:
        yield call


@contextmanager
def extension_under(*emulator):
    """Calls go to the installed extension, in an emulated Python. Yields its usable instruction sets too."""

    def plain(argument):
        if isinstance(argument, torch.Tensor):
            return argument.detach().numpy().copy()
        return [plain(item) for item in argument] if isinstance(argument, (list, tuple)) else argument

    def call(name, *arguments):
        pickle.dump((name, plain(arguments)), server.stdin)
        server.stdin.flush()
        for tensor, array in zip(
            pytree.tree_leaves(arguments), pytree.tree_leaves(pickle.load(server.stdout)), strict=True
        ):
            if torch.is_tensor(tensor):
                tensor.detach().numpy()[...] = array

    with _serving([*emulator, sys.executable, REPLAY / "serve_extension.py"]) as server:
        yield call, pickle.load(server.stdout)
