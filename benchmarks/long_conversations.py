"""Times the rendering of a conversation for `sft`, and its truncation to a prompt, as it grows tenfold.

python -m benchmarks.long_conversations
"""

import logging
import time

from transformers import AutoTokenizer

import rlhf
from rlhf.config.env import FormatSettings
from rlhf.data.labels import Labels
from rlhf.data.prompts import read_prompts
from rlhf.env.encoding import PromptEncoder
from rlhf.supervised.demonstrations import encode_demonstrations

TOKENIZER = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
REPEATS = 5


def conversation(exchanges, words):
    roles = ["user", "assistant"] * exchanges
    return [{"role": role, "content": f"Message {n}:" + " word" * words} for n, role in enumerate(roles)]


def for_sft(messages):
    rows = read_prompts([{"messages": messages}], split=Labels().demonstration)
    encode_demonstrations(rows, "completion", PromptEncoder(TOKENIZER, FormatSettings()), None, "data")


def cut(messages):
    rlhf.TextEnv(TOKENIZER, [messages[:-1]], max_prompt_tokens=256).reset(0)


def seconds(work, messages):
    times = []
    for _ in range(REPEATS):
        began = time.process_time()
        work(messages)
        times.append(time.process_time() - began)
    return min(times)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for work in (for_sft, cut):
        for what, small, large in (("turns", (200, 20), (2000, 20)), ("length", (20, 500), (20, 5000))):
            before, after = (seconds(work, conversation(*size)) for size in (small, large))
            print(f"{work.__name__}, ten times the {what}: {before:.3f} s → {after:.3f} s, {after / before:.1f} times")
