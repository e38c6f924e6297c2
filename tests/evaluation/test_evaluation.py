"""Evaluation in the training process: what is sampled, its metrics, the warnings, and stopping."""

import math
import os
import signal
import time
from collections import Counter, defaultdict
from statistics import fmean

import numpy as np
import pytest

import rlhf
from rlhf.episode import Episode, EpisodeId, Prompt, Scores
from rlhf.evaluation import reward_hacking
from rlhf.evaluation.pairing import row_scores
from rlhf.evaluation.statistics import interval
from rlhf.evaluation.trials import MetricNames, Trial
from rlhf.metrics import degradation
from rlhf.metrics.summary import summarise
from tests import tiny

ROWS = [{"prompt": f"held {n}", "topic": "odd" if n % 2 else "even"} for n in range(7)]


class Held(rlhf.Callback):
    def __init__(self):
        self.episodes = defaultdict(list)

    def on_episode_end(self, run, episode):
        if run.evaluating:
            self.episodes[run.iteration].append(episode)
            episode.notes["set"] = run.held_out


def evaluated(settings=None, **evaluation):
    """The result, and the episodes of the first and the last evaluation."""
    held = Held()
    settings = {"eval_prompts": ROWS, "learning_rate": 1e-2, "callbacks": held} | (settings or {})
    result = tiny.train(**settings, evaluation=evaluation)
    return result, held.episodes[0], held.episodes[max(held.episodes, default=0)]


@pytest.mark.parametrize("count, most", [(None, 1), (3, 1), (7, 1), (10, 2), (21, 3)])
def test_a_duration_in_episodes_is_exact_and_even(count, most):
    result, before, after = evaluated(duration=count)
    rows = Counter(episode.prompt_index for episode in after)
    assert result.after["eval/episodes"] == len(after) == (count or 7) and max(rows.values()) == most
    assert result.after["eval/prompts"] == len(rows) == min(count or 7, 7)
    assert [episode.id for episode in before] == [episode.id for episode in after]


@pytest.mark.parametrize("tokens", [8, 9, 50, 77, 200])
def test_a_duration_in_tokens_is_exact(tokens):
    result, _, after = evaluated(duration=tokens, unit="tokens")
    assert result.after["eval/tokens"] == sum(len(episode.actions) for episode in after) == tokens
    whole = [episode for episode in after if episode.ending != "budget"]
    assert whole in (after, after[:-1]) and result.after["eval/episodes"] == len(whole) > 0
    assert result.after["eval/reward/mean"] == pytest.approx(fmean(episode.score for episode in whole))
    assert result.after["eval/reward/invalid"] == 0
    # They are the first episodes of the same sequence, and the last may be cut.
    in_full = {episode.id: episode.actions for episode in evaluated(duration=len(after))[2]}
    assert all(in_full[episode.id][: len(episode.actions)] == episode.actions for episode in after)


def test_the_duration_auto_lasts_as_long_as_the_training_step(monkeypatch):
    clock = [0.0]

    def slow(completions):
        clock[0] += len(completions) if len(completions) == 8 else 1  # a step takes 8 s, and a round of two takes 1
        return tiny.lower_case(completions)

    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock[0])
    lines = tiny.train(eval_prompts=ROWS, reward=slow, evaluation={"every": 1, "duration": "auto"}).metrics
    assert [line["eval/episodes"] for line in lines] == [7, 16, 7]
    lines = tiny.train(
        eval_prompts=ROWS, reward=slow, evaluation={"every": 1, "duration": "auto", "greedy": True}
    ).metrics
    assert [line["eval/episodes"] for line in lines] == [7, 7, 7]


def test_the_metrics_are_those_of_the_episodes():
    def judge(completions, topic):
        return [None if kind == "odd" else len(text) for text, kind in zip(completions, topic, strict=True)]

    result, before, after = evaluated(samples=4, by="topic", judges=judge, pass_score=0.2)
    found = {key.removeprefix("eval/"): value for key, value in result.after.items()}

    def by_row(episodes, value, rows=range(7)):
        return [fmean(value(episode) for episode in episodes if episode.prompt_index == row) for row in rows]

    def gains(value, rows=range(7)):
        return [new - old for old, new in zip(by_row(before, value, rows), by_row(after, value, rows), strict=True)]

    def score(episode):
        return episode.score

    passed = [sum(e.score >= 0.2 for e in after if e.prompt_index == row) for row in range(7)]
    means = {
        "reward/mean": by_row(after, score),
        "reward/gain": gains(score),
        "kl/mean": by_row(after, lambda episode: sum(episode.stats.kls)),
        "length/mean": by_row(after, lambda episode: len(episode.actions)),
        "by/topic/odd/reward/mean": by_row(after, score, [1, 3, 5]),
        "by/topic/even/reward/gain": gains(score, [0, 2, 4, 6]),
        "judge/judge/gain": gains(lambda episode: len(episode.completion), [0, 2, 4, 6]),
    }
    shares = {
        "reward/win_rate": [(gain > 0) + (gain == 0) / 2 for gain in gains(score)],
        "text/truncated": by_row(after, lambda episode: episode.ending == "length"),
        "pass@1": [count / 4 for count in passed],
        "pass@2": [1 - (4 - count) * (3 - count) / 12 for count in passed],
        "pass@4": [count > 0 for count in passed],
    }
    for key, values in (means | shares).items():
        expected = (fmean(values), *interval(values, range(len(values)), key in shares))
        assert (found[key], found[f"{key}_low"], found[f"{key}_high"]) == pytest.approx(expected), key
    assert found["reward/gain"] != 0 and 0 < found["pass@1"] < found["pass@4"]
    assert found["by/topic/odd/judge/judge/mean"] is None and result.before["eval/reward/gain"] is None


