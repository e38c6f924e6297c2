"""Pairs and thumbs as a reward model reads them, and what its scores make of them. Training and `evaluate` share it."""

import json
import logging
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from scipy.special import expit

from rlhf.chat.renderer import ROW_OPTIONS
from rlhf.data.labels import Labels
from rlhf.data.prompts import Prompts
from rlhf.metrics.summary import Metrics, strict_json
from rlhf.models.pretrained import refuse_unknown_tokens
from rlhf.rewards.model_input import RewardEncoder
from rlhf.session.samples import Sample
from rlhf.supervised.ranking import Prediction, ranking_metrics
from rlhf.supervised.ratings import Rating, rating_of

log = logging.getLogger(__name__)


class Comparison(NamedTuple):
    cluster: int  # the same for copies of a prompt
    texts: tuple[int, ...]  # indices into `RatedTexts`: the chosen and the rejected, or the one with a thumb
    rating: Rating
    weight: float  # of its loss
    row: int


class Assessment(NamedTuple):
    metrics: Metrics
    rows: list[Sample]  # each row's texts and scores, and the probability that the model gives to its label


def distinct_texts(comparisons: Iterable[Comparison]) -> list[int]:
    return list(dict.fromkeys(text for comparison in comparisons for text in comparison.texts))


def default_separator(rows: Prompts, labels: Labels) -> str:
    """Empty if whitespace already separates most answers from their prompts."""
    pairs = ((row.content, labels.answers_in(row.columns)[0]) for row in rows)
    joints = (
        prompt[-1:] + answer[:1] for prompt, answer in pairs if isinstance(prompt, str) and isinstance(answer, str)
    )
    return "" if 2 * sum(any(map(str.isspace, joint)) for joint in joints) > len(rows) else "\n\n"


class RatedTexts(list[dict[str, array]]):
    """The model's inputs for each distinct prompt and answer."""

    def __init__(self, encoder: RewardEncoder, labels: Labels, vocabulary_size: int) -> None:
        self._encoder = encoder
        self._labels = labels
        self._vocabulary_size = vocabulary_size

    def add(self, rows: Prompts, weights: Sequence[float], name: str) -> list[Comparison]:
        """One comparison for each row. `name` is for messages."""
        encoder = self._encoder
        indices: dict[tuple[int, str], int] = {}
        comparisons: list[Comparison] = []
        for row, cluster, weight in zip(rows, rows.clusters(), weights, strict=True):
            texts: tuple[int, ...] = ()
            for answer in self._labels.answers_in(row.columns):
                # Copies of a prompt may differ in the tools and options that their rows give the template.
                key = cluster, json.dumps([answer, *map(row.columns.get, ROW_OPTIONS)], default=str)
                if key not in indices:
                    indices[key] = len(self)
                    encoding = encoder.encode(row, answer, is_trained_on=True)
                    refuse_unknown_tokens(encoding["input_ids"], encoder.tokenizer, self._vocabulary_size, row.origin)
                    self.append({field: array("i", ids) for field, ids in encoding.items()})
                texts += (indices[key],)
            comparisons.append(Comparison(cluster, texts, rating_of(row, self._labels), weight, len(comparisons)))
        window = encoder.window
        if truncated := sum(self.longest(comparison.texts) >= window for comparison in comparisons):
            log.warning(f"{name}: {truncated} of {len(rows)} rows fill all {window} tokens, and lose their beginning.")
        pairs = (comparison.texts for comparison in comparisons if len(comparison.texts) == 2)
        if alike := sum(self[chosen] == self[rejected] for chosen, rejected in pairs):
            log.warning(f"{name}: in {alike} of {len(rows)} pairs, the model reads the same tokens for both answers.")
        return comparisons

    def longest(self, texts: Iterable[int]) -> int:
        return max(len(self[text]["input_ids"]) for text in texts)


def assess(
    rows: Prompts,
    labels: Labels,
    comparisons: Sequence[Comparison],
    scores: Mapping[int, float],
    log_odds: Callable[[float], float],
) -> Assessment:
    """`scores` are the rewards by text, and `log_odds` turns one into the log-odds of a thumb up."""
    predictions = []
    scored = []
    for cluster, texts, rating, weight, number in comparisons:
        row = rows[number]
        answers = labels.answers_in(row.columns)
        logit = log_odds(scores[texts[0]])
        line = {"row": number, "prompt": row.content, "completion": answers[0], "reward": scores[texts[0]]}
        if len(texts) == 2:
            logit -= log_odds(scores[texts[1]])
            line |= {"rejected": answers[1], "rejected_reward": scores[texts[1]]}
        else:
            line["label"] = rating.target == 1
        probability = None if rating.is_tie else float(expit(logit if rating.target else -logit))
        scored.append(line | {"probability": probability})
        predictions.append(Prediction(cluster, logit, rating.target, rating.margin, rating.length_gap, weight))
    return Assessment(ranking_metrics(predictions, list(scores.values())), strict_json(scored))
