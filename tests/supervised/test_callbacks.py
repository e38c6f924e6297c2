"""The supervised trainers have the same callbacks as `rlhf train`, since one session runs them all."""

from pathlib import Path

import pytest
import torch
import transformers as tf

import rlhf
from rlhf.cli import main
from tests import labelled, tiny


class Events(rlhf.Callback):
    def __init__(self):
        self.seen = []


for event in ("run_start", "iteration_start", "iteration_end", "evaluation_start", "evaluation_end", "run_end"):
    setattr(Events, f"on_{event}", lambda self, run, *_, event=event: self.seen.append(f"{event} {run.iteration}"))


class Counting(rlhf.Callback):
    def __init__(self, stop_at=None, fail_at=None):
        self.count = 0
        self.stop_at = stop_at
        self.fail_at = fail_at

    def on_iteration_end(self, run, metrics):
        self.count += 1
        run.log("count", self.count)
        if run.iteration == self.stop_at:
            run.stop("enough")
        if run.iteration == self.fail_at:
            raise KeyError("planted")

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_sft_fires_the_events_in_the_order_of_the_manual(model_folder):
    events = Events()
    labelled.train("sft", model_folder, batch_size=6, callbacks=events)
    assert events.seen == [
        *("run_start 0", "evaluation_start 0", "evaluation_end 0", "iteration_start 1", "iteration_end 1"),
        *("iteration_start 2", "evaluation_start 2", "evaluation_end 2", "iteration_end 2", "run_end 2"),
    ]


@pytest.mark.parametrize("command", ["sft", "train-reward"])
def test_a_callback_that_fails_loses_no_work_and_keeps_its_state(command, model_folder):
    with pytest.raises(KeyError, match="planted"):
        labelled.train(command, model_folder, output="run", callbacks=Counting(fail_at=2))
    resumed = labelled.train(command, model_folder, output="run", callbacks=Counting)
    assert [line["count"] for line in resumed.metrics[1:]] == [1, 2, 3]
    assert tiny.outcome("run") == tiny.outcome(labelled.train(command, model_folder, callbacks=Counting).output)


def test_a_reward_model_that_a_callback_stops_is_centred_evaluated_and_stays_stopped(tmp_path):
    settings = {"output": "run", "epochs": 9, "callbacks": Counting(stop_at=2)}
    encoder = labelled.encoder_folder(tmp_path / "encoder")
    result = labelled.train("train-reward", encoder, **settings)
    assert result.stopped == "enough" and result.after["eval/loss"] != result.before["eval/loss"]
    model = tf.AutoModelForSequenceClassification.from_pretrained("run/model")
    tokenizer = tf.AutoTokenizer.from_pretrained("run/model")
    texts = {(row["prompt"], row[side]) for row in labelled.pairs() for side in ("chosen", "rejected")}
    with torch.no_grad():
        scores = [float(model(**tokenizer(*text, return_tensors="pt")).logits) for text in texts]
    assert abs(sum(scores) / len(scores)) < 1e-4 < max(scores)
    assert [line["iteration"] for line in result.metrics if "offset" in line] == [2]
    main(["export", "run", "--output", "exported"])
    assert Path("exported/model.safetensors").read_bytes() == Path("run/model/model.safetensors").read_bytes()
    before = tiny.outcome("run")
    assert labelled.train("train-reward", encoder, **settings).stopped == "enough" and tiny.outcome("run") == before
