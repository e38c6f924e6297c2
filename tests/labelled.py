"""Small labelled data, and short supervised runs on it."""

import random

import torch

import rlhf
from rlhf.config.supervised import DpoConfig, KtoConfig, RewardConfig, SftConfig
from rlhf.supervised.trainer import SupervisedTrainer
from tests import tiny

CONFIGS = {config.command: config for config in (SftConfig, DpoConfig, KtoConfig, RewardConfig)}
CLASSIFYING = "<bos> $A <eos>"


def word(rng, letters):
    return "".join(rng.choices(letters, k=rng.randint(1, 9)))


def pairs(count=12, seed=0):
    """Letters beat digits. A prompt has two pairs, which share their chosen answer."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count // 2):
        row = {"prompt": word(rng, "pqr") + word(rng, "st"), "chosen": word(rng, "abc")}
        rows += [row | {"rejected": word(rng, "123")} for _ in range(2)]
    return rows


def thumbs(count=12, seed=0):
    sides = zip(pairs(count, seed), ["chosen", "rejected"] * count, strict=False)
    return [{"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"} for row, side in sides]


def answers(count=12, seed=0):
    return [{"prompt": row["prompt"], "completion": row["rejected"]} for row in pairs(count, seed)]


def encoder_folder(folder):
    """Saves an encoder as it comes from pretraining, with no score head."""
    torch.manual_seed(0)
    network = tiny.tf.AutoModelForMaskedLM.from_config(tiny.config("bert", pad_token_id=tiny.PAD))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return tiny.save(folder, network, tiny.tokenizer(wrap=CLASSIFYING, pad_token="<pad>", model_input_names=names))


def settings(command, model, **overrides):
    common = {"model": str(model) if not isinstance(model, torch.nn.Module) else model, "epochs": 1, "batch_size": 5}
    common |= {"learning_rate": 1e-2, "device": "cpu", "precision": "fp32", "progress": False}
    common["cpu_threads"] = torch.get_num_threads()
    if command != "train-reward":
        common["evaluation"] = {"shown_prompts": 0}  # sampling would take longer than these few steps
    if command == "sft":
        return common | {"data": answers(), "eval_data": answers(6, 1)} | overrides
    return common | {"preferences": pairs(), "eval_preferences": pairs(6, 1)} | overrides


def train(command, model, **overrides):
    return getattr(rlhf, command.replace("-", "_"))(**settings(command, model, **overrides))


def loop(command, model, **overrides):
    return SupervisedTrainer(CONFIGS[command](**settings(command, model, **overrides)))
