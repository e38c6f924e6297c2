"""Fits a supervised run's texts into a line of samples.jsonl or results.jsonl."""

from rlhf.chat.messages import as_plain_text
from rlhf.redaction import without_known_secrets
from rlhf.session.samples import LONGEST_TEXT, Sample
from rlhf.session.truncation import cut, truncate_messages


def shortened(sample: Sample, limit: int = LONGEST_TEXT) -> Sample:
    """Each text is truncated and without secrets, and an answer of several messages becomes one text."""
    prompt = sample["prompt"]
    texts = {"prompt": cut(prompt, limit) if isinstance(prompt, str) else truncate_messages(prompt, limit)}
    for key in sample.keys() & {"completion", "rejected"}:
        answer = sample[key]
        texts[key] = cut(answer if isinstance(answer, str) else "\n".join(map(as_plain_text, answer)), limit)
    return without_known_secrets(sample | texts)
