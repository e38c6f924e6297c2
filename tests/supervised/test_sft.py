"""Tests of `rlhf sft`, and of the loop that it shares with `rlhf train-reward`."""

import json
import os
import signal

import pytest
import torch
import transformers as tf

import rlhf
from rlhf.cli import main
from rlhf.optim.optimizer import Optimizer
from rlhf.supervised.task import Task
from tests import labelled, tiny

TALK = [
    {"role": role, "content": content}
    for role, content in [("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", "R"), ("assistant", "B")]
]
MARKED = tiny.TEMPLATE.replace(
    "{{ m.content }}<end>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}",
)


@pytest.mark.parametrize("chat", [False, True])
def test_the_sft_loss_and_its_gradient_equal_trls(chat):
    import datasets
    import trl

    folder = tiny.save("base", tiny.model("gemma2"), tiny.tokenizer(MARKED if chat else None, pad_token="<pad>"))
    rows = [{"messages": TALK}, {"messages": TALK[1:3]}] if chat else labelled.answers()
    options = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False, "loss_type": "nll"}
    arguments = trl.SFTConfig("trl", assistant_only_loss=chat, **options)
    trl_trainer = trl.SFTTrainer(folder, arguments, train_dataset=datasets.Dataset.from_list(rows))
    loss = trl_trainer.compute_loss(trl_trainer.model, trl_trainer.data_collator(list(trl_trainer.train_dataset)))
    loss.backward()
    trainer = labelled.loop("sft", folder, data=rows, batch_size=12, micro_batch_tokens=50)
    expected = {name: weight.grad for name, weight in trl_trainer.model.named_parameters("actor.model")}
    assert tiny.relative_error(tiny.gradients(trainer), expected) < 1e-5
    assert trainer.run().metrics[1]["loss"] == pytest.approx(loss.item(), abs=1e-5)


def marked(template, row, **settings):
    """The row's texts, with each run of trained tokens in brackets."""
    tokenizer = tiny.tokenizer(template)
    (example,) = labelled.loop("sft", tiny.model(), tokenizer=tokenizer, data=[row], **settings).examples
    pieces = (zip(text.tokens, text.is_action, strict=True) for text in example.texts)
    texts = (
        "".join(("[{}]" if trained else "{}").format(tokenizer.decode([id])) for id, trained in piece)
        for piece in pieces
    )
    return [text.replace("][", "") for text in texts]


@pytest.mark.parametrize(
    "template, expected",
    [
        (
            tiny.TEMPLATE.replace("<end>", "<end> "),
            ["<bos>system:S<end> user:Q<end> assistant:[A<end>] user:R<end> assistant:[B<end>]"],
        ),
        (
            tiny.TEMPLATE.replace("{{ m.content }}", "{{ '~' if loop.last and m.role == 'assistant' }}{{ m.content }}"),
            [
                "<bos>system:S<end>user:Q<end>assistant:[~A<end>]",
                "<bos>system:S<end>user:Q<end>assistant:A<end>user:R<end>assistant:[~B<end>]",
            ],
        ),
        (
            None,
            [
                "\n\nSystem: S\n\nHuman: Q\n\nAssistant:[ A<eos>]",
                "\n\nSystem: S\n\nHuman: Q\n\nAssistant: A\n\nHuman: R\n\nAssistant:[ B<eos>]",
            ],
        ),
    ],
    ids=["text after the stop token", "earlier turns are rewritten", "no template"],
)
def test_each_answer_is_trained_after_the_tokens_that_a_policy_gets(template, expected):
    assert marked(template, {"messages": TALK}) == expected


def test_a_turn_without_weight_or_text_is_only_context():
    for change in ({"weight": 0}, {"content": ""}):
        (text,) = marked(tiny.TEMPLATE, {"messages": [TALK[1], TALK[2] | change, *TALK[3:]]})
        assert text.count("[") == 1 and text.endswith("assistant:[B<end>]")


