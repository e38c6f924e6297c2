"""distilgpt2 learns to write positive film reviews, scored by a sentiment classifier.

    accelerate launch --config_file accelerate_configs/single_device.yaml recipes/sentiment.py --output runs/sentiment

It takes three to six minutes on two CPU cores, and any setting as a flag. The prompts in review_openings.jsonl are
model-written openings of reviews. Few are positive, since a prompt that already earns the reward teaches little.
"""

from pathlib import Path
from typing import Any

import rlhf

SETTINGS: dict[str, Any] = {
    "model": "distilbert/distilgpt2",
    "prompts": Path(__file__).with_name("review_openings.jsonl"),
    "reward": "distilbert/distilbert-base-uncased-finetuned-sst-2-english#POSITIVE",
    "max_new_tokens": 24,
    "top_layers": 3,
    "iterations": 34,
    "group_size": 4,
    # A run this short gains most when every batch counts alike. Without warm-up, Adam overweights the first ones.
    "learning_rate": 2e-4,
    "warmup_iterations": 5,
    "lr_scheduler_type": "constant",
    "kl": {"coef": 0.04},
    "evaluation": {"every": 50},  # that is, only before and after
}

if __name__ == "__main__":
    rlhf.run_recipe(**SETTINGS)
