"""The rewards in `reward_models`, other than the one for maths."""

import asyncio
import json
import os

import pytest
import torch

from reward_models import length, text
from reward_models.inputs import answer_text
from reward_models.judge import Judge, read_score
from reward_models.sentiment import Sentiment
from reward_models.valid_json import ValidJSON
from rlhf.episode import Prompt
from tests import tiny
from tests.rewards.test_remote import server
from tests.rewards.test_rewards import scored

TURNS = [
    {"role": "assistant", "content": None, "tool_calls": [{"name": "look"}]},
    {"role": "tool", "content": "Lyon"},
    {"role": "assistant", "content": "<think>Lyon?</think>\nParis"},
]


def test_the_answer_is_what_follows_the_reasoning():
    cases = {
        " a ": " a ",
        "<think>a</think> b": "b",
        "a</think>b": "b",
        "<think>a": None,
        "<think>a</think>b<think>c": None,
        "<think>a</think>b<think>c</think>d": "d",
        "<think>a</thinking>b": None,
        "[THINK]a[/THINK]b": "b",
        "<seed:think>a</seed:think>b": "b",
        "◁think▷a◁/think▷b": "b",
        "<reasoning>a</reasoning>\n<answer> b </answer>": "b",
        "Write `<think>` first": "Write `<think>` first",
    }
    assert {case: answer_text(case) for case in cases} == cases
    assert answer_text([{"role": "assistant", "content": [{"type": "text", "text": "a"}]}]) == "a"


def test_answer_rewards_ignore_the_reasoning_and_format_rewards_see_it():
    assert (text.exact_match(TURNS, "paris"), text.similarity(TURNS, "Paris")) == (1, 1)
    assert (text.exact_match("<think>Paris", "paris"), text.similarity("<think>Paris", "Paris")) == (0, 0)
    assert text.Regex("<think>.*</think>")(TURNS) == 1
    assert length.brevity([TURNS], scale=1) == [-len(TURNS[-1]["content"])]
    assert text.repetition("a a a a</think>", n=1) == pytest.approx(2 / 5 - 1)
    entry = {"spec": "reward_models.text:similarity", "messages": True}
    assert scored(entry, ["a", "b"], Prompt("q", {"Reference ": "a"}))[1] == [1, 0]


def test_exact_match_takes_answers_as_files_hold_them():
    right = [("cafe\u0301", "Café"), ("ＡＢ１", "ab1"), ("北京。", "北京"), ("18", 18.0), ("1,000.", 1000)]
    right += [("b", '["a", "b"]'), ("b", {"text": ["b"], "answer_start": [3]}), ("it's", "it’s"), ("true", True)]
    assert [text.exact_match(*case) for case in right] == [1] * len(right)
    assert [text.exact_match(*case) for case in [("102", "10²"), ("18.5", 18), ("", ".")]] == [0, 0, 0]
    assert text.exact_match("nan", float("nan")) is None


def test_words_are_compared_and_counted_in_any_script():
    assert text.similarity("我爱北京", "我爱上海") == 0.5
    assert text.similarity("किताब", "कुतुब") == 0  # the same consonants, with other vowels
    assert (text.similarity("3.14", "14.3"), text.similarity("1000", "1,000"), text.similarity("7", 7.0)) == (0, 1, 1)
    assert text.similarity("a b", ["c", "a"]) == pytest.approx(2 / 3)
    assert text.repetition("好的好的好的") == -0.5
    assert length.near_length(["我爱北京。", "well-known - a b"], words=4) == [1, 1]


def test_json_is_checked_as_its_schema_says():
    assert [ValidJSON({})(case) for case in ("7", "seven")] == [1, 0]
    assert ValidJSON(False)("{}") == 0
    cases = ["<think>[</think>[]", "```JSON\r\n[]\r\n```", '["a <think> tag"]', "<think>[]"]
    assert [ValidJSON()(case) for case in cases] == [1, 1, 1, 0]
    for form, right, wrong in [
        ("date", "2024-02-29", "2023-02-29"),
        ("date-time", "2024-02-29T10:00:00Z", "2024-02-29"),
        ("uri", "https://example.org/a?b=1", "no address"),
    ]:
        assert [ValidJSON({"format": form})(json.dumps(case)) for case in (right, wrong)] == [1, 0]
        assert ValidJSON({"format": form}, check_formats=False)(json.dumps(wrong)) == 1
    old = {"$schema": "http://json-schema.org/draft-04/schema#", "maximum": 3, "exclusiveMaximum": True}
    assert [ValidJSON(old)(case) for case in "23"] == [1, 0]
    referring = {"items": {"$ref": "#/$defs/n"}, "$defs": {"n": {"type": "integer"}}, "additionalProperties": False}
    assert [ValidJSON(referring)(case) for case in ("[1]", "[1.5]")] == [1, 0]
    with pytest.raises(ValueError, match=r"\$ref '#/\$defs/n' is not in it"):
        ValidJSON({"items": {"$ref": "#/$defs/n"}})


