"""SmolLM2-135M-Instruct learns to obey checkable instructions: case, length, keywords, format, endings and the like.

    accelerate launch --config_file accelerate_configs/single_device.yaml recipes/instructions.py --output runs/obey

It adds constraints to the ordinary tasks of `--prompts`, or by default to tasks of its own. The untrained model almost
never obeys most of them, so a reward alone would have nothing to pay for. It therefore first drafts answers, and is
tuned on those, rewritten by rule to obey. GRPO follows, with a reward that pays nothing for an answer off the topic.
The whole model ends up in `model/`. Run the same command again to resume. docs/results.md has the results.
"""

from random import Random
from typing import Any

from instruction_following.reward import ENCODER, ObeysOnTopic, OnTopic, obeys, obeys_with_substance, on_topic
from instruction_following.rows import demonstrations, held_out_rows
from instruction_following.tasks import TASKS

import rlhf

JUDGES = [{"spec": obeys, "messages": False}, {"spec": OnTopic, "messages": False}]

STAGES = {
    "draft": rlhf.Stage("generate", count=512, max_new_tokens=96, temperature=0.5, batch_size=64),
    "sft": rlhf.Stage(
        "sft",
        lora={"rank": 32},
        epochs=1,
        batch_size=8,
        learning_rate=1.5e-3,
        warmup_ratio=0.05,
        evaluation={"every": 0},
    ),
    "grpo": rlhf.Stage(
        "train",
        algorithm="grpo",
        iterations=12,
        group_size=4,
        learning_rate=1e-4,
        temperature=0.7,
        max_new_tokens=112,
        missing_eos_penalty=0.5,
        evaluation={"every": 0},  # the verdict compares with the stock model, and not with the tuned one
        checkpoint={"every": 5},
    ),
    "verdict": rlhf.Stage(
        "evaluate",
        reward={"spec": obeys_with_substance, "messages": False},
        max_new_tokens=256,  # so that the stock model, which says more, seldom fails merely by being cut off
        batch_size=64,
        evaluation={"greedy": True, "by": ["novelty", "kind"], "judges": JUDGES},
    ),
}


def instructions(
    stages: rlhf.Stages,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompts: Any = TASKS,
    eval_prompts: str | None = None,
    prompt_column: str | None = None,
    encoding: str = "utf-8-sig",
    encoder: str = ENCODER,
    examples: int | str = 4000,
    held_out_per_kind: int | str = 8,
) -> None:
    tasks, held_out_tasks = rlhf.split_prompts(prompts, eval_prompts, prompt_column, encoding)
    held_out = held_out_rows([row["prompt"] for row in held_out_tasks], int(held_out_per_kind))
    Random(0).shuffle(tasks)
    drafts = stages.run("draft", model=model, prompts=tasks, baseline=None)
    rows = demonstrations(drafts, 2 * int(examples))
    tuned = stages.run("sft", model=model, data=on_topic(rows[::2], encoder))
    unanswered = [{name: row[name] for name in row if name != "completion"} for row in rows[1::2]]
    reward = {"spec": ObeysOnTopic, "kwargs": {"model": encoder}, "messages": False}
    policy = stages.run("grpo", model=tuned / "model", reward=reward, prompts=unanswered, eval_prompts=held_out)
    stages.run("verdict", model=policy, baseline=model)
    stages.save_model("grpo")


if __name__ == "__main__":
    rlhf.run_stages(instructions, **STAGES)
