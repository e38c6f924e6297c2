import asyncio
import math
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import rlhf
from reward_models.length import brevity, near_length
from rlhf.config.rewards import RewardSettings
from rlhf.config.runtime import RuntimeSettings
from rlhf.episode import Episode, EpisodeId, Prompt
from rlhf.rewards.scorer import Scorer
from rlhf.runtime.processes import Runtime
from tests import tiny


def scored(reward, completions, prompt=None, precision="fp32", **settings):
    """The episodes, and the reward that each is trained on (None if it is left out)."""
    settings = RewardSettings(reward=reward, **settings)
    scorer = Scorer(settings, False, 4096, False, Runtime(RuntimeSettings(device="cpu", precision=precision)))
    prompt = prompt or Prompt("question", {"answer": "007"}, "p.jsonl, line 1")
    scorer.adapt_to([[prompt]])
    episodes = [
        Episode(EpisodeId(0, 0, row), 0, row, [1, 2, 3], [False, True, True], "length" if "cut" in text else None, text)
        for row, text in enumerate(completions)
    ]
    row = {"observations": [prompt.content], "columns": prompt.columns, "origin": prompt.origin}
    episodes = [replace(episode, **row) for episode in episodes]
    for episode, scores in zip(episodes, scorer.score(episodes), strict=True):
        episode.scores = scores
    trained = tiny.token_rewards(episodes, on_invalid_reward=settings.on_invalid_reward)
    return episodes, [rewards and rewards[-1] for rewards in trained]


def fail(kind):
    if kind == "exception":
        raise KeyError("oops")
    if kind == "exit":
        sys.exit()
    if kind == "test failed":
        pytest.fail("it is no Exception")
    if kind == "down":
        raise OSError("cannot connect") from ConnectionRefusedError()
    if kind == "hung up":
        raise ConnectionResetError
    return {"nan": math.nan, "inf": math.inf, "-inf": -math.inf, "huge": 10**400}.get(kind)


def grader(completions):
    return [float(text) if text.isdigit() else fail(text) for text in completions]


TO_BLAME = ["nan", "inf", "-inf", "huge", "exception", "exit", "test failed", "hung up", "stall"]


def entry(kind):
    def grader_that_stalls(completions):  # it travels by value, so its process need not import these tests
        return [float(text) if text.isdigit() else threading.Event().wait() for text in completions]

    return {"spec": grader_that_stalls, "timeout": 0.5} if kind == "stall" else grader


@pytest.mark.parametrize("kind", TO_BLAME)
def test_pitfall_8_a_failure_gets_the_lowest_valid_score(kind):
    episodes, rewards = scored(entry(kind), ["5", kind, "3"])
    assert [episode.score for episode in episodes] == [5, None, 3]
    assert rewards == [5, 3, 3]
    assert "grader" in episodes[1].failure.cause


@pytest.mark.parametrize("kind", [*TO_BLAME, "none", "down"])
def test_pitfall_8_failures_on_all_rows_leave_nothing_to_train_on(kind):
    assert scored(entry(kind), [kind, kind])[1] == [None, None]


def test_pitfall_8_only_the_blameless_are_excluded():
    assert scored(grader, ["5", "none", "nan", "3"])[1] == [5, None, 3, 3]
    assert scored(grader, ["exception", "down", "3"])[1] == [3, None, 3]
    assert scored(grader, ["5", "none", "nan", "3"], on_invalid_reward="floor")[1] == [5, 3, 3, 3]
    assert scored(grader, ["5", "none", "nan", "3"], on_invalid_reward="exclude")[1] == [5, None, None, 3]
    with pytest.raises(rlhf.UsageError, match=r"p.jsonl, line 1.*KeyError.*test_rewards.py:\d+"):
        scored(grader, ["5", "exception"], on_invalid_reward="raise")


