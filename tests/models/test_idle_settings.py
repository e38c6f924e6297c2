"""A setting takes effect on this model, or is refused."""

import json
import re

import pytest
import torch
import transformers as tf

import rlhf
from rlhf.cli import main
from rlhf.config.supervised import SftConfig
from rlhf.models import lora, model_utils, pretrained
from rlhf.supervised.trainer import SupervisedTrainer
from tests import tiny
from tests.models.test_policy import adapted
from tests.old_formats import as_version_1

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BARE_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    "make, settings, message",
    [
        (lambda: tiny.model("phi3"), {"lora.target_modules": SEVEN}, "'q_proj', .*'up_proj'.*qkv_proj"),
        (lambda: tiny.model("llama"), {"lora.target_modules": ["q_proj", "v_prj"]}, "Did you mean 'v_proj'"),
        (lambda: tiny.model("gpt_oss", **BARE_EXPERTS), {"lora.target_modules": ["q_proj", "up_proj"]}, "'up_proj'"),
        (lambda: tiny.multimodal("gemma3"), {"lora.target_modules": ["q_proj", "fc1"]}, "'fc1'"),
        (lambda: tiny.multimodal("gemma3"), {"lora.modules_to_save": ["vision_tower"]}, "'vision_tower'"),
        (lambda: tiny.model("qwen3_moe", num_experts=16), {"load_in_4bit": True}, "would save little"),
    ],
)
def test_pitfall_23_every_command_refuses_an_idle_setting_before_the_weights_load(
    make, settings, message, monkeypatch, capsys
):
    folder = tiny.save("base", make())
    monkeypatch.setattr(pretrained, "load_weights", None)
    settings = {"lora.rank": 2} | settings
    for command in (tiny.train, tiny.sft, tiny.train_reward):
        with pytest.raises(rlhf.UsageError, match=message):
            command(model=folder, **settings)
    tiny.write_prompts("prompts.jsonl")
    flags = [text for name, value in settings.items() for text in (f"--{name}", json.dumps(value))]
    inputs = ["--model", folder, "--prompts", "prompts.jsonl", "--reward", "tests.tiny:lower_case"]
    with pytest.raises(SystemExit):
        main(["check", *inputs, "--max_new_tokens", "8", "--no_weights", *flags])
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("targets", ["all-linear", SEVEN], ids=["all", "seven"])
@pytest.mark.parametrize("architecture", ["gpt_oss", tiny.wide("mixtral"), tiny.wide("granitemoe")])
def test_pitfall_23_an_adapter_reaches_experts_in_bare_tensors(architecture, targets):
    folder = tiny.save("base", tiny.model(architecture, **BARE_EXPERTS))
    tiny.sft(folder, output="run", lora={"rank": 2, "target_modules": targets})
    rlhf.export("run", "merged", merge=True)
    before = tiny.weights(tf.AutoModelForCausalLM.from_pretrained(folder))
    experts = {name for name, weight in before.items() if weight.ndim == 3}
    assert len(experts) == 4 and experts <= tiny.changed(before, tf.AutoModelForCausalLM.from_pretrained("merged"))


def test_a_run_that_has_begun_resumes_and_exports_with_the_settings_that_it_had(monkeypatch):
    folder = tiny.save("base", tiny.model("gpt_oss", **BARE_EXPERTS))
    settings = {"output": "run", "lora": {"rank": 2, "target_modules": [*SEVEN, "nope"]}}
    with monkeypatch.context() as unchecked:
        unchecked.setattr(lora, "refuse_ineffective_entries", lambda *_: None)
        unchecked.setattr(lora, "_expert_targets", lambda *_: [])
        trained = tiny.sft(folder, **settings).model
    as_version_1("run")
    rlhf.export("run", "merged", merge=True)
    merged = tf.AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(tiny.logits(merged), tiny.logits(trained), atol=1e-3, rtol=0)
    assert [line["iteration"] for line in tiny.sft(folder, epochs=3, **settings).metrics] == [1, 2, 3]


def test_pitfall_23_a_target_that_the_model_never_calls_is_refused():
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False, "pad_token_id": tiny.PAD}
    folder = tiny.save("base", tiny.model("jamba", num_experts=2, **layers))
    for command in (tiny.train, tiny.sft, tiny.train_reward):
        with pytest.raises(rlhf.UsageError, match=r"'dt_proj'.*never calls"):
            command(model=folder, lora={"rank": 2, "target_modules": ["q_proj", "dt_proj"]})


