"""A task of two turns: SmolLM2-135M-Instruct learns to ask for what an order lacks, and then to confirm the order.

    accelerate launch --config_file accelerate_configs/single_device.yaml recipes/shop.py --output runs/shop

It takes any setting as a flag. The missing detail is one of eight, drawn at random, so a policy that answers in one
turn succeeds in at most an eighth of its episodes.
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
ROLE = "You take orders. Each needs a color and a material. Ask for the missing one, then repeat the whole order."


class Customer:
    """Answers a question that names the missing detail and not the other. Any other turn is taken as the order."""

    def reset(self, seed: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
        chance = random.Random(seed)
        self.order = {detail: chance.choice(values) for detail, values in DETAILS.items()}
        self.given, self.missing = chance.sample(list(DETAILS), 2)
        self.has_answered = False
        wish = f"I would like a {self.order[self.given]} {chance.choice(ITEMS)}."
        return [{"role": "system", "content": ROLE}, {"role": "user", "content": wish}], {}

    def step(self, message: dict[str, str]) -> tuple[str | None, float, bool, bool, dict[str, bool]]:
        words = set(re.findall(r"[a-z]+|\?", message["content"].lower()))
        if not self.has_answered and {"?", self.missing} <= words and self.given not in words:
            self.has_answered = True
            return f"{self.order[self.missing].capitalize()}, please.", 0.3, False, False, {}
        is_right = all(words & set(values) == {self.order[detail]} for detail, values in DETAILS.items())
        return None, 0.7 * is_right, True, False, {"success": is_right}


SETTINGS: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "environment": Customer,
    "algorithm": "grpo",
    "lora": {"rank": 16},
    "max_new_tokens": 20,
    "iterations": 60,
    "kl": {"coef": 0.02},
    "evaluation": {"every": 100},  # that is, only before and after
}

if __name__ == "__main__":
    rlhf.run_recipe(**SETTINGS)
