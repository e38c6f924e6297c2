"""Rewards that were written for other libraries, slow ones, and the ready-made ones."""

import asyncio
import os
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

import rlhf
from reward_models import text
from reward_models.valid_json import ValidJSON
from rlhf.episode import Prompt
from tests import tiny
from tests.rewards.test_rewards import scored

VERL_ROW = {"data_source": "gsm", "reward_model": {"ground_truth": "18"}, "extra_info": {"index": 3}}
CHAT = Prompt([{"role": "user", "content": "q"}], VERL_ROW)


def test_verls_function_gets_one_completion_and_may_return_a_dict():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
        assert (data_source, extra_info["index"]) == ("gsm", 3)
        right = solution_str == ground_truth
        return {"score": right + bonus, "acc": right, "pred": solution_str} if solution_str else -1

    episodes, rewards = scored({"spec": compute_score, "kwargs": {"bonus": 2}}, ["18", "7", ""], CHAT)
    assert rewards == [3, 2, -1] and episodes[0].parts == {"compute_score": 3, "compute_score/acc": 1}


def test_verls_batched_function_may_return_dicts_and_any_answer_column_is_the_ground_truth():
    def batched(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
        return [{"score": a == b} for a, b in zip(solution_strs, ground_truths, strict=True)]

    assert scored(batched, ["007", "7"])[1] == [1, 0]
    with pytest.raises(rlhf.UsageError, match=r"columns: \{ground_truths: answer\}"):
        scored(batched, ["a"], Prompt("q", {"gold": "a"}))
    assert scored({"spec": batched, "columns": {"ground_truths": "gold"}}, ["a"], Prompt("q", {"gold": "a"}))[1] == [1]


@pytest.mark.parametrize("header", ["Answer", "Ground Truth:"])
def test_the_ground_truths_column_may_be_spelled_as_a_header(header):
    def right(solution_str, ground_truth):
        return solution_str == ground_truth

    assert scored(right, ["a", "b"], Prompt("q", {header: "a"}))[1] == [1, 0]


@pytest.mark.parametrize("header", ["target topic", "Target Topic", "Target-topic?"])
def test_a_header_that_is_no_python_name_fills_the_argument_like_it(header):
    def on_topic(completions, target_topic):
        return [text.count(topic) for text, topic in zip(completions, target_topic, strict=True)]

    def one(text, word):
        return text.count(word)

    row = Prompt("q", {header: "a", "Text": "aaa"})
    texts = ["aa", "b"]
    assert scored(on_topic, texts, row)[1] == [2, 0]
    assert scored({"spec": one, "columns": {"word": "Target Topic"}}, texts, row)[1] == [2, 0]
    assert scored(on_topic, texts, Prompt("q", {header: "a", "target_topic": "b"}))[1] == [0, 1]
    with pytest.raises(rlhf.UsageError, match="could be 'target_topic'"):
        scored(on_topic, texts, Prompt("q", {header: "a", "TARGET TOPIC": "b"}))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_openrlhfs_function_gets_the_text_as_the_model_read_it(shape):
    seen = []

    def reward_func(queries, prompts, labels, **kwargs):
        seen.append((queries, prompts, labels))
        reward = torch.full(shape, float(len(queries[0])))
        return {"rewards": reward, "scores": reward / 100, "extra_logs": {"double": 2 * reward}}

    rows = [{"prompt": "hi", "label": "L"}]
    result = tiny.train(reward=reward_func, prompts=rows, eval_prompts=rows, tokenizer=tiny.tokenizer(tiny.TEMPLATE))
    (query,), prompts, labels = seen[0]
    assert (prompts, labels) == (["<bos>user:hi<end>assistant:"], ["L"]) and query.startswith(prompts[0])
    assert (
        result.before["eval/reward/part/reward_func/double"] == 2 * result.before["eval/reward/mean"] == 2 * len(query)
    )


def test_trls_function_gets_the_step_and_may_log():
    def scheduled(completions, **kwargs):
        kwargs["log_metric"]("steps", kwargs["trainer_state"].max_steps)
        kwargs["log_extra"]("column", completions)
        return [kwargs["trainer_state"].global_step] * len(completions)

    lines = tiny.train(reward=scheduled).metrics
    assert [line["reward/mean"] for line in lines[1:]] == [0, 1] and lines[2]["eval/reward/mean"] == 2
    assert lines[1]["reward/part/scheduled/steps"] == 2


def test_a_factory_or_a_class_makes_the_reward():
    def get_reward(limit, scale=2):
        return lambda completion_ids, **kwargs: [scale * (limit - len(ids)) for ids in completion_ids]

    assert scored({"spec": get_reward, "kwargs": {"limit": 5}}, ["a"])[1] == [6]
    with pytest.raises(rlhf.UsageError, match=r"Cannot make the reward 'Regex'.*unterminated"):
        scored({"spec": "reward_models.text:Regex", "kwargs": {"pattern": "("}}, ["a"])


@pytest.mark.parametrize(
    "reward", [len, lambda text: len(text), lambda completion, answer, prompt: len(completion) + len(answer) - 3]
)
def test_a_plain_function_gets_one_completion_as_text(reward):
    assert scored(reward, ["a", "bcd"], Prompt(CHAT.content, {"answer": "007"}))[1] == [1, 3]


def test_slow_rewards_run_concurrently():
    """None of the seven calls returns until all have begun."""
    meeting = threading.Barrier(7, timeout=60)

    async def awaited(completion):
        await asyncio.get_running_loop().run_in_executor(None, meeting.wait)
        return 1

    def waits(completions):
        meeting.wait()
        return [int(text) for text in completions]

    def on_the_main_thread(completions):
        assert threading.current_thread() is threading.main_thread()
        return waits(completions)

    rewards = [on_the_main_thread, awaited, {"spec": waits, "concurrency": 2, "weight": 10}]
    assert scored(rewards, ["1", "2", "3", "4"])[1] == [12, 23, 34, 45]


def test_a_timeout_ends_a_stuck_call_and_a_crash_spoils_only_its_episode():
    def grader(completion):
        Path(completion).write_text(str(os.getpid()))
        while completion == "spins":
            pass
        return os._exit(3) if completion == "crashes" else len(completion)

    episodes, rewards = scored({"spec": grader, "timeout": 1}, ["a", "spins", "crashes", "bb"])
    assert rewards == [1, 1, 1, 2] and not psutil.pid_exists(int(Path("spins").read_text()))
    assert "took over 1 s" in episodes[1].failure.cause and "status 3" in episodes[2].failure.cause


def test_a_slow_import_does_not_count_towards_the_timeout():
    Path("slow.py").write_text("import time\ntime.sleep(1)\ndef score(completion): return 1")
    started = time.monotonic()
    assert scored({"spec": "slow.py:score", "timeout": 0.8}, ["a"])[1] == [1] and time.monotonic() > started + 2


def test_the_ready_made_text_rewards_give_the_expected_scores():
    assert [text.Regex(r"\d+")(case) for case in ("a 1", "a")] == [1, 0]
    assert [text.Regex(r"\d+", whole=True)(case) for case in ("a 1", " 12\n")] == [0, 1]
    cases = [(" New  York.", "new york"), ("7", "007"), ("b", ["a", "B"]), ("", ""), ("0", 0)]
    assert [text.exact_match(*case) for case in cases] == [1, 0, 1, None, 1]
    assert text.similarity("the cat, the hat", "The cat sat") == pytest.approx(2 * (2 / 4 * 2 / 3) / (2 / 4 + 2 / 3))
    assert (text.similarity("", "a"), text.similarity("a", None)) == (0, None)
    assert [text.repetition(case) for case in ("a b a b a b", "a b c d", "")] == [-0.5, 0, 0]


def test_the_json_reward_scores_only_valid_json():
    reward = ValidJSON({"type": "object", "required": ["n"], "properties": {"n": {"type": "number"}}})
    cases = {
        '{"n": 1}': 1,
        '```json\n{"n": 1}\n```': 1,
        '{"n": "1"}': 0,
        '{"n": NaN}': 0,
        'So {"n": 1}': 0,
        "[" * 9999: 0,
    }
    assert {case: reward(case) for case in cases} == cases
    assert [ValidJSON()(case) for case in ("[]", "7")] == [1, 0]


def test_the_maths_reward_compares_the_final_answer():
    solution = Prompt("q", {"answer": "2 * 500 = 1000\n#### 1,000"})
    assert scored("reward_models.maths:correct", ["So it is 1000.", "It is 500", ""], solution)[1] == [1, 0, 0]
    assert scored("reward_models.maths:correct", [r"\boxed{\frac{36}{2}}", "17"], CHAT)[1] == [1, 0]
    assert scored("reward_models.maths:correct", ["1"], Prompt("q", {"answer": None}))[1] == [None]


def test_sentiment_is_the_classifiers_probability():
    folder = tiny.save("classifier", tiny.classifier("bert", num_labels=2), tiny.tokenizer(pad_token="<pad>"))
    ready_made = {"spec": "reward_models.sentiment:Sentiment", "kwargs": {"model": folder, "label": "LABEL_1"}}
    built_in = {"spec": f"{folder}#LABEL_1", "kwargs": {"layout": "completion"}}
    assert scored(ready_made, ["good", "not so good"])[1] == pytest.approx(
        scored(built_in, ["good", "not so good"])[1], abs=1e-5
    )
