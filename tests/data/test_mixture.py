"""Named training sets with weights."""

from collections import Counter

import pytest

import rlhf
from rlhf.data.mixture import read_sets
from tests import labelled, tiny


def named(prefix, count):
    return [f"{prefix} {number}" for number in range(count)]


@pytest.mark.parametrize("weights", [(1, 1, 1), (3, 1, 0.5), (1000, 1, 7)])
def test_any_stretch_of_draws_has_the_shares_and_each_set_goes_through_its_epochs(weights):
    sizes = {"a": 5, "b": 40, "c": 1}
    sets = {name: {"source": named(name, sizes[name]), "weight": w} for name, w in zip(sizes, weights, strict=True)}
    mixture = read_sets(sets, None, "prompts")
    whole = mixture.order(0, 420, seed=3)
    assert [row for start in range(0, 420, 7) for row in mixture.order(start, 7, seed=3)] == whole
    for start in range(0, 400, 20):
        counts = Counter(mixture[row].content[0] for row in whole[start : start + 20])
        assert all(abs(counts[name] - 20 * w / sum(weights)) < 2 for name, w in zip(sizes, weights, strict=True))
    of_a = [row for row in whole if mixture.set_of(row) == "a"]
    assert sorted(of_a[:5]) == sorted(of_a[5:10]) == list(range(5))


def test_each_set_has_its_own_training_and_held_out_figures():
    def is_chat(prompts, completions):
        return [float(prompt.startswith("chat")) for prompt in prompts]

    sets = {"chat": {"source": named("chat", 30), "weight": 3}, "maths": named("maths", 30)}
    result = tiny.train(prompts=sets, eval_prompts=None, reward=is_chat, output="run")
    last = result.metrics[-1]
    assert (last["chat/episodes"], last["maths/episodes"], last["reward/mean"]) == (6, 2, 0.75)
    for prefix in ("", "eval/"):
        assert (last[f"{prefix}chat/reward/mean"], last[f"{prefix}maths/reward/mean"]) == (1, 0)
    assert last["eval/overlap"] == 0
    again = {"model": tiny.model(), "tokenizer": tiny.tokenizer(), "reward": is_chat}
    assert rlhf.train("run/config.yaml", iterations=3, **again).metrics[-1]["chat/episodes"] == 6


def test_a_supervised_run_draws_by_weight_and_gives_each_sets_loss(model_folder):
    old, new = labelled.answers(40), [row | {"prompt": f"new {row['prompt']}"} for row in labelled.answers(8, 3)]
    held_out = {"old": labelled.answers(6, 1), "new": labelled.answers(4, 2)}
    sets = {"old": old, "new": {"source": new, "weight": 3}}
    run = labelled.loop("sft", model_folder, data=sets, eval_data=held_out, batch_size=8, epochs=0.2)
    assert Counter(example.row >= 40 for example in run.schedule.batch(1)) == {True: 6, False: 2}
    before = run.run().before
    for name, rows in held_out.items():
        alone = labelled.train("sft", model_folder, eval_data=rows, epochs=0.1)
        assert before[f"eval/{name}/loss"] == pytest.approx(alone.before["eval/loss"], rel=1e-5)


def test_kto_balances_the_thumbs_as_they_are_drawn(model_folder):
    up, down = ([row for row in labelled.thumbs(60) if row["label"] == label] for label in (True, False))
    run = labelled.loop(
        "kto",
        model_folder,
        preferences={"up": {"source": up, "weight": 3}, "down": down},
        eval_preferences=None,
        epochs=0.1,
    )
    assert run.task.weights[1] == pytest.approx(3 * run.task.weights[0])
    assert {"eval/up/loss", "eval/down/accuracy"} <= run.run().after.keys()


@pytest.mark.parametrize(
    "sets, message",
    [
        ({"train": ["a"], "test": ["b"]}, "Give one split"),
        ({"prompt": ["a"], "answer": ["b"]}, "Give one split"),
        ({"a": {"source": ["a"], "weight": 0}}, "above 0"),
        ({"a": {"path": "a.csv"}}, "Give it a source"),
        ({"time": ["a"]}, "cannot be one"),
    ],
)
def test_a_mapping_that_is_no_mixture_is_refused(sets, message):
    with pytest.raises(rlhf.UsageError, match=message):
        read_sets(sets, None, "prompts")
