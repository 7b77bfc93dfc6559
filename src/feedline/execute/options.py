"""What the choice of executor depends on: the user's options, and the cost of the work."""

import enum
import os
from typing import Any, NamedTuple

from feedline.common import checks

EXECUTORS = ("auto", "inline", "thread", "process", "ray")


class Cost(enum.IntEnum):
    """What limits the speed of some work. More workers can help each than the one before."""

    COPYING = enum.auto()
    CPU = enum.auto()
    WAITING = enum.auto()


class ExecutorOptions(NamedTuple):
    """The user's say in where work runs. None stands for "auto"."""

    executor: str = "auto"
    workers: int | None = None
    prefetch: int | None = None
    timeout: float | None = None

    @classmethod
    def checked(
        cls, executor: str, workers: Any, prefetch: Any = "auto", timeout: Any = None
    ) -> "ExecutorOptions":
        ahead = checks.whole_or_auto("prefetch", prefetch)
        checks.one_of("executor", executor, EXECUTORS)
        count = checks.whole_or_auto("workers", workers)
        if executor == "inline" and count:
            raise ValueError(f"executor='inline' has no workers, but workers={count}; drop either")
        if executor == "process" and count != 0 and os.name != "posix":
            raise ValueError("worker processes need Linux or macOS; use executor='thread'")
        nothing_to_gain = (executor, count, ahead) == ("auto", None, 0)
        return cls(
            "inline" if count == 0 or nothing_to_gain else executor,
            count,
            ahead,
            checks.seconds("timeout", timeout),
        )


INLINE = ExecutorOptions("inline", 0)
