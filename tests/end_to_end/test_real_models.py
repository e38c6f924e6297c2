"""The few tests that need pretrained weights."""

import pytest
import torch
import transformers as tf

import rlhf
from rlhf.batch import Batch
from rlhf.episode import Prompt
from tests import tiny
from tests.rewards.test_rewards import scored

pytestmark = pytest.mark.real

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OPENINGS = ["This film is", "I went in expecting a", "The plot", "From the first scene to the last, the cast"]


# Emulated, bf16 takes over a minute here.
@pytest.mark.parametrize("precision", ["bf16" if torch.cpu._is_avx512_bf16_supported() else tiny.wide("bf16")])
def test_pitfall_11_distilgpt2s_log_probs_in_bf16_stay_close_to_fp32(precision):
    run = tiny.trainer(model="distilbert/distilgpt2", prompts=OPENINGS, precision=precision, stop=[], max_new_tokens=12)
    episodes = tiny.roll_out(run)
    stock = [log_prob for episode in episodes for log_prob in tiny.stock_log_probs(run.model, episode)]
    sampled = [log_prob for episode in episodes for log_prob in episode.stats.log_probs]
    error = sum(abs(a - b) for a, b in zip(sampled, stock, strict=True)) / len(stock)
    kl = sum(kl for episode in episodes for kl in episode.stats.kls) / len(stock)
    batch = Batch.of(episodes)
    with torch.no_grad():
        ratio_error = float(run.learner.loss(batch, 0, True)[1][-1]) / len(stock)
    print(f"against fp32 {error:.4f}, ratio error {ratio_error:.4f}, KL a token {kl:.1e}")
    assert error < 0.03 and ratio_error < 0.02 and kl < 1e-3


def test_pitfall_6_the_sentiment_reward_equals_the_stock_pipeline():
    completions = [" a delight.", " dull, and far too long for what it has to say.", " a film."]
    pipeline = tf.pipeline("text-classification", SENTIMENT, top_k=None, device="cpu")
    rows = pipeline(["It is" + text for text in completions])
    expected = [next(entry["score"] for entry in row if entry["label"] == "POSITIVE") for row in rows]
    assert scored(f"{SENTIMENT}#POSITIVE", completions, Prompt("It is"))[1] == pytest.approx(expected, abs=1e-5)


def test_a_chat_model_with_lora_ends_its_turn():
    run = tiny.trainer(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        prompts=["What is the capital of France?", "Say hello."],
        reward="reward_models.length:brevity",
        lora={"rank": 4},
        evaluation={"every": 0},
        stop=[],
        batch_size=2,
        max_new_tokens=24,
    )
    capital = tiny.roll_out(run, [0], temperature=None)[0]
    assert capital.ending == "stop_token" and "Paris" in capital.completion and "<|" not in capital.completion
    assert next(iter(run))["policy/ratio_error"] < 1e-4


@pytest.mark.parametrize("top_layers", [None, tiny.wide(3)])
def test_default_settings_teach_a_narrow_model(top_layers):
    result = rlhf.train(
        model="EleutherAI/pythia-14m",
        prompts=tiny.ROOT / "recipes" / "review_openings.jsonl",
        reward={"spec": "reward_models.length:brevity", "kwargs": {"scale": 50}},
        top_layers=top_layers,
        stop=["."],
        max_new_tokens=12,
        iterations=15,
        precision="fp32",
        cpu_threads=torch.get_num_threads(),
    )
    gain = result.after["eval/reward/mean"] - result.before["eval/reward/mean"]
    print(f"a gain of {gain:.2f} at a KL of {result.after['eval/kl/mean']:.1f}")
    assert gain - 0.05 * result.after["eval/kl/mean"] > 0.25


def test_an_unknown_hub_name_is_a_usage_error():
    with pytest.raises(rlhf.UsageError, match=r"Cannot load the model 'distilbert/distilgpt22'.*hub name"):
        tiny.trainer(model="distilbert/distilgpt22")
