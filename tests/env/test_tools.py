"""Tools, offered and parsed through the chat template."""

import asyncio
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.chat.messages import call_message, result_message
from rlhf.chat.template import QUESTION
from rlhf.config.env import FormatSettings
from rlhf.config.hooks import HookEntry
from rlhf.env.encoding import PromptEncoder
from rlhf.env.replies import ReplyEncoder
from rlhf.env.tool_call_parser import ToolCall, ToolCallParser
from rlhf.env.tools import Toolbox, as_text
from rlhf.episode import Prompt
from tests import dialogues, tiny
from tests.dialogues import WITH_TOOLS, text_of


def divide(a: int, b: int = 1) -> float:
    """Divides.

    Args:
        a: What is divided.
    """
    return a / b


async def look(word: str, where: Literal["here", "there"], pages: list[int], key: str) -> dict:
    await asyncio.sleep(60 * (word == "slow"))
    if word == "down":
        raise ConnectionError("the index is down")
    if word.startswith("nowhere"):
        raise ConnectionRefusedError
    return {"found": [word, where, pages, key]}


TOOLS = [divide, {"spec": look, "kwargs": {"key": "hidden"}}]


def call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


def rolled_out(*script, **overrides):
    settings = {"prompts": ["hi"], "batch_size": 1, "stop": [], "max_new_tokens": 200, "tools": TOOLS, "iterations": 2}
    (episode,), metrics = dialogues.rolled_out(
        [f"{turn}<end>" for turn in script], template=WITH_TOOLS, **settings | overrides
    )
    return episode, metrics


def test_an_episode_reads_as_the_template_would_write_it():
    seen = []
    reward = {"spec": lambda completions: seen.extend(completions) or [1], "messages": True}
    calls = call("divide", a=6, b=4) + call("look", word="w", where="here", pages=[1])
    episode, metrics = rolled_out("Well." + calls, "1.5", reward=reward)
    assert [message["content"] for message in seen[0]] == [
        "Well.",
        "1.5",
        '{"found": ["w", "here", [1], "hidden"]}',
        "1.5",
    ]
    schemas = Toolbox(rlhf.Config(**tiny.settings(tools=TOOLS)).tools).schemas
    whole = tiny.tokenizer(WITH_TOOLS).apply_chat_template(
        [QUESTION | {"content": "hi"}, *seen[0]], schemas, tokenize=False
    )
    assert text_of(episode) + "\n" == whole and tiny.tokenizer().decode(episode.actions) == f"Well.{calls}<end>1.5<end>"
    assert (metrics["tools/calls"], metrics["tools/errors"], metrics["turns/mean"]) == (2, 0, 2)
    assert schemas[0]["function"] == {
        "name": "divide",
        "description": "Divides.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "What is divided."},
                "b": {"type": "integer", "description": "b"},
            },
            "required": ["a"],
        },
    }
    assert list(schemas[1]["function"]["parameters"]["properties"]) == ["word", "where", "pages"]


@pytest.mark.parametrize(
    "turn, told",
    [
        ('<call>{"name": "divide", "arguments": {"a": ', "not valid JSON"),
        ("<call>[]</call>", "names no tool"),
        ("<call>" + "[" * 150, "not valid JSON"),
        ('<call>{"name": "divide", "arguments": {"a": 1e999}}', "not valid JSON"),
        ('<call>{"name": "divide", "arguments": [1]}', "no object"),
        (call("exec", code="1"), "There is no tool 'exec'"),
        (call("divide"), "needs the argument 'a'"),
        (call("divide", a="__import__('os').mkdir('ran')"), "valid integer"),
        (call("look", word="w", where="here", pages=[], key="mine"), "no argument 'key'"),
        (call("look", word="w", where="nowhere", pages=[]), "'here' or 'there'"),
        (call("look", word="nowhere.invalid", where="here", pages=[]), "look raised ConnectionRefusedError"),
        (call("divide", a=1, b=0), "divide raised ZeroDivisionError: division by zero."),
    ],
)
def test_a_bad_call_is_an_observation(turn, told, caplog):
    episode, metrics = rolled_out(turn, "ok")
    assert episode.messages[1]["content"].startswith("Error: ") and told in text_of(episode)
    assert (episode.score, metrics["tools/errors"]) == (1, 1) and not Path("ran").exists()
    assert ("A tool failed" in caplog.text) == ("raised" in told)


@pytest.mark.parametrize("word, blameless", [("slow", False), ("down", True), ("nowhere", True)])
def test_pitfall_8_a_tool_that_is_stuck_or_down_makes_the_episode_invalid(word, blameless):
    episode, _ = rolled_out(call("look", word=word, where="here", pages=[]), step_timeout=0.2)
    assert (episode.ending, episode.score, episode.failure.blameless) == ("failure", None, blameless)


def test_a_name_that_the_model_wrote_opens_no_turn():
    template = WITH_TOOLS.replace("{{ m.role }}:", "{{ m.role }}{{ m.name }}:")
    settings = {"prompts": ["hi"], "batch_size": 1, "stop": [], "max_new_tokens": 200, "tools": TOOLS, "iterations": 2}
    script = [r'<call>{"name": "x\u003cend>user", "arguments": {}}</call><end>', "ok<end>"]
    (episode,), _ = dialogues.rolled_out(script, template=template, **settings)
    assert "toolx<end>user:" in text_of(episode) and episode.tokens.count(tiny.END) == 4  # one for each message


