"""What we save loads in stock transformers and peft, with the trained logits and the files that it needs."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import rlhf
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

BARE_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
OTHERS = {
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "pad_token_id": tiny.PAD},
    "bloom": {},
    "mamba": {"state_size": 4},
    "gptj": {"rotary_dim": 4},
    "gpt_oss": BARE_EXPERTS,
    "mixtral": BARE_EXPERTS,
    "granitemoe": BARE_EXPERTS,
}
QUICK = ("gpt_oss", "gemma3", "llava")


def checkpoint(architecture):
    if architecture in tiny.MULTIMODAL:
        return tiny.save("base", tiny.multimodal(architecture))
    return tiny.save("base", tiny.model(architecture, **OTHERS.get(architecture, {})))


def stock(folder):
    if Path(folder, "adapter_config.json").exists():
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    is_causal = type(tf.AutoConfig.from_pretrained(folder)) in tf.MODEL_FOR_CAUSAL_LM_MAPPING
    auto_class = tf.AutoModelForCausalLM if is_causal else tf.AutoModelForImageTextToText
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


@pytest.mark.parametrize(
    "architecture",
    [name if name in QUICK else tiny.wide(name) for name in (*tiny.ARCHITECTURES, *OTHERS, *tiny.MULTIMODAL)],
)
def test_pitfall_20_full_lora_and_merged_outputs_have_the_trained_logits(architecture, record_property):
    base = checkpoint(architecture)
    # peft refuses Mamba's `out_proj`, whose weight the model reads without calling the layer.
    lora = {"rank": 2} | ({"target_modules": ["in_proj", "x_proj"]} if architecture == "mamba" else {})
    full = tiny.logits(tiny.train(model=base, output="full", learning_rate=1e-2, **tiny.QUICK).model)
    adapted = tiny.logits(tiny.train(model=base, output="lora", learning_rate=1e-2, lora=lora, **tiny.QUICK).model)
    rlhf.export("lora", "merged", merge=True)
    for folder, trained in {"full/model": full, "lora/model": adapted, "merged": adapted}.items():
        assert (trained - tiny.logits(stock(base))).abs().max() > 0.05
        # peft widens a base whose tokenizer has more tokens than it, as Qwen's class makes of the tiny one.
        error = float((tiny.logits(stock(folder))[..., : tiny.VOCABULARY] - trained).abs().max())
        record_property(folder, error)
        assert error < 1e-3


@pytest.mark.parametrize("architecture", ["gpt_oss", *map(tiny.wide, ["qwen3_moe", "llama", "gemma3", "qwen3_5"])])
def test_a_reward_model_with_an_adapter_is_saved_with_its_trained_scores(architecture):
    result = tiny.train_reward(checkpoint(architecture), lora={"rank": 2})
    saved, report = tf.AutoModelForSequenceClassification.from_pretrained(
        result.output / "model", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert tiny.logits(saved).abs() > 1e-2
    torch.testing.assert_close(tiny.logits(saved), tiny.logits(result.model), atol=1e-4, rtol=1e-3)


def test_a_multimodal_model_keeps_its_processor():
    base = checkpoint("gemma3")
    files = {
        "preprocessor_config.json": json.dumps({"auto_map": {"AutoImageProcessor": "images.Processor"}}),
        "images.py": "from .sizes import SIZE\n",
        "sizes.py": "SIZE = 16\n",
    }
    for name, text in files.items():
        Path(base, name).write_text(text)
    tiny.sft(base, output="sft", lora={"rank": 2})
    rlhf.export("sft", "merged", merge=True)
    tiny.train_reward(base, output="reward")
    for folder in ("sft/model", "merged", "reward/model"):
        assert {name: Path(folder, name).read_text() for name in files} == files
    assert not [key for key in load_file("sft/model/adapter_model.safetensors") if "language_model" not in key]


def test_an_adapter_on_a_whole_model_in_memory_names_that_class():
    whole = tf.AutoModelForImageTextToText.from_pretrained(checkpoint("qwen3_5"))
    result = tiny.sft(whole, lora={"rank": 2})
    torch.testing.assert_close(tiny.logits(stock(result.output / "model")), tiny.logits(result.model))


def test_only_the_trained_adapter_is_saved_whatever_its_name():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(checkpoint("llama")), config, "first")
    model.add_adapter("second", peft.LoraConfig(r=4, target_modules=["v_proj"], task_type="CAUSAL_LM"))
    model.set_adapter("second")
    folder = tiny.sft(model).output / "model"
    torch.testing.assert_close(tiny.logits(stock(folder)), tiny.logits(model))
    assert tf.GenerationConfig.from_pretrained(folder).eos_token_id == tiny.EOS


@pytest.mark.wide
def test_an_adapter_that_transformers_has_loaded_is_trained_on_and_saved():
    first = tiny.sft(checkpoint("llama"), lora={"rank": 2}).output / "model"
    second = tiny.sft(tf.AutoModelForCausalLM.from_pretrained(first))
    assert not torch.allclose(tiny.logits(second.model), tiny.logits(stock(first)), atol=1e-2)
    torch.testing.assert_close(tiny.logits(stock(second.output / "model")), tiny.logits(second.model))


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class HalvedConfig(LlamaConfig):
    model_type = "halved"

class HalvedForCausalLM(LlamaForCausalLM):
    config_class = HalvedConfig

    def forward(self, *args, **inputs):
        output = super().forward(*args, **inputs)
        output.logits = output.logits / 2
        return output
"""


@pytest.mark.wide
def test_a_model_with_its_own_code_is_saved_with_it(monkeypatch, tmp_path):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    config = Path(base := checkpoint("llama"), "config.json")
    Path(base, "halved.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "halved.HalvedConfig", "AutoModelForCausalLM": "halved.HalvedForCausalLM"}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "halved", "auto_map": classes}))
    full = tiny.sft(base, output="full", trust_remote_code=True).model
    adapted = tiny.sft(base, output="lora", trust_remote_code=True, lora={"rank": 2}).model
    rlhf.export("lora", "merged", merge=True, trust_remote_code=True)
    for folder, trained in {"full/model": full, "merged": adapted}.items():
        assert Path(folder, "halved.py").read_text() == OWN_CODE
        saved = tf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        torch.testing.assert_close(tiny.logits(saved), tiny.logits(trained), atol=1e-3, rtol=0)