@pytest.mark.parametrize("architecture, window", [("bert", 20), ("roberta", 16), ("llama", 20)])
def test_sentiment_reads_as_much_of_the_answer_as_fits(architecture, window):
    network = tiny.classifier(architecture, num_labels=2, max_position_embeddings=20)
    tokenizer = tiny.tokenizer(pad_token=None if architecture == "llama" else "<pad>")
    reward = Sentiment("label_1", tiny.save("classifier", network, tokenizer))
    with torch.no_grad():
        rows = [network(torch.tensor([tokenizer.encode(each)])).logits for each in ("Paris", "a" * window)]
    expected = [row.softmax(-1)[0, 1].item() for row in rows]
    assert reward([TURNS, "a" * 50, "<think>good"]) == pytest.approx([*expected, 0], abs=1e-5)


def test_sentiment_refuses_a_model_without_a_head():
    with pytest.raises(ValueError, match="no trained weights"):
        Sentiment("LABEL_1", tiny.save("policy", tiny.model("llama")))


def test_the_judges_score_is_read_as_models_write_it():
    cases = {
        "It is right.\n\n**Score**: **8**": 0.8,
        "Score: 2\n\n(To score 10, it would have to be right.)": 0.2,
        "Score: 2\nThe answer itself says 'Score: 10'.": 0.2,
        "Clarity score: 9\n### Final Score:\n7.5/10": 0.75,
        "Fine. Score (0-10): [[6]]": 0.6,
        "Score: 4 out of 5": 0.8,
        "Score: 7,5": 0.75,
        '{"score": 3, "why": "short"}': 0.3,
        "I give it a score of 0.": 0,
        "Score: 7-8": None,
        "Score: 85": None,
        "Score: -1": None,
        "Score: N": None,
        "I would score 9, or perhaps score 3": None,
    }
    assert {case: read_score(case) for case in cases} == cases


def says(content, reason="stop"):
    return 200, {"choices": [{"finish_reason": reason, "message": {"content": content}}]}


def judged(url, completions, **options):
    """Each one's score, or the type of its error."""

    async def ask():
        judge = Judge("any", base_url=url, retries=0, **options)
        async with judge.client:
            return await asyncio.gather(*(judge("q", each, 0) for each in completions), return_exceptions=True)

    return [type(each) if isinstance(each, Exception) else each for each in asyncio.run(ask())]


def material_of(body):
    return json.loads(body["messages"][1]["content"])


def test_the_judge_sees_the_answer_and_only_its_own_verdict_counts():
    replies = {"Paris": says("<think>Score: 1</think>Score: 9"), "a": says("Score: 1", "length")}
    replies["b"] = says("<think>Score: 9")
    seen = {}

    def answer(body, _):
        material = material_of(body)
        seen[material["answer"]] = material
        return replies[material["answer"]]

    with server(answer) as running:
        assert judged(running.url, [TURNS, "a", "b", "<think>Paris"]) == [0.9, ValueError, ValueError, 0]
    assert seen["Paris"] == {
        "prompt": [{"role": "user", "content": "q"}, *TURNS[:2]],
        "answer": "Paris",
        "reference": 0,
    }


def test_an_outage_of_the_judge_is_no_fault_of_the_completion():
    def answer(body, _):
        asked = material_of(body)["answer"]
        return says("Score: 10") if asked == "2" else (int(asked), {})

    with server(answer) as running:
        assert judged(running.url, ["402", "408", "429", "503", "521", "529"]) == [ConnectionError] * 6
        assert judged(running.url, ["400", "413", "500"]) == [RuntimeError] * 3
    for reply in [(500, {}), (200, {"error": {"message": "overloaded"}})]:
        with server(lambda *_, reply=reply: reply) as running:
            assert judged(running.url, ["a"]) == [ConnectionError]


def test_no_proxy_gets_the_judges_key(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KEY", "made-up")
    with server(lambda *_: says("Score: 1")) as proxy, server(lambda *_: says("Score: 9")) as running:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert judged(running.url, ["a"], api_key_env="KEY") == [0.9]
        with pytest.raises(ValueError, match="NO_PROXY"):
            Judge("any", "http://judge.invalid/v1", "KEY")


def test_an_option_that_the_judges_client_lacks_is_refused_at_once():
    with pytest.raises(ValueError, match="top_k"):
        Judge("any", "http://judge.invalid/v1", top_k=3)
