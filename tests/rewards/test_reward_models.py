"""Pitfall 6. Each expected score is the stock model's, on one unpadded row of ids written out here."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import rlhf
from rlhf.config.runtime import RuntimeSettings
from rlhf.episode import Prompt
from rlhf.models import model_utils, pretrained
from rlhf.rewards.weights import RewardWeights
from rlhf.runtime.processes import Runtime
from tests import tiny
from tests.rewards.test_rewards import scored

COMPLETIONS = ["", " good", " rather longer"]


def scorer(architecture, tokenizer_options=None, **options):
    """Its tokenizer gives every byte another id than the policy's does."""
    network = tiny.classifier(architecture, **options)
    tokenizer = tiny.tokenizer(reverse=True, **tokenizer_options or {})

    @torch.no_grad()
    def logits(text):
        return network(torch.tensor([tokenizer.encode(text, add_special_tokens=False)])).logits[0]

    return tiny.save("scorer", network, tokenizer), logits


def scores(spec, prompt="A film"):
    return pytest.approx(scored(spec, COMPLETIONS, Prompt(prompt))[1], abs=1e-5)


@pytest.mark.parametrize("pad", [tiny.PAD, tiny.EOS, None])
def test_pitfall_6_a_decoder_reads_its_own_tokens_to_the_eos(pad):
    folder, logits = scorer("llama", {"wrap": "<bos> $A"}, pad_token_id=pad)
    assert [logits(f"<bos>A film{text}<eos>").item() for text in COMPLETIONS] == scores(folder)


def test_pitfall_6_a_chat_reward_model_gets_its_own_template():
    folder, logits = scorer("llama", {"template": tiny.TEMPLATE, "wrap": "<bos> $A"})
    assert [logits(f"<bos>user:A film<end>assistant:{text}<end>").item() for text in COMPLETIONS] == scores(folder)
    only_completion = {"spec": folder, "kwargs": {"layout": "completion"}}
    assert [logits(f"<bos>{text}<eos>").item() for text in COMPLETIONS] == scores(only_completion)


@pytest.mark.parametrize("architecture, window", [("llama", 20), ("bert", 20), ("roberta", 16)])
def test_pitfall_6_truncation_keeps_the_completion(architecture, window):
    wrap = "<bos> $A" if architecture == "llama" else "<bos> $A <eos>"
    folder, logits = scorer(architecture, {"wrap": wrap}, max_position_embeddings=20)
    prompt = "a prompt much longer than the window"
    expected = [logits(f"<bos>{(prompt + text)[2 - window :]}<eos>").item() for text in COMPLETIONS]
    assert expected == scores({"spec": folder, "kwargs": {"layout": "text"}}, prompt)


def test_pitfall_6_an_encoder_with_one_score_reads_a_pair():
    folder, logits = scorer("bert", {"wrap": "<bos> $A <eos>"}, max_position_embeddings=20)
    expected = [logits(f"<bos>{'A long film'[len(text) - 17 :]}<eos>{text}<eos>").item() for text in COMPLETIONS]
    assert expected == scores(folder, "A long film")


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_pitfall_6_labels_are_chosen_by_name(problem):
    labels = {0: "GOOD", 1: "BAD", 2: "ODD"}
    folder, logits = scorer("bert", {"wrap": "<bos> $A <eos>"}, num_labels=3, id2label=labels, problem_type=problem)
    rows = torch.stack([logits(f"<bos>A film{text}<eos>") for text in COMPLETIONS])
    assert (rows.sigmoid() if problem else rows.softmax(-1))[:, 0].tolist() == scores(f"{folder}#GOOD")
    with pytest.raises(rlhf.UsageError, match="Did you mean 'GOOD'"):
        scores(f"{folder}#good")
    with pytest.raises(rlhf.UsageError, match="several labels"):
        scores(folder)


def test_pitfall_6_a_checkpoint_without_a_trained_head_is_refused(model_folder):
    with pytest.raises(rlhf.UsageError, match=r"no trained weights for score\.weight"):
        scores(f"{model_folder}#LABEL_1")


