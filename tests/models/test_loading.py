"""Training starts from the checkpoint that was named, or is refused with the cause."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import rlhf
from rlhf.cli import main
from rlhf.config.model import ModelSettings
from rlhf.models import pretrained
from rlhf.models.loading import ModelSource
from tests import tiny
from tests.models.test_policy import adapted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
CPU = torch.device("cpu")


def loaded(name, **settings):
    return ModelSource(ModelSettings(model=name, **settings)).load(torch.float32, CPU)


def base(architecture="llama", **options):
    return tf.AutoModelForCausalLM.from_pretrained(tiny.save("base", tiny.model(architecture, **options)))


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def edit_weights(file, change):
    save_file(change({key: value.clone() for key, value in load_file(file).items()}), file, {"format": "pt"})


def assert_same(model, other, tokens=range(4, 24)):
    torch.testing.assert_close(tiny.logits(model, tokens), tiny.logits(other, tokens), atol=1e-3, rtol=0)


def with_more_tokens(**options):
    model = base(**options)
    model.resize_token_embeddings(tiny.VOCABULARY + 2, mean_resizing=False)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<one>", "<two>"])
    tokenizer.save_pretrained("adapter")
    return model


NEW_IDS = [tiny.VOCABULARY, tiny.VOCABULARY + 1]
ADAPTERS = {
    "added tokens": lambda: adapted(with_more_tokens()),
    "pissa": lambda: adapted(base(), init_lora_weights="pissa"),
    "dora": lambda: adapted(base(), use_dora=True),
    "rslora with patterns": lambda: adapted(
        base(), use_rslora=True, rank_pattern={"q_proj": 4}, alpha_pattern={"v_proj": 2}
    ),
    "olora": lambda: adapted(base(), init_lora_weights="olora"),
    "biases": lambda: adapted(base("phi"), bias="all"),
    "biases of its own": lambda: adapted(base("phi"), lora_bias=True),
    "whole layers": lambda: adapted(with_more_tokens(), modules_to_save=["embed_tokens", "lm_head"]),
    "tied whole layers": lambda: adapted(
        with_more_tokens(tie_word_embeddings=True), modules_to_save=["embed_tokens"], ensure_weight_tying=True
    ),
    "on the embedding": lambda: adapted(with_more_tokens(), target_modules=["embed_tokens", "lm_head", "q_proj"]),
    "trainable tokens": lambda: adapted(with_more_tokens(), trainable_token_indices=NEW_IDS),
    "tied trainable tokens": lambda: adapted(base(tie_word_embeddings=True), trainable_token_indices=[5, 6]),
    "replicated layers": lambda: adapted(base(), layer_replication=[(0, 2), (1, 2)]),
    "some layers": lambda: adapted(base(), target_modules=["q_proj"], layers_to_transform=[1]),
    "experts": lambda: adapted(
        base("qwen3_moe"), target_modules=["q_proj"], target_parameters=["experts.down_proj"], lora_dropout=0
    ),
    "no task": lambda: adapted(base(), task_type=None),
}


@pytest.mark.parametrize("kind", [*list(ADAPTERS)[:2], *map(tiny.wide, list(ADAPTERS)[2:])])
def test_pitfall_20_an_adapter_keeps_its_whole_config_through_loading_and_saving(kind):
    tuned = ADAPTERS[kind]()
    tuned.save_pretrained("adapter")
    tokens = range(tuned.config.vocab_size - 20, tuned.config.vocab_size)
    assert_same(loaded("adapter"), tuned, tokens)
    trained = tiny.sft("adapter", output="run").model
    assert not torch.allclose(tiny.logits(trained), tiny.logits(tuned), atol=1e-2)
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained("run/model"), trained, tokens)
    rlhf.export("run", "merged", merge=True)
    assert_same(tf.AutoModelForCausalLM.from_pretrained("merged"), trained, tokens)

    in_memory = tiny.sft(tuned, tokenizer=tf.AutoTokenizer.from_pretrained("merged"))
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(in_memory.output / "model"), tuned, tokens)


def test_an_adapter_of_a_whole_multimodal_model_is_in_effect():
    whole = tf.AutoModelForImageTextToText.from_pretrained(tiny.save("base", tiny.multimodal("qwen3_5")))
    tuned = adapted(whole, target_modules=["q_proj", "up_proj", "qkv"])
    tuned.save_pretrained("adapter")
    assert_same(loaded("adapter"), tuned)


def without(part):
    return lambda weights: {key: value for key, value in weights.items() if part not in key}


SETTINGS, WEIGHTS = "adapter/adapter_config.json", "adapter/adapter_model.safetensors"


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda: edit(SETTINGS, target_modules=["q_proj"]), "no place for"),
        (lambda: edit_weights(WEIGHTS, without("layers.1")), "it lacks"),
        (lambda: edit_weights(WEIGHTS, without("lm_head")), "lacks their rows"),
        (lambda: edit(SETTINGS, r=3), "size mismatch"),
        (lambda: edit(SETTINGS, task_type="SEQ_CLS"), "SEQ_CLS"),
        (lambda: edit(SETTINGS, init_lora_weights="pissa_niter_4"), "cannot be repeated"),
        (lambda: edit(SETTINGS, base_model_name_or_path=None), "names no base"),
        (lambda: edit(SETTINGS, base_model_name_or_path="/moved/base"), "base_model_name_or_path"),
        (lambda: shutil.copytree("base", "adapter", dirs_exist_ok=True), "a folder of its own"),
        (lambda: Path("adapter/tokenizer.json").write_text("{"), "tokenizer of the adapter"),
    ],
)
def test_an_adapter_that_would_be_another_model_is_refused(spoil, message):
    adapted(with_more_tokens()).save_pretrained("adapter")
    spoil()
    with pytest.raises(rlhf.UsageError, match=message):
        loaded("adapter")


def test_other_kinds_of_adapter_are_evaluated_only_if_they_are_in_effect():
    prompt = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    with pytest.raises(rlhf.UsageError, match="PROMPT_TUNING"):
        ModelSource(ModelSettings(model=peft.get_peft_model(base(), prompt)), trains=False)
    scaled = peft.get_peft_model(base(), peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False))
    scaled.save_pretrained("adapter")
    assert_same(ModelSource(ModelSettings(model="adapter"), trains=False).load(torch.float32, CPU), scaled)
    with pytest.raises(rlhf.UsageError, match="IA3"):
        loaded("adapter")
    merged = adapted(base())
    merged.merge_adapter()
    with pytest.raises(rlhf.UsageError, match="merged or disabled"):
        loaded(merged)


def test_an_adapters_own_files_are_used_and_its_relative_base_is_found_from_anywhere(monkeypatch):
    adapted(base()).save_pretrained("adapter")
    shutil.copy("base/config.json", "adapter")
    Path("adapter/chat_template.jinja").write_text(tiny.TEMPLATE)
    tf.GenerationConfig(eos_token_id=[77], do_sample=True, top_p=0.5).save_pretrained("adapter")
    assert set(ModelSource(ModelSettings(model="adapter")).stop_ids()) == {77, tiny.EOS}
    result = tiny.sft("adapter")
    monkeypatch.chdir("adapter")
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(result.output / "model"), result.model)
    assert tf.AutoTokenizer.from_pretrained(result.output / "model").chat_template == tiny.TEMPLATE
    assert tf.GenerationConfig.from_pretrained(result.output / "model").top_p == 0.5


def test_a_base_that_was_changed_in_memory_is_refused_and_left_as_it_was():
    model = base()
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] += 0.01
    with pytest.raises(rlhf.UsageError, match=r"no longer the checkpoint.*layers\.1\.mlp\.up_proj"):
        tiny.sft(model, lora={"rank": 2})
    assert not hasattr(model, "peft_config")
    with pytest.raises(rlhf.UsageError, match="no longer the checkpoint"):
        loaded(adapted(model))
    loaded(base().bfloat16(), lora={"rank": 2})


def test_the_adapter_of_a_model_made_from_a_checkpoints_config_names_no_base():
    base()
    model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.from_pretrained("base"))
    output = tiny.sft(model, lora={"rank": 2}).output
    assert peft.PeftConfig.from_pretrained(output / "model").base_model_name_or_path is None


@pytest.mark.parametrize("override", [{"hidden_act": "relu"}, {"rms_norm_eps": 0.1}])
def test_a_base_whose_config_was_changed_in_memory_is_refused(override):
    base()
    with pytest.raises(rlhf.UsageError, match=f"no longer the checkpoint.*{min(override)}"):
        loaded(tf.AutoModelForCausalLM.from_pretrained("base", **override), lora={"rank": 2})
    harmless = {"use_cache": False, "pad_token_id": 3, "attention_dropout": 0.1, "attn_implementation": "eager"}
    loaded(tf.AutoModelForCausalLM.from_pretrained("base", **harmless), lora={"rank": 2})


@pytest.mark.parametrize("use_rslora", [False, True])
def test_an_adapter_that_was_rescaled_in_memory_is_refused(use_rslora):
    config = peft.LoraConfig(r=4, use_rslora=use_rslora, alpha_pattern={"v_proj": 3}, task_type="CAUSAL_LM")
    loaded(model := peft.get_peft_model(base(), config))
    model.base_model.model.model.layers[1].self_attn.q_proj.set_scale("default", 0.3)
    with pytest.raises(rlhf.UsageError, match=r"scale was changed.*layers\.1\.self_attn\.q_proj"):
        loaded(model)


def test_an_adapter_with_a_padded_embedding_loads_onto_a_resized_base():
    model = base()
    size = model.resize_token_embeddings(model.config.vocab_size + 1, pad_to_multiple_of=64).num_embeddings
    result = tiny.sft(model, lora={"rank": 2})
    fresh = tf.AutoModelForCausalLM.from_pretrained("base")
    fresh.resize_token_embeddings(size)
    assert_same(peft.PeftModel.from_pretrained(fresh, result.output / "model"), model)


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_4_bit_base_is_refused_only_once_an_adapter_is_merged_into_it(dtype):
    base()
    pretrained.import_bitsandbytes()
    four_bits = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = tf.AutoModelForCausalLM.from_pretrained("base", quantization_config=four_bits, dtype=dtype)
    loaded(model, lora={"rank": 2})
    with pytest.raises(rlhf.UsageError, match="no longer the checkpoint"):
        loaded(adapted(model).merge_and_unload(), lora={"rank": 2})


def test_an_embedding_that_was_changed_in_memory_is_saved_with_the_adapter():
    model = base()
    model.lm_head.weight.data[7] += 1
    result = tiny.sft(model, lora={"rank": 2})
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(result.output / "model"), model)


@pytest.mark.parametrize(
    "architecture, key, matters",
    [
        ("llama", "model.layers.0.self_attn.q_proj.bias", True),
        ("llama", "model.layers.0.self_attn.q_norm.weight", True),
        ("llama", "model.layers.0.mlp.up_proj.weight_scale", True),
        ("llama", "model.layers.2.mlp.up_proj.weight", True),
        ("llama", "lm_head.bias", True),
        ("llama", "steering.weight", True),
        ("llama", "v_head.summary.weight", False),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", False),
        ("llama", "model.mtp_layers.0.input_proj.weight", False),
        ("llama", "vision_tower.patch.weight", False),
        ("gpt2", "transformer.h.0.attn.masked_bias", False),
    ],
)
def test_pitfall_20_a_weight_that_would_not_be_used_is_an_error(architecture, key, matters):
    model = base(architecture)
    edit_weights("base/model.safetensors", lambda weights: weights | {key: torch.ones(32)})
    if matters:
        with pytest.raises(rlhf.UsageError, match=f"{key} unused"):
            loaded("base")
    else:
        assert_same(loaded("base"), model)


def test_a_weight_of_another_shape_is_refused_by_name():
    base()
    edit("base/config.json", intermediate_size=40)
    with pytest.raises(rlhf.UsageError, match="down_proj"):
        loaded("base")


def fp8_checkpoint():
    """Returns the model that its values and scales stand for."""
    model = base(hidden_size=128, intermediate_size=128, head_dim=32, num_key_value_heads=4, initializer_range=0.05)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            scale = 2.0 ** (weight.data.abs().max() / 448).log2().ceil()
            weights |= {name: (weight.data / scale).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale.view(1, 1)}
            weight.data = weights[name].float() * scale
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    edit("base/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    return model


def test_pitfall_20_fp8_scales_are_applied_on_any_device(monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # as on an H100
    expected = fp8_checkpoint()
    assert_same(loaded("base"), expected)
    full = tiny.sft("base", output="full").model
    adapter = tiny.sft("base", output="lora", lora={"rank": 2}).model
    rlhf.export("lora", "merged", merge=True)
    assert_same(tf.AutoModelForCausalLM.from_pretrained("full/model"), full)
    assert_same(tf.AutoModelForCausalLM.from_pretrained("merged"), adapter)
    with pytest.raises(rlhf.UsageError, match="FP8"):
        loaded(tf.AutoModelForCausalLM.from_pretrained("base"), lora={"rank": 2})
    with pytest.raises(rlhf.UsageError, match="already quantised, with fp8"):
        loaded("base", lora={"rank": 2}, load_in_4bit=True)
    edit("base/config.json", quantization_config={"quant_method": "unheard_of"})
    with pytest.raises(rlhf.UsageError, match="scale_inv"):
        loaded("base", lora={"rank": 2})


@pytest.mark.wide
def test_an_mxfp4_checkpoint_loads_trains_and_saves():
    base("gpt_oss", num_local_experts=4, num_experts_per_tok=2, intermediate_size=64)

    def packed(weights):
        for name in [name for name, weight in weights.items() if weight.ndim == 3]:
            experts, inputs, outputs = weights.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(121, 125, shape, dtype=torch.uint8)
        return weights

    edit_weights("base/model.safetensors", packed)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit("base/config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})
    stock = tf.AutoModelForCausalLM.from_pretrained("base", quantization_config=tf.Mxfp4Config(dequantize=True))
    assert_same(loaded("base"), stock.float())
    full = tiny.sft("base", output="full").model
    adapter = tiny.sft("base", output="lora", lora={"rank": 2}).model
    rlhf.export("lora", "merged", merge=True)
    assert_same(tf.AutoModelForCausalLM.from_pretrained("full/model"), full)
    assert_same(tf.AutoModelForCausalLM.from_pretrained("merged"), adapter)


def longrope():
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.1, 4.0, 30.0, 60.0]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16} | factors
    return tiny.model("phi3", original_max_position_embeddings=16, rope_parameters=rope)


def test_pitfall_4_under_longrope_rows_of_either_side_have_their_own_log_probs(capsys):
    model = longrope()
    run = tiny.trainer(model=model, prompts=["a", "to be", "x" * 17, "y" * 30], eval_prompts=["held"])
    for episode in tiny.roll_out(run):
        assert episode.stats.log_probs == pytest.approx(tiny.stock_log_probs(model, episode), abs=1e-4)
    line = next(iter(run))
    assert line["kl/mean"] < 1e-5 and line["policy/ratio_error"] < 1e-4
    with pytest.raises(rlhf.UsageError, match=r"prompt of 9 tokens.*LongRoPE"):
        tiny.trainer(model=longrope(), prompts=["a", "x" * 9], eval_prompts=["held"])
    tiny.write_prompts("prompts.jsonl", ["x" * 9])
    with pytest.raises(SystemExit):
        main(["generate", tiny.save("base", longrope()), "--prompts", "prompts.jsonl", "--max_new_tokens", "8"])
    assert "LongRoPE" in capsys.readouterr().err


def test_pitfall_4_under_longrope_sft_has_the_loss_of_each_row_alone():
    model, tokenizer = longrope(), tiny.tokenizer()
    rows = [{"prompt": "x" * length + " ", "completion": "yes"} for length in (10, 11, 12, 13)]  # 15 to 18 tokens
    losses = []
    for row in rows:
        tokens = [*tokenizer.encode(row["prompt"] + row["completion"]), tiny.EOS]
        log_probs = tiny.logits(model, tokens)[0, -5:-1].log_softmax(-1)
        losses.append(-log_probs[range(4), tokens[-4:]].mean())
    result = tiny.sft(model, data=rows, eval_data=rows, evaluation={"every": 1})
    assert result.before["eval/loss"] == pytest.approx(float(torch.stack(losses).mean()), abs=1e-4)


@pytest.mark.parametrize(
    "rope, length",
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}, 512),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
        ({"rope_type": "dynamic", "factor": 4.0}, 128),  # past that, the rotation depends on the batch's longest row
    ],
)
def test_the_context_follows_the_position_scheme(rope, length):
    assert pretrained.context_length(tiny.config("llama", rope_parameters=rope | {"rope_theta": 1e4})) == length


def test_a_chat_template_is_given_as_text_file_or_model_and_is_saved(monkeypatch):
    base()
    Path("chat.jinja").write_text(tiny.TEMPLATE, encoding="utf-8-sig")
    tiny.tokenizer(tiny.TEMPLATE).save_pretrained("instruct")
    own = tiny.tokenizer("{{ 'another' }}")
    for given in (tiny.TEMPLATE, Path("chat.jinja"), "instruct"):
        tokenizer = ModelSource(ModelSettings(model="base", tokenizer=own, chat_template=given)).tokenizer
        assert tokenizer.chat_template == tiny.TEMPLATE and tokenizer.get_vocab() == own.get_vocab()
    assert own.chat_template == "{{ 'another' }}"

    run = tiny.sft("base", chat_template="chat.jinja").output
    monkeypatch.chdir("instruct")
    rlhf.export(run, "exported")
    for folder in (run / "model", "exported"):
        assert tf.AutoTokenizer.from_pretrained(folder).chat_template == tiny.TEMPLATE
        assert tiny.END in tf.GenerationConfig.from_pretrained(folder).eos_token_id
    Path("../chat.jinja").write_text("Now: " + tiny.TEMPLATE)
    rlhf.export(run, "from its own copy")
    assert tf.AutoTokenizer.from_pretrained("from its own copy").chat_template == tiny.TEMPLATE
    (run / "chat_template.jinja").write_text("Now: " + tiny.TEMPLATE)
    with pytest.raises(rlhf.UsageError, match="not the one that this run was trained with"):
        rlhf.export(run, "again")


def test_an_invalid_chat_template_is_refused():
    base()
    for given, message in [
        ("{% for m in messages %}\n{{ m.content }", "does not compile .line 2"),
        ("missing.jinja", "no such file"),
        ("base", "has none"),
        ("base/tokenizer_config.json", "no Jinja template"),
    ]:
        with pytest.raises(rlhf.UsageError, match=message):
            ModelSource(ModelSettings(model="base", chat_template=given))
