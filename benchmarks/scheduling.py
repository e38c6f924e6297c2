"""Measures the scheduling of a rollout and of an update, on a tiny random model. It needs no network.

python benchmarks/scheduling.py
"""

import random
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from random_models import SHAPES, save_random_model

import rlhf
from rlhf.batch import Batch
from rlhf.episode import Episode, EpisodeId

TURNS = 6


class SlowOnce:
    """Each of the first six episodes waits a second, in another turn."""

    def reset(self, options: dict[str, Any]) -> None:
        self.slow_turn = options["number"]
        self.turn = -1

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.turn += 1
        time.sleep(self.turn == self.slow_turn)
        return " w5", len(action), self.turn == TURNS - 1, False, {}


def trainer(folder: Path, **settings: Any) -> rlhf.Trainer:
    prompts = [{"prompt": f"w{number + 1} w2 w3", "number": number} for number in range(16)]
    common = {"model": str(folder / "model"), "prompts": prompts, "eval_prompts": [{"prompt": "w1", "number": 99}]}
    common |= {"evaluation": {"every": 0}, "progress": False, "batch_size": 16, "precision": "fp32"}
    return rlhf.Trainer(rlhf.Config(**common | settings, output=tempfile.mkdtemp(dir=folder)))


def length(completion_ids: list[list[int]]) -> list[int]:
    return list(map(len, completion_ids))


def occupancy(folder: Path) -> None:
    """A slot of this model has 256 bytes, and a row's logits 16 KiB. One token in 64 is a stop token."""
    room = 32.5 * ((3 + 160) * 256 + 2**14)
    run = trainer(folder, reward=length, batch_size=512, max_new_tokens=160, stop=list(range(1008, 1024)))
    run.rollouts.spec.engine.sampler.budget = int(room)
    line = next(iter(run))
    rows = run.rollouts.spec.engine.sampler.most_rows
    print(f"512 completions of {line['length/mean']:.0f} tokens on average and up to 160, ", end="")
    print(f"{rows} at once: an occupancy of {line['sampler/occupancy']:.1%}")
    run.close()


def slow_environments(folder: Path) -> None:
    for lockstep in (False, True):
        run = trainer(folder, environment=SlowOnce, max_new_tokens=16, lockstep_turns=lockstep)
        line = next(iter(run))
        print(f"Six turns with lockstep_turns {lockstep}: ", end="")
        print(f"{line['time/sample']:.2f} s of sampling, and {line['time/environment']:.2f} s of waiting")
        run.close()


def planning(folder: Path) -> None:
    """One rank's time to plan a step, with 64 episodes of 1,024 tokens for each rank."""
    run = trainer(folder, reward=length, algorithm="grpo", micro_batch_tokens=4096)
    learner = run.learner
    learner.accumulator.backward = lambda plan, *_: plan()
    rng = random.Random(0)
    for ranks in (1, 8, 64):
        episodes = []
        for group in range(8 * ranks):
            prompt = rng.choices(range(1000), k=512)
            rows = (prompt + rng.choices(range(1000), k=512) for _ in range(8))
            episodes += [Episode(EpisodeId(), 0, group, row, [False] * 512 + [True] * 512) for row in rows]
        plan = partial(learner.backward, Batch.of(episodes), list(range(len(episodes))), 0, True)
        learner.runtime.world_size = ranks
        start = time.perf_counter()
        plan()
        print(f"Planning a step on one of {ranks} ranks: {1000 * (time.perf_counter() - start):.0f} ms")
    learner.runtime.world_size = 1
    run.close()


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        save_random_model(SHAPES["tiny"], Path(scratch, "model"), "cpu")
        for measure in (occupancy, slow_environments, planning):
            measure(Path(scratch))
