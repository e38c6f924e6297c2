"""Tests of `rlhf evaluate`, `rlhf.evaluate` and `rlhf generate`."""

import copy
import json
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers as tf

import rlhf
from rlhf.cli import main
from tests import tiny

LOCAL = {"precision": "fp32", "progress": False}
FLAGS = ["--precision", "fp32"]
HELD_OUT = [{"prompt": f"held {n}", "size": n, "odd": n % 2} for n in range(6)]


def trained(model_folder, **settings):
    return tiny.train(**{"model": model_folder, "learning_rate": 1e-2, "eval_prompts": HELD_OUT} | settings)


def without_overlap(metrics):
    return {key: value for key, value in metrics.items() if not key.endswith("/overlap")}


def approx_run_metrics(metrics):
    return pytest.approx(without_overlap(metrics), abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"eval_prompts": None, "prompts": [f"row {n}" for n in range(40)], "seed": 3},
        {"lora.rank": 2, "evaluation": {"samples": 2, "by": "odd", "temperature": 0.5, "judges": tiny.lower_case}},
        {"eval_prompts": {"a": HELD_OUT[:2], "b": HELD_OUT[2:]}, "evaluation": {"duration": 40, "unit": "tokens"}},
    ],
    ids=["a split", "an adapter", "named sets"],
)
def test_evaluating_a_run_folder_reproduces_the_runs_metrics(model_folder, settings):
    result = trained(model_folder, **settings)
    evaluated = rlhf.evaluate(result.output, **LOCAL)
    assert without_overlap(evaluated.after) == approx_run_metrics(result.after)
    assert evaluated.after["eval/kl/mean"] > 0.01
    assert (
        evaluated.before["eval/reward/mean"] == result.before["eval/reward/mean"] and evaluated.baseline == model_folder
    )
    assert tiny.read_lines(evaluated.output / "results.jsonl") == evaluated.rows
    assert json.loads((evaluated.output / "summary.json").read_text())["after"] == evaluated.after
    gains = [row["gain"] for row in evaluated.rows if row["gain"] is not None]
    assert fmean(gains) == pytest.approx(result.after["eval/reward/gain"])


def test_evaluating_a_checkpoint_restores_its_connectors_and_reproduces_its_metrics(model_folder):
    connectors = [rlhf.MeanStdFilter(column="size"), rlhf.PromptTemplate("{size:.2f} {prompt}")]
    settings = {"prompts": HELD_OUT, "connectors": connectors, "evaluation.every": 1, "checkpoint.every": 1}
    result = trained(model_folder, **settings)
    for options, line in (({"checkpoint": 1}, result.metrics[1]), ({}, result.after)):
        after = rlhf.evaluate(result, **options, **LOCAL).after
        assert after["eval/kl/mean"] == pytest.approx(line["eval/kl/mean"], abs=1e-4)


def test_a_result_brings_the_objects_of_its_script_and_overlap_is_reported(model_folder, caplog):
    evaluation = {"evaluators": lambda policy: {"iteration_seen": policy.iteration}}
    result = trained(model_folder, reward=lambda completions: list(map(len, completions)), evaluation=evaluation)
    evaluated = rlhf.evaluate(result, **LOCAL)
    assert without_overlap(evaluated.after) == approx_run_metrics(result.after)
    assert evaluated.before["eval/iteration_seen"] == 0
    rlhf.evaluate(result, prompts=["new", "to be"], **LOCAL)
    assert "1 of 2 held-out prompts are also trained on" in caplog.text


