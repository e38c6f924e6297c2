"""A reward model behind a function of your own. `NAME#LABEL` does the same, on the policy's device."""

from collections.abc import Sequence

from transformers import pipeline

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Sentiment:
    """The probability of a label, for the completion alone."""

    def __init__(self, label: str = "POSITIVE", model: str = MODEL, device: str = "cpu") -> None:
        self.classify = pipeline("text-classification", model, device=device, model_kwargs={"use_safetensors": True})
        self.label, labels = label, list(self.classify.model.config.id2label.values())
        if label not in labels:
            raise ValueError(f"the label must be one of {labels}")

    def __call__(self, completions: Sequence[str | list[dict[str, str]]]) -> list[float]:
        texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
        rows = self.classify(texts, top_k=None, truncation=True, batch_size=32)
        return [next(entry["score"] for entry in row if entry["label"] == self.label) for row in rows]
