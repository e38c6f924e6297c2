import json
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

from rlhf.inference import device_profile
from rlhf.inference.draw import draw, exponential_noise
from tests import tiny


def assert_frequencies(tokens, probabilities):
    """Each count is within five standard deviations of its binomial mean."""
    counts, n = torch.bincount(torch.as_tensor(tokens), minlength=len(probabilities)), len(tokens)
    spread = (n * probabilities * (1 - probabilities)).sqrt()
    assert ((counts - n * probabilities).abs() <= 5 * spread + 2).all()


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_pitfall_1_generation_config_does_not_bias_the_sample(temperature):
    network = tiny.model()
    folder = tiny.save("model", network)
    shipped = {"top_k": 1, "repetition_penalty": 5.0, "min_new_tokens": 5, "eos_token_id": tiny.EOS}
    Path(folder, "generation_config.json").write_text(json.dumps(shipped))
    run = tiny.trainer(model=folder, max_new_tokens=1, temperature=temperature)
    episodes = tiny.roll_out(run, [1] * 4000, temperature)
    expected = tiny.stock_distributions(network, episodes[0], temperature)[0].exp()
    assert_frequencies([episode.actions[0] for episode in episodes], expected)
    assert (run.run().output / "model" / "model.safetensors").exists()


@pytest.mark.parametrize("varying", ["seeds", "positions"])
@pytest.mark.parametrize("vocabulary", [11, 1000])
def test_the_draw_passes_a_chi_squared_test_and_never_picks_an_impossible_token(vocabulary, varying):
    logits = 1.5 * torch.randn(vocabulary, generator=torch.Generator().manual_seed(0))
    probabilities = logits.index_fill(0, torch.tensor([1, 4, 5, 6, 7]), -torch.inf).softmax(-1)
    count = 40_000
    counter = torch.arange(count)
    seeds, positions = (counter, 0 * counter) if varying == "seeds" else (0 * counter + 7, counter)
    counts = torch.bincount(draw(probabilities.expand(count, -1), seeds, positions), minlength=vocabulary)
    assert not counts[probabilities == 0].any()
    is_common = probabilities * count >= 5
    observed, expected = (
        np.append(values[is_common], values[~is_common].sum()) for values in (counts, probabilities.double() * count)
    )
    assert stats.chisquare(observed[expected > 0], expected[expected > 0], sum_check=False).pvalue > 1e-3


def test_the_noise_is_splitmix64_in_exact_integer_arithmetic_which_is_the_same_on_every_device():
    def splitmix64(seed, index):
        z = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    assert splitmix64(0, 0) == 0xE220A8397B1DCDAF  # the generator's published first output
    seeds = [0, 2**63 - 1, 12345]
    positions = [0, 100_000, 3]
    for row, seed, position in zip(
        exponential_noise(*torch.tensor([seeds, positions]), 50), seeds, positions, strict=True
    ):
        expected = [-math.log1p(-splitmix64(seed, 50 * position + index) / 2**64) for index in range(50)]
        assert row.tolist() == pytest.approx(expected, rel=1e-4)


def test_each_position_has_its_own_randomness():
    network = tiny.model(initializer_range=1e-4, tie_word_embeddings=False)  # all tokens are equally likely
    episodes = tiny.roll_out(tiny.trainer(model=network, stop=[], max_new_tokens=2), [0] * 500)
    assert sum(len(set(episode.actions)) == 1 for episode in episodes) < 15


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 2}}], ids=["all", "lora"])
def test_pitfall_2_ratio_is_one_despite_dropout_and_temperature(settings):
    network = tiny.model(resid_pdrop=0.5, embd_pdrop=0.5, attn_pdrop=0.5).train()
    first, second = tiny.trainer(model=network, temperature=0.5, learning_rate=1e-2, **settings)
    assert first["policy/ratio_error"] < 1e-4 and second["policy/ratio_error"] < 1e-4
    assert first["kl/mean"] < 1e-5


