"""Runs the cases of test_processes.py in every process of a launch, and saves what each process saw."""

import json
import math
import os
import signal
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import rlhf
from rlhf.data.prompts import prompt_order
from rlhf.errors import should_print
from rlhf.runtime import sharding
from tests import labelled, tiny
from tests.inference.stock_engine import StockEngine

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
# Seven episodes of unequal length, so that nothing divides evenly.
COMMON = {"batch_size": 7, "micro_batch_tokens": 40, "iterations": 3, "learning_rate": 1e-3, "kl": {"target": 0.1}}
COMMON["reward"] = tiny.varied
FEW_CASES = ("all", "lora, own critic", "no valid episode")
LOCAL = {"precision": "fp32", "progress": False}


def fails_on_the_first_process(completions, number):
    """Episodes of one length are shared out in their order, so the first process gets only invalid ones."""
    return [None if row < 4 else row + len(text) / 10 for row, text in zip(number, completions, strict=True)]


def numbered_in_the_order_of_the_first_batch():
    order = prompt_order(7, 0, 7, seed=0)
    return [{"prompt": f"row {row}", "number": order.index(row)} for row in range(7)]


def cases(models):
    """`models` is the folder that `save_models` has filled."""
    reward, llama = str(models / "reward"), str(models / "llama")
    return {
        "all": {"minibatches": 2},
        "all, own critic": {"model": llama, "critic": {"model": "reward"}, "reward": reward, "batch_size": 101},
        "lora": {"model": llama, "lora": {"rank": 2}, "gradient_checkpointing": True},
        "lora, own critic": {"lora": {"rank": 2}, "critic": {"model": "separate"}},
        "top": {"top_layers": 1, "batch_size": 9, "group_size": 3, "reward": reward, "reward_device": "offload"},
        "top, own critic": {"top_layers": 1, "critic": {"model": "separate"}},
        "half on disk": {"model": str(models / "gemma"), "sampler_memory_gb": 1e-4},
        "4-bit": {"model": llama, "lora": {"rank": 2}, "load_in_4bit": True, "critic": {"model": "separate"}},
        "own engine": {
            "model": llama,
            "lora": {"rank": 2},
            "engine": {"spec": StockEngine, "kwargs": {"model": llama}},
        },
        "warm-up": {"critic": {"warmup": 1}},
        "fewer episodes than processes": {"batch_size": 1, "eval_prompts": ["one"], "entropy_coef": 0.1},
        "no valid episode": {
            "reward": fails_on_the_first_process,
            "prompts": numbered_in_the_order_of_the_first_batch(),
            "eval_prompts": [{"prompt": "a", "number": 9}],
            "iterations": 1,
        },
    }


def save_models(models):
    tiny.save(models / "reward", tiny.classifier("llama"))
    tiny.save(models / "llama", tiny.model("llama"))
    tiny.save(models / "gemma", tiny.model("gemma2").bfloat16())  # it computes its embedding scale in its dtype
    labelled.encoder_folder(models / "encoder")
    return models


def trainer(models, case, output, **overrides):
    return tiny.trainer(**COMMON | cases(models)[case] | {"output": str(output)} | overrides)


def run_case(models, case, folder, **overrides):
    run = trainer(models, case, folder / case, **overrides)
    seen = []
    observe = run.session.health.observe_episodes
    run.session.health.observe_episodes = lambda episodes: (
        seen.append([e.tokens for e in episodes]),
        observe(episodes),
    )
    if case == "warm-up":
        next(iter(run))
    gradients = tiny.gradients(run)
    run.run()
    if RANK == 0:
        save_file(gradients, folder / f"{case}.safetensors")
        (folder / f"{case}.json").write_text(json.dumps(seen[0]))