def test_named_sets_are_reported_together_and_apart():
    sets = {"small": ROWS[:2], "large": "large.jsonl"}
    tiny.write_prompts("large.jsonl", ["A ", "b", "c", "d"])
    result, _, after = evaluated({"eval_prompts": sets})
    for name, count in (("small", 2), ("large", 4)):
        scores = [episode.score for episode in after if episode.notes["set"] == name]
        assert (result.after[f"eval/{name}/episodes"], len(scores)) == (count, count)
        assert result.after[f"eval/{name}/reward/mean"] == pytest.approx(fmean(scores))
    assert result.after["eval/reward/mean"] == pytest.approx(fmean(episode.score for episode in after))
    assert len(tiny.read_lines(result.output / "eval_prompts.small.jsonl")) == 2


def test_overlap_with_the_training_prompts_is_reported(caplog):
    assert tiny.train(eval_prompts=["new", "To  be", "so"]).after["eval/overlap"] == 2
    assert "2 of 3 held-out prompts are also trained on" in caplog.text and "eval_prompts[1]" in caplog.text


def test_evaluation_has_its_own_sampling_settings():
    result, _, after = evaluated({"stop": []}, temperature=0.3, max_new_tokens=12)
    assert result.after["eval/length/mean"] > 8 >= result.metrics[-1]["length/mean"]
    assert after[0].stats.log_probs == pytest.approx(tiny.stock_log_probs(result.model, after[0], 0.3), abs=1e-4)
    assert not tiny.changed(tiny.weights(evaluated({"stop": []}, every=0)[0].model), result.model)


def test_a_failing_judge_spoils_only_its_own_metrics(caplog):
    def broken(completions, topic):
        return [{"even": 1.0}[kind] for kind in topic]

    after = evaluated({"on_invalid_reward": "raise"}, judges=broken)[0].after
    assert [after[f"eval/{key}"] for key in ("judge/broken/mean", "judge/broken/invalid", "reward/invalid")] == [
        1,
        3,
        0,
    ]
    assert "the judge 'broken' raised KeyError" in caplog.text


def test_an_evaluator_generates_and_scores():
    seen = {}

    def own(policy, scale):
        rows = policy.held_out()
        seen[policy.iteration] = texts = policy.generate(rows, temperature=0, max_new_tokens=5)
        sampled = policy.generate(["same"] * 3) + policy.generate(["same"])
        assert len(set(sampled)) > 2 and policy.score(["a", "b"], ["xy12", ""]) == [0.5, 0]
        return {"own": scale * fmean(policy.score(rows, texts))}

    entry = {"spec": own, "kwargs": {"scale": 2}}
    result, _, after = evaluated(evaluators=entry, greedy=False, max_new_tokens=5)
    greedy, _, expected = evaluated(greedy=True, max_new_tokens=5)
    assert seen[2] == [episode.completion for episode in expected] and len(after) == 7
    assert result.after["eval/own"] == pytest.approx(2 * greedy.after["eval/reward/mean"])


def scripted(rewards):
    """Evaluation settings under which the held-out reward of iteration n is rewards[n]."""
    return {"every": 1, "built_in": False, "evaluators": lambda policy: {"reward/mean": rewards[policy.iteration]}}


