"""Logits, precision, the reference and what is trained, against the model's own forward pass."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from torch.distributions import Categorical, kl_divergence

import rlhf
from rlhf.batch import Batch
from rlhf.models import log_probs
from rlhf.models.network import PlainNetwork
from tests import tiny


def adapted(network, **options):
    """With an adapter that is far from zero, and has dropout."""
    torch.manual_seed(0)
    options = {"r": 2, "target_modules": "all-linear", "lora_dropout": 0.5, "task_type": "CAUSAL_LM"} | options
    network = peft.get_peft_model(network, peft.LoraConfig(**options))
    with torch.no_grad():
        for weight in network.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    return network


def with_head_bias():
    network = tiny.model("phi")
    torch.nn.init.normal_(network.lm_head.bias)
    return network


HEADS = {
    "soft cap": lambda: tiny.model("gemma2"),
    "scale": lambda: tiny.model("cohere"),
    "bias": with_head_bias,
    "lora": lambda: adapted(tiny.model("llama"), target_modules=["q_proj", "lm_head"]),
}


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("head", HEADS)
def test_pitfall_17_chunked_logits_and_their_gradients_are_the_models_own(head, monkeypatch):
    network = HEADS[head]()
    run = tiny.trainer(model=network, temperature=0.7)
    module = run.policy.module
    assert type(module.actor) is not PlainNetwork
    monkeypatch.setattr(log_probs, "CHUNK_ELEMENTS", 5 * tiny.VOCABULARY)
    rows_seen, finish = [], module.actor.finish
    module.actor.finish = lambda logits: rows_seen.append(len(logits)) or finish(logits)
    episodes = tiny.roll_out(run, range(5), 0.7)
    assert max(rows_seen) == 5
    rows_seen.clear()
    batch = Batch.of(episodes)
    found = module(batch, with_entropy=True)
    assert max(rows_seen) == 5 < sum(rows_seen) == batch.mask.sum()

    tables = []
    for episode in episodes:
        logits = network(input_ids=torch.tensor([episode.tokens])).logits[0]
        tables.append(logits[torch.tensor(episode.action_positions) - 1] / 0.7)
    stock = Categorical(logits=torch.cat(tables))
    expected = stock.log_prob(torch.tensor([action for e in episodes for action in e.actions])), stock.entropy()
    torch.testing.assert_close((found.log_probs[batch.mask], found.entropies[batch.mask]), expected, atol=1e-4, rtol=0)
    trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    ours, theirs = (
        dict(zip(trained, torch.autograd.grad((pair[0] + pair[1]).sum(), list(trained.values())), strict=True))
        for pair in (found, expected)
    )
    assert tiny.relative_error(ours, theirs) < 1e-4


@pytest.mark.parametrize("head", ["soft cap", "scale", "bias"])
def test_pitfall_17_centred_half_precision_head_keeps_cap_scale_and_bias(head):
    run = tiny.trainer(model=HEADS[head](), precision="bf16")
    for episode in tiny.roll_out(run):
        assert episode.stats.log_probs == pytest.approx(tiny.stock_log_probs(run.model, episode), abs=0.15)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("tuning", [{}, {"top_layers": 1}], ids=["all", "top"])
def test_pitfall_11_a_tiny_learning_rate_moves_a_bf16_checkpoint(precision, tuning):
    network = tiny.model("llama").bfloat16()
    result = tiny.train(model=tiny.save("model", network), precision=precision, learning_rate=1e-6, **tuning)
    before = network.model.layers[1].mlp.up_proj.weight.float()
    after = tf.AutoModelForCausalLM.from_pretrained(result.output / "model").model.layers[1].mlp.up_proj.weight
    assert (after != before).float().mean() > 0.95
    assert result.metrics[1]["kl/mean"] / result.metrics[1]["length/mean"] < 1e-3


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("tuning", [{}, {"lora": {"rank": 2}}], ids=["all", "lora"])
def test_half_precision_gives_nearly_the_fp32_gradient(precision, tuning):
    def norm(precision):
        run = tiny.trainer(precision=precision, max_new_tokens=1, reward=tiny.lower_case, batch_size=32, **tuning)
        return next(iter(run))["policy/grad_norm"]

    assert norm(precision) == pytest.approx(norm("fp32"), rel=0.1)


STARTS = {
    "all": lambda: (tiny.model("llama"), {}),
    "tied": lambda: (tiny.model("gpt2"), {}),
    "top": lambda: (tiny.model("llama"), {"top_layers": 1}),
    "new adapter": lambda: (tiny.model("llama"), {"lora": {"rank": 2, "modules_to_save": ["lm_head"]}}),
    "starting adapter": lambda: (adapted(tiny.model("llama"), modules_to_save=["lm_head", "norm"]), {}),
}


@pytest.mark.parametrize("start", STARTS)
def test_pitfall_16_reference_is_the_policy_at_step_0_also_after_a_resume(start):
    def trainer(iterations):
        network, settings = STARTS[start]()
        return tiny.trainer(model=network, output="run", iterations=iterations, learning_rate=1e-2, **settings)

    original = copy.deepcopy(STARTS[start]()[0]).eval()
    first = trainer(2)
    assert first.run().metrics[1]["kl/mean"] < 1e-5
    for run in (first, trainer(3)):
        assert run.iteration == 2
        for episode in tiny.roll_out(run, temperature=0.9):
            p, q = (Categorical(logits=tiny.stock_distributions(m, episode, 0.9)) for m in (run.model, original))
            assert episode.stats.reference_log_probs == pytest.approx(
                tiny.stock_log_probs(original, episode, 0.9), abs=1e-4
            )
            assert episode.stats.kls == pytest.approx(kl_divergence(p, q).tolist(), abs=1e-4)
            assert episode.stats.entropies == pytest.approx(p.entropy().tolist(), abs=1e-4)
            assert sum(episode.stats.kls) > 1e-3


def test_reference_copies_only_what_is_trained():
    run = tiny.trainer(top_layers=1)
    own = {weight.data_ptr() for weight in run.model.parameters()}
    with run.evaluation.runner.spec.reference.active():
        copied = {name for name, weight in run.model.named_parameters() if weight.data_ptr() not in own}
    assert copied == {name for name, _ in run.model.named_parameters() if ".h.1." in name}


def test_top_layers_trains_those_blocks_alone():
    network = tiny.model(num_hidden_layers=3)
    before = tiny.weights(network)
    tiny.train(model=network, top_layers=2)
    assert tiny.changed(before, network) == {name for name in before if ".h.1." in name or ".h.2." in name}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "tuning",
    [{}, {"top_layers": 1}, {"lora": {"rank": 2}}, {"lora": {"rank": 2, "target_modules": ["wte", "lm_head"]}}],
    ids=["all", "top", "lora", "lora on tied layers"],
)
def test_saved_model_loads_in_stock_libraries_and_trains_on(tuning, monkeypatch):
    result = tiny.train(model=tiny.save("base", tiny.model()), learning_rate=1e-2, **tuning)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    folder = result.output / "model"
    stock = (peft.AutoPeftModelForCausalLM if "lora" in tuning else tf.AutoModelForCausalLM).from_pretrained(folder)
    tokens = torch.tensor([tf.AutoTokenizer.from_pretrained(folder).encode("hello")])
    torch.testing.assert_close(stock(tokens).logits, result.model(tokens).logits)
    assert not torch.allclose(stock(tokens).logits, tiny.model()(tokens).logits, atol=1e-2)

    again = tiny.trainer(model=str(folder))
    torch.testing.assert_close(again.model(tokens).logits, stock(tokens).logits)
    before = tiny.weights(again.model)
    assert again.run().metrics[1]["kl/mean"] < 1e-5
    assert {"lora" in name for name in tiny.changed(before, again.model)} == {"lora" in tuning}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("adapter", [False, True])
def test_pickled_weights_are_refused(adapter):
    network = tiny.model()
    tiny.save("model", network)
    if adapter:
        adapted(tf.AutoModelForCausalLM.from_pretrained("model")).save_pretrained("adapter", safe_serialization=False)
    else:
        Path("model/model.safetensors").unlink()
        torch.save(network.state_dict(), "model/pytorch_model.bin")
    with pytest.raises(rlhf.UsageError, match="safetensors"):
        tiny.trainer(model="adapter" if adapter else "model")


def test_saved_model_stops_where_it_was_trained_to():
    result = tiny.train(tokenizer=tiny.tokenizer(tiny.TEMPLATE), stop=[])
    stock = tf.AutoModelForCausalLM.from_pretrained(result.output / "model")
    assert stock.generation_config.eos_token_id == [tiny.EOS, tiny.END]


def test_a_token_layer_or_file_that_the_model_lacks_is_refused():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    damaged = Path(tiny.save("damaged", tiny.model()), "model.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    for settings, message in [
        ({"tokenizer": tokenizer, "prompts": ["a", "<new>"]}, r"prompts\[1\].*no embedding.*<new>"),
        ({"stop": [999]}, "token id 999"),
        ({"top_layers": 3}, "has 2 blocks"),
        ({"lora": {"rank": 2, "modules_to_save": ["lm_haed"]}}, "Did you mean 'lm_head'"),
        ({"lora": {"rank": 2, "target_modules": ["nope"]}}, "target_modules"),
        ({"model": adapted(tiny.model("llama")), "lora": {"rank": 2, "alpha": 4}}, "alpha 8"),
        ({"model": "damaged"}, "damaged: download"),
    ]:
        with pytest.raises(rlhf.UsageError, match=message):
            tiny.trainer(**settings)
