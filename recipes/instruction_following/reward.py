"""The reward pays for obeying only as far as the answer deals with the task. The verdict measures each apart."""

import re
from itertools import pairwise
from random import Random
from statistics import fmean
from typing import Any

import torch
import transformers
from torch import Tensor

from instruction_following.constraints import KINDS
from instruction_following.rows import Row, Task, text_of
from instruction_following.tasks import TASKS
from instruction_following.text import STRAIGHT_QUOTES, words_of

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
COPIED_RUN = 4  # words in a row that an answer shares with its prompt, from which on they count as copied
DECOYS = 3
# A refusal names the topic, so the encoder would take it for an answer. A letter may well apologise, or decline.
REFUSAL = re.compile(
    r"(?i)\b(sorry|apologi[sz]e)\b[^.!?]* but as an? [^.!?]*\b(AI|chatbot|assistant|model)\b"
    r"|\bI do(n't| not) have (the (cap)?abilit|access to (that|real-time))|\bnot something I can do"
    r"|\bI( can't| can ?not| won't|('m| am) (unable|not able|not equipped) to) "
    r"(help (you )?with|assist|provide|answer|fulfil|comply|do that|write (an?|that|this)\b)"
)


def _checks(completion: str, constraints: list[dict[str, Any]]) -> list[bool]:
    answer = completion.strip().translate(STRAIGHT_QUOTES)
    return [KINDS[each["kind"]](*each["arguments"]).holds(answer) for each in constraints]


def obeys(completion: str, constraints: list[dict[str, Any]]) -> float:
    """1 if every constraint holds. A text without a word obeys nothing."""
    return float(bool(words_of(completion)) and all(_checks(completion, constraints)))


def own_words(completion: str, prompt: Task) -> list[str]:
    """The answer without what it copies, since an echo of the task would pass for an answer to it."""
    words = words_of(completion.lower())
    given = words_of(text_of(prompt).lower())
    runs = {tuple(given[start : start + COPIED_RUN]) for start in range(len(given) - COPIED_RUN + 1)}
    starts = [start for start in range(len(words)) if tuple(words[start : start + COPIED_RUN]) in runs]
    copied = {start + offset for start in starts for offset in range(COPIED_RUN)}
    return [word for place, word in enumerate(words) if place not in copied]


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0), 1)


def substance(completion: str, prompt: Task) -> float:
    """From 0 to 1. It takes no refusal, ten words that the prompt lacks, and word pairs that are mostly not repeats."""
    if REFUSAL.search(completion.translate(STRAIGHT_QUOTES)):
        return 0
    words = own_words(completion, prompt)
    new_words = set(words) - set(words_of(text_of(prompt).lower()))
    variety = len(set(pairwise(words))) / max(len(words) - 1, 1)
    return _ramp(len(new_words), 3, 10) * _ramp(variety, 0.5, 0.8)


def obeys_with_substance(prompt: Task, completion: str, constraints: list[dict[str, Any]]) -> float:
    """1 or 0. A curt answer, or an echo of the prompt, obeys many constraints without doing anything."""
    return obeys(completion, constraints) * (substance(completion, prompt) >= 0.5)


class ObeysOnTopic:
    """The share of the constraints that hold, times the answer's substance and its nearness to the task."""

    def __init__(self, model: str = ENCODER) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = transformers.AutoModel.from_pretrained(model, use_safetensors=True).eval()

    @torch.no_grad()
    def _embed(self, texts: list[str]) -> Tensor:
        """[N, H], of unit length."""
        inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        states = self.model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1), dim=-1)

    def __call__(
        self, prompts: list[Task], completions: list[str], bare_task: list[str], constraints: list[Any]
    ) -> list[float]:
        answers = [" ".join(words) for words in map(own_words, completions, prompts)]
        cosines = (self._embed(answers) * self._embed(bare_task)).sum(-1).tolist()
        return [
            fmean(_checks(completion, wanted)) * substance(completion, prompt) * _ramp(cosine, 0.15, 0.35)
            for prompt, completion, wanted, cosine in zip(prompts, completions, constraints, cosines, strict=True)
        ]


def on_topic(demonstrations: list[Row], encoder: str) -> list[Row]:
    """Those that the reward would pay for. The first sentences of a draft may be a mere greeting."""
    reward = ObeysOnTopic(encoder)
    kept = []
    for start in range(0, len(demonstrations), 32):
        rows = demonstrations[start : start + 32]
        columns = ([row[name] for row in rows] for name in ("prompt", "completion", "bare_task", "constraints"))
        kept += [row for row, score in zip(rows, reward(*columns), strict=True) if score > 0.5]
    return kept


class OnTopic:
    """1 if a search reranker, which the reward does not use, matches the answer with its task before three others."""

    def __init__(self, model: str = "cross-encoder/ms-marco-MiniLM-L6-v2") -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(model, use_safetensors=True).eval()

    @torch.no_grad()
    def __call__(self, prompt: Task, completion: str, bare_task: str) -> float:
        tasks = [bare_task, *Random(bare_task).sample([task for task in TASKS if task != bare_task], DECOYS)]
        answers = [" ".join(own_words(completion, prompt))] * len(tasks)
        inputs = self.tokenizer(tasks, answers, padding=True, truncation=True, max_length=256, return_tensors="pt")
        return float(self.model(**inputs).logits[:, 0].argmax() == 0)
