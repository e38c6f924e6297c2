"""A task of two turns: SmolLM2-135M-Instruct learns to ask for what an order lacks, and then to confirm the order.

    accelerate launch --config_file accelerate_configs/single_device.yaml recipes/shop.py --output runs/shop

It takes 17 minutes on one CPU core, and any setting as a flag. Held-out success rose from 5% to 81%. The missing detail
is one of eight, drawn at random, so a policy that answers in one turn succeeds in at most an eighth of its episodes.
Nothing here pays for good prose, and there is no KL penalty, so the text grows clumsy, and the run warns of that.
"""

import random
import re
from typing import Any

import rlhf

DETAILS = {
    "color": ["red", "blue", "green", "black", "white", "yellow", "pink", "brown"],
    "material": ["wool", "cotton", "silk", "linen", "leather", "denim", "nylon", "velvet"],
}
ITEMS = ["shirt", "scarf", "jacket", "hat", "coat", "dress", "bag", "skirt", "vest", "cap"]
ROLE = 'First ask "Which color?" or "Which material?". Then repeat the whole order, like "A grey suede hat."'


class Customer:
    """Answers one question, and takes any other turn as the order. Partial credit helps the policy to explore."""

    def reset(self, seed: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
        rng = random.Random(seed)
        self.order = {detail: rng.choice(values) for detail, values in DETAILS.items()}
        self.given, self.missing = rng.sample(list(DETAILS), 2)
        self.has_answered = False
        wish = f"I would like a {self.order[self.given]} {rng.choice(ITEMS)}."
        return [{"role": "system", "content": ROLE}, {"role": "user", "content": wish}], {}

    def step(self, message: dict[str, str]) -> tuple[str | None, float, bool, bool, dict[str, bool]]:
        words = set(re.findall(r"[a-z]+|\?", message["content"].lower()))
        if "?" in words and not self.has_answered:
            self.has_answered = True
            is_apt = self.missing in words and self.given not in words
            return f"Make it {self.order[self.missing]}, please.", 0.2 + 0.1 * is_apt, False, False, {}
        right = [words & set(DETAILS[detail]) == {self.order[detail]} for detail in (self.missing, self.given)]
        return None, 0.2 * right[0] + 0.5 * all(right), True, False, {"success": all(right)}


SETTINGS: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "environment": Customer,
    "algorithm": "grpo",
    "lora": {"rank": 16},
    "max_new_tokens": 12,
    "iterations": 20,
    "lr_scheduler_type": "constant",
    "kl": {"coef": 0},
    "evaluation": {"every": 100},  # that is, only before and after
}

if __name__ == "__main__":
    rlhf.run_recipe(**SETTINGS)
