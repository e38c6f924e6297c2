"""Other trainers' marks for a turn that is not to be trained → `weight: 0`."""

from collections.abc import Mapping
from typing import Any

from rlhf.data.cells import BadContent, is_empty, parsed, word_of
from rlhf.episode import Message
from rlhf.utils.columns import column_value, columns_among

# A turn is trained unless one of these is false or 0,
TRAINED_IF = (
    *("weight", "train", "training", "trainable", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask"),
)
# or one of these is true.
SKIPPED_IF = ("masked", "mask")
BY_SPAN = ("train_detail", "training_detail")  # Axolotl's, for parts of a turn
OF_A_ROW = ("mask", "message_loss_mask")
NO = ("false", "0", "no")


def is_switched_off(fields: Mapping[str, Any]) -> bool:
    """Of a message, a part of one, or a whole row."""
    says_no = any(word_of(fields[key]) in NO for key in TRAINED_IF if key in fields)
    return says_no or any(word_of(fields[key]) == "true" for key in SKIPPED_IF if key in fields)


def weighted(messages: list[Message], row: Mapping[str, Any]) -> list[Message]:
    """`messages` are a row's conversation, which may have lost a few at its end."""
    has_marks = any(len(message) > 2 for message in messages) or columns_among(OF_A_ROW, tuple(row))
    if not messages or not has_marks:
        return messages
    # NeMo names the role that is left out of the loss, and NeMo RL has a 0 or 1 for each message.
    skips_all = word_of(column_value(row, "mask")) == "assistant"
    mask = parsed(column_value(row, "message_loss_mask"))
    if is_empty(mask):
        mask = [1] * len(messages)
    elif not isinstance(mask, list) or len(mask) < len(messages):
        raise BadContent(", field 'message_loss_mask'", "give a 0 or 1 for each message, or remove it.")
    return [
        message | {"weight": 0}
        if message["role"] == "assistant"
        and message.get("weight") != 0
        and (skips_all or word_of(kept) in NO or is_skipped(message, number))
        else message
        for number, (message, kept) in enumerate(zip(messages, mask, strict=False), 1)
    ]


def is_skipped(message: Mapping[str, Any], number: int) -> bool:
    for key in BY_SPAN:
        spans = parsed(message.get(key))
        skipped = {is_switched_off(s) for s in spans if isinstance(s, Mapping)} if isinstance(spans, list) else set()
        if len(skipped) > 1:
            raise BadContent(
                f", message {number}",
                f"its '{key}' trains only a part of it, and a turn is trained whole or not at all. "
                "Give the message a 'weight' of 0 or 1 instead.",
            )
        if True in skipped:
            return True
    return is_switched_off(message)
