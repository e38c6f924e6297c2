"""The chat templates that come with TRL, each on a tokenizer that has its markers, and what `sft` makes of a row."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from rlhf.config.env import FormatSettings
from rlhf.data.labels import Labels
from rlhf.data.prompts import read_prompts
from rlhf.env.encoding import PromptEncoder
from rlhf.supervised.demonstrations import encode_demonstrations
from tests import tiny

FOLDER = Path(trl.origin).with_name("chat_templates") if (trl := find_spec("trl")) else Path("TRL is not installed")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
SPECIAL = r"<\|[^<>\s{}'+]+\|?>|<\w+\|>|<｜[^<>\s]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</assistant>"
ORDINARY = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


def tokenizer(name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    made = tiny.tokenizer(source)
    made.add_tokens(sorted(set(re.findall(SPECIAL, source))), special_tokens=True)
    made.add_tokens([tag for tag in ORDINARY if tag in source])
    return made


def texts(its_tokenizer, row, limit=None, **settings):
    """The texts that `sft` trains on, each as its runs of tokens: (text, whether it is in the loss)."""
    rows = read_prompts([row], split=Labels().demonstration)
    encoder = PromptEncoder(its_tokenizer, FormatSettings(**settings))
    (example,) = encode_demonstrations(rows, "completion", encoder, limit, "data")
    return [runs(its_tokenizer, text.tokens, text.is_action) for text in example.texts]


def runs(its_tokenizer, ids, mask):
    grouped = groupby(zip(ids, mask, strict=True), lambda pair: bool(pair[1]))
    return [(its_tokenizer.decode([id for id, _ in run]), trained) for trained, run in grouped]
