"""Tests of `rlhf train-reward`, against TRL, the equations and stock transformers."""

import json
import math
from statistics import fmean

import pytest
import torch
import transformers as tf

import rlhf
from rlhf.cli import main
from rlhf.commands.evaluate import generate
from rlhf.supervised.ranking import Prediction, ranking_metrics, ranking_warnings
from tests import labelled, tiny
from tests.data.test_held_out import hash_position


@pytest.fixture(scope="module")
def bases(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("bases")
    chat = tiny.tokenizer(tiny.TEMPLATE, pad_token="<pad>")
    return {
        "encoder": labelled.encoder_folder(folder / "encoder"),
        "labels": tiny.save(
            folder / "labels", tiny.classifier("roberta", num_labels=3), tiny.tokenizer(wrap="<bos> $A")
        ),
        "decoder": model_folder,
        "chat": tiny.save(folder / "chat", tiny.model("llama").bfloat16(), chat),
        "scorer": tiny.save(folder / "scorer", tiny.classifier("llama"), tiny.tokenizer(pad_token="<pad>")),
    }


def train(model, **settings):
    return labelled.train("train-reward", model, **settings)


@torch.no_grad()
def stock_scorer(folder):
    """Scores with stock transformers, and encodes the text as the manual says."""
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (tf.AutoModelForSequenceClassification, tf.AutoTokenizer)
    )
    reading = getattr(model.config, "rlhf_reading", {"layout": "text", "separator": ""})
    options = {"truncation": True, "return_tensors": "pt"}

    def score(prompt, answer):
        if reading["layout"] == "chat":
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            inputs = tokenizer.apply_chat_template(messages, return_dict=True, **options)
        elif reading["layout"] == "pair":
            inputs = tokenizer(prompt, answer, **options)
        else:
            inputs = tokenizer(prompt + reading["separator"] + answer + tokenizer.eos_token, **options)
        return model(**inputs).logits.item() - reading.get("offset", 0)

    return score


def softplus(value):
    return math.log1p(math.exp(value))


