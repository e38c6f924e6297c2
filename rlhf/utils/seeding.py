"""Each random generator is seeded by its purpose, so it needs no saved state and ignores how work is sharded."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """Stored runs depend on these numbers."""

    TRAINING = 0
    EVALUATION = 1
    HOLD_OUT = 2
    PROMPT_ORDER = 3
    MINIBATCHES = 4
    HELD_OUT_ORDER = 5
    EVALUATORS = 6
    CENTRING = 7
    RESAMPLING = 8
    ENVIRONMENTS = 9
    MISMATCHES = 10


def generator(seed: int, stream: Stream, *indices: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), *indices)))
