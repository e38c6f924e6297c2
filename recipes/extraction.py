"""With GRPO and a checkable reward, SmolLM2-135M-Instruct learns to answer with exactly the JSON that is asked for.

    accelerate launch --config_file accelerate_configs/single_device.yaml recipes/extraction.py --output runs/extraction

It takes ten minutes on two CPU cores, and any setting as a flag. Held-out success rose from 6.5% to 81.5%. The prompts
are made up here, and the held-out ones have other names, cities and jobs. The run warns that its text has become less
varied, as it must here. Each prompt has its own right answer, so no constant or empty output can succeed.
"""

import json
import random
from typing import Any

import rlhf

NAMES = "Anna Omar Mei Carlos Priya Tom Sofia Ivan Leila Jack Nora Kofi Elena Hugo Aisha Ben Yuki Marco Ruth Sam"
CITIES = "Paris Cairo Lima Oslo Delhi Tokyo Rome Dublin Berlin Sydney Madrid Seoul Vienna Lagos Boston Athens"
JOBS = "baker nurse pilot teacher farmer lawyer painter dentist chef driver tailor writer singer plumber judge doctor"
SENTENCES = (
    "{name} is a {job} in {city}, and is {age} years old.",
    "{name}, {age}, lives in {city} and works as a {job}.",
    "In {city} there lives a {job} called {name}, aged {age}.",
)


def rows(count: int, held_out: bool) -> list[dict[str, str]]:
    rng = random.Random(held_out)
    examples = []
    words = {"name": NAMES.split(), "city": CITIES.split(), "job": JOBS.split()}
    for _ in range(count):
        person = {key: rng.choice(choices[-5:] if held_out else choices[:-5]) for key, choices in words.items()}
        person["age"] = str(rng.randint(20, 70))
        keys = rng.sample(sorted(person), 2)
        request = f'Reply with only a JSON object that has the keys "{keys[0]}" and "{keys[1]}".'
        wanted = json.dumps({key: person[key] for key in keys})
        examples.append({"prompt": f"{rng.choice(SENTENCES).format(**person)} {request}", "wanted": wanted})
    return examples


def _fields(text: str) -> dict[str, str] | None:
    try:
        return {key: str(value) for key, value in json.loads(text).items()}
    except (ValueError, AttributeError):
        return None


def success(completion: str, wanted: str) -> float:
    return float(_fields(completion) == _fields(wanted))


def progress(completion: str, wanted: str) -> float:
    """Partial credit, without which most groups of the untrained model would score nothing at all."""
    answered = _fields(completion) or {}
    right = _fields(wanted) or {}
    mentioned = sum(f'"{key}"' in completion and value in completion for key, value in right.items()) / len(right)
    return (mentioned + len(answered.items() & right.items()) / max(len(answered), len(right))) / 2


SETTINGS: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "prompts": rows(2000, held_out=False),
    "eval_prompts": rows(200, held_out=True),
    "reward": [{"spec": success, "weight": 0.5}, {"spec": progress, "weight": 0.5}],
    "algorithm": "grpo",
    "lora": {"rank": 16},
    "max_new_tokens": 28,
    "iterations": 12,
    "lr_scheduler_type": "constant",
    "kl": {"coef": 0},
    "evaluation": {"every": 50},  # that is, only before and after
}

if __name__ == "__main__":
    rlhf.run_recipe(**SETTINGS)
