"""The metrics logger, its reducers, and the filter, against NumPy."""

import json
import math
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.episode import Episode, EpisodeId, Scores
from rlhf.hooks import reducers
from rlhf.hooks.metrics_logger import MetricsLogger
from tests import tiny

NUMBERS = st.one_of(st.floats(-1e12, 1e12), st.sampled_from([math.nan, math.inf, -math.inf]))
# Iterations, each of processes, each of values.
HISTORIES = st.lists(st.lists(st.lists(NUMBERS, max_size=5), min_size=1, max_size=4), min_size=1, max_size=4)
TABLE = reducers.table({"clearing": "rlhf:ClearingEMA"})


def finite(*iterations):
    values = np.array([value for shares in iterations for share in shares for value in share])
    return values[np.isfinite(values)]


def ema(values, coefficient=0.1):
    """In closed form."""
    weights = coefficient * (1 - coefficient) ** np.arange(len(values))[::-1]
    return weights @ values + (1 - coefficient) ** len(values) * values[0]


def lines(history, reduce, **options):
    """Each iteration has a new logger, which gets the last one's state as a resumed run would."""
    state = MetricsLogger(TABLE).state_dict()
    for shares in history:
        main, processes = MetricsLogger(TABLE), [MetricsLogger(TABLE) for _ in shares]
        main.load_state_dict(json.loads(json.dumps(state)))
        for logger, share in zip(processes, shares, strict=True):
            logger.log("x", share[:1], reduce, **options)
            logger.log("x", np.array(share[1:]), reduce, **options)
        main.merge(logger.logged() for logger in processes)
        yield main.reduce()
        state = main.state_dict()


def near(function, values):
    if not len(values):
        return None
    return pytest.approx(function(values), rel=1e-12, abs=1e-12 * np.abs(values).max())


@pytest.mark.parametrize(
    "reduce, function, remembers",
    [
        ("mean", np.mean, False),
        ("sum", np.sum, False),
        ("min", np.min, False),
        ("max", np.max, False),
        ("clearing", ema, False),
        ("ema", ema, True),
        ("lifetime_sum", np.sum, True),
    ],
)
@given(history=HISTORIES, window=st.none() | st.integers(1, 6))
def test_pitfall_14_a_reducer_is_numpy_on_the_finite_values_in_rank_order(reduce, function, remembers, history, window):
    for done, line in enumerate(lines(history, reduce, window=window), 1):
        values = finite(*history[0 if remembers or window else done - 1 : done])[-(window or 0) :]
        assert line == {"x": near(function, values)}


@given(history=HISTORIES)
def test_percentiles_match_numpy_on_the_finite_values(history):
    for shares, line in zip(history, lines(history, "percentiles", percentiles=(0, 37.5, 100)), strict=True):
        assert line == {f"x/p{p}": near(lambda v, p=p: np.percentile(v, p), finite(shares)) for p in (0, 37.5, 100)}


def filter_of(history, **options):
    state = rlhf.MeanStdFilter().state_dict()
    for shares in history:
        connector = rlhf.MeanStdFilter(**options)
        connector.load_state_dict(json.loads(json.dumps(state)))
        connector.update(
            [Episode(EpisodeId(), 0, 0, [], [], scores=Scores(reward=value)) for share in shares for value in share]
        )
        state = connector.state_dict()
    return connector


@given(history=HISTORIES, demean=st.booleans(), destd=st.booleans(), clip=st.none() | st.floats(0.1, 20))
def test_the_filters_mean_and_std_match_numpy(history, demean, destd, clip):
    connector, values = filter_of(history, demean=demean, destd=destd, clip=clip), finite(*history)
    assert connector.count == len(values)
    if not len(values):
        assert connector.reward(0.05, None) == 0.05
        return
    assert (connector.mean, connector.std) == (near(np.mean, values), near(np.std, values))
    if values.std() > max(1e-6 * np.abs(values).max(), 1e-100):
        expected = (values - values.mean() * demean) / (values.std() if destd else 1)
        expected = expected if clip is None else expected.clip(-clip, clip)
        tolerance = 1e-8 * (1 if destd else values.std())
        assert [connector.reward(value, None) for value in values] == pytest.approx(expected, rel=1e-8, abs=tolerance)


