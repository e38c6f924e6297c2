"""Stop strings are found in sampled token ids at a cost that does not grow with the completion."""

from collections.abc import Sequence

from rlhf.chat.completions import DECODE_CONTEXT, CompletionDecoder


def ends_with_stop_string(
    decoder: CompletionDecoder, prompt: Sequence[int], tokens: Sequence[int], stop_strings: Sequence[str]
) -> bool:
    """Whether the completion's last few tokens hold a stop string. Call this after each token."""
    if not stop_strings:
        return False
    # A token holds at least a byte of a stop string.
    window = max(len(text.encode()) for text in stop_strings) + DECODE_CONTEXT
    before = [*prompt[-DECODE_CONTEXT:], *tokens[-window - DECODE_CONTEXT : -window]]
    recent = decoder.text_after(before, tokens[-window:])
    return any(text in recent for text in stop_strings)