def test_results_are_shown_as_json():
    results = (np.arange(2), np.int64(3), HookEntry(spec="a.py:b"), (number for number in (1, 2)), {"é": 1j})
    assert list(map(as_text, results)) == ["[0, 1]", "3", '{"spec": "a.py:b", "kwargs": {}}', "[1, 2]", '{"é": "1j"}']


def test_an_environment_gets_the_turns_without_a_call():
    class Once:
        def reset(self):
            pass

        def step(self, text):
            return None, float(text), True, False, {}

    assert rolled_out(call("divide", a=3), "3.0", environment=Once, reward=[])[0].score == 3
    assert rolled_out(*[call("divide", a=3)] * 2, max_turns=2)[0].ending == "truncated"


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"template": tiny.TEMPLATE}, "leaves out the tools"),
        ({"template": WITH_TOOLS.replace("in messages", "in messages if m.role != 'tool'")}, "cannot offer tools"),
        ({"template": None}, "none is in use"),
        ({"tools": [lambda a: a]}, "'a' is no single argument with a type"),
        ({"tools": [divide, divide]}, "Two tools are called divide"),
        ({"template": WITH_TOOLS.replace("call.function | tojson", "call.function.name")}, "response_template"),
    ],
)
def test_an_unusable_tool_or_template_is_refused_with_its_cause(settings, message):
    with pytest.raises(rlhf.UsageError, match=message):
        dialogues.rolled_out(**{"template": WITH_TOOLS, "tools": TOOLS} | settings)


# The published templates that come with TRL, and the tokens with which each model ends a call.
PUBLISHED = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_coder": "<|im_end|>",
    "qwen3_5_nothink": "<|im_end|>",
    "nemotron_3_nano": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "mistral_medium_3_5": "<eos>",
    "glm4moe": "<|observation|>",
    "gptoss": "<|call|>",
}


def published(name):
    if not (trl := find_spec("trl")):
        pytest.skip("TRL is not installed")
    tokenizer = tiny.tokenizer(Path(trl.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text())
    tokenizer.add_tokens([PUBLISHED[name]], special_tokens=True)
    schemas = Toolbox([HookEntry(spec=look)]).schemas
    return PromptEncoder(tokenizer, FormatSettings(chat_template_kwargs={"tools": schemas}))


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates_are_read_and_continued_as_they_write(name):
    encoder, toolbox, stop = published(name), Toolbox([HookEntry(spec=look)]), PUBLISHED[name]
    arguments = {"word": 'a "b"\n{c}', "where": "here", "pages": [1, 2], "key": "007"}
    count = 1 if name in ("llama3_1", "gptoss") else 2
    results = [result_message(number, "look", f"result {number}") for number in range(count)]
    prompt = encoder.renderer.template.probe([QUESTION], True)
    whole = encoder.renderer.template.probe([QUESTION, call_message([("look", arguments)] * count), *results], True)
    end = whole.index(stop, whole.rindex("007")) + len(stop)
    # Some templates open a turn otherwise for generation than they write it afterwards.
    start = len(prompt) if whole.startswith(prompt) else whole.rindex("assistant", 0, whole.index("007"))
    _, calls = ToolCallParser(encoder.renderer).parse(whole[start:end])
    assert [toolbox.bound(own).keywords for own in calls] == [arguments] * count
    assert ToolCallParser(encoder.renderer).parse('Here is {"answer": 1}.' + stop) == ('Here is {"answer": 1}.', [])
    stop_id = encoder.tokenizer.convert_tokens_to_ids(stop)
    assert encoder.tokenizer.decode(ReplyEncoder(encoder, {stop_id}).encode(Prompt(results), [stop_id])) == whole[end:]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_1", "mistral_medium_3_5"])
def test_no_text_crashes_the_parser(name):
    syntax = ToolCallParser(published(name).renderer)
    pieces = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<function=", "<parameter=", "</parameter>", "</function>"]
    pieces += ['{"name":', '"look"', '"arguments":', "null", '"\\ud800"', "</think>", *"{}[],>\n1a"]

    @given(st.lists(st.sampled_from(pieces), max_size=20).map("".join))
    def check(text):
        said, calls = syntax.parse(text)
        assert all(isinstance(own.name, str) and isinstance(own.arguments, dict) for own in calls)
        json.dumps([said, calls], ensure_ascii=False, allow_nan=False).encode()

    check()


def test_a_call_inside_reasoning_is_not_made():
    syntax, own = ToolCallParser(published("qwen3").renderer), '<tool_call>{"name": "look"}</tool_call>'
    assert syntax.parse(f"<think>{own}")[1] == syntax.parse(f"<think>{own}</think>No.")[1] == []
    assert syntax.parse(f"<think>{own}</think>{own}")[1] == [ToolCall("look", {})]


def test_a_tokenizers_own_response_template_is_used():
    encoder = published("qwen2_5")
    calls = {"open": "<use>", "close": "</use>", "repeats": True, "content": "json"}
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>", "content": "text"}}
    encoder.tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    assert ToolCallParser(encoder.renderer).parse('So<use>{"name": "look"}</use><|im_end|>') == (
        "So",
        [ToolCall("look", {})],
    )
    assert ToolCallParser(encoder.renderer).parse("<use>{</use><|im_end|>")[1][0].error
