"""Records that seem to stall. Workers import this file, so it imports no framework."""

import random

from clocks import skip_time

N = 600
# Each is longer than a task may run, and comes once tasks have grown to many batches.
SLOW = set(random.Random(0).sample(range(100, N), 4))


def stalling(number):
    if number in SLOW:
        skip_time(0.25)
    return number


def records():
    return map(stalling, range(N))
