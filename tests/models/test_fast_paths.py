"""Each fast path: that it is in use, that it saves what it should, and that it equals the model's own passes."""

import random
from contextlib import nullcontext
from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.batch import Batch
from rlhf.episode import Episode, EpisodeId
from rlhf.inference.inference_model import inference_weights
from rlhf.models import centred_head, log_probs, model_utils
from rlhf.models.network import Network
from rlhf.models.packing import Packing
from rlhf.runtime import matmul
from rlhf.utils.row_splitting import packed_batches
from tests import tiny

TUNINGS = {"all": {}, "top": {"top_layers": 1}, "lora": {"lora": {"rank": 2}}}
ROWS = st.lists(st.lists(st.integers(5, 7), min_size=1, max_size=6), min_size=1, max_size=8)


def adapted_trainer(architecture="llama", **settings):
    """A policy whose adapter, if it has one, is not zero."""
    run = tiny.trainer(**{"model": tiny.model(architecture)} | settings)
    torch.manual_seed(1)
    for name, weight in run.model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.02)
    return run


def prefixes(rows):
    return {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}


@given(ROWS)
def test_a_packing_holds_each_prefix_once(rows):
    packing = Packing(rows, torch.device("cpu"))
    positions = packing.inputs()["position_ids"][0]
    assert len(packing.tokens) == len(prefixes(rows))
    for row, places in zip(rows, packing.places, strict=True):
        assert packing.tokens[places[: len(row)]].tolist() == row
        assert positions[places[: len(row)]].tolist() == list(range(len(row)))


@given(ROWS, st.integers(1, 20))
def test_packed_batches_hold_each_row_once_within_the_budget(rows, budget):
    batches = packed_batches(rows, [row[0] for row in rows], budget, range(len(rows)))
    assert sorted(chain(*batches)) == list(range(len(rows)))
    for batch in (batch for batch in batches if len(batch) > 1):
        own = [rows[row] for row in batch]
        assert len(prefixes(own)) <= budget and len(own) * max(map(len, own)) <= 2 * budget


