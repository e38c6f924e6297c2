"""Wraps a sentiment classifier as a reward function. The spec `NAME#LABEL` does the same on the policy's device."""

import os
import threading
from collections.abc import Sequence

from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from reward_models.inputs import Completion, answer_text

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Sentiment:
    """The probability of a label, or a regression's output, for the answer alone. A long answer is truncated."""

    def __init__(self, label: str = "POSITIVE", model: str = MODEL, device: str = "cpu") -> None:
        # Otherwise, for a model without safetensors, transformers would have a pull request opened on the hub.
        os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
        network, report = AutoModelForSequenceClassification.from_pretrained(
            model, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"'{model}' has no trained weights for {min(report['missing_keys'])}. Name a classifier")
        labels = list(network.config.id2label.values())
        matches = [label] if label in labels else [name for name in labels if name.lower() == str(label).lower()]
        if len(matches) != 1:
            raise ValueError(f"the label must be one of {labels}")
        self.label = matches[0]

        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        tokenizer.padding_side = "right"  # left padding would shift the positions
        config = network.config.get_text_config()
        # A tokenizer need not know its model's window. RoBERTa counts its positions from after the pad id.
        positions = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
        pad_position = getattr(positions, "padding_idx", None)
        reserved = 0 if pad_position is None else pad_position + 1
        self.window = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 2**31) - reserved)
        can_pad = tokenizer.pad_token_id is not None and tokenizer.pad_token_id == config.pad_token_id
        self.classify = pipeline(
            "text-classification", network, tokenizer=tokenizer, device=device, batch_size=32 if can_pad else 1
        )
        self.is_regression = network.config.problem_type == "regression"
        self.lock = threading.Lock()  # a tokenizer serves one thread at a time

    def __call__(self, completions: Sequence[Completion]) -> list[float]:
        answers = [answer_text(completion) for completion in completions]
        tokenizer = self.classify.tokenizer
        with self.lock:
            # A model cannot read a text of no tokens, which is what some tokenizers make of an empty one.
            empty = "" if tokenizer.encode("") else tokenizer.eos_token
            texts = [answer or empty for answer in answers]
            rows = self.classify(texts, top_k=None, truncation=True, max_length=self.window) if texts else []
        scores = [next(entry["score"] for entry in row if entry["label"] == self.label) for row in rows]
        # Reasoning that never ends has no label. A regression has no lowest score, so it keeps that of an empty text.
        pairs = zip(answers, scores, strict=True)
        return [0.0 if answer is None and not self.is_regression else score for answer, score in pairs]