def test_an_evaluator_may_take_the_built_in_ones_place(capsys):
    result = tiny.train(evaluation=scripted([0, 9, 1, 2]), iterations=3, checkpoint={"keep": 1}, progress=True)
    assert result.after == {"eval/reward/mean": 2} and "2.000" in capsys.readouterr().out
    assert [path.name[-1] for path in sorted((result.output / "checkpoints").iterdir())] == ["1", "3"]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"evaluation.duration": 0}, "a count above 0, or auto"),
        ({"evaluation": {"duration": 7, "unit": "tokens"}}, r"at least max_new_tokens \(8\)"),
        ({"evaluation": {"samples": 2, "greedy": True}}, "all alike"),
        ({"evaluation.by": "topics", "eval_prompts": ROWS}, "Did you mean 'topic'"),
        ({"evaluation.built_in": False}, "nothing takes its place"),
        ({"evaluation.judges": lambda completions, answer: 0}, "needs 'answer'"),
        ({"evaluation.evaluators": lambda: {}}, r"def evaluator\(policy\)"),
        ({"evaluation.evaluators": lambda policy: 0.5}, "a dict of names and numbers"),
        ({"evaluation.evaluators": lambda policy: {"kl/mean": 0}}, "'kl/mean', which the line has already"),
        ({"evaluation.evaluators": lambda policy: policy.score(["a"], [])}, "a string for each"),
        ({"evaluation.devices": "cuda:9"}, "evaluation.devices is 'cuda:9'"),
        ({"eval_prompts": {"a/b": ["x"]}}, "'a/b' cannot be one"),
        ({"eval_prompts": {"prompt": ["x"]}}, "'prompt' cannot be one"),
        ({"stop_when.reward": 1, "evaluation.every": 0}, "need evaluations"),
        ({"stop_when.no_gain": 1, "evaluation": {"built_in": False, "evaluators": lambda _: {}}}, "held-out reward"),
        ({"connectors": "MeanStdFilter"}, "as rlhf:MeanStdFilter"),
        ({"connectors": rlhf.PromptTemplate("{prompt:d}")}, "cannot be filled in"),
    ],
)
def test_a_mistake_is_refused_before_any_training(settings, message):
    with pytest.raises(rlhf.UsageError, match=message):
        tiny.train(**settings, output="run")
    assert not tiny.Path("run").exists()


def trials(scores, judged):
    episodes = (
        Episode(EpisodeId(), row, 0, [], [], scores=Scores(float(score), judges={"j": float(verdict)}))
        for row, (score, verdict) in enumerate(zip(scores, judged, strict=True))
    )
    return [Trial("", Prompt(f"row {episode.prompt_index}"), episode) for episode in episodes]


@pytest.mark.parametrize(
    "rewards, judged, warns",
    [
        ([1] * 8, [-1, -2] * 4, True),
        ([1] * 8, [-2, 1] * 4, False),
        ([-1] * 8, [-1, -2] * 4, False),
        ([1] * 8, [-1] * 8, True),
    ],
    ids=["apart", "within chance", "both fall", "all alike"],
)
def test_reward_hacking_needs_a_falling_judge_and_a_rising_reward(rewards, judged, warns):
    names = MetricNames(["r"], ["j"])
    start = row_scores(trials([0] * 8, [0] * 8), names)
    assert bool(list(reward_hacking.overoptimisation(trials(rewards, judged), names, start, "then"))) == warns


@pytest.mark.parametrize("fall, least, most", [(0, 0, 0.05), (0.1, 0.95, 1)])
def test_a_level_judge_is_seldom_said_to_fall_however_often_it_is_asked(fall, least, most):
    chance, names = np.random.default_rng(0), MetricNames(["r"], ["j"])

    def warns():
        history = reward_hacking.EvaluationHistory()
        evaluations = (trials([n] * 40, chance.normal(-fall * n, 1, 40)) for n in range(20))
        return any(history.add(n, found, names, n == 0) for n, found in enumerate(evaluations))

    assert least <= fmean(warns() for _ in range(60)) <= most


def test_a_reward_that_applies_to_nothing_gives_a_warning():
    (warning,) = tiny.train(reward=[tiny.lower_case, {"spec": lambda completion: None, "name": "idle"}]).warnings
    assert "'idle' returned None for a whole batch" in warning


def test_a_larger_sample_is_not_taken_for_degraded_text():
    first = dict.fromkeys(degradation.TEXT_METRICS, 0) | {"episodes": 10, "text/distinct_2": 0.9}
    copies = first | {"text/duplicates": 0.8, "text/distinct_2": 0.2}
    assert len(degradation.degradation_warnings(first, copies)) == 2 and not degradation.degradation_warnings(
        first, copies | {"episodes": 50}
    )


def test_a_signal_cuts_an_evaluators_own_code_short(model_folder):
    def slow(policy):
        policy.generate(["a"])
        if policy.iteration:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(20)
            finished.append(True)
        return {}

    finished = []
    with pytest.raises(KeyboardInterrupt):
        tiny.train(model=model_folder, output="run", evaluation={"evaluators": slow})
    assert not finished and tiny.train(model=model_folder, output="run").metrics[-1]["iteration"] == 2