def ragged_episodes():
    """Two groups under one system prompt, a copy, a row that another continues, and a second turn."""
    rng, system = random.Random(0), [9, 8, 7]
    prompts = [[*system, 20, 21]] * 3 + [[*system, 30]] * 2 + [[40]]
    answers = [[rng.randrange(4, 200) for _ in range(length)] for length in (7, 1, 4, 9, 2, 5)]
    rows = [
        (prompt + answer, [False] * len(prompt) + [True] * len(answer))
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    tokens, is_action = rows[0]
    rows += [rows[0], (tokens[:-3], is_action[:-3]), ([*tokens, 5, 6, 7, 8], [*is_action, False, True, True, False])]
    return [Episode(EpisodeId(), 0, 0, *row) for row in rows]


@pytest.mark.parametrize("gradient_checkpointing", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("attention", ["_row_by_row", "_all_at_once"])
@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen2"])
def test_a_training_pass_has_the_gradient_of_the_models_own(
    architecture, tuning, attention, gradient_checkpointing, monkeypatch
):
    monkeypatch.setattr(Packing, "_row_by_row", getattr(Packing, attention))  # the second is a GPU's
    monkeypatch.setattr(log_probs, "CHUNK_ELEMENTS", 16 * tiny.VOCABULARY)
    run = adapted_trainer(
        architecture, temperature=0.7, gradient_checkpointing=gradient_checkpointing, **TUNINGS[tuning]
    )
    module, episodes = run.policy.module, ragged_episodes()
    assert module.actor.packs and module.actor.fuses_adapters == (tuning == "lora")
    batch, trained = Batch.of(episodes), {n: w for n, w in run.model.named_parameters() if w.requires_grad}
    weights = torch.randn(int(batch.mask.sum()))

    def gradients(values):
        return dict(zip(trained, torch.autograd.grad((weights * values).sum(), list(trained.values())), strict=True))

    def own_pass(episode):
        table = tiny.stock_distributions.__wrapped__(run.model, episode, 0.7)
        return table[range(len(table)), episode.actions]

    found, expected = module(batch).log_probs[batch.mask], torch.cat([own_pass(episode) for episode in episodes])
    assert torch.allclose(found, expected, atol=1e-4)
    assert tiny.relative_error(gradients(found), gradients(expected)) < 1e-4


def test_fused_adapters_in_bf16_are_as_near_to_fp32_as_pefts():
    def gradient(precision, fused):
        module = (run := adapted_trainer(lora={"rank": 4}, precision=precision)).policy.module
        assert module.actor.fuses_adapters and module.actor.packs
        module.actor.fuses_adapters = fused
        with run.session.runtime.autocast():
            total = module(Batch.of(ragged_episodes())).log_probs.sum()
        total.backward()
        return {name: weight.grad for name, weight in run.model.named_parameters() if weight.requires_grad}

    ours, pefts = (tiny.relative_error(gradient("bf16", fused), gradient("fp32", False)) for fused in (True, False))
    assert ours < 1.5 * pefts < 0.2


def test_a_groups_prompt_is_read_once_in_each_stage():
    prompt = "one two three four five six"
    run = tiny.trainer(prompts=[prompt], algorithm="grpo", max_new_tokens=3, stop=[], evaluation={"every": 0})
    sizes = []
    run.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    next(iter(run))
    sampling, *_, reference, update = sizes
    assert sampling == len(prompt) - 1 and len(prompt) < reference == update <= len(prompt) + 2 * 8


@pytest.mark.parametrize("architecture", ["mistral", "gemma2", "lfm2"])
def test_a_model_with_a_window_or_a_state_does_not_pack(architecture):
    network = tiny.model(architecture)
    if architecture != "lfm2":
        network.config.sliding_window = 100  # longer than what the parity check reads
    assert not tiny.trainer(model=network).policy.network.packs


@pytest.mark.parametrize(
    "architecture, options",
    [
        ("mixtral", {"sliding_window": 40, "layer_types": ["full_attention"] * 2}),
        ("llama4_text", {"no_rope_layers": [0, 0], "floor_scale": 40, "intermediate_size_mlp": 16}),
    ],
)
def test_attention_settings_that_act_only_in_long_texts_keep_log_probs_exact(architecture, options):
    network = tiny.model(architecture, num_local_experts=2, **options)
    prompts = ["ab" * 28, "cd" * 30] if architecture == "mixtral" else tiny.PROMPTS
    for episode in tiny.roll_out(tiny.trainer(model=network, prompts=prompts, stop=[])):
        expected = pytest.approx(tiny.stock_log_probs(network, episode), abs=1e-4)
        assert episode.stats.reference_log_probs == expected
        assert architecture != "mixtral" or episode.stats.log_probs == expected


def test_a_model_that_mixes_tokens_outside_attention_does_not_pack():
    network = tiny.model("llama")
    network.model.embed_tokens.register_forward_hook(lambda _, __, output: output.cumsum(1))
    run = tiny.trainer(model=network)
    assert not run.policy.network.packs and next(iter(run))["policy/ratio_error"] < 1e-4


@pytest.mark.skipif(not matmul.HAS_ONEDNN, reason="without oneDNN, fp32 layers are not copied")
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("tuning", TUNINGS)
def test_sampling_runs_on_copies_of_the_weights_as_they_are_now(architecture, tuning, monkeypatch):
    run = adapted_trainer(architecture, learning_rate=1e-2, **TUNINGS[tuning])
    next(iter(run))
    policy, contexts = run.policy, [[5, 6, 7], [8]]
    with monkeypatch.context() as patch, policy.for_inference():
        for layer in ("torch.nn.Linear", "transformers.pytorch_utils.Conv1D"):
            patch.setattr(f"{layer}.forward", None)
        turns = tiny.complete(run.rollouts.spec.engine, contexts, 5)
    for context, turn in zip(contexts, turns, strict=True):
        episode = Episode(EpisodeId(), 0, 0, context + turn.tokens, [False] * len(context) + [True] * 5)
        assert turn.log_probs == pytest.approx(tiny.stock_log_probs(run.model, episode), abs=1e-4)
    assert not any("forward" in vars(module) for module in run.model.modules())


def test_inference_weights_take_at_most_half_of_the_samplers_budget():
    free, bound = (adapted_trainer(lora={"rank": 2}, sampler_memory_gb=gb) for gb in (None, 4e-5))
    sampler = bound.rollouts.spec.engine.sampler
    assert sampler.model.weights.size <= 2e4 and sampler.model.weights.size + sampler.budget == 4e4
    assert [episode.tokens for episode in tiny.roll_out(bound)] == [episode.tokens for episode in tiny.roll_out(free)]


def test_half_precision_samples_from_an_adapter_too_small_to_merge():
    """Merged into these weights and rounded, it would be lost."""
    run = tiny.trainer(model=tiny.model("llama"), lora={"rank": 2, "alpha": 6}, precision="bf16")
    weights = run.rollouts.spec.engine.sampler.model.weights
    layer, policy = model_utils.blocks(run.model)[0].mlp.up_proj, run.policy
    for weight, value in ((layer.base_layer, 1.0), (layer.lora_B["default"], 2**-14)):
        weight.weight.data.fill_(value)
    inputs = torch.zeros(1, 1, layer.in_features)
    inputs[..., :2] = torch.tensor([1.0, -1.0])  # so the base's part cancels
    with policy.for_inference():
        found = weights.project(next(own for own in weights.projections if layer in own))(inputs)[..., -48:].float()
    expected = 3 * 2**-14 * (layer.lora_A["default"].weight @ inputs[0, 0]).sum()
    assert torch.allclose(found, expected.expand_as(found), rtol=0.05, atol=0)


def test_a_gpu_copies_no_large_weight_that_it_can_use_as_it_is():
    def copied_bytes(dtype, **sizes):
        with torch.device("meta"):
            network = tiny.model("llama", **sizes).to(dtype).requires_grad_(False)
        return inference_weights(network, torch.bfloat16, torch.device("cuda"), True, room=10**12).size

    large = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "head_dim": 128}
    assert copied_bytes(torch.bfloat16, **large) == 0 < copied_bytes(torch.float32, **large)
    assert copied_bytes(torch.bfloat16) == 2 * 2 * 32 * (32 + 16 + 16 + 48 + 48)  # only those that are joined


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("keeps_level", [False, True])
def test_the_centred_head_has_the_plain_ones_log_probs_and_gradients(keeps_level, has_bias, monkeypatch):
    monkeypatch.setitem(centred_head.CHUNK_WEIGHTS, "cpu", 7 * 16)
    torch.manual_seed(0)
    layer, typical = torch.nn.Linear(16, 50, bias=has_bias), 20 * torch.randn(16)
    layer.weight.data = layer.weight.data / 20 + torch.randn(16)  # logits far from zero, as GPT-2's are
    hidden_states = (typical + torch.randn(9, 16)).requires_grad_()

    def results(logits):
        log_probs = (100 * torch.tanh(logits / 100) if keeps_level else logits).log_softmax(-1)
        return [log_probs, *torch.autograd.grad(log_probs[:, 3].sum(), [hidden_states, *layer.parameters()])]

    with torch.autocast("cpu", torch.bfloat16):
        logits = centred_head.centred(layer, typical, keeps_level)(hidden_states)
    found, expected = results(logits), results(layer(hidden_states))
    assert torch.allclose(found[0], expected[0], atol=2e-3)
    assert all((one - other).norm() < 0.02 * other.norm() for one, other in zip(found, expected, strict=True))


def test_a_layer_with_a_hook_is_neither_merged_nor_fused(caplog):
    from peft import LoraConfig

    network = tiny.model("llama")
    network.add_adapter(LoraConfig(r=2, target_modules=["up_proj"]))
    network.model.layers[0].mlp.up_proj.base_layer.register_forward_hook(lambda _, __, output: 2 * output)
    run = tiny.trainer(model=network)
    for episode in tiny.roll_out(run):
        assert episode.stats.log_probs == pytest.approx(tiny.stock_log_probs(network, episode), abs=1e-4)
    assert next(iter(run))["policy/ratio_error"] < 1e-4 and not caplog.messages


def test_a_frozen_head_keeps_no_logits_for_the_backward_pass():
    def widest_kept(**tuning):
        module, batch = adapted_trainer(**tuning).policy.module, Batch.of(ragged_episodes())
        nodes, seen, rows = [module(batch).log_probs.grad_fn], set(), 0
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [following for following, _ in node.next_functions]
                rows += sum(len(t) for t in getattr(node, "saved_tensors", ()) if t.shape[1:] == (tiny.VOCABULARY,))
        return rows

    assert widest_kept(top_layers=1) == 0 < widest_kept()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_steps_micro_batches_share_one_head_and_a_tied_embedding_keeps_its_gradient(precision, monkeypatch):
    def gradients():
        run = tiny.trainer(precision=precision, micro_batch_tokens=30, algorithm="rloo", evaluation={"every": 0})
        backward = run.learner.backward
        run.learner.backward = lambda *arguments, **keywords: heads.clear() or backward(*arguments, **keywords)
        return tiny.gradients(run), len(heads)

    heads = []
    head = Network.head
    monkeypatch.setattr(Network, "head", lambda *arguments: heads.append(None) or head(*arguments))
    found, fewer = gradients()
    monkeypatch.setattr(Network, "in_one_step", lambda *_: nullcontext())
    expected, more = gradients()
    assert tiny.relative_error(found, expected) < 1e-6 and fewer == 1 < more
