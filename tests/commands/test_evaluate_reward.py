"""Tests of `rlhf evaluate` on a reward model, against the run's own evaluation and stock transformers."""

import html
import json
import math
import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers as tf

import rlhf
from rlhf.cli import main
from rlhf.reports import mistakes
from rlhf.reports.run import read
from tests import labelled, tiny
from tests.storage.test_stored_runs import STORED
from tests.supervised.test_train_reward import softplus, stock_scorer

FLIPPED = {"prompt": "<img src=x>", "chosen": "12<", "rejected": "abc"}
HELD_OUT = [*labelled.pairs(8, 1), *labelled.thumbs(8, 2), FLIPPED, FLIPPED | {"tie": True}]
TRAINING = labelled.pairs(30) + [row for number, row in enumerate(labelled.thumbs(40)) if number % 8 != 1]


def evaluate(model, **settings):
    options = {"device": "cpu", "precision": "fp32", "progress": False, "cpu_threads": torch.get_num_threads()}
    return rlhf.evaluate(model, **options | settings)


def train(model, **settings):
    data = {"preferences": TRAINING, "eval_preferences": HELD_OUT, "batch_size": 16, "epochs": 2}
    return labelled.train("train-reward", model, **data | settings)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return labelled.encoder_folder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, encoder):
    return train(encoder, output=tmp_path_factory.mktemp("run"), checkpoint={"every": 4, "keep": 9})


def assert_same(found, logged):
    assert found == pytest.approx({key: logged[key] for key in logged if key.startswith("eval/")}, abs=1e-4)


def test_a_run_its_model_and_a_checkpoint_get_the_metrics_that_the_run_logged(run):
    for model in (run, run.output, run.output / "model"):
        assert_same(evaluate(model, trust_remote_code=True).after, run.after)
    after_an_epoch = run.metrics[5]
    assert_same(evaluate(run, checkpoint="5").after, after_an_epoch)
    assert_same(evaluate(run.output / "checkpoints/iteration-00000005").after, after_an_epoch)


@pytest.mark.parametrize(
    "settings", [{"length_bias": "remove"}, {"system_prompt": "be fair", "max_length": 24}], ids=str
)
def test_an_exported_decoder_reads_and_weighs_the_rows_as_its_run_did(settings):
    result = train(tiny.save("chat", tiny.model("llama"), tiny.tokenizer(tiny.TEMPLATE, pad_token="<pad>")), **settings)
    main(["export", str(result.output), "--output", "exported"])
    assert_same(evaluate("exported", preferences=HELD_OUT).after, result.after | {"eval/overlap": None})


def test_each_rows_scores_are_written_and_both_reports_show_the_worst_mistakes(run):
    found = evaluate(run)
    score = stock_scorer(run.output / "model")
    lines = tiny.read_lines(found.output / "results.jsonl")
    for line, row in zip(lines, HELD_OUT, strict=True):
        reward = score(row["prompt"], row.get("chosen") or row["completion"])
        rival = score(row["prompt"], row["rejected"]) if "rejected" in row else -run.metrics[-1]["offset"]
        odds = reward - rival if row.get("label", True) else rival - reward
        assert line["reward"] == pytest.approx(reward, abs=1e-4)
        assert line["probability"] == (None if row.get("tie") else pytest.approx(math.exp(-softplus(-odds)), abs=1e-4))
    wrong = sorted((line for line in lines if (line["probability"] or 1) < 0.5), key=lambda line: line["probability"])
    prompts = [line["prompt"] for line in wrong]
    assert FLIPPED["prompt"] in prompts == [mistake.prompt for mistake in mistakes.of_last_evaluation(read(run.output))]
    for folder in (found.output, run.output):
        page = (folder / "report.html").read_text()
        assert list(map(html.unescape, re.findall('<div class="prompt">([^<]*)</div>', page))) == prompts