def test_a_run_says_when_a_judge_has_passed_its_peak(capsys):
    class Clock(rlhf.Callback):
        now = 0

        def on_iteration_start(self, run):
            Clock.now = run.iteration

    def judge(completions):
        return [[0, 5, 3][Clock.now] + len(text) / 100 for text in completions]

    settings = {"reward": lambda completions: [Clock.now + len(text) / 100 for text in completions], "progress": True}
    result = tiny.train(
        **settings, eval_prompts=list("ABCDEFGHIJ"), callbacks=Clock, evaluation={"every": 1, "judges": judge}
    )
    (warning,) = result.warnings
    assert "since iteration 1 it has risen by" in warning and "the judge 'judge' has fallen by 2" in warning
    assert f"warning: {warning}" in capsys.readouterr().out


def test_repetition_is_the_share_of_repeated_trigrams():
    def episode(*actions):
        return Episode(EpisodeId(), 0, 0, list(actions), [True] * len(actions))

    metrics = summarise([episode(1, 2, 1, 2, 1, 2), episode(1, 2, 3), episode(1, 2, 3), episode(4)], [])
    assert (metrics["text/repetition"], metrics["text/duplicates"]) == (pytest.approx((2 / 4 + 0 + 0) / 3), 1 / 4)


def repeats(completion_ids):
    return [max(Counter(ids).values()) for ids in completion_ids]


@pytest.mark.parametrize("every", [0, 100])
def test_pitfall_18_a_reward_that_pays_for_repetition_trips_the_warning(every):
    settings = {"stop": [], "iterations": 30, "batch_size": 32, "learning_rate": 5e-3, "kl.coef": 0.0}
    result = tiny.train(reward=repeats, evaluation={"every": every, "samples": 4}, **settings)
    assert sum("trigrams are repeats" in warning for warning in result.warnings) == 1


class StopsAt(rlhf.Callback):
    def __init__(self, event):
        setattr(self, event, lambda run, *_: run.iteration == 3 and run.stop("it is enough"))


@pytest.mark.parametrize(
    "settings, last, reason",
    [
        ({"stop_when.reward": 3, "evaluation": scripted([5, 1, math.nan, 3, 0, 9])}, 3, "reward is 3"),
        ({"stop_when.no_gain": 2, "evaluation": scripted([0, 0, 1, 1, 0, 9])}, 4, "not gained in 2"),
        ({"stop_when": {"no_gain": 2, "min_gain": 0.5}, "evaluation": scripted([0, 0.2, 0.4, 9])}, 2, "not gained"),
        ({"stop_when.tokens": 17, "stop": [], "max_new_tokens": 1}, 3, "24 tokens"),
        ({"stop_when.kl": 1e-3}, 2, "stop_when.kl"),
        ({"stop_when.seconds": 1e-3}, 1, "stop_when.seconds"),
        *(
            ({"callbacks": StopsAt(event), "checkpoint.every": 1}, 3, "it is enough")
            for event in ("on_iteration_start", "on_episode_step", "on_iteration_end", "on_checkpoint_end")
        ),
    ],
)
def test_a_stopped_run_is_a_finished_one(model_folder, settings, last, reason):
    settings = {"model": model_folder, "output": "run", "iterations": 9, "learning_rate": 1e-2} | settings
    result = tiny.train(**settings)
    assert result.metrics[-1]["iteration"] == last and reason in result.stopped
    assert "eval/reward/mean" in result.after and (result.output / "model").is_dir()
    files = tiny.contents("run")
    assert tiny.train(**settings).stopped == result.stopped and tiny.contents("run") == files


def test_a_stopped_run_resumes_when_its_limit_is_raised(model_folder):
    settings = {"model": model_folder, "iterations": 4, "evaluation.every": 1}
    assert tiny.train(**settings, output="run", stop_when={"tokens": 1}).stopped
    assert not tiny.train(**settings, output="run", stop_when={"tokens": 999}).stopped
    assert tiny.outcome("run") == tiny.outcome(tiny.train(**settings).output)


def test_a_rewards_rounding_is_a_tie_and_a_small_true_gain_is_a_win():
    calls = []

    def reward(prompts, **_):
        calls.append(prompts)
        changes = {"a": 1e-7, "b": 1e-7, "c": 0, "d": 1e-3} if len(calls) > 1 else {}
        return [ord(prompt) + changes.get(prompt, 0) for prompt in prompts]

    *_, line = tiny.trainer(reward=reward, eval_prompts=list("abcd"), prompts=["e", "f"], iterations=1)
    assert line["eval/reward/win_rate"] == (0.5 + 0.5 + 0.5 + 1) / 4
