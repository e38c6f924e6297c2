"""Runs each recipe at tiny size, and tests the tasks that the recipes define."""

import json
import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers as tf

from recipes import extraction, shop
from rlhf.commands import stages
from tests import labelled, tiny

RECIPES = tiny.ROOT / "recipes"
SMALL = [
    path for path in sorted(RECIPES.glob("*.py")) if path.stem not in ("gsm8k", "tldr", "pipeline", "instructions")
]


@pytest.mark.parametrize("recipe", SMALL, ids=lambda path: path.stem)
def test_each_small_recipe_trains_and_saves_a_model(recipe, tmp_path, monkeypatch):
    model = tiny.save(
        tmp_path / "model", tiny.model("llama", max_position_embeddings=512), tiny.tokenizer(tiny.TEMPLATE)
    )
    flags = "--iterations 2 --batch_size 8 --max_new_tokens 4 --evaluation.duration 4 --cpu_threads 1 --output run"
    if recipe.stem in ("sentiment", "reinforce"):
        flags += " --reward reward_models.length:brevity --top_layers 1"
    words = flags.split()
    if recipe.stem == "hooks":
        encoder = labelled.encoder_folder(tmp_path / "encoder")
        words += ["--reward", json.dumps({"spec": f"{recipe}:NearTopic", "kwargs": {"topic": "a", "model": encoder}})]
        words += ["--top_layers", "1"]
    monkeypatch.syspath_prepend(RECIPES)
    monkeypatch.setattr(sys, "argv", [str(recipe), "--model", model, *words])
    runpy.run_path(str(recipe), run_name="__main__")
    lines = tiny.read_lines("run/metrics.jsonl")
    last = {key: value for line in lines if line["iteration"] == 2 for key, value in line.items()}
    if recipe.stem == "hooks":
        assert last["worst_tenth"] < last["reward/mean"] and -1 <= last["eval/elsewhere"] <= 1
    assert (last["iteration"], last["reward/invalid"], last["eval/episodes"]) == (2, 0, 4)
    assert Path("run/model").is_dir()


def run_recipe(name, flags, monkeypatch):
    monkeypatch.syspath_prepend(RECIPES)
    monkeypatch.setattr(sys, "argv", [name, *flags.split()])
    runpy.run_path(str(RECIPES / f"{name}.py"), run_name="__main__")


def test_the_pipeline_resumes_at_the_stage_where_it_stopped_and_judges_against_the_stock_model(monkeypatch):
    for name, rows in {"train": labelled.pairs(), "eval": labelled.pairs(12, 1)}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = tiny.save("model", tiny.model("llama"))
    encoder = labelled.encoder_folder(Path("encoder"))
    flags = "--preferences train.jsonl --eval_preferences eval.jsonl --all.batch_size 4 --all.cpu_threads 1"
    flags += f" --sft.model {model} --reward.model {encoder} --judge.model={model} --all.top_layers 1"
    flags += " --ppo.iterations 2 --ppo.max_new_tokens 4 --ppo.max_prompt_tokens 20 --ppo.kl.coef 0.1"
    flags += " --ppo.warmup_iterations 0 --ppo.evaluation.duration 8 --ppo.group_size 4 --sft.epochs 0.1"
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr("rlhf.commands.stages.train", Mock(side_effect=KeyboardInterrupt))
        run_recipe("pipeline", flags, monkeypatch)
    weights = {path: path.stat().st_mtime_ns for path in Path("runs/pipeline").glob("*/model/*.safetensors")}
    for _ in range(2):
        run_recipe("pipeline", flags, monkeypatch)
    assert len(weights) == 3 and all(path.stat().st_mtime_ns == time for path, time in weights.items())
    summary = json.loads(Path("runs/pipeline/verdict-2/summary.json").read_text())
    assert (
        summary["baseline"] == str(Path(model).resolve()) and "eval/reward/win_rate_at_equal_length" in summary["after"]
    )
    assert "judge" not in Path("runs/pipeline/ppo/config.yaml").read_text().replace("judges", "")


def test_the_instructions_recipe_ends_with_a_whole_model_and_a_figure_for_each_kind(monkeypatch):
    """A random model writes no sentences, so its drafts are replaced."""
    tiny.write_prompts("tasks.jsonl", [f"Describe thing {number}." for number in range(30)])
    model = tiny.save("model", tiny.model("llama", max_position_embeddings=2048), tiny.tokenizer(tiny.TEMPLATE))
    encoder = tiny.save("encoder", tf.AutoModel.from_config(tiny.config("bert", max_position_embeddings=256)))
    tiny.tokenizer(pad_token="<pad>").save_pretrained(encoder)
    draft = "It is large, green and heavy. People everywhere admire it. Nobody knows exactly where it came from."
    monkeypatch.setattr(stages, "generate", lambda prompts, **_: [row | {"after": draft} for row in prompts])
    flags = f"--model {model} --encoder {encoder} --prompts tasks.jsonl --examples 8 --held_out_per_kind 1"
    flags += " --all.max_new_tokens 4 --all.cpu_threads 1 --grpo.iterations 1 --grpo.batch_size 8"
    run_recipe("instructions", f"{flags} --verdict.evaluation.judges null --output run", monkeypatch)
    merged = tf.AutoModelForCausalLM.from_pretrained("run/model")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("run/grpo/model")
    assert not Path("run/model/adapter_config.json").exists()
    torch.testing.assert_close(tiny.logits(merged), tiny.logits(adapted), atol=1e-4, rtol=0)
    after = json.loads(Path("run/verdict-1/summary.json").read_text())["after"]
    assert sum(key.startswith("eval/by/kind/") and key.endswith("/reward/gain") for key in after) == 28


def test_the_example_of_a_custom_algorithm_has_under_40_lines():
    assert len((RECIPES / "reinforce.py").read_text().splitlines()) < 40


def test_no_constant_output_can_score_in_extraction():
    wanted = [row["wanted"] for row in extraction.SETTINGS["eval_prompts"]]
    rates = [sum(extraction.success(text, answer) for answer in wanted) / len(wanted) for text in {"", "{}", *wanted}]
    assert min(rates) == 0 and max(rates) <= 0.03
    assert all(extraction.success(json.dumps(json.loads(answer), indent=1), answer) for answer in wanted)


def test_the_shop_pays_for_asking_and_an_eighth_for_guessing():
    guessed = 0
    for seed in range(800):
        customer = shop.Customer()
        customer.reset(seed)
        given = customer.order[customer.given]
        choices = shop.DETAILS[customer.missing]
        guessed += customer.step({"content": f"{given} {choices[0]}"})[4]["success"]
        assert not customer.step({"content": " ".join([given, *choices])})[1]
        reply = customer.step({"content": f"Which {customer.missing}?"})[0]
        assert customer.step({"content": f"{given} {reply}"})[4]["success"]
    assert guessed / 800 == pytest.approx(1 / 8, abs=0.04)
