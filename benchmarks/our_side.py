"""Trains a benchmark job with rlhf, and counts each iteration's floating-point operations."""

from collections import Counter
from typing import Any

import torch
from jobs import ALPHA, EPOCHS, GROUP, KL_COEF, MINIBATCHES, RANK, SENTIMENT, Job, Turns, brevity, serve

import rlhf
from rlhf.models import model_utils
from rlhf.runtime import hardware


def our_settings(job: Job) -> dict[str, Any]:
    steps = {"update_epochs": EPOCHS, "minibatches": MINIBATCHES} if job.algorithm == "ppo" else {"group_size": GROUP}
    return steps | {
        "model": job.model,
        "prompts": job.prompts,
        "reward": f"{SENTIMENT}#POSITIVE" if job.sentiment else brevity,
        "algorithm": job.algorithm,
        "lora": {"rank": RANK, "alpha": ALPHA} if job.lora else {},
        "batch_size": job.episodes,
        "max_new_tokens": job.new_tokens,
        "precision": job.precision,
        "iterations": job.iterations + 1,  # the last is never run, which spares the time to save a model
        "learning_rate": job.learning_rate,
        "lr_scheduler_type": "constant",
        "kl": {"coef": KL_COEF},
        "evaluation": {"every": 0},
        "checkpoint": {"every": 0},
        "progress": False,
    }


def train(job: Job, turns: Turns, output: str) -> None:
    trainer = rlhf.Trainer(rlhf.Config(**our_settings(job), output=output))
    embedding, read = trainer.model.get_input_embeddings(), Counter[bool]()

    def count(_: Any, inputs: tuple[torch.Tensor]) -> None:
        """Decode steps are left out, since a CUDA graph's replay runs no hook."""
        read[torch.is_grad_enabled()] += inputs[0].numel() * (inputs[0].shape[1] > 1)

    embedding.register_forward_pre_hook(count)
    in_blocks = [weight for weight in model_utils.weights_in_blocks(trainer.model) if weight.ndim == 2]
    blocks, trained = sum(w.numel() for w in in_blocks), sum(w.numel() for w in in_blocks if w.requires_grad)
    head, iterations = embedding.weight.numel(), iter(trainer)
    for _ in range(job.iterations):
        turns.begin()
        read.clear()
        metrics = next(iterations)
        # Only matmuls with weights count: forward, backward, and once more for a trained weight's gradient.
        actions = metrics["tokens"] * trainer.config.update_epochs
        update = 2 * (read[True] * (2 * blocks + trained) + actions * head * (2 if job.lora else 3))
        rollout = 2 * ((read[False] + metrics["tokens"]) * blocks + 3 * metrics["tokens"] * head)
        # Each decode step must read every weight. The KV cache is left out, which makes the bound a harder one.
        decoded = trainer.rollouts.spec.engine.sampler.steps * (blocks + head) * hardware.DTYPES[job.precision].itemsize
        turns.end(metrics | {"update_operations": update, "rollout_operations": rollout, "decode_bytes": decoded})


if __name__ == "__main__":
    serve(train)