SUPERVISED = {
    "sft": ("sft", "llama", {}),
    "sft, lora": ("sft", "gemma", {"lora": {"rank": 2}, "batch_size": 1, "epochs": 0.25}),
    "dpo": ("dpo", "llama", {"sft_weight": 0.5, "micro_batch_tokens": 40, "weight_decay": 0.1}),
    "kto": ("kto", "llama", {"preferences": labelled.pairs(2) + labelled.thumbs(9), "lora": {"rank": 2}}),
    "encoder": (
        "train-reward",
        "encoder",
        {"preferences": labelled.pairs(8) + labelled.thumbs(8), "batch_size": 6, "length_bias": "remove"},
    ),
    "decoder, lora": ("train-reward", "reward", {"lora": {"rank": 2}, "gradient_checkpointing": True}),
}


def run_supervised(models, case, folder, **overrides):
    """Saves the second step's gradients, since a new head lets none through at first. Then resumes the run."""
    command, model, case_settings = SUPERVISED[case]
    settings = {
        "micro_batch_tokens": 40,
        "learning_rate": 1e-3,
        "checkpoint": {"every": 1},
    }
    if command != "train-reward":
        settings["evaluation"] = {"max_new_tokens": 6}
    settings |= case_settings | {"device": COMMON.get("device", "cpu")} | overrides
    run = labelled.loop(command, models / model, output=folder / case, **settings)
    next(iter(run))
    gradients = tiny.gradients(run)
    labelled.train(command, models / model, output=folder / case, **settings)
    labelled.train(command, models / model, output=folder / f"{case}, unbroken", **settings)
    if RANK == 0:
        save_file(gradients, folder / f"{case}.safetensors")


def note(folder, name, value):
    (folder / f"{name}-{RANK}.json").write_text(json.dumps(value))


def held_bytes(tensors):
    return sum(
        {
            t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in map(sharding.local_shard, tensors)
        }.values()
    )


def measure_what_is_held(models, folder):
    """Notes the bytes that this rank holds between steps, and those of its gradients just before one."""
    run = trainer(models, "all, own critic", folder / "held", batch_size=12)
    policy = run.policy
    optimizer = run.learner.optimizer
    step = optimizer.step
    held = {}
    reductions = []

    def measuring_step(learning_rate):
        held["gradients"] = held_bytes(w.grad for w in optimizer.weights.values() if w.grad is not None)
        return step(learning_rate)

    optimizer.step = measuring_step
    for name in ("reduce_scatter_tensor", "reduce_scatter_single"):
        if original := getattr(torch.distributed, name, None):
            setattr(torch.distributed, name, lambda *a, call=original, **k: (reductions.append(1), call(*a, **k))[1])
    next(iter(run))
    held["reductions"] = len(reductions)
    run.learner.accumulator.reduces_once = False
    next(iter(run))
    held["reductions in every pass"] = len(reductions) - held["reductions"]
    reward = run.rollouts.spec.scorer.classifiers[0].weights
    held["weights"] = held_bytes(policy.module.parameters())
    held["optimiser"] = held_bytes(tensor for state in optimizer.adam.state.values() for tensor in state.values())
    held["reference"] = held_bytes(weight.values for weight in run.rollouts.spec.reference.weights)
    held["reward model"] = held_bytes([*reward.model.parameters(), *(kept for _, kept in reward.offload._weights)])
    note(folder, "held", held)


def faults(models, folder):
    run = trainer(models, "all", folder / "inf")
    weight = next(iter(run.model.parameters()))
    step = run.learner.optimizer.step

    def poisoned_step(learning_rate):
        if RANK == SIZE - 1 and run.iteration == 0:
            sharding.local_shard(weight.grad).fill_(torch.inf)
        return step(learning_rate)

    run.learner.optimizer.step = poisoned_step
    run.run()
    note(folder, "sharded", sharding.is_sharded(weight))
    mistakes = {
        "wrong count": {"reward": lambda completions: [0] * (len(completions) + (RANK == SIZE - 1))},
        "other settings": {"seed": RANK, "iterations": 1},
        "everywhere": {"prompts": [""]},
    }
    for name, settings in mistakes.items():
        try:
            trainer(models, "all", folder / name, **settings).run()
        except rlhf.UsageError as error:
            note(folder, name, [str(error), should_print(error)])


