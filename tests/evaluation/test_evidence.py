"""Pitfall 22: each reward is shown apart, and scores are compared only under the same reward, prompts and start."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
from scipy import stats

import rlhf
from rlhf.cli import main
from rlhf.config.evaluation import EvaluationSettings
from rlhf.episode import Dialogue, Episode, EpisodeId, Failure, Prompt, Scores, TokenStats
from rlhf.evaluation.metrics import check_columns, evaluation_metrics
from rlhf.evaluation.pairing import Pairing, row_scores
from rlhf.evaluation.reward_hacking import EvaluationHistory
from rlhf.evaluation.trials import MetricNames, Trial
from rlhf.metrics import console
from rlhf.metrics.changes import changed_after
from rlhf.metrics.regressions import regressions
from rlhf.metrics.summary import summarise
from rlhf.reports import charts, comparability
from rlhf.reports.run import read
from rlhf.reports.verdict import verdict_of
from rlhf.session.reward_edits import affected_metrics, may_fix_a_reward
from rlhf.session.samples import samples_of
from rlhf.storage.positions import Position, list_checkpoints
from tests import tiny
from tests.old_formats import as_version_1
from tests.reported import evaluation, run_folder

HELD_OUT = [str(number) for number in range(12)]
BROKE, DOWN = Failure("it raised"), Failure("its server is down", blameless=True)


def form(completions, trainer_state):
    return [2.0 * bool(trainer_state.global_step)] * len(completions)


def correct(prompts, trainer_state):
    return [float(not trainer_state.global_step or prompt in HELD_OUT[::2]) for prompt in prompts]


def kept(run="run"):
    return [Position.of(path).iteration for path in list_checkpoints(Path(run, "checkpoints"))]


def best(run="run"):
    shutil.rmtree("best", ignore_errors=True)
    main(["export", run, "--checkpoint", "best", "--output", "best"])
    return json.loads(Path("best/rlhf.json").read_text())["iteration"]


def test_pitfall_22_a_reward_that_falls_under_a_rising_total_is_named_first(model_folder, capsys):
    settings = {"model": model_folder, "reward": [form, correct], "eval_prompts": HELD_OUT, "progress": True}
    result = tiny.train(**settings, output="run")
    low, high = stats.ttest_1samp([0, -1] * 6, 0).confidence_interval()
    gains = [result.after[f"eval/reward/part/correct/gain{end}"] for end in ("", "_low", "_high")]
    assert gains == pytest.approx([-0.5, low, high]) and result.after["eval/reward/gain"] == 1.5
    said = "The reward 'correct' fell by 0.5"
    table, verdict = capsys.readouterr().out, verdict_of(read(Path("run")))
    assert result.warnings[0].startswith(said) and table.startswith(f"warning: {said}")
    assert re.search(r"form +0\.000.* 2\.000", table) and re.search(r"correct \(worse\) +1\.000.* 0\.500", table)
    assert verdict.tone == "bad" and verdict.headline.startswith(said)
    card = Path("run/model/README.md").read_text()
    assert f"## Held-out result\n\n{said}" in card and "| `Reward: form` | 0 → 2 (gain +2) |" in card
    assert tiny.read_lines("run/samples.jsonl")[-1]["parts"] == {"form": 2, "correct": 0}

    found = rlhf.evaluate(result, progress=False)
    assert found.after["eval/reward/part/correct/gain"] == -0.5 and found.warnings[0].startswith(said)


def trials(outcomes, held_out=""):
    """Each is a score, a failure, or the scores of several rewards."""
    made = []
    for row, outcome in enumerate(outcomes):
        episode = Episode(EpisodeId(), row, 0, [], [])
        if isinstance(outcome, Failure):
            episode.scores = Scores(failure=outcome)
        elif isinstance(outcome, dict):
            episode.scores = Scores(0.0, parts=outcome)
        else:
            episode.scores = Scores(float(outcome))
        made.append(Trial(held_out, Prompt(f"{held_out} {row}"), episode))
    return made


def lines(before, after, names):
    settings = EvaluationSettings()
    return evaluation_metrics(before, names, {}, settings), evaluation_metrics(
        after, names, row_scores(before, names), settings
    )


@pytest.mark.parametrize("weight, change, said", [(1, -1, "fell"), (1, 1, ""), (-2, 1, "rose"), (-2, -1, "")])
def test_worse_follows_the_weight_and_a_reward_is_paired_where_it_applies(weight, change, said):
    before = trials([{"a": 0.0, "b": 5.0}] * 4 + [{"a": 0.0}] * 6)
    after = trials([{"a": 0.0, "b": 5.0 + change}] * 4 + [{"a": 0.0}] * 6)
    first, last = lines(before, after, MetricNames(["a", "b"], [], [1, weight]))
    assert (last["reward/part/b/gain"], last["reward/part/b/prompts"]) == (change, 4)
    assert [f"{said} by 1 (on each of 4 prompts)" in fall.text for fall in regressions(first, last)] == [True] * bool(
        said
    )


def test_a_metric_that_a_reward_returns_is_not_taken_for_its_gain():
    same = trials([{"a": 0.0, "b": 1.0, "b/gain": -7.0}] * 4)
    first, last = lines(same, same, MetricNames(["a", "b"], [], [1, 1]))
    assert (last["reward/part/b/gain"], last["reward/part/b/own_gain"]) == (0, -7) and not regressions(first, last)


def test_a_fall_on_one_set_is_not_hidden_by_a_rise_on_another():
    def both(old, new):
        return trials([{"a": 0.0, "b": old}] * 5, "old") + trials([{"a": 0.0, "b": new}] * 5, "new")

    (fall,) = regressions(*lines(both(1.0, 0.0), both(0.0, 1.0), MetricNames(["a", "b"], [], [1, 1])))
    assert fall.text.startswith("The reward 'b' fell by 1 on the set 'old'")


@pytest.mark.parametrize(
    "before, after, gain, merit",
    [
        ([0, 0, 1, 1], [1, 1, 1, BROKE], 1 / 4, 3 / 4),  # the one that broke its grader counts as the worst, 0
        ([0, 0, 1, 1], [1, 1, 1, DOWN], 2 / 3, 1 / 2 + 2 / 3),  # a blameless one gains as the others do
        ([BROKE, 0, 1, 1], [1, 0, 1, 1], 1 / 4, 3 / 4),
        ([0, 0, 1, 1], [BROKE, BROKE, 1, 1], 0, 1 / 2),  # the survivors' mean has doubled
        ([0, 0, 1, 1], [1, BROKE, BROKE, BROKE], None, None),
        ([0, 0, 1, 1], [1, DOWN, DOWN, DOWN], None, None),
        ([9, 9, 1, 1], [9, 9], 0, 5),  # the duration `auto` sampled only the easy prompts
    ],
)
def test_survivors_and_easy_prompts_show_no_gain(before, after, gain, merit):
    names = MetricNames(["r"])
    assert lines(trials(before), trials(after), names)[1]["reward/gain"] == pytest.approx(gain)
    assert Pairing(trials(after), "reward", row_scores(trials(before), names)).merit() == pytest.approx(merit)


def test_a_mostly_invalid_evaluation_neither_stops_the_run_nor_is_the_best(model_folder):
    def reward(prompts, trainer_state):
        scores = {0: [0.0] * 12, 1: [1.0] + [math.nan] * 11, 2: [0.5] * 12, 3: [0.25] * 12}[trainer_state.global_step]
        return [scores[int(prompt)] if prompt in HELD_OUT else float(len(prompt)) for prompt in prompts]

    settings = {"reward": reward, "eval_prompts": HELD_OUT, "evaluation.every": 1, "stop_when.reward": 0.9}
    assert not tiny.train(model=model_folder, output="run", iterations=3, **settings).stopped and best() == 2


def write_reward(name, by_step):
    source = f"def score(prompts, trainer_state):\n    return [{by_step}[trainer_state.global_step]] * len(prompts)\n"
    Path(f"{name}.py").write_text(source)
    return {"spec": f"{name}.py:score", "name": name}


def test_pitfall_22_scores_under_an_edited_reward_are_compared_only_with_each_other(model_folder):
    rewards = [write_reward("edited", [50.0, 90.0, 70.0]), write_reward("same", [0.0, 0.0, 0.0, 1.0, 1.0, 1.0])]
    settings = {"model": model_folder, "output": "run", "reward": rewards, "eval_prompts": HELD_OUT}
    settings |= {"evaluation.every": 1, "checkpoint.keep": 1, "stop_when.no_gain": 2}
    tiny.train(**settings, iterations=2)
    write_reward("edited", [0.0, 0.0, 0.0, 1.0, 3.0, 2.0])
    tiny.train(**settings, iterations=3, allow_reward_edit=True)
    result = tiny.train(**settings, iterations=5)
    assert not result.stopped and best() == 4 and kept() == [1, 4, 5]
    for key in ("reward/mean", "reward/part/edited", "reward/part/edited_low"):
        assert result.before[f"eval/{key}"] is None
    assert result.after["eval/reward/gain"] is result.after["eval/reward/part/edited/gain"] is None
    assert (result.before["eval/reward/part/same"], result.after["eval/reward/part/same/gain"]) == (0, 1)
    assert sum("reward[0] changed" in text for text in result.warnings) == 1
    assert not any("fell" in text for text in result.warnings)
    card = Path("run/model/README.md").read_text()
    assert "was changed on a resume" in card and "50 →" not in card
    run = read(Path("run"))
    assert not any("clearly better" in text for text in verdict_of(run).advice)
    curves = charts.sections([run])["Learning"][0]["curves"]
    assert [curve["x"] for curve in curves] == [[1, 2], [3, 4, 5], [0, 1, 2], [3, 4, 5]]


def test_an_edited_environment_or_judge_voids_only_what_it_scores():
    before = trials([0, 1, 2])
    for trial in before:
        trial.episode.scores = trial.episode.scores._replace(judges={"j": 1.0})
    for name, left in (("the code of evaluation.judges[0]", {"reward"}), ("the code of environment", set())):
        history = EvaluationHistory()
        history.add(0, before, MetricNames(["r"], ["j"]), is_first=True)
        for what in affected_metrics(name, ["r"]):
            history.change(what, 0)
        assert {"reward", "judge/j"} & history.baseline.keys() == left
    assert not affected_metrics("the code of algorithm", ["r"]) and not may_fix_a_reward("the code of algorithm")


def test_a_changed_evaluator_is_not_compared_with_the_old_one(model_folder):
    def train(evaluator, iterations):
        evaluation = {"every": 1, "built_in": False, "evaluators": evaluator}
        return tiny.train(model=model_folder, output="run", iterations=iterations, evaluation=evaluation)

    train(lambda policy: {"reward/mean": 100 + policy.iteration, "own": 1}, 1)
    result = train(lambda policy: {"reward/mean": -policy.iteration, "own": 2}, 3)
    assert result.before == {"eval/reward/mean": None, "eval/own": None} and best() == 2


@pytest.mark.parametrize(
    "key, changes_with",
    [
        ("news/reward/mean_low", {"reward"}),
        ("by/topic/text/reward/part/a/gain", {"reward/part/a"}),
        ("reward/part/a_high", {"reward/part/a"}),
        ("reward/part/ab", set()),
        ("judge/j/mean", {"judge"}),
        ("pass@2", {"reward", "pass_score"}),
        ("news/length/mean", set()),
        ("text/own", {"reward", "evaluators"}),
    ],
)
def test_an_edit_voids_only_the_metrics_that_depend_on_it(key, changes_with):
    causes = ("episodes", "reward", "reward/part/a", "judge", "evaluators", "pass_score")
    assert {cause for cause in causes if changed_after(key, {cause: 3}) == 3} == {"episodes", *changes_with}


@pytest.mark.parametrize("has_merits", [True, False])
def test_a_cut_log_loses_no_best_checkpoint(model_folder, has_merits):
    evaluation = {"every": 1, "built_in": False, "evaluators": lambda policy: {"reward/mean": policy.iteration == 2}}
    settings = {"model": model_folder, "output": "run", "evaluation": evaluation, "checkpoint.keep": 1}
    tiny.train(**settings, iterations=3)
    if not has_merits:
        as_version_1("run")
        assert best() == 2
    log = Path("run/metrics.jsonl")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:2]))
    tiny.train(**settings, iterations=4)
    assert 2 in kept()
    if has_merits:
        assert best() == 2
    else:
        with pytest.raises(SystemExit, match="2"):
            best()


def test_runs_share_a_chart_only_under_the_same_reward_prompts_and_start(model_folder):
    def run(name, **settings):
        settings = {"model": model_folder, "reward": "r.py:score", "iterations": 1} | settings
        return read(tiny.train(**settings, output=name).output)

    write_reward("r", [0.0, 1.0])
    runs = [run("a"), run("b", seed=1, learning_rate=0.1), run("c", eval_prompts=HELD_OUT)]
    write_reward("r", [5.0, 6.0])
    runs.append(run("d"))
    assert [comparability.differences(runs[0], other) for other in runs[1:]] == [[], ["held-out prompts"], ["reward"]]
    titles = [chart["title"] for chart in charts.sections(runs)["Learning"] if "KL" not in chart["title"]]
    assert titles == ["Reward: a, b", "Reward: c", "Reward: d"]
    for name in "acd":
        Path(name, "fingerprints.json").unlink()
    first, *others = (read(Path(name)) for name in "acd")
    assert [comparability.differences(first, other) for other in others] == [["held-out prompts"], ["reward"]]


def test_a_fall_is_found_in_a_log_without_paired_gains():
    def parts(form, rude):
        means = {"reward/part/form": form, "reward/part/rude": rude}
        ends = (("", 0), ("_low", -0.1), ("_high", 0.1))
        return {key + end: value + shift for key, value in means.items() for end, shift in ends}

    logged = [evaluation(0, 0, **parts(0, 0.2)), evaluation(9, 0.6, 0.6, **parts(1, 0.6))]
    verdict = verdict_of(read(run_folder("run", logged, reward=[{"spec": "f"}, {"spec": "r", "weight": -1}])))
    assert verdict.headline.startswith("The reward 'rude', whose weight is negative, rose by 0.4 (from 0.2 to 0.6).")


def test_no_episode_bloats_the_samples():
    huge, call = "start" + "x" * 1_000_000 + "end", {"function": {"name": "f", "arguments": list(range(100_000))}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": huge}]
    messages += [{"role": "user", "content": "short"}] * 10_000
    texts = {
        "completion": huge,
        "raw_completion": huge + "!",
        "observations": [huge],
        "dialogue": Dialogue(messages=messages),
    }
    episodes = [
        Episode(
            EpisodeId(),
            0,
            0,
            [9] * 50_000,
            [True] * 50_000,
            stats=TokenStats(kls=[0.1] * 50_000),
            scores=Scores(**outcome),
            **texts,
        )
        for outcome in ({"score": 1.0, "parts": {f"r/{n}": 0.0 for n in range(50_000)}}, {"failure": Failure(huge)})
    ]
    valid, invalid = samples_of(episodes, "eval", tiny.tokenizer())
    assert len(json.dumps([valid, invalid, summarise(episodes, ["r"])])) < 200_000
    assert valid["prompt"] == f"start{'x' * 7995}[… 984,008 characters cut …]{'x' * 7997}end"
    assert valid["tokens"][-1] == "[… 45,904 tokens cut …]" and len(valid["tokens"]) == len(valid["token_kls"])
    assert "[… 9,938 messages cut …]" in console.transcript(valid) and valid["messages"][-1]["content"] == "short"


def test_a_column_of_many_values_is_refused_before_it_is_read_to_its_end():
    prompts = [Prompt("p", {"id": number}) for number in range(101)] + [None]
    with pytest.raises(rlhf.UsageError, match="over 100 values"):
        check_columns({"": prompts}, EvaluationSettings(by=["id"]))


def test_odd_values_of_a_column_make_short_keys_that_can_be_written(capsys):
    rows = [{"prompt": f"p{n}", "topic": topic} for n, topic in enumerate(["\ud83d", "x" * 9999, "x" * 9999 + "y"])]
    tiny.Path("held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    after = tiny.train(eval_prompts="held.jsonl", evaluation={"by": "topic"}, progress=True).after
    groups = [key.encode() for key in after if key.startswith("eval/by/") and key.endswith("/episodes")]
    assert len(groups) == 3 and max(map(len, groups)) < 200


def test_the_table_leaves_most_of_many_metrics_to_the_files(capsys):
    line = {f"eval/own{number}": 1.0 for number in range(20_000)}
    console.print_result(line, line, [], [])
    assert "and 19,950 more" in capsys.readouterr().out
