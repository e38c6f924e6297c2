"""Tests of `rlhf export`, against the logits that the model had in training."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf

from rlhf.cli import main
from tests import tiny
from tests.session.test_checkpoints import flip_a_bit, scripted

TOKENS = torch.arange(4, 24)[None]


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


def export(*arguments, loader=tf.AutoModelForCausalLM):
    shutil.rmtree("exported", ignore_errors=True)
    main(["export", *map(str, arguments), "--output", "exported"])
    assert tf.AutoTokenizer.from_pretrained("exported").encode("a") == tiny.tokenizer().encode("a")
    return loader.from_pretrained("exported")


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["export", *arguments])
    assert exit.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("tuning", [{}, {"top_layers": 1}], ids=["all", "top"])
def test_any_checkpoint_exports_to_the_model_of_its_iteration(model_folder, tuning):
    settings = {"iterations": 4, "evaluation": {"every": 1}, "checkpoint": {"every": 1}, "learning_rate": 1e-2}
    run = tiny.trainer(model=model_folder, output="run", reward=scripted([0, 9, 1, 1, 1]), **settings | tuning)
    logits_at = {line["iteration"]: logits(run.model) for line in run}
    assert not torch.allclose(logits_at[3], logits_at[4], atol=1e-2)
    for arguments, iteration in [
        (["run"], 4),
        (["run", "--checkpoint", "best"], 1),
        (["run", "--checkpoint", "3"], 3),
        (["run/checkpoints/iteration-00000003"], 3),
    ]:
        exported = export(*arguments)
        assert torch.allclose(logits(exported), logits_at[iteration], atol=1e-5)
        assert set(tiny.COMMON_STOPS) <= set(exported.generation_config.eos_token_id)


@pytest.mark.parametrize(
    "architecture, settings",
    [
        ("gpt2", {}),
        ("gpt2", {"lora.target_modules": ["c_attn", "lm_head"]}),  # the head is tied to the embedding
        ("gpt2", {"lora.modules_to_save": ["lm_head"]}),
        ("llama", {"load_in_4bit": True}),
    ],
    ids=["plain", "on a tied head", "with a whole head", "4-bit"],
)
def test_a_merged_adapter_gives_the_trained_logits(architecture, settings):
    base = tiny.save("base", tiny.model(architecture))
    trained = logits(tiny.train(model=base, output="run", learning_rate=1e-2, **{"lora.rank": 2} | settings).model)
    assert not torch.allclose(trained, logits(tiny.model(architecture)), atol=0.1)
    merged = export("run", "--merge")
    assert not Path("exported/adapter_config.json").exists() and not hasattr(merged.config, "quantization_config")
    assert torch.allclose(logits(merged), trained, atol=1e-3)
    if "load_in_4bit" not in settings:
        assert torch.allclose(logits(export("run", loader=peft.AutoPeftModelForCausalLM)), trained, atol=1e-4)


def test_a_run_that_started_from_an_adapter_merges_to_its_trained_logits(model_folder):
    first = tiny.train(model=model_folder, lora={"rank": 2}, learning_rate=1e-2)
    second = tiny.train(model=str(first.output / "model"), output="run", learning_rate=1e-2)
    assert torch.allclose(logits(export("run", "--merge")), logits(second.model), atol=1e-3)


def test_a_run_that_started_in_memory_exports_only_with_its_starting_model(model_folder, capsys):
    trained = tiny.train(output="run", top_layers=1).model
    assert "--model" in refusal(capsys, "run", "--output", "exported")
    other = ["--model", tiny.save("other", tiny.model(seed=1)), "--tokenizer", model_folder]
    assert "not the model that this run started from" in refusal(capsys, "run", "--output", "exported", *other)
    exported = export("run", "--model", model_folder, "--tokenizer", model_folder)
    assert torch.allclose(logits(exported), logits(trained), atol=1e-5)


def test_a_run_without_checkpoints_is_pointed_to_its_model(model_folder, capsys):
    tiny.train(model=model_folder, output="run", evaluation={"every": 0}, checkpoint={"every": 0})
    assert "Its final model is in run/model" in refusal(capsys, "run", "--output", "new")


def test_a_refused_export_changes_no_file(model_folder, capsys):
    tiny.train(model=model_folder, output="run", evaluation={"every": 0}, checkpoint={"every": 1})
    flip_a_bit(Path("run/checkpoints/iteration-00000002/tensors-0.safetensors"))
    before = tiny.contents(".")
    for arguments, message in [
        ("run --output run/model", "already exists"),
        ("run/model --output new", "neither a run folder"),
        ("run --output new --checkpoint 7", "Choose from last, best, 1, 2"),
        ("run --output new --checkpoint best", "none is the best"),
        ("run --output new --checkpoint 2", "is damaged"),
    ]:
        assert message in refusal(capsys, *arguments.split())
    assert tiny.contents(".") == before
    main(["export", "run", "--output", "new", "--json"])
    assert json.loads(capsys.readouterr().out)["checkpoint"].endswith("iteration-00000001")
