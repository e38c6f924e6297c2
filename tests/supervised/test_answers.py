"""Tests of the answers that `sft`, `dpo` and `kto` sample before and after training."""

import json
from pathlib import Path

import pytest
import torch
import transformers as tf

import rlhf
from rlhf.inference.local_engine import LocalEngine
from rlhf.reports import samples
from rlhf.reports.run import read
from tests import labelled, tiny


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("chat"), tiny.model("llama"), tiny.tokenizer(tiny.TEMPLATE))


def logged(result):
    return tiny.read_lines(result.output / "samples.jsonl")


def test_the_report_pairs_the_answers_of_the_starting_and_the_trained_model(chat):
    rows = [{"prompt": prompt, "completion": "yes"} for prompt in ("a", "b", "b", "cc", "d", "e")]
    settings = {"data": rows, "eval_data": rows, "epochs": 40, "batch_size": 6, "learning_rate": 2e-2}
    result = labelled.train("sft", chat, **settings, evaluation={"every": 20, "max_new_tokens": 9})
    assert [line["iteration"] for line in logged(result)] == [0] * 4 + [40] * 4
    shown = samples.held_out_rows([read(result.output)])
    assert [row["prompt"] for row in shown] == ["a", "b", "cc", "d"]
    for before, after in (row["episodes"] for row in shown):
        assert (after["text"], after["ending"]) == ("yes", "stop_token")
        assert before["text"] != "yes" and len(before["text"]) <= 9 and not before["is_scored"]


@pytest.mark.parametrize("command", ["dpo", "kto"])
def test_both_sides_have_the_same_noise_and_the_seed_sets_it(chat, command):
    def answers(seed):
        result = labelled.train(command, chat, learning_rate=1e-12, seed=seed, evaluation={"max_new_tokens": 12})
        return [line["completion"] for line in logged(result)]

    first = answers(0)
    assert first[:3] == first[3:] and len(set(first)) == 3 and first != answers(1)


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 4}}], ids=["whole", "lora"])
def test_sampling_changes_no_result_and_reads_the_trained_weights(chat, settings):
    settings = settings | {"learning_rate": 5e-2}
    sampled = labelled.train("sft", chat, **settings, evaluation={"max_new_tokens": 12})
    plain = labelled.train("sft", chat, **settings, evaluation={"shown_prompts": 0})
    assert tiny.outcome(sampled.output)[::2] == tiny.outcome(plain.output)[::2] and not logged(plain)
    from_saved = labelled.train("sft", sampled.output / "model", evaluation={"max_new_tokens": 12})
    before, after, saved = (
        [line["completion"] for line in lines]
        for lines in (logged(sampled)[:3], logged(sampled)[3:], logged(from_saved)[:3])
    )
    assert before != after == saved


def test_an_answer_fits_the_context_and_a_prompt_without_room_is_passed_over(model_folder):
    context = tf.AutoConfig.from_pretrained(model_folder).max_position_embeddings
    held_out = [{"prompt": "p" * length, "completion": " a"} for length in (context + 5, context - 3, 2)]
    result = labelled.train("sft", model_folder, eval_data=held_out, evaluation={"shown_prompts": 1})
    assert [(len(line["prompt"]), len(line["completion"]) <= 3) for line in logged(result)] == [(context - 3, True)] * 2


def test_a_lack_of_memory_in_sampling_does_not_cost_the_model(chat, monkeypatch, caplog):
    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(LocalEngine, "step", fail)
    result = labelled.train("sft", chat, evaluation={})
    assert "Sampling answers for the report failed" in caplog.text and not logged(result)
    assert json.loads(Path(result.output, "model/rlhf.json").read_text())["iteration"] == 3


def test_a_run_that_is_interrupted_while_it_samples_resumes_exactly(chat, monkeypatch):
    settings = {"evaluation": {"max_new_tokens": 8}}
    expected = tiny.outcome(labelled.train("dpo", chat, **settings).output)
    submit = LocalEngine.submit
    calls = []

    def interrupted(engine, request):
        calls.append(request)
        if len(calls) == 5:  # the second prompt after the last step
            raise KeyboardInterrupt
        submit(engine, request)

    monkeypatch.setattr(LocalEngine, "submit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        labelled.train("dpo", chat, output="run", **settings)
    assert tiny.outcome(labelled.train("dpo", chat, output="run", resume="must", **settings).output) == expected


@pytest.mark.parametrize(
    "command, evaluation, message",
    [
        ("sft", {"every": 0, "shown_prompts": 8}, "shown_prompts would have no effect"),
        ("dpo", {"shown_prompts": 0, "max_new_tokens": 8}, "max_new_tokens would have no effect"),
        ("train-reward", {"shown_prompts": 8}, "no setting 'evaluation.shown_prompts'"),
    ],
)
def test_a_setting_that_would_sample_nothing_is_refused(chat, command, evaluation, message):
    with pytest.raises(rlhf.UsageError, match=message):
        labelled.train(command, chat, evaluation=evaluation)
