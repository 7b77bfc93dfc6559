"""Ctrl-C at a chosen place, so that a test of it is repeatable."""

import sys


def interrupted(function, landing):
    """Calls the function, with an interrupt at that place among those where Python takes signals.

    Those are the entry to a function and the return from a built-in one. Gives the name of the
    function in which it landed, or None if the call ended sooner.
    """
    places, name = 0, None

    def count(frame, event, _):
        nonlocal places, name
        if event in ("call", "c_return") and (places := places + 1) == landing:
            name = frame.f_code.co_qualname
            raise KeyboardInterrupt

    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # It may land in a `__del__`.
    try:
        sys.setprofile(count)
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
    return name
