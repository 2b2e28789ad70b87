"""The process that has the pretend GPU. One serves all the tests of a pytest worker."""

import functools
import importlib
import multiprocessing
import os
import platform
import sys
import traceback

import pytest
import torch

from python_tests.processes import Process


def on_pretend_gpu(test):
    """Run this test's body there. Its fixtures and parameters must survive pickling."""

    @functools.wraps(test)
    def send(**arguments):
        if not torch.backends.cuda.is_built() or sys.platform != "linux":
            expected = os.environ.get("CI") and (sys.platform, platform.machine()) == ("linux", "x86_64")
            (pytest.fail if expected else pytest.skip)("the pretend GPU needs Linux and a CUDA build of torch")
        connection, process = _server()
        try:
            connection.send((test.__module__, test.__name__, arguments, os.environ["FSL_FAST_CACHE"]))
            failure = connection.recv()
        except (EOFError, OSError):
            _server.cache_clear()
            failure = f"The process of the pretend GPU has ended:\n{process.output}"
        if failure:
            pytest.fail(failure, pytrace=False)

    return send


@functools.cache
def _server():
    ours, theirs = multiprocessing.Pipe()
    with theirs:  # once only the server holds its end, a crash there ends our wait
        return ours, Process(_serve, theirs, CUDA_VISIBLE_DEVICES="")


def _serve(connection):
    from python_tests.gpu.pretend import device

    device.install()
    while True:
        module, name, arguments, os.environ["FSL_FAST_CACHE"] = connection.recv()
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        except (Exception, pytest.fail.Exception) as error:
            connection.send(_report(error))
        else:
            connection.send(None)


def _report(error):
    """With the test's variables, since pytest has not rewritten the assertions in this process."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    variables = [f"{name} = {value!r:.1000}\n" for frame in frames[1:2] for name, value in frame.f_locals.items()]
    return "".join([*variables, *traceback.format_exception(error)])
