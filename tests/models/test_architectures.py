import pytest
import torch
import transformers as tf

import rlhf
from rlhf.models.network import PlainNetwork
from tests import tiny


def assert_trains_exactly(network, **settings):
    settings["reward"] = tiny.varied
    run = tiny.trainer(model=network, learning_rate=1e-3, temperature=0.8, group_size=2, **settings)
    for episode in tiny.roll_out(run, temperature=0.8):
        assert episode.stats.log_probs == pytest.approx(tiny.stock_log_probs(network, episode, 0.8), abs=1e-4)
    first, second = run
    assert first["policy/ratio_error"] < 1e-4 and second["policy/ratio_error"] < 1e-4
    assert first["kl/mean"] < 1e-5 < second["kl/mean"]
    return run.rollouts.spec.engine.sampler.model


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_common_architectures_train_on_the_fast_path(architecture, caplog):
    model = assert_trains_exactly(tiny.model(architecture))
    assert type(model.source) is not PlainNetwork
    if architecture in tiny.HYBRIDS:
        assert model.paths.cached and len(caplog.messages) == 1 and "recurrent layers" in caplog.text
    else:
        assert model.paths.paged and model.paths.fused and not caplog.messages


@pytest.mark.parametrize(
    "architecture, options, is_paged",
    [
        ("gemma", {}, True),
        ("mixtral", {"num_local_experts": 2}, True),
        ("olmo2", {}, True),
        ("smollm3", {"no_rope_layers": [1, 0]}, True),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1}, True),
        ("deepseek_v3", {"num_key_value_heads": 4, "head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 12}, True),
        ("gemma4_text", {"global_head_dim": 16, "vocab_size_per_layer_input": tiny.VOCABULARY}, True),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 4}, False),
    ],
)
def test_long_rows_of_other_attentions_are_exact_on_the_path_that_suits_them(architecture, options, is_paged):
    network = tiny.model(architecture, **options)
    model = assert_trains_exactly(network, prompts=["ab" * 20, "c"], stop=[], micro_batch_tokens=16, batch_size=2)
    assert model.paths.paged == is_paged


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gemma2", "lfm2"])
@pytest.mark.parametrize("tuning", [{"lora": {"rank": 2}}, {"top_layers": 1}], ids=["lora", "top"])
def test_lora_and_top_layers_train_with_exact_log_probs(architecture, tuning):
    assert_trains_exactly(tiny.model(architecture), **tuning)


@pytest.mark.parametrize(
    "architecture, options",
    [
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16, "pad_token_id": tiny.PAD}),
        ("bloom", {}),
        ("mamba", {"state_size": 4}),
        ("gptj", {"rotary_dim": 4}),
    ],
)
def test_uncommon_architectures_train_with_exact_log_probs(architecture, options):
    assert_trains_exactly(tiny.model(architecture, **options))


class OwnHead(tf.GPT2LMHeadModel):
    def forward(self, input_ids=None, **inputs):
        output = super().forward(input_ids, **inputs)
        output.logits = output.logits.abs().sqrt() * 3
        output.logits = output.logits.index_fill(-1, torch.tensor([tiny.PAD]), -torch.inf)
        return output


def test_unknown_head_takes_the_plain_path_with_one_notice(caplog):
    torch.manual_seed(0)
    assert type(assert_trains_exactly(OwnHead(tiny.config("gpt2")), entropy_coef=0.01).source) is PlainNetwork
    assert len([message for message in caplog.messages if "plain" in message]) == 1


def test_inexact_cache_is_switched_off_with_a_notice(caplog):
    network = tiny.model("gpt2")
    # Like a model that ignores position ids, and so cannot be padded on the left.
    network.transformer.register_forward_pre_hook(
        lambda _, args, inputs: (args, inputs | {"position_ids": None}), with_kwargs=True
    )
    paths = assert_trains_exactly(network).paths
    assert not (paths.paged or paths.cached) and ["cache" in message for message in caplog.messages] == [True, True]


def test_a_non_causal_model_is_refused():
    with pytest.raises(rlhf.UsageError, match="causal"):
        tiny.trainer(model=tf.BertLMHeadModel(tiny.config("bert", pad_token_id=tiny.PAD)))
