"""Converts other trainers' marks for a turn that is left out of the loss to `weight: 0`."""

from collections.abc import Mapping

from rlhf.data.cells import NO, BadContent, is_empty, parsed, word_of
from rlhf.data.rows import Row
from rlhf.episode import Message
from rlhf.utils.columns import column_value, columns_among

# A turn is trained unless one of these is false or 0,
TRAINED_IF = (
    *("weight", "train", "training", "trainable", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask"),
)
# or one of these is true.
SKIPPED_IF = ("masked", "mask")
BY_SPAN = ("train_detail", "training_detail")  # Axolotl's, for parts of a turn
OF_A_ROW = ("mask", "message_loss_mask")  # these are columns, and not keys of a message


def is_switched_off(fields: Row) -> bool:
    """Whether a message, or a part of one, is marked as left out of the loss."""
    says_no = any(word_of(fields[key]) in NO for key in TRAINED_IF if key in fields)
    return says_no or any(word_of(fields[key]) == "true" for key in SKIPPED_IF if key in fields)


def weighted(messages: list[Message], row: Row) -> list[Message]:
    """Gives `weight: 0` to each answer that is left out of the loss.

    `messages` are the row's conversation, which may have lost a few messages at its end.
    """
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
    result = []
    for number, (message, flag) in enumerate(zip(messages, mask, strict=False), 1):
        has_weight = message["role"] == "assistant" and message.get("weight") != 0
        if has_weight and (skips_all or word_of(flag) in NO or is_skipped(message, number)):
            message = message | {"weight": 0}
        result.append(message)
    return result


def is_skipped(message: Row, number: int) -> bool:
    """Whether the message or all of its spans are left out of the loss. `number` names the message in an error."""
    for key in BY_SPAN:
        spans = parsed(message.get(key))
        if not isinstance(spans, list):
            continue
        skipped = {is_switched_off(span) for span in spans if isinstance(span, Mapping)}
        if len(skipped) > 1:
            raise BadContent(
                f", message {number}",
                f"its '{key}' trains only a part of it, and a turn is trained whole or not at all. "
                "Give the message a 'weight' of 0 or 1 instead.",
            )
        if True in skipped:
            return True
    return is_switched_off(message)