class PerProcess(rlhf.Callback):
    def __init__(self):
        self.sampled = 0

    def on_episode_end(self, run, episode):
        self.sampled += not run.evaluating
        run.log(f"row {episode.prompt_index}", 1, "sum")
        run.log("shaped", [episode.reward, math.nan], "ema")
        if RANK == SIZE - 1 and (run.iteration, run.evaluating) == (3, False):
            run.stop("the last process asked")

    def on_iteration_end(self, run, metrics):
        run.log("sampled", self.sampled, "sum")

    def state_dict(self):
        return {"sampled": self.sampled}

    def load_state_dict(self, state):
        self.sampled = state["sampled"]


def generates_and_scores(policy):
    assert RANK == 0
    return {"own": sum(policy.score(list("abcde"), policy.generate(list("abcde"))))}


def with_hooks(models, folder, parallel=False):
    """A run with every kind of hook, which is stopped after an iteration and resumed."""
    evaluation = {
        "every": 1,
        "evaluators": generates_and_scores,
        "judges": str(models / "reward"),
        "parallel": parallel,
    }
    settings = {"eval_prompts": list("ABCDEFG"), "evaluation": evaluation, "iterations": 9, "checkpoint": {"every": 1}}
    settings |= {"callbacks": PerProcess, "connectors": [rlhf.LengthPenalty(0.1), rlhf.MeanStdFilter]}
    next(iter(trainer(models, "lora", folder / "hooks", **settings)))
    trainer(models, "lora", folder / "hooks", **settings).run()
    in_tokens = {"evaluation": {"duration": 61, "unit": "tokens"}, "iterations": 1}
    compared = rlhf.evaluate(
        trainer(models, "lora", folder / "tokens", **in_tokens).run(),
        output=folder / "compared",
        **LOCAL | {"device": COMMON.get("device", "cpu")},
    )
    note(folder, "compared", compared.after)


def signalled_within_an_update(models, folder):
    """Only the last process gets the signal. One run goes on in memory, and one from its checkpoint."""
    many_passes = {"micro_batch_tokens": 1, "batch_size": 12, "iterations": 2}
    for name in ("same trainer", "new trainer"):
        run = trainer(models, "all", folder / name, **many_passes)
        passes = []
        loss = run.learner.loss

        def signalling_loss(*arguments, run=run, loss=loss, passes=passes):
            if (run.iteration, len(run.learner.progress.steps)) == (1, 1) and RANK == SIZE - 1 and not passes:
                passes.append(1)
                signal.raise_signal(signal.SIGTERM)
            return loss(*arguments)

        run.learner.loss = signalling_loss
        try:
            run.run()
        except SystemExit as exit:
            note(folder, name, [exit.code, sorted(os.listdir(folder / name / "checkpoints"))])
        (run if name == "same trainer" else trainer(models, "all", folder / name, **many_passes)).run()
    trainer(models, "all", folder / "unbroken", **many_passes).run()


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "true"  # as some versions of the launcher set it
    models, folder = map(Path, sys.argv[1:3])
    COMMON["device"] = (*sys.argv, "cpu")[3]
    is_thorough = not os.environ.get("FEW_CASES")
    for case in cases(models) if is_thorough else FEW_CASES:
        run_case(models, case, folder)
    for case in SUPERVISED if SIZE == 2 == int(os.environ["LOCAL_WORLD_SIZE"]) else ():
        run_supervised(models, case, folder)
    faults(models, folder)
    if is_thorough:
        measure_what_is_held(models, folder)
        with_hooks(models, folder, parallel=SIZE == 2 and "ACCELERATE_USE_FSDP" in os.environ)
        signalled_within_an_update(models, folder)
    for case in ("all", "lora, own critic"):
        trainer(models, case, folder / f"bf16 {case}", model=tiny.model("llama").bfloat16(), precision="bf16").run()
    for resumed in sorted(folder.glob("from *")):
        trainer(models, "all", resumed, checkpoint={"every": 1}).run()
    next(iter(trainer(models, "all", folder / "begun", checkpoint={"every": 1})))