def test_equal_rewards_are_not_blown_up():
    assert filter_of([[[0.1] * 7], [[0.1] * 3]]).reward(0.1, None) == pytest.approx(0, abs=1e-15)


def test_a_mean_of_1e9_with_a_spread_of_1_loses_nothing():
    noise = np.random.default_rng(0).normal(size=(50, 3, 20)).round(3)
    history, step = (1e9 + noise).tolist(), np.spacing(1e9)
    connector = filter_of(history)
    assert connector.mean - 1e9 == pytest.approx(noise.mean(), abs=8 * step)
    assert connector.std == pytest.approx(noise.std(), abs=step)
    assert [line["x"] - 1e9 for line in lines(history, "mean")] == pytest.approx(noise.mean((1, 2)), abs=4 * step)


def test_any_kind_of_number_can_be_logged():
    logger = MetricsLogger(TABLE)
    for value in (True, np.float32(2), torch.tensor([[3.0], [4.0]], dtype=torch.bfloat16), None, [5, None], 10**400):
        logger.log("x", value, "sum")
    logger.log("overflow", [1e308, 1e308], "sum")
    assert logger.reduce() == {"x": 15, "overflow": None}


@pytest.mark.parametrize(
    "arguments, options, message",
    [
        (("x", "7"), {}, "Cannot log '7'"),
        (("x", 1, "maen"), {}, "no reducer 'maen'. Did you mean 'mean'"),
        (("x", 1), {"window": 0}, "window"),
        (("x", 1), {"windw": 3}, "cannot be called.*windw"),
        (("x", 1, "ema"), {"coefficient": 2}, "coefficient must be"),
        (("taken", 1, "max"), {}, "logged in two ways"),
    ],
)
def test_a_wrong_call_of_log_is_refused_with_its_cause(arguments, options, message):
    logger = MetricsLogger(TABLE)
    logger.log("taken", 1)
    with pytest.raises(rlhf.UsageError, match=message):
        logger.log(*arguments, **options)


class Lengths(rlhf.Callback):
    def on_episode_end(self, run, episode):
        run.log("tokens_seen", len(episode.actions), "lifetime_sum")
        run.log("median", len(episode.actions), "median")
        run.log("nothing", math.nan)


def test_a_user_adds_a_reducer_and_evaluation_has_its_own_keys():
    result = tiny.train(callbacks=Lengths, reducers={"median": statistics.median}, batch_size=3)
    first, *rest = result.metrics
    assert [line["tokens_seen"] for line in rest] == [line["total_tokens"] for line in rest]
    assert rest[-1]["eval/tokens_seen"] == first["eval/tokens"] + rest[-1]["eval/tokens"]
    assert "tokens_seen" not in first and "eval/median" not in rest[0] and rest[0]["nothing"] is None
    assert rest[0]["median"] in range(1, 9)


def test_a_replaced_reducer_governs_the_timers_and_no_other_metric():
    plain, clearing = (tiny.train(iterations=3, reducers=own).metrics[1:] for own in ({}, {"ema": rlhf.ClearingEMA}))
    assert plain[-1]["time/iteration_ema"] == pytest.approx(ema([line["time/iteration"] for line in plain]))
    assert all(line["time/iteration_ema"] == line["time/iteration"] for line in clearing)
    replaced = tiny.train(iterations=3, reducers={"mean": lambda values: -1}).metrics[1:]
    assert {value for key, value in replaced[-1].items() if key.startswith("time/") and "ema" not in key} == {-1}
    assert tiny.without_times(replaced) == tiny.without_times(plain)