def test_the_reward_model_loss_and_its_gradient_equal_trls(bases):
    import datasets
    import trl

    rows = [row | {"margin": number % 3 / 2} for number, row in enumerate(labelled.pairs())]
    options = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    trl_trainer = trl.RewardTrainer(
        bases["scorer"], trl.RewardConfig("trl", **options), train_dataset=datasets.Dataset.from_list(rows)
    )
    loss = trl_trainer.compute_loss(trl_trainer.model, trl_trainer.data_collator(list(trl_trainer.train_dataset)))
    loss.backward()
    trainer = labelled.loop(
        "train-reward", bases["scorer"], preferences=rows, batch_size=12, separator="", micro_batch_tokens=50
    )
    expected = {name: weight.grad for name, weight in trl_trainer.model.named_parameters("actor")}
    assert tiny.relative_error(tiny.gradients(trainer), expected) < 1e-5
    assert trainer.run().metrics[1]["loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_ties_margins_and_thumbs_have_the_loss_of_the_equations(bases):
    pair = {"prompt": "p", "chosen": "ab", "rejected": "1"}
    score = stock_scorer(bases["scorer"])
    rows = [
        pair | {"margin": 2},
        pair | {"tie": True},
        *({"prompt": "p", "completion": "ab", "label": n} for n in (1, 0)),
    ]
    good = score("p", "ab")
    logit = good - score("p", "1")
    expected = fmean([softplus(2 - logit), (softplus(logit) + softplus(-logit)) / 2, softplus(-good), softplus(good)])
    lines = train(bases["scorer"], preferences=rows, eval_preferences=rows, separator="").metrics
    assert (lines[0]["eval/loss"], lines[1]["loss"]) == pytest.approx((expected, expected), abs=1e-5)
    assert (lines[0]["eval/accuracy"], lines[1]["accuracy"]) == pytest.approx([((logit > 0) + 1) / 3] * 2)


LORA = {"lora": {"rank": 4}}


@pytest.mark.parametrize(
    "base, settings",
    [
        ("encoder", {}),
        ("encoder", LORA),
        ("encoder", {"max_length": 12}),
        ("decoder", {"max_length": 12}),
        ("chat", {"max_length": 12}),
        ("labels", {"top_layers": 1}),
        ("decoder", {"gradient_checkpointing": True}),
        ("decoder", {"lora": {"rank": 4, "modules_to_save": ["ln_f"]}}),
        ("chat", LORA),
        ("chat", LORA | {"load_in_4bit": True}),
    ],
    ids=str,
)
def test_a_reward_model_learns_and_once_saved_scores_as_it_did_in_training(bases, base, settings):
    rows = labelled.pairs(80)
    held_out = labelled.pairs(20, 1)
    data = {"preferences": rows, "eval_preferences": held_out, "epochs": 3, "batch_size": 8, "learning_rate": 3e-3}
    result = train(bases[base], **data, **settings)
    assert result.before["eval/loss"] == pytest.approx(math.log(2)) and result.after["eval/accuracy"] >= 0.9
    score = stock_scorer(result.output / "model")
    logits = [score(row["prompt"], row["chosen"]) - score(row["prompt"], row["rejected"]) for row in held_out]
    assert fmean(softplus(-logit) for logit in logits) == pytest.approx(result.after["eval/loss"], rel=1e-3, abs=1e-5)
    texts = {(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")}
    assert fmean(score(*text) for text in texts) == pytest.approx(0, abs=1e-3)

    prompts, answers = zip(*texts, strict=True)
    evaluator = {"evaluators": lambda policy: dict(enumerate(policy.score(list(prompts), answers))), "built_in": False}
    metrics = tiny.train(reward=str(result.output / "model"), evaluation=evaluator, iterations=1).before
    assert list(metrics.values()) == pytest.approx([score(*text) for text in texts], abs=1e-3)


def test_thumbs_keep_their_meaning_after_centring(bases):
    rows = [row for number, row in enumerate(labelled.thumbs(200)) if row["label"] or number % 8 == 1]
    held_out = labelled.thumbs(20, 1)
    result = train(bases["encoder"], preferences=rows, eval_preferences=held_out, epochs=3)
    score = stock_scorer(result.output / "model")
    offset = result.metrics[-1]["offset"]
    odds = [(score(row["prompt"], row["completion"]) + offset) * (1 if row["label"] else -1) for row in held_out]
    assert offset > 0.5 and result.after["eval/accuracy"] >= 0.9 and result.after["eval/thumbs_up"] == 0.5
    assert fmean(softplus(-value) for value in odds) == pytest.approx(result.after["eval/loss"], abs=1e-4)


def test_an_encoders_score_head_is_kept_only_if_it_is_known_to_be_a_reward(bases):
    reranker = tiny.save("reranker", tiny.classifier("bert"), tiny.tokenizer(wrap=labelled.CLASSIFYING))
    first = train(reranker)
    assert first.before["eval/score_std"] == 0 < train(reranker, keep_head=True).before["eval/score_std"]
    assert train(first.output / "model").before["eval/loss"] == pytest.approx(first.after["eval/loss"], abs=1e-5)


@pytest.mark.parametrize("settings, new", [({}, {4, 5}), ({"new_layers": 0}, set()), ({"top_layers": 3}, set())])
def test_a_third_of_an_encoders_blocks_start_afresh_if_all_are_trained(settings, new):
    before = tiny.classifier("bert", num_hidden_layers=6)
    folder = tiny.save("deep", before, tiny.tokenizer(wrap=labelled.CLASSIFYING))
    changed = tiny.changed(tiny.weights(before), labelled.loop("train-reward", folder, **settings).task.model)
    assert {int(name.split(".")[3]) for name in changed if ".layer." in name} == new


def test_a_run_that_diverges_saves_no_model(bases):
    run = labelled.loop("train-reward", bases["decoder"])
    next(iter(run))
    run.task.model.score.weight.data.fill_(math.nan)
    with pytest.raises(rlhf.TrainingError, match="no longer finite"):
        run.run()


def test_a_trained_reward_model_initialises_the_critic_and_keeps_its_max_length(bases):
    folder = str(train(bases["decoder"], max_length=12).output / "model")
    run = tiny.trainer(model=bases["decoder"], reward=folder, critic={"model": "reward"})
    (classifier,) = run.rollouts.spec.scorer.classifiers
    assert classifier(["a long prompt", "one long prompt"], ["abc"] * 2) == pytest.approx(
        classifier(["prompt"], ["abc"]) * 2
    )
    assert torch.equal(run.policy.module.value_head.score.weight, classifier.model.score.weight)
    assert run.run().metrics[-1]["critic/loss"] is not None


def held_out_rows(rows):
    return sum(hash_position(row["prompt"]) < 0.1 for row in rows)


def test_the_split_is_by_prompt_and_an_answer_is_read_once_in_a_batch(bases):
    run = labelled.loop(
        "train-reward", bases["encoder"], preferences=labelled.pairs(80), eval_preferences=None, batch_size=8
    )
    read = []
    run.task.model.register_forward_hook(
        lambda _, __, output: read.append(len(output.logits) * torch.is_grad_enabled())
    )
    result = run.run()
    held_out = held_out_rows(labelled.pairs(80))
    assert [result.after[f"eval/{key}"] for key in ("rows", "prompts", "overlap")] == [held_out, held_out / 2, 0]
    assert sum(read) <= math.ceil((80 - held_out) / 8) * 4 * 3  # a batch has four prompts, each with three answers


def test_ranking_metrics_and_warnings_match_a_worked_example():
    odds = math.log(3)  # 75%
    logits = [(odds, 5), (odds, 5), (odds, -5), (-odds, -5), (0.0, 0), (math.log(19), 5)]
    predictions = [Prediction(n, logit, 1, 0, longer) for n, (logit, longer) in enumerate(logits)]
    metrics = ranking_metrics([*predictions, Prediction(9, 9.0, 0.5, 0, 5)], [1, 3])
    expected = {"accuracy": 4.5 / 6, "accuracy_longer": 1, "accuracy_shorter": 0.5, "longer_by_label": 0.6}
    expected |= {"longer_by_model": 0.8, "confidence": 4.45 / 6, "calibration_error": 0.05 / 6, "score_std": 1}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert list(ranking_warnings(metrics)) == ["chance"] and metrics["loss_low"] == 0 < metrics["loss"]
    by_length = [Prediction(n, longer, 1, 0, longer) for n, longer in enumerate([1] * 70 + [-1] * 30)]
    assert list(ranking_warnings(ranking_metrics(by_length, [0]))) == ["length"]


def test_the_command_repeats_from_its_config_yaml_and_exports_the_same_model(bases, capsys):
    tiny.Path("votes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in labelled.pairs(40)))
    main(["train-reward", "--model", bases["encoder"], "--preferences", "votes.jsonl", "--output", "a"])
    shown = capsys.readouterr()
    held_out = held_out_rows(labelled.pairs(40))
    steps = math.ceil(2 * (40 - held_out) / 32)
    assert "if the shorter won" in shown.out and f"iteration 1/{steps}  loss 0.693  accuracy 0.500" in shown.err
    main(["train-reward", "a/config.yaml", "--output", "b", "--json"])
    assert json.loads(capsys.readouterr().out)["after"]["eval/rows"] == held_out and tiny.outcome("a") == tiny.outcome(
        "b"
    )
    main(["export", "a", "--output", "c/model"])
    assert tiny.Path("c/model/model.safetensors").read_bytes() == tiny.Path("a/model/model.safetensors").read_bytes()
    with pytest.raises(rlhf.UsageError, match="writes no text"):
        generate("a")
    with pytest.raises(rlhf.UsageError, match="a run of `rlhf train-reward`"):
        tiny.train(output="a")


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"preferences": labelled.thumbs()[::2]}, "Every thumb to train on is up"),
        ({"preferences": [row | {"tie": True} for row in labelled.pairs()]}, "is a tie"),
        ({"new_layers": 1} | LORA, "random blocks untrained"),
        ({"layout": "chat"}, "no chat template"),
        ({"epoch": 2}, "Did you mean 'epochs'. `rlhf train-reward --help`"),
        ({"max_length": 2}, "no room for text"),
        ({"preferences": None}, "preferences is of type NoneType"),
    ],
)
def test_a_mistake_is_refused_before_any_training(bases, settings, message):
    with pytest.raises(rlhf.UsageError, match=message):
        train(bases["encoder"], output="run", **settings)
    assert not tiny.Path("run").exists()
