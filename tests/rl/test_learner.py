"""Tests of the learner: its gradients, its optimiser steps, the critic, and that a tiny model learns."""

import copy
from dataclasses import replace

import pytest
import torch

import rlhf
from rlhf.batch import Batch
from tests import tiny

CRITICS = pytest.mark.parametrize("critic", ["shared", "separate"])


@pytest.mark.parametrize("entropy_coef", [0.3, -0.3])
def test_gradient_equals_a_plain_implementation(entropy_coef):
    """PPO's first step, one episode at a time, through the model's own forward pass."""
    network = tiny.model("llama")
    plain = copy.deepcopy(network)
    run = tiny.trainer(model=network, temperature=0.8, entropy_coef=entropy_coef, lam=1, micro_batch_tokens=30)
    rollouts = []
    run.session.health.observe_episodes = rollouts.append
    actual = {name.removeprefix("actor.model."): g for name, g in tiny.gradients(run).items() if "actor" in name}

    episodes = rollouts[0]
    # The critic is a constant at first and the KL is 0, so with λ = 1 an action's advantage is its whitened score.
    scores = torch.tensor([episode.score for episode in episodes for _ in episode.actions])
    advantages = (scores - scores.mean()) / scores.std(correction=0)
    tables = [plain(torch.tensor([e.tokens])).logits[0, -len(e.actions) - 1 : -1] / 0.8 for e in episodes]
    policy = torch.distributions.Categorical(logits=torch.cat(tables))
    actions = torch.tensor([action for episode in episodes for action in episode.actions])
    (-advantages * policy.log_prob(actions) - entropy_coef * policy.entropy()).mean().backward()
    assert tiny.relative_error(actual, {name: weight.grad for name, weight in plain.named_parameters()}) < 1e-4


@CRITICS
def test_pitfall_12_micro_batch_size_changes_no_gradient(critic):
    def gradients(tokens):
        run = tiny.trainer(batch_size=12, minibatches=2, micro_batch_tokens=tokens, critic={"model": critic})
        torch.nn.init.normal_(run.policy.module.value_head.weight)  # so that the critic's trunk has a gradient
        return tiny.gradients(run)

    whole = gradients(10_000)
    assert tiny.relative_error(gradients(1), whole) < 1e-4
    assert tiny.relative_error(gradients(50), whole) < 1e-4


@pytest.mark.parametrize("where", ["actor.model.transformer.ln_f.weight", "value_head.weight"])
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_pitfall_10_a_non_finite_step_changes_nothing_and_is_counted(where, poison, caplog):
    run = tiny.trainer(iterations=3)
    optimizer = run.learner.optimizer
    iterations = iter(run)
    next(iterations)
    before = copy.deepcopy(optimizer.state_dict())
    with optimizer.weights[where].register_hook(lambda gradient: gradient * poison):
        line = next(iterations)
    for part in ("weights", "adam"):
        torch.testing.assert_close(optimizer.state_dict()[part], before[part], rtol=0, atol=0)
    assert (line["update/skipped"], line["update/steps"], line["policy/grad_norm"]) == (1, 0, None)
    assert "skipped" in caplog.text
    assert next(iterations)["update/steps"] == 1


def test_pitfall_10_policy_and_critic_gradients_are_clipped_separately():
    run = tiny.trainer(max_grad_norm=1e-3)
    optimizer = run.learner.optimizer
    norms = []
    optimizer.adam.register_step_pre_hook(
        lambda *_: norms.extend(
            torch.cat([w.grad.flatten() for w in part]).norm().item() for part in (optimizer.policy, optimizer.critic)
        )
    )
    assert next(iter(run))["policy/grad_norm"] > 0.1
    assert norms == pytest.approx([1e-3, 1e-3], rel=1e-3)


def test_fp16_overflow_lowers_the_loss_scale_until_steps_are_taken():
    run = tiny.trainer(precision="fp16", iterations=3, minibatches=4)
    run.learner.optimizer.loss_scale = 2.0**20
    skipped = sum(line["update/skipped"] for line in run)
    assert 0 < skipped < 6 and run.learner.optimizer.loss_scale == 2.0**20 / 4**skipped


def test_steps_are_epochs_times_minibatches_and_early_stop_ends_them():
    settings = {"update_epochs": 3, "minibatches": 2, "learning_rate": 1e-2}
    line = next(iter(tiny.trainer(**settings)))
    assert line["update/steps"] == 6 and line["policy/clip_fraction"] > 0 and line["policy/ratio_error"] < 1e-4
    assert next(iter(tiny.trainer(**settings, kl={"early_stop": 1e-4})))["update/steps"] == 1


def test_first_step_moves_each_weight_by_the_scheduled_learning_rate():
    run = tiny.trainer(learning_rate=1e-2, warmup_iterations=3, iterations=5, critic={"learning_rate": 0.3})
    before = tiny.weights(run.model)
    next(iter(run))
    moved = max((weight - before[name]).abs().max().item() for name, weight in run.model.named_parameters())
    assert moved == pytest.approx(1e-2 / 4, rel=1e-3)
    assert run.policy.module.value_head.weight.abs().max().item() == pytest.approx(0.3, rel=1e-3)


