"""Rewards for spans and steps of a completion."""

import math
import random

import pytest

import rlhf
from rlhf.chat.completions import CompletionDecoder
from tests import dialogues, tiny
from tests.dialogues import ending, going, replying


def rolled_out(result, *script, **overrides):
    settings = {"prompts": ["hi"], "batch_size": 1, "stop": [], "max_new_tokens": 40, "iterations": 2}
    return dialogues.rolled_out(script, **settings | {"reward": lambda completion: result} | overrides)[0][0]


def paid(episode):
    return {action: reward for action, reward in enumerate(tiny.token_rewards([episode])[0]) if reward}


def test_a_span_is_paid_at_the_token_that_completes_it():
    episode = rolled_out({"score": 1, "spans": [(0, 1, 0.5), (1, 3, -2), (2, 3, 0.25), (3, 4, None)]}, "ab€d<end>")
    assert (paid(episode), episode.score) == ({0: 0.5, 4: -1.75, 6: 1}, -0.25)  # the euro sign is three tokens


def test_steps_are_found_in_order_and_weighted():
    reward = {"spec": lambda completions: [{"steps": [("so", 1), ("so", 2)]}], "weight": 3}
    assert paid(rolled_out(None, "so, so.<end>", reward=reward)) == {1: 3, 5: 6}


def test_steps_reach_earlier_turns_and_spans_are_of_the_last():
    twice = replying(going("two", 10), ending(10, "two"))
    result = {"steps": [("one", 1), ("two", 2)], "spans": [(0, 1, 4)]}
    assert paid(rolled_out(result, "one<end>", "a two<end>", environment=twice)) == {2: 1, 3: 10, 4: 4, 8: 2, 9: 10}


def test_connectors_move_no_span_and_change_the_sum():
    connectors = [rlhf.StripReasoning("<", ">"), rlhf.ClipReward(high=1.5)]
    assert paid(rolled_out({"spans": [(0, 1, 2)]}, "<a> ab<end>", connectors=connectors)) == {4: 2, 6: -0.5}


def test_a_step_that_is_not_there_is_paid_at_the_end(caplog):
    def elsewhere(completion):
        return {"steps": [("z", 2)]}

    assert paid(rolled_out(None, "ab<end>", reward=elsewhere)) == {2: 2} and "not in the text" in caplog.text


@pytest.mark.parametrize("other", [None, 3, ["first", "second"]])
def test_an_unrelated_steps_key_hides_no_span(other):
    assert paid(rolled_out({"spans": [(0, 1, 5)], "steps": other, "score": 1}, "ab<end>")) == {0: 5, 2: 1}


def test_a_batch_may_give_a_dict_of_lists():
    result = {"spans": [[(0, 1, 5)]], "score": [1]}
    assert paid(rolled_out(None, "ab<end>", reward=lambda completions: result)) == {0: 5, 2: 1}


@pytest.mark.parametrize("result", [{"steps": {"ab": 5}}, {"spans": {(0, 1, 5)}}, {"span": [(0, 1, 5)]}])
def test_spans_in_another_form_are_refused(result):
    with pytest.raises(rlhf.UsageError, match="Return a list, under 'spans'"):
        rolled_out(result | {"score": 1}, "ab<end>")


def test_a_bad_span_is_invalid_or_a_mistake():
    assert "nan" in rolled_out({"spans": [(0, 1, math.nan)]}, "ab<end>").failure.cause
    with pytest.raises(rlhf.UsageError, match="a completion of 2 characters"):
        rolled_out({"spans": [(0, 3, 1)]}, "ab<end>")


@pytest.mark.parametrize("algorithm, expected", [("ppo", [1, 1, 0, 0]), ("rloo", [0, 0, 0, 0])])
def test_ppo_credits_only_the_actions_up_to_a_span(algorithm, expected):
    """Two episodes have the same total, one early and one late."""
    results = [{"spans": [(0, 2, 1)]}, 1]
    settings = {
        "batch_size": 2,
        "group_size": 2,
        "stop": [],
        "lam": 1,
        "whiten_advantages": False,
        "algorithm": algorithm,
    }
    batch, _ = tiny.next_batch(dialogues.trainer(["abc<end>"], **settings, reward=lambda completions: results))
    assert (batch.advantages[0] - batch.advantages[0, -1]).tolist() == pytest.approx(expected)
    assert algorithm != "ppo" or batch.returns.tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]


def test_spans_of_a_long_completion_decode_each_token_a_few_times(monkeypatch):
    decode, decoded = CompletionDecoder._decode, []
    monkeypatch.setattr(CompletionDecoder, "_decode", lambda self, ids: decoded.append(len(ids)) or decode(self, ids))
    text = "".join(random.Random(0).choices("ab é€😀", k=900))
    spans = [(place, place + 1, place + 1) for place in range(0, len(text), 3)]
    episode = rolled_out({"spans": spans}, text + "<end>", max_new_tokens=1990)
    # A token is a byte.
    assert paid(episode) == {len(text[:end].encode()) - 1: score for _, end, score in spans}
    assert sum(decoded) < 60 * len(text.encode())
