"""Streams and events. All work is done at once and in order, so they have only waits to report."""

import threading
import time
from contextlib import contextmanager

from python_tests.gpu.pretend import graphs, waits
from python_tests.gpu.pretend.tensors import GPU

_thread = threading.local()


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.seconds = None

    def record(self, stream=None):
        self.seconds = time.perf_counter()

    def wait(self, stream=None):
        """The stream waits, and the host does not."""

    def query(self):
        waits.finish_downloads()
        return True

    def synchronize(self):
        waits.wait("Event.synchronize")

    def elapsed_time(self, end):
        return 1000 * (end.seconds - self.seconds)


class Stream:
    device, cuda_stream = GPU, 0

    def __init__(self, device=None, priority=0):
        pass

    def wait_stream(self, stream):
        """The stream waits, and the host does not."""

    def wait_event(self, event):
        """The stream waits, and the host does not."""

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        return Event().query()

    def synchronize(self):
        waits.wait("Stream.synchronize")

    def is_capturing(self):
        return graphs.capturing() is not None


DEFAULT = Stream()


def current_stream(device=None):
    return getattr(_thread, "stream", DEFAULT)


def set_stream(chosen):
    _thread.stream = chosen


@contextmanager
def stream(chosen):
    before = current_stream()
    set_stream(chosen or before)
    try:
        yield
    finally:
        set_stream(before)
