"""With PPO and verl's published settings, Qwen2.5-0.5B-Instruct trains on the word problems of GSM8K.

    accelerate launch --config_file accelerate_configs/single_device.yaml recipes/gsm8k.py --output runs/gsm8k

This has NOT been reproduced. It has run only with tiny random models, never on a GPU or at full size. It needs a GPU,
the package `datasets` and the hub. With `check` as the first argument, it estimates memory and time on your machine.

The settings are from the log that verl's table of baselines links to: in eric-haibin-lin/verl-data, the file
gsm8k/Qwen2.5-0.5B-bsz256_2-prompt1024-resp512-0.567.log. The table has 56.7% on the test set. Its 36.4% for the
untrained model (49.6% elsewhere) is not by this reward, which pays nothing for a right answer without "####". The log
itself goes from 0.08% to 56.9%, so expect a start near 0.

It departs from that run in these ways:
- The value head starts at zero and works in standard deviations of the returns. verl clips values at 0.5 of a reward,
  which is our default of one deviation once about half of the answers are right.
- Adam has no weight decay.
- All 1,319 test problems are evaluated, and not 1,312.
"""

import re
from typing import Any

import rlhf


def _final_number(text: str) -> str | None:
    marked = re.findall(r"#### (-?[0-9.,]+)", text)
    return marked[-1].replace(",", "") if marked else None


def correct(completion: str, answer: str) -> float:
    """As strict as verl's: the numbers are compared as text, so neither "18.0" nor "18." passes for 18."""
    number = _final_number(completion)
    return float(number is not None and number == _final_number(answer))


SETTINGS: dict[str, Any] = {
    "model": "Qwen/Qwen2.5-0.5B-Instruct",
    "prompts": "openai/gsm8k:main#train",
    "eval_prompts": "openai/gsm8k:main#test",
    "prompt_column": '{question} Let\'s think step by step and output the final answer after "####".',
    "reward": correct,
    "max_prompt_tokens": 1024,
    "max_new_tokens": 512,
    "iterations": 435,  # 15 passes over 7,473 problems, at 29 whole batches each
    "batch_size": 256,
    "minibatches": 4,  # of 64
    "learning_rate": 1e-6,
    "lr_scheduler_type": "constant",
    "critic": {"model": "separate", "learning_rate": 1e-5},
    "lam": 1.0,
    "entropy_coef": 0.001,
    "kl": {"coef": 0.001},
    "evaluation": {"every": 10, "greedy": True},
}

if __name__ == "__main__":
    rlhf.run_recipe(**SETTINGS)