def test_a_truncated_answer_does_not_teach_stopping(caplog):
    assert marked(None, {"prompt": "abc", "completion": "defgh"}, max_length=6) == ["abc[def]"]
    assert "1 of 1 rows lost the end" in caplog.text and "no token of an answer" in caplog.text


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 8, "modules_to_save": ["lm_head"]}}], ids=["all", "lora"])
def test_the_saved_model_gives_the_answer_and_stops_and_ppo_goes_on_from_it(settings, capsys):
    base = tiny.save("base", tiny.model("llama"), tiny.tokenizer(tiny.TEMPLATE))
    rows = [{"prompt": row["prompt"], "completion": "yes"} for row in labelled.answers(40)]
    result = labelled.train("sft", base, data=rows, eval_data=None, epochs=8, output="run", **settings)
    model, tokenizer = (kind.from_pretrained("run/model") for kind in (tf.AutoModelForCausalLM, tf.AutoTokenizer))
    asked = [{"role": "user", "content": "pqs"}]
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    model.generation_config = tf.GenerationConfig.from_pretrained("run/model")  # for an adapter, it loads the base's
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=9)[0]).endswith("assistant:yes<end>")
    assert result.after["eval/loss"] < 0.1 < result.before["eval/loss"]
    assert tiny.train(model="run/model", stop=[], evaluation={"greedy": True}).before["eval/length/mean"] == 4
    main(["export", "run", "--output", "merged", "--merge", "--checkpoint", "best"])
    for folder in ("run", "merged"):
        main(["generate", folder, "--prompt", "pqs", "--evaluation.greedy", "--max_new_tokens", "9", "--json"])
        assert json.loads(capsys.readouterr().out.splitlines()[-1])["samples"][0]["after"] == "yes"


@pytest.mark.parametrize("command", ["sft", "train-reward"])
@pytest.mark.parametrize("error", [signal.SIGINT, RuntimeError])
def test_pitfall_15_a_run_that_is_stopped_anywhere_resumes_exactly(model_folder, monkeypatch, command, error):
    """A signal saves the run. After an exception, it goes back to its last checkpoint."""
    settings = {"epochs": 2, "checkpoint": {"every": 2}, "evaluation.every": 3}
    expected = tiny.outcome(labelled.train(command, model_folder, **settings).output)
    calls = []

    def stopping(method):
        def call(*arguments):
            calls.append(method)
            if len(calls) == moment:
                if error is RuntimeError:
                    raise RuntimeError
                os.kill(os.getpid(), error)
            return method(*arguments)

        return call

    monkeypatch.setattr(Task, "measure", stopping(Task.measure))
    monkeypatch.setattr(Optimizer, "step", stopping(Optimizer.step))
    for moment in range(1, 9 if command == "sft" else 10):  # a reward model has one more call, to centre it
        calls.clear()
        with pytest.raises((KeyboardInterrupt, RuntimeError)):
            labelled.train(command, model_folder, output=f"run{moment}", **settings)
        assert tiny.outcome(labelled.train(command, model_folder, output=f"run{moment}", **settings).output) == expected


def test_a_finished_run_is_kept_and_can_be_made_longer(model_folder):
    def train(**settings):
        return labelled.train("sft", model_folder, output="run", **settings)

    assert len(train().metrics) == 4
    files = tiny.contents("run")
    for change, message in [({"batch_size": 2}, "batch_size was 5"), ({"data": labelled.answers(12, 5)}, "other rows")]:
        with pytest.raises(rlhf.UsageError, match=message):
            train(**change)
    assert train().after and tiny.contents("run") == files
    assert [line["iteration"] for line in train(epochs=2).metrics] == list(range(6))


def test_each_epoch_has_each_row_once_and_a_rising_loss_gets_a_warning(model_folder):
    run = labelled.loop("sft", model_folder, batch_size=4, epochs=20, eval_data=[{"prompt": "p", "answer": "Z"}])
    seen = []
    units = run.task.units

    def recording_units(examples):
        if len(examples) == 4:  # a training batch, and not the held-out row
            seen.extend(map(id, examples))
        return units(examples)

    run.task.units = recording_units
    (warning,) = run.run().warnings
    assert len(set(seen[:12])) == len(set(seen[12:24])) == 12 and seen[:12] != seen[12:24]
    assert "held-out loss has risen" in warning


def test_pitfall_10_a_run_without_a_finite_gradient_is_a_failure():
    model = tiny.model()
    model.transformer.ln_f.weight.register_hook(lambda gradient: gradient * torch.inf)
    before = tiny.weights(model)
    with pytest.raises(rlhf.TrainingError, match="No gradient was finite"):
        labelled.train("sft", model, tokenizer=tiny.tokenizer())
    assert not tiny.changed(before, model)