def test_lora_settings_beside_an_adapter_must_describe_it():
    model = adapted(tiny.model("llama"), target_modules=["q_proj", "v_proj"])
    for same in (["v_proj", "q_proj"], r".*\.[qv]_proj"):
        tiny.trainer(model=model, lora={"rank": 2, "target_modules": same})
    for name, value in {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}.items():
        with pytest.raises(rlhf.UsageError, match=f"lora.{name} would do nothing"):
            tiny.trainer(model=model, lora={"rank": 2, name: value})


def test_a_models_blocks_are_those_of_its_text_decoder():
    whole = tiny.multimodal("gemma3")
    assert model_utils.blocks(whole) == list(whole.model.language_model.layers)
    options = {"decoder_layers": 3, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}
    decoder = tf.AutoModelForCausalLM.from_config(tiny.config("bart", **options))
    assert model_utils.blocks(decoder) == list(decoder.model.decoder.layers)


@pytest.mark.parametrize("architecture", ["albert", "xlm"])
@pytest.mark.parametrize("setting", [{"gradient_checkpointing": True}, {"top_layers": 1}])
def test_pitfall_23_top_layers_and_activation_checkpointing_need_a_stack_of_blocks(architecture, setting):
    folder = tiny.save("base", tf.AutoModel.from_config(tiny.config(architecture, pad_token_id=tiny.PAD)))
    with pytest.raises(rlhf.UsageError, match=f"{next(iter(setting))} needs a stack of blocks"):
        tiny.train_reward(folder, **setting)


def mixture(architecture="qwen3_moe", coefficient=0.5):
    options = {} if architecture in tiny.ARCHITECTURES else BARE_EXPERTS
    return tiny.model(architecture, output_router_logits=True, router_aux_loss_coef=coefficient, **options)


@pytest.mark.parametrize(
    "architecture, settings",
    [
        ("qwen3_moe", {}),
        ("gpt_oss", {"micro_batch_tokens": 40, "gradient_checkpointing": True}),
        *(tiny.wide(name, {}) for name in ("qwen2_moe", "qwen3_next", "mixtral", "granitemoe")),
    ],
)
def test_pitfall_23_sft_trains_the_routers_loss_as_stock_transformers_does_for_each_row(architecture, settings):
    stock, tokenizer = mixture(architecture), tiny.tokenizer()
    counts = [len(row["completion"]) + 1 for row in tiny.ANSWERS]
    for row, count in zip(tiny.ANSWERS, counts, strict=True):
        tokens = torch.tensor([[*tokenizer.encode(row["prompt"] + row["completion"]), tiny.EOS]])
        labels = tokens.where(torch.arange(tokens.shape[1]) >= len(row["prompt"]), -100)
        (stock(input_ids=tokens, labels=labels).loss * count / sum(counts)).backward()
    data = {"data": tiny.ANSWERS, "eval_data": tiny.ANSWERS[:1], "tokenizer": tokenizer, "cpu_threads": 1}
    found = tiny.gradients(SupervisedTrainer(SftConfig(model=mixture(architecture), **data | tiny.QUICK | settings)))
    expected = {f"actor.model.{name}": weight.grad for name, weight in stock.named_parameters()}
    assert tiny.relative_error(found, expected) < 1e-4


def test_pitfall_12_the_routers_loss_in_train_does_not_depend_on_micro_batches():
    def gradients(coefficient, **settings):
        return tiny.gradients(tiny.trainer(model=mixture(coefficient=coefficient), **tiny.QUICK | settings))

    together = gradients(0.5)
    assert tiny.relative_error(gradients(0.5, micro_batch_tokens=8), together) < 1e-4
    assert tiny.relative_error(gradients(0.0), together) > 1e-2


@pytest.mark.parametrize("command", [tiny.sft, tiny.train])
def test_pitfall_23_a_stop_token_that_a_frozen_head_cannot_single_out_is_refused(command):
    def untrained(twins):
        model = tiny.model("llama")
        rows = model.lm_head.weight.data
        rows[twins] = rows[tiny.END] + 1e-3 * torch.randn(len(twins), 32)
        return model

    def run(model, **settings):
        return command(model=model, tokenizer=tiny.tokenizer(tiny.TEMPLATE), **tiny.QUICK | settings)

    model = untrained([10, 11, 12])
    folder = tiny.save("base", model)
    for given, frozen in [(folder, {"lora.rank": 2}), (model, {"lora.rank": 2}), (model, {"top_layers": 1})]:
        with pytest.raises(rlhf.UsageError, match=r"'<end>' is untrained.* 3 other tokens.*\[lm_head\]"):
            run(given, **frozen)
    for given in (folder, model):
        run(given, lora={"rank": 2, "modules_to_save": ["lm_head"]})
    run(untrained([tiny.EOS]), lora={"rank": 2})  # either of the two stops