@CRITICS
def test_critic_warm_up_learns_values_and_leaves_the_policy_alone(critic):
    rows = [{"prompt": "aaa", "worth": 100.0}, {"prompt": "zz", "worth": 104.0}]
    run = tiny.trainer(
        prompts=rows,
        eval_prompts=rows,
        reward=lambda worth: worth,
        critic={"model": critic, "warmup": 25},
        kl={"target": 1},
        max_new_tokens=1,
        iterations=26,
    )
    before = tiny.weights(run.model)
    iterations = iter(run)
    lines = [next(iterations) for _ in range(25)]
    assert not tiny.changed(before, run.model)
    assert lines[0]["critic/explained_variance"] < 0.01 and lines[-1]["critic/explained_variance"] > 0.9
    assert {line["kl/coef"] for line in lines} == {0.05}
    assert next(iterations)["policy/learning_rate"] == run.config.learning_rate
    assert tiny.changed(before, run.model)


def test_vf_coef_scales_the_value_gradient_in_a_shared_trunk_only():
    def value_gradients(vf_coef):
        run = tiny.trainer(critic={"vf_coef": vf_coef})
        module = run.policy.module
        torch.nn.init.ones_(module.value_head.weight)
        module(Batch.of(tiny.roll_out(run))).values.sum().backward()
        return run.model.transformer.ln_f.weight.grad, module.value_head.weight.grad

    (full, head), (quarter, same_head), (none, _) = map(value_gradients, (1, 0.25, 0))
    torch.testing.assert_close((quarter, same_head), (full / 4, head))
    assert full.any() and not none.any()


@pytest.mark.parametrize("tuning", [{}, {"lora": {"rank": 2}}, {"top_layers": 1}], ids=["all", "lora", "top"])
def test_critic_from_the_reward_model_starts_at_its_scores(tuning):
    scorer = tiny.classifier("llama")
    run = tiny.trainer(reward=tiny.save("scorer", scorer), critic={"model": "reward"}, iterations=3, **tuning)
    module = run.policy.module
    (episode,) = tiny.roll_out(run, [3])
    expected = [scorer(torch.tensor([episode.tokens[:end]])).logits.item() for end in episode.action_positions]
    assert module(Batch.of([episode])).values[0].tolist() == pytest.approx(expected, abs=1e-4)
    before = tiny.weights(module.critic)
    run.run()
    assert tiny.changed(before, module.critic) == {n for n, w in module.critic.named_parameters() if w.requires_grad}


def test_critic_by_name_must_read_the_policys_tokens():
    narrow = tiny.model("llama", hidden_size=16)
    assert tiny.train(critic={"model": tiny.save("same", narrow)}).metrics[2]["critic/grad_norm"] > 0
    with pytest.raises(rlhf.UsageError, match="another vocabulary"):
        tiny.trainer(critic={"model": tiny.save("other", narrow, tiny.tokenizer(reverse=True))})
    with pytest.raises(rlhf.UsageError, match="only a decoder"):
        tiny.trainer(critic={"model": tiny.save("encoder", tiny.classifier("bert"))})
    with pytest.raises(rlhf.UsageError, match="0 reward models"):
        tiny.trainer(critic={"model": "reward"})


def test_padding_that_holds_garbage_changes_no_loss():
    run = tiny.trainer()
    clean = Batch.of(tiny.roll_out(run))
    clean = replace(clean, advantages=torch.ones(clean.mask.shape), values=torch.zeros(clean.mask.shape))
    padding = torch.arange(clean.tokens.shape[1]) >= clean.lengths[:, None]
    names = ("log_probs", "reference_log_probs", "values", "advantages", "returns")
    garbage = {name: getattr(clean, name).masked_fill(~clean.mask, torch.nan) for name in names}

    def gradient(batch):
        loss, _ = run.learner.loss(batch, 0.1, True)
        return torch.autograd.grad(loss, list(run.learner.optimizer.weights.values()))

    dirty = replace(clean, tokens=clean.tokens.masked_fill(padding, 77), **garbage)
    torch.testing.assert_close(gradient(dirty), gradient(clean))


LEARNING = {"iterations": 30, "batch_size": 32, "stop": [], "evaluation": {"every": 0}}


@pytest.mark.parametrize("tuning", [{}, tiny.wide({"top_layers": 1, "learning_rate": 5e-3})], ids=["all", "top"])
def test_a_tiny_model_learns(tuning):
    rewards = [line["reward/mean"] for line in tiny.trainer(stop=[], batch_size=32, iterations=100, **tuning)]
    assert sum(rewards[-5:]) > 1.5 * sum(rewards[:5])


def test_adaptive_coefficient_holds_the_kl_near_its_target():
    settings = LEARNING | {"iterations": 80, "learning_rate": 2e-3}
    free, held = (list(tiny.trainer(**settings, kl={"coef": 0.005, "target": t, "horizon": 32})) for t in (None, 2))
    assert free[-1]["kl/mean"] > 4 and 1.3 < sum(line["kl/mean"] for line in held[40:]) / 40 < 2.7


def test_entropy_bonus_raises_entropy():
    lines = list(tiny.trainer(**LEARNING, entropy_coef=5.0))
    assert lines[-1]["policy/entropy"] > lines[0]["policy/entropy"] + 0.2


def test_missing_eos_penalty_teaches_the_policy_to_stop():
    settings = LEARNING | {"stop": tiny.COMMON_STOPS, "max_new_tokens": 3, "learning_rate": 3e-3}
    lines = list(tiny.trainer(**settings, reward=lambda prompts: [1] * len(prompts), missing_eos_penalty=2))
    assert lines[0]["text/truncated"] > 0.4 and lines[-1]["text/truncated"] < 0.2
    assert {line["reward/mean"] for line in lines} == {1}


def test_gradients_left_on_a_loaded_model_are_not_trained_on():
    network = tiny.model()
    network(torch.tensor([[5, 6]])).logits.sum().backward()
    assert tiny.relative_error(tiny.gradients(tiny.trainer(model=network)), tiny.gradients(tiny.trainer())) == 0
