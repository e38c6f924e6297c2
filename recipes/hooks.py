"""Your own reward model, connector, reducer and evaluator, with the evaluation beside the training.

    accelerate launch --config_file accelerate_configs/single_device.yaml recipes/hooks.py --output runs/hooks

distilgpt2 learns to turn the opening of a film review towards food. In five minutes on two CPU cores, one run took the
held-out reward from 0.04 to 0.47, at a KL of 14. It takes any setting as a flag.
"""

from pathlib import Path
from typing import Any

import torch
import transformers

import rlhf


class NearTopic:
    """A reward model: how far a completion's embedding points towards a topic's. Each process makes its own."""

    def __init__(self, topic: str, model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = transformers.AutoModel.from_pretrained(model).eval()
        self.topic, blank = self._embedded([topic, "."])
        self.topic = self.topic - (self.topic @ blank) * blank  # or the policy learns to write next to nothing

    @torch.no_grad()
    def _embedded(self, texts: list[str]) -> torch.Tensor:
        """[B, H]: a unit vector for each text."""
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        states = self.model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1), dim=-1)

    def __call__(self, completions: list[str]) -> list[float]:
        return (self._embedded(completions) @ self.topic).tolist()


class FirstLine(rlhf.Connector):
    """A connector that shows the reward only the completion's first line."""

    def action(self, text: str, episode: Any) -> str:
        return text.strip().partition("\n")[0]


class WorstTenth(rlhf.Callback):
    """A callback that logs each score to the reducer below."""

    def on_episode_end(self, run: Any, episode: Any) -> None:
        run.log("worst_tenth", episode.score, "lowest_tenth")


def lowest_tenth(values: list[float]) -> float:
    """A reducer. It gets the values of all processes."""
    lowest = sorted(values)[: -(-len(values) // 10)]
    return sum(lowest) / len(lowest)


def elsewhere(policy: Any) -> dict[str, float]:
    """An evaluator: how far the habit spreads to texts that are no reviews."""
    prompts = ["The senator said that", "In the second half,", "To install the program,", "The storm reached the"] * 4
    scores = [score for score in policy.score(prompts, policy.generate(prompts)) if score is not None]
    return {"elsewhere": sum(scores) / len(scores)}


SETTINGS: dict[str, Any] = {
    "model": "distilbert/distilgpt2",
    "prompts": Path(__file__).with_name("review_openings.jsonl"),
    "reward": {"spec": NearTopic, "kwargs": {"topic": "Cooking and eating a delicious meal"}},
    "connectors": [FirstLine],
    "callbacks": [WorstTenth],
    "reducers": {"lowest_tenth": lowest_tenth},
    "max_new_tokens": 16,
    "top_layers": 3,
    "iterations": 30,
    "group_size": 4,
    "learning_rate": 3e-4,
    "warmup_iterations": 3,
    "lr_scheduler_type": "constant",
    "kl": {"coef": 0.015},  # at 0.003, it learns to repeat "a delicious meal"
    "cpu_threads": 1,  # this leaves the second core to the evaluation worker
    "evaluation": {"every": 10, "parallel": True, "evaluators": [elsewhere]},
}

if __name__ == "__main__":
    rlhf.run_recipe(**SETTINGS)