def test_pitfall_8_none_means_that_one_reward_does_not_apply():
    rewards = [{"spec": grader, "weight": 2}, {"spec": lambda completions: [10] * len(completions), "name": "ten"}]
    episodes, trained_on = scored(rewards, ["1", "none", "nan"])
    assert [episode.score for episode in episodes] == [12, 10, None]
    assert [episode.parts for episode in episodes[:2]] == [{"grader": 1, "ten": 10}, {"ten": 10}]
    assert trained_on == [12, 10, 10]


def test_breaking_the_grader_never_beats_running_out_of_tokens():
    def reward(completions):
        return [math.nan if text == "bad" else 1 for text in completions]

    assert scored(reward, ["done", "cut", "bad"], missing_eos_penalty=3)[1] == [1, -2, -2]


@pytest.mark.parametrize("result", [[1], [1, 2, 3], 1.0, None, ["1", "2"], [[1, 2], [3, 4]], {"a": 1, "b": 2}])
def test_pitfall_8_a_wrong_count_or_type_is_an_error(result):
    with pytest.raises(rlhf.UsageError, match="returned"):
        scored(lambda completions: result, ["a", "b"])


def test_pitfall_8_a_run_counts_invalid_episodes_and_reports_no_nan(caplog):
    rows = [{"prompt": "p", "kind": kind} for kind in ("4", "nan", "exception", "none", "2", "6", "4", "4")]
    result = tiny.train(prompts=rows, eval_prompts=rows[1:4], reward=lambda kind: grader(kind))
    last = tiny.read_lines(result.output / "metrics.jsonl")[-1]
    assert (last["reward/mean"], last["reward/invalid"], last["update/steps"]) == (4, 3, 1)
    assert (last["eval/reward/mean"], last["eval/reward/invalid"]) == (None, 3)
    assert any("KeyError" in (line["failure"] or "") for line in tiny.read_lines(result.output / "samples.jsonl"))
    assert "KeyError" in caplog.text


def test_pitfall_8_three_bad_iterations_stop_the_run_resumably(model_folder):
    Path("server").write_text("up")

    def reward(completions):
        return tiny.lower_case(completions) if Path("server").exists() else fail("down")

    settings = {"model": model_folder, "reward": reward, "output": "run", "iterations": 9}
    with pytest.raises(rlhf.TrainingError, match=r"3 iterations in a row.*cannot connect.*resume"):
        for line in tiny.trainer(**settings):
            if line["iteration"] == 2:
                Path("server").unlink()
    Path("server").write_text("up")
    lines = tiny.train(**settings).metrics
    assert [line["reward/invalid"] for line in lines[1:]] == [0, 0, 8, 8, 8, 0, 0, 0, 0]


def test_a_run_that_made_no_update_fails_and_saves_no_model():
    with pytest.raises(rlhf.TrainingError, match="no update"):
        tiny.train(reward=lambda completions: [None] * len(completions), output="run")
    assert not Path("run/model").exists()


def test_a_constant_reward_gives_a_warning_and_moves_no_weight(caplog):
    result = tiny.train(reward=lambda completions: [0.1] * len(completions), iterations=3, group_size=2)
    assert "same reward" in caplog.text
    assert not tiny.changed(tiny.weights(tiny.model()), result.model)


def test_a_lazy_reward_that_raises_fails_only_its_row():
    assert scored(lambda completions: map(float, completions), ["2", "x", "1"])[1] == [2, 1, 1]


def test_mixed_data_always_reaches_the_reward_as_messages():
    kinds = set()

    def reward(completions):
        kinds.update(map(type, completions))
        return [0] * len(completions)

    rows = ["a", "b", [{"role": "user", "content": "c"}]]
    tiny.train(tokenizer=tiny.tokenizer(tiny.TEMPLATE), prompts=rows, reward=reward, batch_size=1, iterations=3)
    assert kinds == {list}


def test_a_loaded_model_is_no_reward():
    with pytest.raises(rlhf.UsageError, match="name or folder"):
        scored(tiny.classifier("bert"), ["a"])


