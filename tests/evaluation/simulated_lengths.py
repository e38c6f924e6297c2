"""Evaluations in which the gain at equal length is known, since the scores are made from it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rlhf.evaluation.equal_length import Answer, PairedRow


def near_40(lengths):
    return 3 * np.minimum(lengths, 40) / np.maximum(lengths, 40)


@dataclass(frozen=True)
class World:
    """Prompts that draw longer answers also score higher, whatever the answer."""

    gain: float = 0.0
    curve: Callable = np.log  # what length adds to a score
    growth: float = 0.4  # of the log of the length, in training
    spread: float = 0.4  # of the log of the length, among a prompt's answers
    noise: float = 0.5
    limit: int = 1000
    cut_off: float = 0.0  # what being cut off adds to a score
    prompts: int = 200
    samples: int = 1
    copies: int = 1  # rows of each prompt, which have the same answers
    passes: bool = False  # the score is the chance of a 1
    tails: float = 1000  # the degrees of freedom of the noise

    def scores(self, chance, level, lengths, side):
        mean = side * self.gain + self.curve(np.minimum(lengths, self.limit)) + self.cut_off * (lengths > self.limit)
        if self.passes:
            return 1.0 * (chance.random(lengths.shape) < mean + 0.1 * np.tanh(level))
        return mean + level + self.noise * chance.standard_t(self.tails, lengths.shape)

    def rows(self, chance):
        level = chance.normal(size=(self.prompts, 1))
        sides = []
        for side in (0, 1):
            logs = 3.2 + 0.3 * level + side * self.growth + chance.normal(0, self.spread, (self.prompts, self.samples))
            lengths = np.ceil(np.exp(logs))
            table = [self.scores(chance, level, lengths, side), np.minimum(lengths, self.limit), lengths > self.limit]
            sides.append([[Answer(*answer) for answer in row] for row in np.stack(table, -1).tolist()])
        return [PairedRow(str(number), *row) for number, row in enumerate(zip(*sides, strict=True))] * self.copies

    def win_rate(self):
        """By drawing many pairs of answers that do have the same length."""
        chance = np.random.default_rng(1)
        lengths = np.full((100_000, self.samples), 25)
        before, after = (self.scores(chance, 0, lengths, side).mean(1) for side in (0, 1))
        return (np.sign(after - before).mean() + 1) / 2


WORLDS = {
    "length alone": World(),
    "a gain, and longer answers": World(gain=0.3),
    "a gain, and shorter answers": World(gain=0.3, growth=-0.4),
    "a gain, and length does not count": World(gain=0.3, curve=np.zeros_like),
    "a peak at one length": World(curve=near_40),
    "a peak at one length, without noise": World(curve=near_40, noise=0),
    "a threshold of length, without noise": World(curve=lambda lengths: 1.0 * (lengths > 30), noise=0),
    "nearly every answer longer": World(growth=1.0),
    "every answer longer": World(growth=1.0, spread=0.1),
    "every answer longer, and a gain": World(gain=0.3, growth=1.0, spread=0.1),
    "nearly all cut off": World(gain=0.3, growth=0, limit=8, cut_off=-1),
    "fewer cut off": World(growth=-0.6, limit=22, cut_off=-2),
    "fewer cut off, and a gain": World(gain=0.3, growth=-0.6, limit=22, cut_off=-2),
    "four samples a prompt": World(gain=0.3, samples=4, prompts=50),
    "four copies of a prompt": World(gain=0.3, copies=4, prompts=50),
    "20 prompts": World(gain=0.3, prompts=20),
    "heavy tails": World(gain=0.3, tails=3),
    "pass or fail": World(gain=0.2, curve=lambda lengths: 0.1 + 0.5 * np.tanh(lengths / 50), passes=True),
    "pass or fail, and length does not count": World(gain=0.2, curve=lambda lengths: 0.15 + 0 * lengths, passes=True),
}
