"""`reference_model` holds a chain of runs to the original."""

from statistics import fmean

import pytest
import transformers as tf

import rlhf
from tests import tiny


class KeepHeldOut(rlhf.Callback):
    def on_evaluation_start(self, run):
        self.episodes = []

    def on_episode_end(self, run, episode):
        if run.evaluating:
            self.episodes.append(episode)


def stock_kl(model, reference, episodes):
    networks = [tf.AutoModelForCausalLM.from_pretrained(name).eval() for name in (model, reference)]
    tables = [[tiny.stock_distributions(network, episode) for network in networks] for episode in episodes]
    return fmean((log_p.exp() * (log_p - log_q)).sum().item() for log_p, log_q in tables)


def test_over_three_runs_the_kl_is_that_from_the_original(model_folder):
    model = model_folder
    kls = []
    for month in range(3):
        keep = KeepHeldOut()
        options = {"reference_model": model_folder, "callbacks": keep, "learning_rate": 5e-3, "seed": month}
        result = tiny.train(model=model, reward=tiny.varied, output=f"month-{month}", **options)
        model = f"month-{month}/model"
        assert result.after["eval/kl/mean"] == pytest.approx(stock_kl(model, model_folder, keep.episodes), rel=1e-3)
        kls.append(result.before["eval/kl/mean"])
    assert kls[0] < 1e-4 and min(kls[1:]) > 0.1
    again = rlhf.evaluate(result, progress=False)
    assert again.before["eval/kl/mean"] == pytest.approx(kls[-1], rel=1e-3)
    with pytest.raises(rlhf.UsageError, match="other weights for the teacher or reference_model"):
        tiny.trainer(model="month-1/model", reward=tiny.varied, output="month-2", learning_rate=5e-3, seed=2)


@pytest.mark.parametrize("is_the_start", [True, False])
def test_the_penalty_acts_from_the_first_step_unless_it_would_be_rounding(model_folder, is_the_start):
    other = model_folder if is_the_start else tiny.save("other", tiny.model(seed=1))
    run = tiny.trainer(model=model_folder, reference_model=other, reward=lambda completion: 0.0, **{"kl.coef": 0.5})
    batch, _ = tiny.next_batch(run)
    penalty = 0 if is_the_start else 0.5 * (batch.log_probs - batch.reference_log_probs)
    assert (batch.rewards + penalty)[batch.mask].abs().max() < 1e-6 and bool(batch.rewards.any()) != is_the_start


def test_another_vocabulary_is_refused():
    with pytest.raises(rlhf.UsageError, match="reference_model has another vocabulary"):
        tiny.trainer(reference_model=tiny.save("other", tiny.model(), tiny.tokenizer(reverse=True)))
