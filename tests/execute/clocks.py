"""Made-up time, so that no test depends on how fast or how busy the machine is."""

import math
import time
import types

from feedline.execute import watch
from feedline.execute.process.executor import Processes
from feedline.execute.tuning import Tuner


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def script_waits(monkeypatch, wait=lambda workers: 0.02 / (1 + workers), busy=1.0):
    """Tuners see a wait of `wait(workers)` seconds for each item, and no other time passes.

    busy: the share of its time that the work seems to need a core for.
    """
    observe, ready, clock = Tuner.observe, Processes.ready, Clock()

    def scripted(tuner, outcome, waited, reading=0.0, items_ahead=math.inf):
        if tuner.clock is not clock:
            tuner.clock, tuner._observed = clock, clock.now
        waited, outcome.busy = wait(tuner.workers) * len(outcome.results), busy
        clock.now += waited
        observe(tuner, outcome, waited, 0.0, items_ahead)

    monkeypatch.setattr(Tuner, "observe", scripted)
    monkeypatch.setattr(Processes, "ready", lambda pool, wait: ready(pool, True))


def script_hangs(monkeypatch, seconds):
    """Each look at a worker takes `seconds(marker)`, as far as timeouts are concerned."""
    check, clock = watch.Watch.check, Clock()

    def scripted(self, marker, stack):
        clock.now += seconds(marker)
        return check(self, marker, stack)

    monkeypatch.setattr(watch, "time", types.SimpleNamespace(monotonic=clock))
    monkeypatch.setattr(watch.Watch, "check", scripted)


def skip_time(seconds):
    """Makes this process believe that the time has passed. Restore `time.perf_counter` later."""
    before = time.perf_counter
    time.perf_counter = lambda: before() + seconds