def test_pitfall_2_sampler_and_learner_round_large_rotary_keys_alike():
    network, generator = tiny.model("qwen2"), torch.Generator().manual_seed(1)
    for block in network.model.layers:
        block.self_attn.k_proj.bias.data.normal_(std=100, generator=generator)
    first = next(iter(tiny.trainer(model=network, precision="bf16", stop=[], max_new_tokens=24, batch_size=16)))
    assert first["policy/ratio_error"] < 0.02 and first["kl/mean"] < 0.02


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("way", ["hook", "forward"])
def test_pitfall_17_what_a_user_adds_to_the_output_layer_counts(precision, way):
    """One banned token is too small a difference for the check at start-up."""
    network = tiny.model("llama")
    layer, ban = network.lm_head, torch.zeros(tiny.VOCABULARY).index_fill(0, torch.tensor(7), -3)
    if way == "hook":
        layer.register_forward_hook(lambda _, __, logits: logits + ban)
    else:
        layer.forward = lambda hidden_states: hidden_states @ layer.weight.T + ban
    run = tiny.trainer(model=network, precision=precision)
    with run.policy.for_inference():
        (model := run.rollouts.spec.engine.sampler.model).load()
        logits = model.head(torch.zeros(1, layer.in_features))
    assert torch.equal(logits[0], ban)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"], ids=["learned", "rotary"])
def test_pitfall_4_a_row_alone_equals_that_row_in_a_ragged_batch(architecture):
    network = tiny.model(architecture)
    run = tiny.trainer(model=network)
    together = tiny.roll_out(run)
    assert len({len(episode.actions) for episode in together}) > 2
    for row, episode in enumerate(together):
        (alone,) = tiny.roll_out(run, {row: row})
        assert alone.tokens == episode.tokens
        assert alone.stats.log_probs == pytest.approx(episode.stats.log_probs, abs=1e-4)
        assert alone.stats.log_probs == pytest.approx(episode.stats.reference_log_probs, abs=1e-4)
    assert run.tokenizer.pad_token is None
    assert len(run.tokenizer) == len(network.get_input_embeddings().weight) == tiny.VOCABULARY


def test_finished_rows_are_dropped_and_a_shared_prompt_is_read_once():
    run = tiny.trainer(max_new_tokens=20)
    shapes = []
    run.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    episodes = tiny.roll_out(run, [2] * 6 + [3] * 6)
    assert shapes[0] == (1, len(tiny.PROMPTS[2] + tiny.PROMPTS[3]) - 2)  # a decode step reads a prompt's last token
    assert sum(rows for rows, width in shapes if width == 1) == sum(len(episode.actions) for episode in episodes)


def sync_every(steps, monkeypatch):
    monkeypatch.setattr(device_profile, "CPU", replace(device_profile.CPU, steps_per_sync=steps))


@pytest.mark.parametrize("architecture", ["gpt2", "lfm2"], ids=["paged", "waves"])
def test_syncing_rarely_as_on_a_gpu_gives_the_same_episodes(architecture, monkeypatch):
    def episodes():
        run = tiny.trainer(model=tiny.model(architecture), max_new_tokens=19, stop=[250, "e", "ab"])
        return tiny.roll_out(run, list(range(7)) * 12)

    often = episodes()
    sync_every(4, monkeypatch)
    rarely = episodes()
    assert set(Counter(episode.ending for episode in often)) == {"stop_token", "stop_string", "length"}
    for one, other in zip(often, rarely, strict=True):
        assert (one.tokens, one.ending) == (other.tokens, other.ending)
        assert one.stats.log_probs + one.stats.entropies == pytest.approx(
            other.stats.log_probs + other.stats.entropies, abs=1e-4
        )


class HostReads(TorchDispatchMode):
    """Counts the operations that make a GPU wait."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += any(name in str(operation) for name in ("_local_scalar_dense", "nonzero", "masked_select"))
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3"])
def test_host_reads_do_not_grow_with_the_number_of_tokens(architecture, monkeypatch):
    sync_every(16, monkeypatch)
    engine = tiny.engine(model=tiny.model(architecture))
    tolist = torch.Tensor.tolist

    def reads(tokens):
        counter = HostReads()

        def counted_tolist(tensor):
            counter.count += 1
            return tolist(tensor)

        monkeypatch.setattr(torch.Tensor, "tolist", counted_tolist)
        with counter:
            tiny.complete(engine, [[5], [6, 7]], tokens, 1.0)
        return counter.count

    assert 0 < reads(2) == reads(16)


def test_greedy_takes_the_likeliest_token():
    run = tiny.trainer()
    for episode in tiny.roll_out(run, temperature=None):
        assert episode.actions == tiny.stock_distributions(run.model, episode).argmax(-1).tolist()