@pytest.mark.parametrize("architecture", ["llama", "bert", "roberta"])
def test_scores_keep_their_digits_in_half_precision(architecture):
    folder, _ = scorer(architecture, {"wrap": "<bos> $A <eos>"})
    half, full = (scored(folder, COMPLETIONS, precision=precision)[1] for precision in ("bf16", "fp32"))
    assert half == pytest.approx(full, abs=0.1) and half != torch.tensor(half).bfloat16().tolist()


def edit_config(folder, **changes):
    """A key that is set to None is removed."""
    file = Path(folder, "config.json")
    merged = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))


def edit_weights(folder, edit, file="model.safetensors"):
    weights = edit({key: value.clone() for key, value in load_file(Path(folder, file)).items()})
    save_file(weights, Path(folder, file), {"format": "pt"})


@torch.no_grad()
def stock_logits(network):
    rows = [torch.tensor([tiny.tokenizer().encode(f"A film{text}<eos>")]) for text in COMPLETIONS]
    return [network(input_ids=ids).logits[0] for ids in rows]


@pytest.mark.parametrize("labels", [["helpful"], ["correct", "helpful"]])
def test_a_regression_head_is_not_squashed(labels):
    options = {"num_labels": len(labels), "id2label": dict(enumerate(labels)), "problem_type": "regression"}
    folder, logits = scorer("llama", **options)
    assert [logits(f"A film{text}<eos>")[-1].item() for text in COMPLETIONS] == scores(f"{folder}#helpful")


@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_the_saved_head_counts_the_outputs_if_the_config_does_not(shard):
    network = tiny.classifier("llama")
    network.save_pretrained("scorer", max_shard_size=shard)
    tiny.tokenizer().save_pretrained("scorer")
    edit_config("scorer", id2label=None, label2id=None, num_labels=None)
    assert [row.item() for row in stock_logits(network)] == scores("scorer")


