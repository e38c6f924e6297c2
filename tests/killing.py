"""Kills a run again and again, and lets it finish. Each try is a fork of this process, which spares it the imports.

Prints, for each kill, the last checkpoint, and whether one was left half made or half deleted.
"""

import itertools
import json
import os
import random
import signal
import sys
import threading
import traceback
from pathlib import Path

import peft  # noqa: F401
import torch

import rlhf
from rlhf.session import checkpoint_format
from rlhf.storage import disk
from rlhf.storage.positions import list_checkpoints
from tests import tiny

KILLS, ITERATIONS_IN_A_TRY = 20, 2
SETTINGS = {
    "minibatches": 2,
    "learning_rate": 1e-3,
    "kl": {"target": 0.1},
    "checkpoint": {"every": 1},
    "evaluation": {"every": 3},
}
LIBRARY, WRITING = str(Path(rlhf.__file__).parent), (disk.__file__, checkpoint_format.__file__)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def has_leftover(output):
    return any(map(disk.is_leftover, Path(output, "checkpoints").glob(".*")))


def traced_try(settings, output, at_each_line):
    earlier = has_leftover(output)  # the last kill's leftover does not count, and the run soon clears it away

    def is_saving():
        nonlocal earlier
        has_draft = has_leftover(output)
        earlier &= has_draft
        return has_draft and not earlier

    def trace(frame, event, _):
        # The loop over a checkpoint's tensors has many lines, and writes nothing.
        if not frame.f_code.co_filename.startswith(LIBRARY) or frame.f_code.co_name.endswith("_tensors"):
            return None
        if event == "line":
            at_each_line(frame.f_code.co_filename in WRITING and is_saving())
        return trace

    sys.settrace(trace)
    run = iter(tiny.trainer(output=output, **settings))
    for _ in range(ITERATIONS_IN_A_TRY):
        next(run)
    sys.settrace(None)


def count_lines(settings):
    seen = []
    traced_try(settings, "counted", seen.append)
    Path("lines.json").write_text(json.dumps([len(seen), sum(seen)]))


def train_until_killed(settings, only_writing, lines, delay):
    """The kill comes `delay` seconds after so many lines, and so may fall inside native code."""
    counter = itertools.count(1)

    def count(is_writing):
        if (is_writing or not only_writing) and next(counter) == lines:
            threading.Timer(delay, die).start() if delay else die()

    traced_try(settings, "killed", count)
    die()


def in_a_fork(work, *arguments):
    if (child := os.fork()) == 0:
        try:
            work(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kill_and_finish(count, **overrides):
    """Kills a run `count` times, and leaves the runs `killed` and `unbroken` in the working directory."""
    settings = SETTINGS | {"iterations": count * ITERATIONS_IN_A_TRY + 1} | overrides
    rng = random.Random(0)
    kills = []
    assert in_a_fork(lambda: tiny.train(output="unbroken", **settings)) == 0
    assert in_a_fork(count_lines, settings) == 0
    for only_writing in [False, True] * (count // 2):
        lines = rng.randint(1, json.loads(Path("lines.json").read_text())[only_writing])
        delay = 0 if only_writing else rng.uniform(0, 0.005)
        assert in_a_fork(train_until_killed, settings, only_writing, lines, delay) == -signal.SIGKILL
        checkpoints = list_checkpoints(Path("killed/checkpoints"))
        assert not any(map(checkpoint_format.damage, checkpoints))
        kills.append([checkpoints[-1].name if checkpoints else None, has_leftover("killed")])
    assert in_a_fork(lambda: tiny.train(output="killed", **settings)) == 0
    return kills


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(kill_and_finish(KILLS, model=sys.argv[1])))
