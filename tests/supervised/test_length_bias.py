"""Tests of `length_bias`, on data in which the longer answer is usually the better one."""

import math
import random
from statistics import fmean

import numpy as np
import pytest

import rlhf
from rlhf.supervised.length_bias import head_correction, row_weights
from rlhf.supervised.ratings import Rating
from tests import labelled, tiny
from tests.supervised.test_train_reward import softplus, stock_scorer


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return labelled.encoder_folder(tmp_path_factory.mktemp("encoder"))


def confounded(count, seed=0, longer_wins=0.85):
    """The winner begins with `a` and the loser with `b` in four pairs of five, and the other way round in the rest."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        lengths = [rng.randint(8, 12), rng.randint(1, 4)][:: 1 if rng.random() < longer_wins else -1]
        chosen, rejected = (a + "x" * n for a, n in zip("ab" if rng.random() < 0.8 else "ba", lengths, strict=True))
        rows.append({"prompt": labelled.word(rng, "pq")[:3], "chosen": chosen, "rejected": rejected})
    return rows


def as_thumbs(pairs):
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row in pairs
        for side in ("chosen", "rejected")
    ]


def test_at_one_length_gap_a_row_weighs_as_the_other_label_is_common():
    rows = [Rating((90, 10), 1)] * 800 + [Rating((10, 90), 1)] * 200 + [Rating((90, 10), 0.5)] * 300
    weights = row_weights(rows, "remove", is_training=True)
    assert [weights[0], weights[800], weights[-1]] == pytest.approx([0.5 / 0.8, 0.5 / 0.2, 1], rel=0.01)


def test_no_function_of_length_lowers_the_weighted_loss_whatever_the_margins():
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(5, 1, (4000, 2)).astype(int) + 1
    wins = rng.random(4000) < 1 / (1 + (lengths[:, 1] / lengths[:, 0]))
    lengths = np.where(wins[:, None], lengths, lengths[:, ::-1])
    margins = 2.0 * (lengths[:, 0] > lengths[:, 1])
    rows = [Rating(tuple(pair), 1, margin) for pair, margin in zip(lengths, margins, strict=True)]
    pulls = np.array(row_weights(rows, "remove", is_training=True)) / (1 + np.exp(-margins))  # at equal scores
    for score in (np.log, np.sqrt, lambda length: 1.0 * (length > 150)):
        gaps = score(lengths[:, 0]) - score(lengths[:, 1])
        assert gaps.sum() > 0.5 * abs(gaps).sum() and abs(pulls @ gaps) < 0.04 * pulls @ abs(gaps)


def test_weighted_thumbs_are_up_equally_often_at_every_length_and_as_often_as_before():
    counts = {(10, 1): 50, (10, 0): 950, (90, 1): 350, (90, 0): 650}
    rows = [Rating((length,), label) for (length, label), count in counts.items() for _ in range(count)]
    weights = np.array(row_weights(rows, "remove", is_training=True))
    labels = np.array([row.target for row in rows])
    for part in (slice(1000), slice(1000, None)):
        assert np.average(labels[part], weights=weights[part]) == pytest.approx(0.2, abs=0.005)


def test_equal_lengths_change_no_weight_and_are_enough_to_learn_from():
    rows = [Rating((7, 7), 1), Rating((3, 3), 1, 2), Rating((5,), 1), *[Rating((5,), 0)] * 6]
    assert row_weights(rows, "remove", is_training=True) == pytest.approx([1] * 9)
    weights = row_weights([Rating((7, 7), 1)] * 200 + [Rating((9, 3), 1)] * 100, "remove", is_training=True)
    assert weights[-1] < 0.02 * weights[0]


@pytest.mark.parametrize("answers", [2, 1], ids=["pairs", "thumbs"])
@pytest.mark.parametrize("reads_length", [True, False])
def test_the_heads_correction_takes_out_length_and_leaves_quality(answers, reads_length):
    rng = np.random.default_rng(0)
    lengths = rng.integers(10, 500, (3000, answers))
    quality, noise = rng.normal(size=(2, 3000, answers))
    inputs = np.stack([quality, np.log(lengths) if reads_length else noise], axis=-1) + 5
    rows = [Rating(tuple(row), 1) for row in lengths]
    head = np.ones(2)
    corrected = head + head_correction(head, rows, [1] * 3000, inputs)
    assert corrected == pytest.approx([1, 0 if reads_length else 1], abs=0.05)
    assert not head_correction(head, [Rating((7,) * answers, 1)] * 3000, [1] * 3000, inputs).any()


@pytest.mark.parametrize("base", ["encoder", "decoder"])
def test_a_corrected_model_is_saved_centred_and_scores_as_in_its_last_evaluation(encoder, model_folder, base):
    rows = as_thumbs(confounded(60, longer_wins=0.7))
    data = {"preferences": rows, "eval_preferences": rows, "batch_size": 40, "length_bias": "remove"}
    result = labelled.train("train-reward", encoder if base == "encoder" else model_folder, **data)
    score = stock_scorer(result.output / "model")
    scores = {text: score(*text) for text in {(row["prompt"], row["completion"]) for row in rows}}
    assert fmean(scores.values()) == pytest.approx(0, abs=1e-5)
    weights = row_weights([Rating((len(row["completion"]),), row["label"]) for row in rows], "remove")
    odds = [scores[row["prompt"], row["completion"]] + result.metrics[-1]["offset"] for row in rows]
    losses = [softplus(-logit if row["label"] else logit) for logit, row in zip(odds, rows, strict=True)]
    assert fmean(losses, weights) == pytest.approx(result.after["eval/loss"], abs=1e-5)
    covariance = np.cov(odds, [math.log1p(len(row["completion"])) for row in rows], aweights=weights)
    assert abs(covariance[0, 1]) < 0.05 * math.sqrt(covariance[0, 0] * covariance[1, 1])


@pytest.mark.parametrize("kind", [list, tiny.wide(as_thumbs)], ids=["pairs", "thumbs"])
def test_the_saved_model_pays_for_quality_and_no_longer_for_length(encoder, kind):
    data = {"preferences": kind(confounded(300)), "eval_preferences": confounded(100, 1, longer_wins=0.5)}
    paid = {}
    for bias in ("keep", "remove"):
        result = labelled.train("train-reward", encoder, **data, batch_size=32, epochs=3, length_bias=bias)
        score = stock_scorer(result.output / "model")
        for_length = fmean(score("pq", first + "x" * 10) - score("pq", first + "xx") for first in "ab")
        paid[bias] = for_length / fmean(score("pq", "a" + "x" * n) - score("pq", "b" + "x" * n) for n in (2, 10))
    assert paid["keep"] > 0.7 and abs(paid["remove"]) < 0.25
    assert min(result.after["eval/accuracy_longer"], result.after["eval/accuracy_shorter"]) > 0.7


def test_the_loss_is_weighted_in_training_and_held_out():
    folder = tiny.save("scorer", tiny.classifier("llama"), tiny.tokenizer(pad_token="<pad>"))
    longer, shorter = ({"prompt": "p", "chosen": a, "rejected": b} for a, b in [("abcabc", "1"), ("1", "abcabc")])
    rows = [longer] * 300 + [shorter] * 100
    data = {"preferences": rows, "eval_preferences": rows, "batch_size": 400, "separator": ""}
    lines = labelled.train("train-reward", folder, **data, length_bias="remove").metrics
    score = stock_scorer(folder)
    logit = score("p", "abcabc") - score("p", "1")
    balanced = (softplus(logit) + softplus(-logit)) / 2
    assert not math.isclose(logit, 0, abs_tol=0.02)
    assert [lines[0]["eval/loss"], lines[1]["loss"]] == pytest.approx([balanced] * 2, abs=0.01 * abs(logit))


@pytest.mark.parametrize(
    "rows, cause",
    [
        (confounded(30, longer_wins=1), "the longer answer wins 30 of the 30"),
        (confounded(30, longer_wins=0), "the shorter answer wins 30 of the 30"),
        (confounded(99, longer_wins=1) + confounded(1, longer_wins=0), "the longer answer wins 99 of the 100"),
        (as_thumbs(confounded(15, longer_wins=1)), "tells up from down in 30 of the 30 thumbs"),
    ],
    ids=["longer", "shorter", "nearly", "thumbs"],
)
def test_labels_that_length_alone_explains_are_refused(encoder, rows, cause):
    with pytest.raises(rlhf.UsageError, match=cause):
        labelled.train("train-reward", encoder, preferences=rows, length_bias="remove", output="run")
    assert not tiny.Path("run").exists()


@pytest.mark.parametrize("many, few", [(labelled.pairs, labelled.thumbs), (labelled.thumbs, labelled.pairs)])
def test_a_row_of_the_other_kind_does_not_refuse_good_data(encoder, many, few):
    rows = many(60) + few(1, 9)
    result = labelled.train("train-reward", encoder, preferences=rows, length_bias="remove", epochs=0.1)
    assert math.isfinite(result.after["eval/loss"])
