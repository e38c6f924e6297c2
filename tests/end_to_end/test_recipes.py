"""Runs each recipe at tiny size, and tests the tasks that the recipes define."""

import json
import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import rlhf
from recipes import extraction, pipeline, shop
from tests import labelled, tiny

RECIPES = tiny.ROOT / "recipes"
SMALL = [path for path in sorted(RECIPES.glob("*.py")) if path.stem not in ("gsm8k", "tldr", "pipeline")]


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


def test_the_pipeline_resumes_at_the_stage_where_it_stopped(monkeypatch, capsys):
    for name, rows in {"train": labelled.pairs(), "eval": labelled.pairs(12, 1)}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = tiny.save("model", tiny.model("llama"))
    encoder = labelled.encoder_folder(Path("encoder"))
    flags = f"--sft.model {model} --reward.model {encoder} --judge.model={model} --all.batch_size 4 --all.cpu_threads 1"
    flags += " --ppo.iterations 2 --ppo.max_new_tokens 4 --ppo.max_prompt_tokens 20 --ppo.kl.coef 0.1"
    flags += " --all.top_layers 1 --ppo.warmup_iterations 0 --ppo.evaluation.duration 8 --ppo.group_size 4"
    monkeypatch.setattr(sys, "argv", f"- --preferences train.jsonl --eval_preferences eval.jsonl {flags}".split())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rlhf, "Trainer", Mock(side_effect=KeyboardInterrupt), raising=False)
        pipeline.main()
    weights = {path: path.stat().st_mtime_ns for path in Path("runs/pipeline").glob("*/model/*.safetensors")}
    for _ in range(2):
        pipeline.main()
        assert "at equal length (95% interval" in capsys.readouterr().out
    assert len(weights) == 3 and all(path.stat().st_mtime_ns == time for path, time in weights.items())
    assert len(list(Path("runs/pipeline").glob("verdict-*"))) == 2  # a kept one could be of another policy or judge
    assert "judge" not in Path("runs/pipeline/ppo/config.yaml").read_text().replace("judges", "")


@pytest.mark.parametrize("by_length, expected", [(True, 0.5), (False, 1)])
def test_the_length_controlled_win_rate_gives_nothing_for_length_alone(by_length, expected):
    """The policy is longer on three prompts of four, and wins those, or all."""
    rows = [
        {
            "prompt": str(number),
            "gain": more if by_length else 1,
            "before": {"episodes": [{"tokens": 9}]},
            "after": {"episodes": [{"tokens": 9 + more}]},
        }
        for number, more in enumerate([5, 5, 5, -5] * 20)
    ]
    assert pipeline.win_rate(rows, at_equal_length=True) == pytest.approx([expected] * 3)
    assert pipeline.win_rate(rows, at_equal_length=False)[0] == pytest.approx(0.75 if by_length else 1)


@pytest.mark.parametrize("at_equal_length", [False, True])
def test_copies_of_a_prompt_do_not_move_the_win_rate_or_narrow_its_interval(at_equal_length):
    side = {"episodes": [{"tokens": 9}]}
    rows = [{"prompt": str(number), "gain": (-1) ** number, "before": side, "after": side} for number in range(100)]
    margin = 1.96 * (0.5 * 0.5 / 100) ** 0.5
    estimate = pipeline.win_rate(rows + rows[::2] * 4, at_equal_length)
    assert estimate == pytest.approx([0.5, 0.5 - margin, 0.5 + margin], abs=0.015)


def test_the_pipeline_reads_flags_as_the_commands_do_and_refuses_a_misspelt_one_at_once(monkeypatch):
    flags = "- --preferences a --eval_preferences b --all.load_in_4bit --ppo.batch-size=8 --ppo.kl.cof 1"
    monkeypatch.setattr(sys, "argv", flags.split())
    settings = pipeline.read_flags()[1]
    assert (settings["sft"]["load_in_4bit"], settings["ppo"]["batch_size"]) == ("true", "8")
    with pytest.raises(rlhf.UsageError, match=r"kl\.coef"):
        pipeline.main()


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
