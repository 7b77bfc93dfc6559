"""A module that passes for CuPy. Its device is host memory, and its copies are slow and queued."""

import concurrent.futures
import contextlib
import threading
import time
import types

import numpy as np


class Driver:
    """Keeps what a test asks about afterwards."""

    def __init__(self):
        self.registered, self.copies, self.registrations = {}, [], 0
        self.refuses_to_register = False
        self.local = threading.local()
        self.streams = []

    def is_registered(self, array):
        at = array.ctypes.data
        return any(0 <= at - start < size for start, size in list(self.registered.items()))

    def register(self, address, size, flags):
        if self.refuses_to_register:
            raise RuntimeError("out of memory")
        assert address not in self.registered and address % 4096 == 0
        self.registered[address], self.registrations = size, self.registrations + 1


def modules():
    """The driver, `cupy` and `cupyx`."""
    driver = Driver()

    class Event:
        def __init__(self, **options):
            self.work = None

        def synchronize(self):
            self.work.result()

    class Stream(contextlib.nullcontext):
        def __init__(self, non_blocking=False):
            super().__init__()
            self.queue = concurrent.futures.ThreadPoolExecutor(1)
            driver.streams.append(self)

        def record(self, event=None):
            event = event or Event()
            event.work = self.queue.submit(int)
            return event

        def wait_event(self, event):
            self.queue.submit(event.synchronize)

        def synchronize(self):
            self.record().synchronize()

    class Device:
        def __init__(self, index=None):
            self.id = getattr(driver.local, "device", 0) if index is None else index

        def use(self):
            driver.local.device = self.id

        def __enter__(self):
            self.outer = Device()
            self.use()

        def __exit__(self, *error):
            self.outer.use()

    class Array:
        def __init__(self, shape, dtype):
            self.values, self.device = np.full(shape, -1, dtype), Device()

        def set(self, source, stream):
            thread = threading.current_thread()
            driver.copies.append((source.flat[0], driver.is_registered(source), thread))
            # As a real device does, it has only the address, and keeps no array alive.
            bare = types.SimpleNamespace(__array_interface__=source.__array_interface__)
            stream.queue.submit(lambda: (time.sleep(0.004), np.copyto(self.values, bare)))

        def get(self):
            return training.queue.submit(self.values.copy).result()

    training = Stream()
    cupy, cupyx = types.ModuleType("cupy"), types.ModuleType("cupyx")
    cupy.ndarray = cupy.empty = Array
    cupy.cuda = types.SimpleNamespace(
        Device=Device,
        Event=Event,
        Stream=Stream,
        get_current_stream=lambda: training,
        runtime=types.SimpleNamespace(
            getDeviceCount=lambda: 2,
            hostRegister=driver.register,
            hostUnregister=driver.registered.pop,
        ),
    )
    cupyx.empty_pinned = np.empty
    return driver, cupy, cupyx
