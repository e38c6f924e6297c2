"""Default budgets follow a GPU's free memory, and running out of memory halves them."""

import pytest
import torch

import rlhf
from rlhf.inference.kv_cache import KVCache
from rlhf.inference.row import Row
from rlhf.inference.sampler import Sampler
from rlhf.rewards.classifier import Classifier
from rlhf.runtime import budgets
from rlhf.runtime.memory import GB
from tests import dialogues, labelled, tiny


def exhaust():
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize("spare_gb, tokens, cache_gb", [(70, 16384, 35), (13, 4096, 6), (0.1, 1024, 1), (-5, 1024, 1)])
def test_defaults_take_a_third_and_a_half_of_the_spare_memory_and_settings_stay(spare_gb, tokens, cache_gb):
    sizes = [budgets.MicroBatchSize(setting, "cuda") for setting in (None, 100)]
    for size in sizes:
        size.fit(10**6, int(spare_gb * GB))
    assert [size.tokens for size in sizes] == [tokens, 100]
    assert [budgets.sampler_budget(setting, 80 * GB, int(spare_gb * GB)) for setting in (None, 2.5)] == [
        cache_gb * GB,
        2.5 * GB,
    ]


def test_a_run_leaves_room_for_its_gradient_and_optimiser_state(monkeypatch):
    asked = []
    monkeypatch.setattr(budgets, "spare_bytes", lambda device, needed: asked.append(needed) or 9 * GB)
    run = tiny.trainer(algorithm="rloo")
    sampler = run.rollouts.spec.engine.sampler
    assert set(asked) == {12 * sum(weight.numel() for weight in run.model.parameters())}
    assert run.policy.micro_batch.tokens == 16384 and sampler.budget + sampler.model.weights.size == 4 * GB


def limit_passes(model, tokens, with_gradients):
    """The last block runs out of memory on a longer pass, in its backward pass if it has one."""

    def hook(_, inputs, output):
        if output.shape[:-1].numel() > tokens and torch.is_grad_enabled() == with_gradients:
            output.register_hook(lambda _: exhaust()) if with_gradients else exhaust()

    model.model.layers[0].mlp.down_proj.register_forward_hook(hook)


@pytest.mark.parametrize("stage", ["update", "rollout"])
def test_out_of_memory_halves_the_micro_batch_and_changes_no_gradient(stage, caplog, monkeypatch):
    settings = {"batch_size": 32, "evaluation": {"every": 0}, "micro_batch_tokens": 512}
    expected = tiny.gradients(tiny.trainer(model=tiny.model("llama"), **settings))
    run = tiny.trainer(model=tiny.model("llama"), **settings)
    limit_passes(run.model, 64, with_gradients=stage == "update")
    assert tiny.relative_error(tiny.gradients(run), expected) < 1e-5
    assert run.policy.micro_batch.tokens == 64
    assert caplog.messages and all(
        "512 tokens ran out of memory, so the run goes on with 64" in m for m in caplog.messages
    )


def test_out_of_memory_halves_a_supervised_micro_batch_and_changes_no_gradient():
    def grad_norms(network):
        lines = tiny.sft(network, data=tiny.ANSWERS * 4, batch_size=16).metrics
        return [line["grad_norm"] for line in lines if "grad_norm" in line]

    limit_passes(network := tiny.model("llama"), 100, with_gradients=True)
    assert grad_norms(network) == pytest.approx(grad_norms(tiny.model("llama")), rel=1e-3)


def test_out_of_memory_halves_a_reward_models_micro_batch_and_changes_no_score(monkeypatch):
    run = tiny.trainer(reward=tiny.save("reward", tiny.classifier("llama")))
    expected = [episode.score for episode in tiny.roll_out(run, [1] * 8)]
    score = Classifier._score
    monkeypatch.setattr(Classifier, "_score", lambda self, rows: exhaust() if len(rows) > 4 else score(self, rows))
    assert [episode.score for episode in tiny.roll_out(run, [1] * 8)] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("architecture, where", [("llama", "cache"), ("llama", "step"), ("lfm2", "step")])
def test_out_of_memory_halves_the_cache_and_changes_no_episode(architecture, where, monkeypatch, caplog):
    settings = {"architecture": architecture, "batch_size": 32, "max_new_tokens": 12, "stop": []}
    expected = [episode.tokens for episode in dialogues.rolled_out(**settings)[0]]
    keep = dialogues.Keep()
    run = dialogues.trainer(callbacks=keep, **settings)
    grow = KVCache.grow
    record = Sampler._record
    if where == "cache":
        monkeypatch.setattr(KVCache, "grow", lambda self, slots: exhaust() if slots > 200 else grow(self, slots))
    else:  # it comes when the rows have tokens already
        monkeypatch.setattr(
            Sampler,
            "_record",
            lambda self, rows, steps: exhaust() if len(rows) > 9 and self.steps > 3 else record(self, rows, steps),
        )
    next(iter(run))
    assert [episode.tokens for episode in keep.episodes] == expected
    assert 1 <= caplog.text.count("Sampling ran out of memory") <= 3


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
@pytest.mark.parametrize("owner, method", [(Row, "completion"), (Sampler, "_record")])
def test_one_error_at_the_end_of_a_rollout_loses_no_row_and_only_halves_the_cache(
    architecture, owner, method, monkeypatch
):
    run = tiny.trainer(model=tiny.model(architecture), max_new_tokens=30)
    sampler = run.rollouts.spec.engine.sampler
    expected = [episode.tokens for episode in tiny.roll_out(run, [1] * 32)]
    original = getattr(owner, method)
    errors = [exhaust]

    def failing_once(*arguments):
        if errors and sampler.steps > 8 and sampler._current_need()[0] < 12:
            errors.pop()()
        return original(*arguments)

    monkeypatch.setattr(owner, method, failing_once)
    for _ in range(2):
        assert [episode.tokens for episode in tiny.roll_out(run, [1] * 32)] == expected
    assert not errors and 12 <= sampler.most_rows < 32


def test_an_error_that_no_smaller_cache_cures_is_raised(monkeypatch):
    run = tiny.trainer()
    monkeypatch.setattr(Row, "completion", lambda *_: exhaust())
    with pytest.raises(rlhf.TrainingError, match="memory"):
        tiny.roll_out(run, [1])


def test_a_micro_batch_that_was_not_the_cause_keeps_its_size():
    size = budgets.MicroBatchSize(None, "cpu")
    with pytest.raises(RuntimeError, match="allocate"):
        size.shrinking(exhaust)
    assert size.tokens == 768


def test_a_rank_that_has_halved_its_micro_batch_makes_the_same_units_as_the_others(model_folder):
    run = labelled.loop("train-reward", model_folder)
    units = run.task.units(run.examples)
    run.task.micro_batch.tokens = 8
    assert run.task.units(run.examples) == units and len(units) < len(run.examples)
