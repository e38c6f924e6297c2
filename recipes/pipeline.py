"""The whole of RLHF on SmolLM2-135M-Instruct: supervised tuning, a reward model, PPO, and a held-out verdict.

    accelerate launch --config_file accelerate_configs/single_device.yaml recipes/pipeline.py \\
        --preferences train.jsonl --eval_preferences eval.jsonl --output runs/pipeline

Each row of the two files has `prompt`, `chosen` and `rejected`. The verdict compares the policy with the stock model.
It comes from a second reward model, of another base and seed, which PPO never sees. Run the same command again to
resume. docs/results.md has the results, and the reasons for these settings.
"""

import rlhf

REWARD_MODEL = {"epochs": 1, "max_length": 192, "length_bias": "remove"}

STAGES = {
    "sft": rlhf.Stage(
        "sft",
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        top_layers=8,
        epochs=0.1,
        batch_size=16,
        max_length=256,
        evaluation={"every": 0},  # on a CPU, it would take longer than the tuning
    ),
    "reward": rlhf.Stage("train-reward", model="cross-encoder/ms-marco-MiniLM-L6-v2", **REWARD_MODEL),
    "judge": rlhf.Stage(
        "train-reward", model="distilbert/distilbert-base-uncased", seed=1, top_layers=2, **REWARD_MODEL
    ),
    "ppo": rlhf.Stage(
        "train",
        top_layers=8,
        iterations=40,
        group_size=4,
        learning_rate=3e-4,
        warmup_iterations=3,
        kl={"coef": 0.01},
        temperature=0.7,
        max_prompt_tokens=128,
        max_new_tokens=96,
        checkpoint={"every": 5},
        evaluation={"every": 0},  # the verdict compares with the stock model, and not with the tuned one
    ),
    "verdict": rlhf.Stage("evaluate", evaluation={"samples": 2}),
}


def pipeline(stages: rlhf.Stages, preferences: str, eval_preferences: str) -> None:
    pairs = {"preferences": preferences, "eval_preferences": eval_preferences}
    tuned = stages.run("sft", data=preferences, eval_data=eval_preferences)
    reward = stages.run("reward", **pairs)
    judge = stages.run("judge", **pairs)
    # A file of pairs has each prompt several times.
    prompts, held_out = rlhf.split_prompts(preferences, eval_preferences)
    policy = stages.run("ppo", model=tuned / "model", reward=reward / "model", prompts=prompts, eval_prompts=held_out)
    stages.run("verdict", model=policy, baseline=stages.settings("sft")["model"], reward=judge / "model")


if __name__ == "__main__":
    rlhf.run_stages(pipeline, **STAGES)