def test_rows_whose_prompt_was_trained_on_are_counted_while_the_data_is_the_runs(encoder):
    def write(name, rows):
        Path(name).write_text("".join(json.dumps({"q": row.pop("prompt")} | row) + "\n" for row in map(dict, rows)))

    write("old.jsonl", labelled.pairs(40))
    result = train(encoder, preferences="old.jsonl", eval_preferences=None, prompt_column="q", output="run", epochs=0.5)
    held_out = {row["prompt"] for row in tiny.read_lines(Path("run/held_out.jsonl"))}
    write("new.jsonl", [*labelled.pairs(40), FLIPPED])
    found = evaluate("run", preferences="new.jsonl")
    expected = [row["prompt"] not in held_out for row in labelled.pairs(40)] + [False]
    assert [row["trained_on"] for row in found.rows] == expected and found.after["eval/overlap"] == sum(expected)
    assert f"{sum(expected)} of 41 rows have a prompt that the run trained on" in found.warnings[0]

    write("old.jsonl", labelled.pairs(40, 3))
    found = evaluate("run")
    assert_same(found.after, result.after | {"eval/overlap": None})
    assert "has changed since the run" in found.warnings[0]


def test_the_files_that_a_strangers_run_names_are_not_read(encoder, monkeypatch, tmp_path):
    Path("votes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in labelled.pairs()))
    train(encoder, preferences="votes.jsonl", output="run", epochs=1)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone else"))
    found = evaluate("run")
    assert found.after["eval/overlap"] is None and "set trust_remote_code" in found.warnings[0]
    assert evaluate("run", trust_remote_code=True).after["eval/overlap"] is not None


def test_a_stored_run_is_evaluated_on_the_rows_that_it_held_out():
    shutil.copytree(STORED / "v1", ".", dirs_exist_ok=True)
    logged = tiny.read_lines(Path("reward/metrics.jsonl"))[-1]
    found = evaluate("reward").after
    assert [found[key] for key in ("eval/rows", "eval/loss")] == pytest.approx(
        [logged["eval/rows"], logged["eval/loss"]], abs=1e-4
    )


def test_a_model_whose_config_lacks_the_centring_takes_it_from_its_run(run):
    shutil.copytree(run.output, "run")
    config = json.loads(Path("run/model/config.json").read_text())
    assert abs(config["rlhf_reading"].pop("thumb_offset")) > 0.01
    Path("run/model/config.json").write_text(json.dumps(config))
    Path("run/model/rlhf.json").write_text(json.dumps({"iteration": run.metrics[-1]["iteration"]}))
    assert evaluate("run").after["eval/loss"] == pytest.approx(run.after["eval/loss"], abs=1e-4)


@torch.no_grad()
def test_a_classifiers_label_is_judged_by_its_log_odds():
    folder = tiny.save("labels", tiny.classifier("bert", num_labels=2), tiny.tokenizer(wrap=labelled.CLASSIFYING))
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (tf.AutoModelForSequenceClassification, tf.AutoTokenizer)
    )
    rows = labelled.thumbs()
    logits = [model(**tokenizer(row["completion"], return_tensors="pt")).logits[0] for row in rows]
    expected = fmean(-float(pair.log_softmax(0)[int(row["label"])]) for pair, row in zip(logits, rows, strict=True))
    found = evaluate(f"{folder}#{model.config.id2label[1]}", preferences=rows, layout="completion")
    assert found.after["eval/loss"] == pytest.approx(expected, abs=1e-5) and found.after["eval/overlap"] is None


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"baseline": "other"}, "baseline does not apply to a reward model"),
        ({"evaluation": {"samples": 2}}, "evaluation.samples does not apply"),
        ({"preference": "a.jsonl"}, "Did you mean 'preferences'"),
        ({"label_column": "vote"}, "label_column would have no effect without preferences"),
        ({"layout": "chat"}, "layout"),
        ({"preferences": labelled.answers()}, "no preference"),
    ],
)
def test_a_setting_that_does_not_apply_is_refused(run, settings, message):
    with pytest.raises(rlhf.UsageError, match=message):
        evaluate(run, **settings)
    assert not Path("evaluations").exists()


def test_what_is_no_reward_model_or_has_no_rows_is_refused(run, model_folder):
    shutil.copytree(run.output / "model", "copy")
    with pytest.raises(rlhf.UsageError, match="has no held-out rows"):
        evaluate("copy")
    refusals = [
        (labelled.train("dpo", model_folder), "whose model writes text"),
        (model_folder, "reward model"),
        ("reward_models.length:brevity", "Give its name or folder"),
    ]
    for model, message in refusals:
        with pytest.raises(rlhf.UsageError, match=message):
            evaluate(model, preferences=HELD_OUT)
