"""The whole of RLHF on SmolLM2-135M-Instruct: a reward model from preferences, PPO, and a held-out verdict.

    accelerate launch --config_file accelerate_configs/single_device.yaml recipes/pipeline.py \\
        --preferences train.jsonl --eval_preferences eval.jsonl --output runs/pipeline

Each row of the two files has `prompt`, `chosen` and `rejected`. The verdict compares the policy with the stock model.
It comes from a second reward model, of another base and seed, which PPO never sees. Run the same command again to
resume. `--sft.model` names another model. Any other flag of that stage, such as `--sft.epochs 1`, first tunes it on
the chosen answers, which helps only if they are better than its own. docs/results.md has the results and the reasons.
"""

import rlhf

REWARD_MODEL = {"epochs": 1, "max_length": 192, "length_bias": "remove"}
# The pairs have hardly any refusals, so a reward model does not learn that they are bad, and PPO would find them.
REFUSAL = {
    "spec": "reward_models.text:Regex",
    "name": "refusal",
    "kwargs": {"pattern": r"(?i)I'm sorry|I apologi[sz]e|\bas an? [^.]{0,50}\b(AI|chatbot|language model)\b"},
    "weight": -0.2,  # two standard deviations of that reward model's scores
}

STAGES = {
    "sft": rlhf.Stage("sft", model="HuggingFaceTB/SmolLM2-135M-Instruct", top_layers=8, batch_size=16, max_length=256),
    "reward": rlhf.Stage("train-reward", model="cross-encoder/ms-marco-MiniLM-L6-v2", **REWARD_MODEL),
    "judge": rlhf.Stage("train-reward", model="sentence-transformers/all-MiniLM-L6-v2", seed=1, **REWARD_MODEL),
    "ppo": rlhf.Stage(
        "train",
        connectors=rlhf.MeanStdFilter,  # so that kl.coef suits any reward model's scale
        top_layers=8,
        iterations=20,  # with a weak reward model, a longer run may learn to stop before it has answered
        group_size=4,
        lam=1.0,  # a run this short has no time to train a critic that could carry the reward back
        learning_rate=1.5e-4,
        warmup_iterations=3,
        kl={"coef": 0.1},
        temperature=0.7,
        max_prompt_tokens=128,
        max_new_tokens=96,
        checkpoint={"every": 5},
        evaluation={"every": 0},  # the verdict is the only evaluation
    ),
    "verdict": rlhf.Stage("evaluate", evaluation={"samples": 4}),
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
    rewards = [reward / "model", REFUSAL]
    policy = stages.run("ppo", model=model, reward=rewards, prompts=prompts, eval_prompts=held_out)
    stages.run("verdict", model=policy, baseline=stock, reward=judge / "model")


if __name__ == "__main__":
    rlhf.run_stages(pipeline, **STAGES)