@pytest.mark.parametrize("convert", [np.array, torch.tensor, tuple, iter, lambda xs: [torch.tensor(x) for x in xs]])
def test_a_reward_may_return_any_sequence_of_numbers(convert):
    assert scored(lambda completions: convert([True, False]), ["a", "b"])[1] == [1, 0]


def test_a_reward_gets_the_keywords_that_it_takes():
    seen = []

    def everything(**keywords):
        seen.append(keywords)
        return [0]

    def some(completions, solution, bonus, unused=None):
        return [len(completions[0]) + int(solution[0]) + bonus]

    entry = {"spec": some, "columns": {"solution": "answer"}, "kwargs": {"bonus": 100}}
    assert scored([everything, entry], ["ab"])[1] == [109]
    assert all(seen[0].pop(name) for name in ("trainer_state", "log_metric", "log_extra"))
    assert seen == [{"prompts": ["question"], "completions": ["ab"], "completion_ids": [[2, 3]], "answer": ["007"]}]
    with pytest.raises(rlhf.UsageError, match=r"needs 'answers'.*Did you mean 'answer'"):
        scored(lambda answers: answers, ["ab"])


def test_conversations_reach_the_reward_as_messages_that_it_cannot_spoil():
    prompt = Prompt([{"role": "user", "content": "q"}])

    def reward(prompts, completions):
        prompts[0] += completions[0]
        return [prompts == [[{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]]]

    assert scored(reward, ["a"], prompt)[1] == [1] and len(prompt.content) == 1
    assert scored({"spec": reward, "messages": True}, ["a"], Prompt("q"))[1] == [1]


def test_async_rewards_work_inside_a_running_loop_as_in_a_notebook():
    async def slow(completions):
        await asyncio.sleep(60 if "stall" in completions else 0)
        return [len(text) for text in completions]

    async def cell():
        return scored(slow, ["a", "bb"])[1], scored({"spec": slow, "timeout": 0.5}, ["aa", "stall"])[1]

    assert asyncio.run(cell()) == ([1, 2], [2, 2])


def test_a_reward_is_loaded_from_its_spec():
    Path("its_neighbour.py").write_text("BONUS = 4")
    Path("mine.py").write_text("from its_neighbour import BONUS\ndef score(completions): return [BONUS]")
    assert scored(["mine.py:score", "reward_models.length:brevity", partial(brevity, scale=1)], ["aa"])[1] == [1.995]
    for spec, message in [("mine.py:scor", "Did you mean 'score'"), ("no.py:f", "not exist"), ("mine.py", "no func")]:
        with pytest.raises(rlhf.UsageError, match=message):
            scored(spec, ["a"])


def test_near_length_prefers_the_target_length():
    assert near_length(["", "a", "a b", [{"role": "assistant", "content": "a b c d"}]], words=2) == [0, 0.5, 1, 0.5]


def test_log_metric_gives_the_mean_of_its_calls():
    def checked(completions, log_metric):
        for text in completions:
            log_metric("parsed", torch.tensor(text == "a"))
        return [0] * len(completions)

    assert scored(checked, list("abbb"))[0][0].parts["checked/parsed"] == 0.25


def test_a_weight_cannot_take_a_score_past_the_limit():
    episodes, rewards = scored({"spec": grader, "weight": 1e17}, ["2", "100"])
    assert rewards == [2e17, 2e17] and "weight" in episodes[1].failure.cause
    with pytest.raises(rlhf.UsageError, match="Lower the weight"):
        scored({"spec": grader, "weight": 1e30}, ["1"])


def test_a_result_without_an_end_is_invalid(monkeypatch):
    monkeypatch.setattr("rlhf.rewards.timeouts.MOST_LAZY_ITEMS", 10)
    assert "over 10 items" in scored(lambda completions: iter(int, 1), ["a"])[0][0].failure.cause
