"""Stores runs in today's format: `python -m tests.stored.make tests/stored/vN`. Never make an existing one again.

`stopped` was trained whole on two sharded processes, and signalled within its third update. `finished` is a LoRA run,
and `sft` a supervised one.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import rlhf
from tests import launching, tiny
from tests.old_formats import rewrite_state

REWARD = "def length(completions):\n    return [len(text.encode()) for text in completions]\n"
COMMON = {
    "model": "base",
    "prompts": "prompts.jsonl",
    "reward": "reward.py:length",
    "batch_size": 4,
    "minibatches": 2,
    "max_new_tokens": 6,
    "stop": tiny.COMMON_STOPS[:20],
    "learning_rate": 1e-2,
    "precision": "fp32",
    "kl": {"target": 0.1},
    "evaluation": {"every": 2},
}


def stop_within_an_update():
    run = rlhf.Trainer(rlhf.Config(**COMMON, output="stopped", iterations=4, critic={"model": "separate"}))
    step = run.learner.optimizer.step

    def signalling_step(rate):
        if run.iteration == 2:
            signal.raise_signal(signal.SIGTERM)
        return step(rate)

    run.learner.optimizer.step = signalling_step
    with suppress(SystemExit):
        run.run()


def make(folder):
    folder.mkdir()
    os.chdir(folder)
    tiny.save("base", tiny.model(hidden_size=4, num_attention_heads=2, max_position_embeddings=40))
    Path("reward.py").write_text(REWARD)
    tiny.write_prompts("prompts.jsonl")
    launching.run("fsdp2", "-m", "tests.stored.make")
    rlhf.train(**COMMON, output="finished", iterations=2, lora={"rank": 2})
    rlhf.sft(model="base", data=tiny.ANSWERS, output="sft", epochs=1, precision="fp32")
    for file in (*Path().glob("*/config.yaml"), *Path().glob("*/model/*.json"), *Path().glob("*/model/*.md")):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
    for file in Path().glob("*/checkpoints/*/state.json"):
        rewrite_state(file.parent, json.loads(file.read_text().replace(f"{Path.cwd()}/", "")))
    for file in (*Path().glob("*/report.html"), *Path().glob("*/.lock")):
        file.unlink()


if __name__ == "__main__":
    stop_within_an_update() if "RANK" in os.environ else make(Path(sys.argv[1]).resolve())
