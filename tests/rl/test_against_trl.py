"""Compares GRPO and RLOO with TRL's trainers on one batch, with a policy that differs from reference and sampler."""

import pytest
import torch

from rlhf.rl.experience import build_batch
from tests import tiny

trl = pytest.importorskip("trl")

GROUPS, SIZE, NEW_TOKENS = 3, 4, 6
# Each variant is a pair: our settings, and TRL's equivalent ones.
GRPO = {
    "defaults": ({}, {}),
    "no KL": ({"kl": {"coef": 0}}, {"beta": 0.0}),
    "no division": ({"scale_rewards": "none"},) * 2,
    "division by the batch's spread": ({"scale_rewards": "batch"},) * 2,
    "mean of means": ({"loss_aggregation": "sequence_mean"}, {"loss_type": "grpo"}),
    "constant": ({"loss_aggregation": "constant"}, {"loss_type": "dr_grpo"}),
    "higher clip": ({"cliprange_high": 0.35}, {"epsilon_high": 0.35}),
    "sequence ratio": (
        {"importance_sampling_level": "sequence", "cliprange": 0.05},
        {"importance_sampling_level": "sequence", "epsilon": 0.05},
    ),
    "GSPO": (
        {"importance_sampling_level": "sequence", "loss_aggregation": "sequence_mean", "cliprange": 0.05},
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.05},
    ),
    "masked": ({"mask_truncated_completions": True},) * 2,
    "masked mean of means": (
        {"mask_truncated_completions": True, "loss_aggregation": "sequence_mean"},
        {"mask_truncated_completions": True, "loss_type": "grpo"},
    ),
    "entropy and temperature": ({"entropy_coef": 0.1, "temperature": 0.8},) * 2,
}
RLOO = {
    "defaults": ({}, {}),
    "no KL": GRPO["no KL"],
    "higher clip": GRPO["higher clip"],
    "whitened": ({"whiten_advantages": True}, {"normalize_advantages": True}),
    "masked": (
        {"mask_truncated_completions": True, "kl": {"coef": 0}},
        {"mask_truncated_completions": True, "beta": 0.0},
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    network = tiny.model("phi")
    network.lm_head.bias.data[tiny.EOS] = 4.5  # so that some completions stop, and some are cut off
    network.lm_head.bias.data[tiny.PAD] = -30
    return tiny.save(tmp_path_factory.mktemp("phi"), network, tiny.tokenizer(pad_token="<pad>"))


def by_ids(completion_ids, **_):
    return [sum(ids) % 7 / 3 for ids in completion_ids]


@torch.no_grad()
def perturb(network, seed):
    noise = torch.Generator().manual_seed(seed)
    for _, weight in sorted(network.named_parameters()):
        weight += 0.012 * torch.randn(weight.shape, generator=noise)


def gradients(network):
    return {name: weight.grad for name, weight in network.named_parameters()}


def run_rlhf(folder, algorithm, settings):
    sizes = {"batch_size": GROUPS * SIZE, "group_size": SIZE, "max_new_tokens": NEW_TOKENS, "micro_batch_tokens": 50}
    run = tiny.trainer(model=folder, algorithm=algorithm, reward=by_ids, stop=[], **sizes | settings)
    perturb(run.model, 1)
    batch = build_batch(run.rollouts.next(1), run.policy, run.learner.objective, run.config.kl.coef)
    perturb(run.model, 2)
    loss, _, clipped, *_ = run.learner.backward(batch, list(range(len(batch))), run.config.kl.coef, True)
    assert 0 < clipped < 1 and 0 < batch.truncated.sum() < len(batch)
    return batch, loss, gradients(run.model)


def run_trl(folder, algorithm, settings, batch):
    from datasets import Dataset

    tokenizer = tiny.tokenizer(pad_token="<pad>")
    rows = [
        {"prompt": tokenizer.decode(ids[: first[0]])} for ids, first in zip(batch.tokens, batch.positions, strict=True)
    ]
    sizes = {"per_device_train_batch_size": len(rows), "num_generations": SIZE, "max_completion_length": NEW_TOKENS}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "num_iterations": 2}
    config = getattr(trl, f"{algorithm.upper()}Config")("trl", **sizes | plain | {"beta": 0.05} | settings)
    trainer = getattr(trl, f"{algorithm.upper()}Trainer")(
        folder, by_ids, config, Dataset.from_list(rows), processing_class=tokenizer
    )
    completions = torch.where(batch.mask, batch.tokens.gather(1, batch.positions), tiny.PAD)
    trainer.model.generate = lambda input_ids, **_: torch.cat([input_ids, completions], 1)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    perturb(trainer.model, 1)
    inputs = trainer._generate_and_score_completions(rows)
    perturb(trainer.model, 2)
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    return inputs["advantages"], loss.item(), gradients(trainer.model)


@pytest.mark.parametrize("algorithm, variant", [*(("grpo", name) for name in GRPO), *(("rloo", name) for name in RLOO)])
def test_advantages_loss_and_gradients_equal_trls(folder, algorithm, variant):
    our_settings, trl_settings = {"grpo": GRPO, "rloo": RLOO}[algorithm][variant]
    batch, loss, actual = run_rlhf(folder, algorithm, our_settings)
    advantages, trl_loss, expected = run_trl(folder, algorithm, trl_settings, batch)
    if (algorithm, variant) == ("rloo", "masked"):  # TRL's has a term without a gradient for each masked episode
        trl_loss += float(advantages[batch.truncated].sum()) / len(batch)
    errors = (
        (batch.advantages[:, 0] - advantages).abs().max(),
        abs(loss - trl_loss),
        tiny.relative_error(actual, expected),
    )
    print("advantages {:.1e}, loss {:.1e}, gradients {:.1e}".format(*errors))
    assert max(errors) < 1e-5 and abs(loss) > 1e-3