def test_the_kl_between_any_two_models_is_exact():
    model = tiny.model("llama").train()
    baseline = tiny.model("gemma2", seed=1)
    before = tiny.weights(model)
    seen = []

    class Keep(rlhf.Connector):
        def action(self, text, episode):
            seen.append(episode)
            return text

    settings = {"prompts": ["to be"], "reward": tiny.lower_case, "max_new_tokens": 6, "connectors": Keep}
    evaluated = rlhf.evaluate(model, baseline=baseline, tokenizer=tiny.tokenizer(), **settings, **LOCAL)
    assert model.training and not tiny.changed(before, model)
    log_p, log_q = (tiny.stock_distributions(network, seen[-1]) for network in (model, baseline))
    assert evaluated.after["eval/kl/mean"] == pytest.approx(float((log_p.exp() * (log_p - log_q)).sum()), rel=1e-4)
    assert evaluated.before["eval/kl/mean"] is None and evaluated.after["eval/reward/mean_low"] is None


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "fp32"), (torch.half, "fp32"), (torch.half, "bf16")])
def test_a_loaded_half_model_is_evaluated_in_the_given_precision_and_left_as_it_was(dtype, precision, caplog):
    model = tiny.model("llama").to(dtype)
    before = copy.deepcopy(model)
    settings = {"tokenizer": tiny.tokenizer(), "prompts": ["a"], "reward": tiny.lower_case, "max_new_tokens": 4}
    actual, expected = (
        rlhf.evaluate(candidate, baseline=tiny.model(seed=1), **settings | LOCAL | {"precision": precision}).after[
            "eval/kl/mean"
        ]
        for candidate in (model, copy.deepcopy(model).float())
    )
    assert actual == pytest.approx(expected, rel=1e-6) and "Llama" not in caplog.text
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_a_loaded_model_keeps_its_own_layers():
    model = tiny.model("gpt2")
    layers = list(model.modules())
    rlhf.evaluate(model, tokenizer=tiny.tokenizer(), prompts=["a"], reward=tiny.lower_case, max_new_tokens=4, **LOCAL)
    assert list(model.modules()) == layers


def test_a_baseline_with_another_tokenizer_has_a_gain_but_no_kl(model_folder, caplog):
    other = tiny.save("other", tiny.model(seed=1), tiny.tokenizer(reverse=True))
    evaluated = rlhf.evaluate(model_folder, baseline=other, prompts=HELD_OUT, reward=tiny.lower_case, **LOCAL)
    assert evaluated.after["eval/kl/mean"] is None and "no KL" in caplog.text
    assert evaluated.after["eval/reward/gain"] == pytest.approx(
        evaluated.after["eval/reward/mean"] - evaluated.before["eval/reward/mean"]
    )


def test_the_command_compares_an_adapter_with_its_base(model_folder, capsys):
    adapter = trained(model_folder, **{"lora.rank": 2}).output / "model"
    tiny.write_prompts("held.jsonl", ["\x1b[2J[bold]one", "two", "three"])
    command = ["evaluate", str(adapter), "--prompts", "held.jsonl", "--reward", "tests.tiny:lower_case", *FLAGS]
    main([*command, "--json", "--output", "first"])
    printed = json.loads(capsys.readouterr().out)
    assert printed["baseline"] == model_folder and printed["after"]["eval/kl/mean"] > 0
    main([*command, "--baseline", "null"])
    table = capsys.readouterr().out
    assert "\\x1b[2J[bold]one" in table and "baseline" not in table
    assert f"{printed['after']['eval/reward/mean']:.3f} ({printed['after']['eval/reward/mean_low']:.3f} to" in table


def test_generate_shows_before_and_after_as_stock_transformers_makes_them(model_folder, capsys):
    run = trained(model_folder, stop=[], reward=lambda completions: tiny.lower_case(completions)).output
    main(["generate", str(run), "--prompt", "to be", "--prompt", "or", "--evaluation.greedy", "--json", *FLAGS])
    rows = json.loads(capsys.readouterr().out)["samples"]
    tokenizer = tiny.tokenizer()
    for side, folder in (("before", model_folder), ("after", run / "model")):
        ids = torch.tensor([tokenizer.encode("or")])
        stock = tf.AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=8, do_sample=False)
        assert rows[1][side] == tokenizer.decode(stock[0, 2:], skip_special_tokens=True)
    main(["generate", str(run), "--count", "2", *FLAGS])
    table = capsys.readouterr().out
    assert "before" in table and "held 1" in table and "held 2" not in table


@pytest.mark.parametrize(
    "flags, message",
    [
        ([], "give reward"),
        (["--reward", "tests.tiny:lower_case"], "give prompts"),
        (["--checkpoint", "best"], "picks one of a run folder"),
        (["--output", "."], "already exists"),
        (["--baselin", "x"], "Did you mean 'baseline'"),
        (["--learning_rate", "1"], "no setting 'learning_rate'"),
        (["--model", "other"], "Give one model"),
    ],
)
def test_a_usage_error_of_evaluate_exits_with_status_2(model_folder, capsys, flags, message):
    Path("kept").touch()
    with pytest.raises(SystemExit) as exit:
        main(["evaluate", model_folder, *flags])
    assert exit.value.code == 2 and message in capsys.readouterr().err