def adapter(labels=1, **options):
    base = tiny.save("base", tiny.model("llama"))
    network = tf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels)
    options = {"task_type": "SEQ_CLS", "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    adapted = peft.get_peft_model(network, peft.LoraConfig(r=2, **options)).eval()
    adapted.save_pretrained("adapter")
    return adapted


def test_an_adapter_scores_as_in_peft():
    assert [row.item() for row in stock_logits(adapter())] == scores("adapter")


def test_an_adapter_has_the_fingerprint_of_the_model_that_transformers_makes_of_it():
    auto_class = tf.AutoModelForSequenceClassification
    base = auto_class.from_pretrained(tiny.save("base", tiny.classifier("llama").bfloat16()))
    options = peft.LoraConfig(r=2, task_type="SEQ_CLS", init_lora_weights=False)
    peft.get_peft_model(base, options).save_pretrained("adapter")
    weights = RewardWeights("adapter", False, "auto", Runtime(RuntimeSettings(device="cpu")))
    assert weights.fingerprint == model_utils.fingerprint(auto_class.from_pretrained("adapter"))


def test_an_adapter_with_labels_and_dora_scores_as_in_peft():
    assert [row.softmax(-1)[2].item() for row in stock_logits(adapter(3, use_dora=True))] == scores("adapter#LABEL_2")


@pytest.mark.parametrize("task, cause", [(None, "head was not saved"), ("FEATURE_EXTRACTION", "task_type SEQ_CLS")])
def test_an_adapter_without_a_head_is_refused(task, cause):
    adapter(task_type=task)
    with pytest.raises(rlhf.UsageError, match=cause):
        scores("adapter")


def test_an_adapter_for_other_layers_is_refused():
    adapter()
    moved = lambda weights: {key.replace("layers.1", "layers.7"): value for key, value in weights.items()}  # noqa: E731
    edit_weights("adapter", moved, "adapter_model.safetensors")
    with pytest.raises(rlhf.UsageError, match="does not fit its base"):
        scores("adapter")


@pytest.mark.parametrize("head", ["score", "value_head"])
def test_openrlhfs_head_is_read_at_the_eos_even_if_that_pads(head):
    network = tiny.classifier("llama", pad_token_id=None)
    folder = tiny.save("scorer", network)
    edit_config(folder, id2label=None, label2id=None, pad_token_id=tiny.EOS, value_head_prefix=head)
    edit_weights(folder, lambda weights: {key.replace("score", head): value for key, value in weights.items()})
    assert [row.item() for row in stock_logits(network)] == scores(folder)


def test_verls_token_classifier_is_read_at_the_last_token_with_its_bias():
    config = tiny.config("qwen2", num_labels=1, pad_token_id=tiny.EOS)
    network = tf.AutoModelForTokenClassification.from_config(config).eval()
    network.score.bias.data.fill_(0.7)
    assert [row[-1].item() for row in stock_logits(network)] == scores(tiny.save("scorer", network))


def test_heads_that_score_no_whole_text_are_refused():
    tagger = tf.AutoModelForTokenClassification.from_config(tiny.config("bert", num_labels=2))
    with pytest.raises(rlhf.UsageError, match="token classifier"):
        scores(tiny.save("tagger", tagger) + "#LABEL_1")
    folder = tiny.save("policy", tiny.model("llama"))
    edit_weights(folder, lambda weights: weights | {"v_head.summary.weight": torch.ones(1, 32)})
    with pytest.raises(rlhf.UsageError, match="TRL's value head"):
        scores(folder)


def test_a_cross_encoder_has_the_activation_that_it_names():
    folder, logits = scorer("bert", {"wrap": "<bos> $A <eos>"})
    expected = [logits(f"<bos>A film<eos>{text}<eos>").sigmoid().item() for text in COMPLETIONS]
    edit_config(folder, sentence_transformers={"activation_fn": "torch.nn.modules.activation.Sigmoid"})
    assert expected == scores(folder) and expected == scores(f"{folder}#LABEL_0")
    edit_config(folder, sentence_transformers=None, sbert_ce_default_activation_function="mine.Squash")
    with pytest.raises(rlhf.UsageError, match=r"mine\.Squash"):
        scores(folder)


@pytest.mark.parametrize("bits", ["load_in_4bit", pytest.param("load_in_8bit", marks=pytest.mark.wide)])
def test_a_quantised_reward_model_scores_as_in_transformers(bits):
    pretrained.import_bitsandbytes()
    auto_class = tf.AutoModelForSequenceClassification
    whole = tiny.save("whole", tiny.classifier("llama", hidden_size=64, intermediate_size=64, head_dim=16))
    quantised = auto_class.from_pretrained(whole, quantization_config=tf.BitsAndBytesConfig(**{bits: True}))
    folder = tiny.save("quantised", quantised)
    expected = [row.item() for row in stock_logits(auto_class.from_pretrained(folder))]
    assert scored(folder, COMPLETIONS, Prompt("A film"))[1] == pytest.approx(expected, abs=0.05)


def test_an_fp8_reward_model_keeps_its_scales():
    network = tiny.classifier("llama")
    folder = tiny.save("scorer", network)
    name = "model.layers.0.self_attn.q_proj.weight"
    weight = network.model.layers[0].self_attn.q_proj.weight
    scale = weight.data.abs().max() / 448
    rounded = (weight.data / scale).to(torch.float8_e4m3fn)
    weight.data = rounded.float() * scale
    edit_weights(folder, lambda weights: weights | {name: rounded, f"{name}_scale_inv": scale.view(1, 1)})
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert [row.item() for row in stock_logits(network)] == scores(folder)


def test_pitfall_4_under_longrope_a_long_row_does_not_change_a_short_ones_score():
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.1, 4.0, 30.0, 60.0]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16} | factors
    folder, logits = scorer("phi3", original_max_position_embeddings=16, rope_parameters=rope)
    texts = ["a" * 13, "b" * 17]
    expected = [logits(f"q{text}<eos>").item() for text in texts]
    assert scored(folder, texts, Prompt("q"))[1] == pytest.approx(expected, abs=1e-5)
