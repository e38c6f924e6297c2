"""Runs the recipes that follow other libraries' published runs at tiny size, and checks docs/migrating.md."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import yaml
from pydantic import TypeAdapter

import rlhf
from recipes import gsm8k
from tests import tiny

SMALL = "--iterations 2 --batch_size 8 --max_new_tokens 4 --evaluation.duration 4 --cpu_threads 1 --output run"


def run(recipe, row, flags, monkeypatch):
    """`row` makes a row of the recipe's data from a number. Returns the run's last metrics and its prompts."""
    for name, numbers in {"train": range(8), "test": range(8, 12)}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row(number)) + "\n" for number in numbers))
    script = str(tiny.ROOT / "recipes" / f"{recipe}.py")
    data = "--prompts train.jsonl --eval_prompts test.jsonl"
    monkeypatch.setattr(sys, "argv", [script, *f"{SMALL} {data} {flags}".split()])
    runpy.run_path(script, run_name="__main__")
    last = tiny.read_lines("run/metrics.jsonl")[-1]
    assert (last["iteration"], last["reward/invalid"], last["eval/episodes"]) == (2, 0, 4)
    assert Path("run/model").is_dir()
    return last, [sample["prompt"] for sample in tiny.read_lines("run/samples.jsonl")]


def test_the_gsm8k_recipe_trains_on_its_templated_prompts(monkeypatch):
    def row(number):
        return {"question": f"What is {number} + 1?", "answer": f"It is <<{number}+1>>.\n#### {number + 1}"}

    tiny.save("policy", tiny.model("qwen2", max_position_embeddings=2048), tiny.tokenizer(tiny.TEMPLATE))
    last, prompts = run("gsm8k", row, "--model policy", monkeypatch)
    assert last["update/steps"] == 4
    assert prompts and all(re.fullmatch(r'What is \d+ \+ 1\? Let.* after "####"\.', prompt) for prompt in prompts)


def test_the_tldr_recipe_trains_with_its_reward_model(monkeypatch):
    def row(number):
        return {
            "prompt": f"SUBREDDIT: r/cats\n\nTITLE: Cats\n\nPOST: I have {number}.\n\nTL;DR:",
            "completion": " Cats",
        }

    tiny.save("policy", tiny.model("gpt_neox", max_position_embeddings=2048))
    tiny.save("scorer", tiny.classifier("gpt_neox", max_position_embeddings=2048, pad_token_id=None))
    last, prompts = run("tldr", row, "--model policy --tokenizer policy --reward scorer", monkeypatch)
    assert last["update/steps"] == 4
    assert prompts and all(prompt.endswith("TL;DR:") for prompt in prompts)


@pytest.mark.parametrize(
    ("completion", "truth", "score"),
    [
        ("9 * 2 = 18\n#### 18", "18", 1),
        ("#### 1200 dollars", "1,200", 1),
        ("#### 1,200", "1200", 1),
        ("#### -3", "-3", 1),
        ("#### 17, or rather #### 18", "18", 1),
        ("#### 18, or rather #### 17", "18", 0),
        ("#### 180", "18", 0),
        ("#### 3", "-3", 0),
        ("#### 18.", "18", 0),
        ("The answer is 18", "18", 0),
        ("####", "18", 0),
        ("", "18", 0),
        ("Neither has a number", "", 0),
    ],
)
def test_gsm8k_pays_only_for_the_right_number_after_the_mark(completion, truth, score):
    assert gsm8k.correct(completion, f"She has 5 + 4 = <<5+4=9>>9 eggs.\n#### {truth}") == score


def test_the_migration_tables_name_our_settings_and_their_values():
    page = (tiny.ROOT / "docs" / "migrating.md").read_text()
    settings = dict(rlhf.Config.leaves())
    cells = [line.split("|")[-2] for line in page.splitlines() if line.startswith("|")]
    named = [span.partition(": ") for span in re.findall("`([^`]+)`", "".join(cells))]
    assert len(named) > 80
    assert {name for name, _, _ in named} <= settings.keys()
    for name, _, value in named:
        if value:
            TypeAdapter(settings[name].annotation).validate_python(yaml.safe_load(value))
