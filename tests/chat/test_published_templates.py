"""What `sft` trains under each of TRL's templates, against stock transformers' own rendering.

`python -m tests.chat.test_published_templates` prints the counts.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from itertools import product

import pytest

import rlhf
from tests import published_templates as published
from tests import tiny

USUAL = ("qwen3", "qwen3_5_think_training", "gptoss", "glm4_7", "gemma4", "deepseekv3", "llama3_1", "phi3", "smolvlm")
# Each text is one word of this form, whose letter says what it is.
WORD = re.compile(r"[SQRAVTD]\dZ")
SCHEMA = {"type": "object", "properties": {"k": {"type": "string", "description": "d"}}, "required": ["k"]}
TOOLS = [{"type": "function", "function": {"name": "fn", "description": "D1Z", "parameters": SCHEMA}}]
SYSTEM = {"role": "system", "content": "S1Z"}


def asks(number):
    return {"role": "user", "content": f"Q{number}Z"}


def says(number, **more):
    return {"role": "assistant", "content": f"A{number}Z", **more}


def uses_tools(*numbers, **more):
    calls = [{"id": f"call0000{n}", "type": "function", "function": {"name": "fn"}} for n in numbers]
    for number, call in zip(numbers, calls, strict=True):
        call["function"]["arguments"] = json.dumps({"k": f"V{number}Z"})
    results = [{"role": "tool", "name": "fn", "tool_call_id": f"call0000{n}", "content": f"T{n}Z"} for n in numbers]
    return [{"role": "assistant", "content": "", "tool_calls": calls, **more}, *results]


ROWS = {
    "five exchanges": {"messages": [message for n in range(5) for message in (asks(n), says(n))]},
    "a system prompt": {"messages": [SYSTEM, asks(1), says(1), asks(2), says(2)]},
    "reasoning": {"messages": [asks(1), says(1, reasoning_content="R1Z"), asks(2), says(2, reasoning_content="R2Z")]},
    "calls": {"messages": [SYSTEM, asks(1), *uses_tools(1), *uses_tools(2), says(1), asks(2), says(2)], "tools": TOOLS},
    "two calls at once": {"messages": [asks(1), *uses_tools(1, 2), says(1)], "tools": TOOLS},
    "all together": {
        "messages": [SYSTEM, asks(1), *uses_tools(1, reasoning_content="R1Z"), says(1, reasoning_content="R2Z")],
        "tools": TOOLS,
    },
}


def forms(messages):
    """Each way in which a template may want them: arguments as objects or as text, content as text or as parts."""
    for as_objects, as_parts in product([True, False], [False, True]):
        copies = json.loads(json.dumps(messages))
        for message in copies:
            for call in message.get("tool_calls", []) if as_objects else []:
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning"] = message["reasoning_content"]
            if as_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        yield copies


def stock_texts(tokenizer, row):
    """For each answer, the prompt before it and the conversation up to it. None if anything is refused or dropped."""
    for messages in forms(row["messages"]):
        with suppress(Exception):
            pairs = [
                [
                    tokenizer.apply_chat_template(part, row.get("tools"), tokenize=False, add_generation_prompt=prompts)
                    for part, prompts in ((messages[:index], True), (messages[: index + 1], False))
                ]
                for index, message in enumerate(messages)
                if message["role"] == "assistant"
            ]
            if set(WORD.findall(json.dumps(row))) <= set(WORD.findall("".join(whole for _, whole in pairs))):
                return pairs, messages
    return None, None


def outcome(name, row):
    tokenizer = published.tokenizer(name)
    pairs, messages = stock_texts(tokenizer, row)
    if pairs is None:
        with pytest.raises(rlhf.UsageError, match=r"\[0\]: the chat template (refuses|leaves out)"):
            published.texts(tokenizer, row)
        return "refused"
    texts = published.texts(tokenizer, row)
    turns = [
        ("".join(text for text, _ in runs[:index]), runs[index][0])
        for runs in texts
        for index in range(len(runs))
        if runs[index][1]
    ]
    answers = [message for message in row["messages"] if message["role"] == "assistant"]
    assert len(turns) == len(answers) and all(runs[-1][1] for runs in texts)
    for (context, answer), (prompt, whole), message in zip(turns, pairs, answers, strict=True):
        # A template whose turns have no end is given the marker that opens the next, or the EOS.
        unended = re.sub(r"(<\|user\|>|<\|observation\|>|<eos>)$", "", answer)
        assert whole.startswith(context + answer) or whole == context + unended
        assert not WORD.search(whole[len(context + answer) :])
        if whole.startswith(prompt):
            assert context == prompt
        else:
            assert prompt.rpartition("Z")[2].startswith(context.rpartition("Z")[2])
        assert sorted(WORD.findall(answer)) == sorted(WORD.findall(json.dumps(message)))
        assert tokenizer.encode(answer)[-1] in tokenizer.added_tokens_decoder
    if "endgeneration" in tokenizer.chat_template and len(texts) == 1:
        marked = tokenizer.apply_chat_template(messages, row.get("tools"), return_assistant_tokens_mask=True)
        marked_texts = [
            text for text, is_marked in published.runs(tokenizer, marked.input_ids, marked.assistant_masks) if is_marked
        ]
        # Templates differ on whether an answer's header, an empty reasoning block or an EOS after it is marked too.
        for answer_text, marked_text in zip((answer for _, answer in turns), marked_texts, strict=True):
            shorter, longer = sorted(
                (answer_text.strip(), re.sub(r"(?<=\|>)\s*<eos>", "", marked_text).strip()), key=len
            )
            assert longer.endswith(shorter) and WORD.search(shorter)
        return "trained, and checked against the template's own marks"
    return "trained"


@pytest.mark.parametrize("name", [name if name in USUAL else tiny.wide(name) for name in published.NAMES])
def test_pitfall_19_the_text_is_the_templates_own_and_only_the_assistants_tokens_are_trained(name):
    outcomes = {kind: outcome(name, row) for kind, row in ROWS.items()}
    assert outcomes["five exchanges"] != "refused"


if __name__ == "__main__":
    for kind, row in ROWS.items():
        print(f"{kind}: {dict(Counter(outcome(name, row) for name in published.NAMES))}")
