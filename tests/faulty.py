"""Runs `rlhf train` with a fault that the last process runs into in its second iteration.

The first argument names the fault.
"""

import os
import signal
import sys
import time
from pathlib import Path

from rlhf.cli import main
from rlhf.rl.learner import Learner
from tests import tiny

FAULT = sys.argv[1]
IS_LAST = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
FOREVER = 1000  # seconds
calls = []


def strike():
    Path("struck").touch()
    if FAULT.startswith("killed"):
        signal.raise_signal(signal.SIGKILL)
    raise ArithmeticError("the planted " + "fault")  # a traceback quotes this line, so the words are split


def reward(completions):
    calls.append(1)
    if len(calls) == 2 and FAULT == "slow":
        Path(f"waiting-{os.getpid()}").touch()
        time.sleep(FOREVER)
    if len(calls) == 2 and FAULT.endswith("while the others wait"):
        if not IS_LAST:
            time.sleep(FOREVER)
        if FAULT.startswith("killed"):
            strike()
        Path("struck").touch()
        return []
    return tiny.lower_case(completions)


def plant(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: strike() if IS_LAST and len(calls) == 2 else original(*arguments))


if __name__ == "__main__":
    if FAULT.endswith("in a pass"):
        plant(Learner, "loss")
    if FAULT.endswith("between collectives"):
        plant(Learner, "update")
    main(["train", "--reward", "__main__:reward", *sys.argv[2:]])
