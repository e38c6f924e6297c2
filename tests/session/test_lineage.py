"""Runs that build on each other: a run folder as a model, the lineage, and what any stage has trained on."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf

import rlhf
from tests import labelled, tiny

QUIET = {"progress": False, "precision": "fp32", "cpu_threads": 1}


def test_a_run_or_a_checkpoint_works_as_any_model(model_folder):
    tuned = labelled.train("sft", model_folder, checkpoint={"every": 1, "keep": 9}, output="runs/sft")
    labelled.train("train-reward", model_folder, output="runs/reward")
    files = tiny.contents("runs/sft")
    checkpoint = "runs/sft/checkpoints/iteration-00000001"
    models = {"model": checkpoint, "reference_model": tuned, "reward": "runs/reward", "critic": {"model": "reward"}}
    models |= {"evaluation": {"judges": "runs/reward/checkpoints/iteration-00000003"}, "lora": {"rank": 2}}
    rlhf.check(**tiny.settings(**models), no_weights=True)
    assert len(list(Path("runs").iterdir())) == 2
    run = tiny.trainer(output="runs/ppo", **models)
    exported = tf.AutoModelForCausalLM.from_pretrained(rlhf.export(checkpoint, "by hand"))
    assert torch.allclose(tiny.logits(run.model), tiny.logits(exported), atol=1e-5)
    result = run.run()
    (judge,) = (value for key, value in result.after.items() if key.startswith("eval/judge") and key.endswith("/mean"))
    assert judge == pytest.approx(result.after["eval/reward/mean"], abs=1e-5) and result.before["eval/kl/mean"] > 0.01
    assert tiny.contents("runs/sft") == files
    shutil.rmtree(checkpoint)  # as a run that goes on does to its older ones
    assert tiny.train(output="runs/ppo", iterations=3, **models).metrics[-1]["iteration"] == 3


def test_a_lengthened_run_that_has_stopped_is_gated_and_exported_with_the_same_weights(model_folder):
    settings = {"model": model_folder, "output": "run", "checkpoint": {"every": 1}, "learning_rate": 0.01}
    tiny.train(**settings, iterations=1)
    next(line for line in tiny.trainer(**settings, iterations=9) if line["iteration"] == 3)
    found = rlhf.evaluate("run", baseline=rlhf.export("run", "exported"), reward=tiny.varied, **QUIET)
    assert found.after["eval/kl/mean"] == pytest.approx(0, abs=1e-5)


def test_the_card_and_the_report_tell_every_stage_and_evaluate_knows_their_prompts(model_folder):
    rows = labelled.answers()
    labelled.train("sft", model_folder, lora={"rank": 2}, output="january")
    rlhf.export("january", "merged", merge=True)
    shutil.rmtree("january")
    tiny.train(model="merged", reward="tests.tiny:varied", prompts=["in february"], output="february")
    march = rlhf.train(branch_from="february", prompts=["in march"], iterations=3, output="march")
    card = Path("march/model/README.md").read_text()
    stages = ["1. `january`: `sft`", "2. `february`: `ppo`", "3. `march`: `ppo`"]
    assert all(stage in card for stage in stages) and "iterations 3 to 3" in card and str(Path.cwd()) not in card
    for text in (card, rlhf.report(march).read_text()):
        assert "the run february after its iteration 2, and not the base model" in text and "january" in text
    shutil.move(rlhf.export(march, "released"), "moved")
    prompts = {"old": [rows[0]["prompt"], "In  February", "in march", "new"], "fresh": ["never", "seen"]}
    shutil.copytree("march/model", "copied")
    for model in (march, "march/model", "moved", "copied"):
        found = rlhf.evaluate(model, prompts=prompts, reward=tiny.varied, baseline=None, max_new_tokens=2, **QUIET)
        assert (found.after["eval/old/overlap"], found.after["eval/fresh/overlap"]) == (3, 0)
    assert not list(Path("moved").glob("*.npy"))
