"""The whole of RLHF on SmolLM2-135M-Instruct: a reward model from preferences, PPO, and a held-out verdict.

    accelerate launch --config_file accelerate_configs/single_device.yaml recipes/pipeline.py \\
        --preferences train.jsonl --eval_preferences eval.jsonl --output runs/pipeline

Each row of the two files has `prompt`, `chosen` and `rejected`. The verdict compares the policy with the stock model.
It comes from a second reward model, of another base and seed, which PPO never sees. Run the same command again to
resume. `--sft.model` names another model. Any other flag of that stage, such as `--sft.epochs 1`, first tunes it on
the chosen answers, which helps only if they are better than its own. docs/results.md has the results and the reasons.
"""

from typing import Any

from torch import Tensor

import rlhf


class FluentPPO(rlhf.PPO):
    """A small reward model favours unlikely text, so each token is also paid for being likely under the reference."""

    fluency = 0.02  # in standard deviations of the advantages, per nat

    def advantages(self, batch: Any) -> Tensor:
        advantages = super().advantages(batch)
        likelihood = batch.reference_log_probs - batch.reference_log_probs[batch.mask].mean()
        return advantages + self.fluency * advantages[batch.mask].std(correction=0) * likelihood


REWARD_MODEL = {"epochs": 1, "max_length": 192, "length_bias": "remove"}

STAGES = {
    "sft": rlhf.Stage("sft", model="HuggingFaceTB/SmolLM2-135M-Instruct", top_layers=8, batch_size=16, max_length=256),
    "reward": rlhf.Stage("train-reward", model="cross-encoder/ms-marco-MiniLM-L6-v2", **REWARD_MODEL),
    "judge": rlhf.Stage(
        "train-reward", model="distilbert/distilbert-base-uncased", seed=1, top_layers=2, **REWARD_MODEL
    ),
    "ppo": rlhf.Stage(
        "train",
        algorithm=FluentPPO,
        connectors=rlhf.MeanStdFilter,  # so that kl.coef suits any reward model's scale
        top_layers=8,
        iterations=40,
        group_size=4,
        lam=1.0,  # a run this short has no time to train a critic that could carry the reward back
        learning_rate=2e-4,
        warmup_iterations=3,
        kl={"coef": 0.02},
        temperature=0.7,
        max_prompt_tokens=128,
        max_new_tokens=96,
        checkpoint={"every": 5},
        evaluation={"every": 0},  # the verdict compares with the stock model, and not with a tuned one
    ),
    "verdict": rlhf.Stage("evaluate", evaluation={"samples": 2}),
}


def pipeline(stages: rlhf.Stages, preferences: str, eval_preferences: str) -> None:
    pairs = {"preferences": preferences, "eval_preferences": eval_preferences}
    model = stock = stages.settings("sft")["model"]
    if stages.flags("sft").keys() - {"model"}:
        model = stages.run("sft", data=preferences, eval_data=eval_preferences) / "model"
    reward = stages.run("reward", **pairs)
    judge = stages.run("judge", **pairs)
    # A file of pairs has each prompt several times.
    prompts, held_out = rlhf.split_prompts(preferences, eval_preferences)
    policy = stages.run("ppo", model=model, reward=reward / "model", prompts=prompts, eval_prompts=held_out)
    stages.run("verdict", model=policy, baseline=stock, reward=judge / "model")


if __name__ == "__main__":
    rlhf.run_stages(pipeline, **STAGES)
