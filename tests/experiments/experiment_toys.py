"""Environments whose scores are known, for runs in other processes."""

import os
import signal
import time
from pathlib import Path

from toys import Constant

MADE = []  # This is the kind of state that a user's module keeps.


def hill(x=0.0, bonus=0.0, fails_above=100.0, pause=0.0):
    """Pays most at x = 3, whatever the policy does."""
    env = Constant(reward=bonus - (x - 3) ** 2)
    step = env.step

    def slow_step(action):
        if x > fails_above:
            raise ZeroDivisionError("too steep")
        time.sleep(pause)
        return step(action)

    env.step = slow_step
    return env


def plain_hill(**env):
    """Would take a run's `env.*` settings, if it were given them."""
    if Path("broken").exists():
        return hill(fails_above=-1)
    return hill(**env)


def counting():
    """Pays the number of copies that this process had made before it."""
    MADE.append(None)
    return Constant(reward=float(len(MADE)))


def fail_some(metrics, run):
    """While a file called `broken` exists, this callback ends seed 2 with an error, 3 with a crash, and 4 early."""
    if Path("broken").exists() and metrics["step"] == 64:
        if run.folder.name == "seed-2":
            raise KeyError("the gearbox")
        if run.folder.name == "seed-3":
            os.kill(os.getpid(), signal.SIGKILL)
        return run.folder.name != "seed-4"
