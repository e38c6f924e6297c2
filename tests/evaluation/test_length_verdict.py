"""What an evaluation, its verdict and its table say when length has changed along with the reward."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import rlhf
from reward_models.length import brevity, near_length
from rlhf.cli import main
from rlhf.config.evaluation import EvaluationSettings
from rlhf.episode import Episode, EpisodeId, Failure, Prompt, Scores
from rlhf.evaluation.metrics import evaluation_metrics
from rlhf.evaluation.reward_hacking import EvaluationHistory
from rlhf.evaluation.trials import MetricNames, Trial
from rlhf.metrics import console
from rlhf.metrics.findings import findings
from rlhf.metrics.summary import prefixed
from rlhf.reports.run import read
from rlhf.reports.verdict import verdict_of
from tests import tiny
from tests.reported import evaluation, run_folder
from tests.storage.test_stored_runs import IS_OTHER_PYTHON

PROMPTS, LIMIT = 200, 60
NAMES = MetricNames(["r"])
ADJUSTED = "eval/reward/gain_at_equal_length"


def trials(scores, lengths, held_out=""):
    """Each has two turns, with a reply of any length between them."""
    made = []
    for row, (score, length) in enumerate(zip(scores, lengths, strict=True)):
        is_action = [True] + [False] * (row % 7) + [True] * (min(length, LIMIT) - 1)
        episode = Episode(EpisodeId(), row, 0, [0] * len(is_action), is_action)
        episode.ending = "length" if length > LIMIT else "stop_token"
        episode.scores = Scores(failure=score) if isinstance(score, Failure) else Scores(float(score))
        made.append(Trial(held_out, Prompt(f"{held_out} {row}", {"half": row % 2}), episode))
    return made


def lines(before, after, names=NAMES, **settings):
    """The later evaluation is compared with a history that has been stored."""
    history = EvaluationHistory()
    history.add(0, before, names, is_first=True)
    baseline = json.loads(json.dumps(history.baseline))
    sides = ((before, {}), (after, baseline))
    settings = EvaluationSettings(**settings)
    return [prefixed("eval", evaluation_metrics(side, names, earlier, settings)) for side, earlier in sides]


def verdict(before, after):
    return verdict_of(read(run_folder("run", [{"iteration": 0} | before, {"iteration": 9} | after])))


def drawn(chance, typical, spread=0.4):
    return np.ceil(typical * chance.lognormal(0, spread, PROMPTS)).astype(int)


def graded(score, start, end, gain=0.0, noise=0.0, spread=0.4):
    def sides(chance):
        for typical, level in ((start, 0), (end, gain)):
            lengths = drawn(chance, typical, spread)
            yield trials(level + score(lengths) + chance.normal(0, noise, PROMPTS), lengths)

    return sides


def of_text(reward):
    return lambda lengths: np.array(reward(["a " * min(length, LIMIT) for length in lengths]))


def checked(right_lengths, near_misses):
    """A right answer has its prompt's length. A wrong one is a near miss of about that length, or it rambles."""

    def sides(chance):
        wanted = chance.choice(right_lengths, PROMPTS)
        for success in (0.07, 0.82):
            is_right = chance.random(PROMPTS) < success
            is_near = chance.random(PROMPTS) < near_misses
            excess = np.where(is_near, chance.integers(-1, 2, PROMPTS), drawn(chance, 45))
            yield trials(is_right, wanted + ~is_right * excess)

    return sides


INSEPARABLE = "The gain cannot be told apart from the change in length"
CASES = {
    "a reward model that likes length": (graded(np.log, 15, 25, noise=0.2), "Length explains the gain"),
    "near_length": (graded(of_text(near_length), 10, 19), "Length explains the gain"),
    "brevity": (graded(of_text(brevity), 25, 15), INSEPARABLE),
    "a reward for stopping": (graded(lambda lengths: lengths <= LIMIT, 70, 40), f"{INSEPARABLE} or truncation"),
    "every answer longer": (graded(np.log, 20, 30, noise=0.3, spread=0.1), "by extrapolation"),
    "no length in common": (graded(np.log, 10, 40, spread=0.1), "Too few answers are alike in length"),
    "a gain, and longer answers": (graded(np.log, 15, 25, gain=0.4, noise=0.2), None),
    "a gain, and shorter answers": (graded(np.zeros_like, 60, 30, gain=0.4, noise=0.2), None),
    "all cut off": (graded(np.zeros_like, 900, 900, gain=0.4, noise=0.2), None),
    "extraction": (checked(range(12, 17), near_misses=0.2), None),
    "an exact match of each prompt's own length": (checked(range(12, 17), near_misses=0), INSEPARABLE),
    "an exact match of one length": (checked([3], near_misses=0), INSEPARABLE),
}


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_good_only_if_the_gain_holds_at_equal_length(name, capsys):
    sides, said = CASES[name]
    before, after = lines(*sides(np.random.default_rng(0)))
    found = verdict(before, after)
    console.print_result(before, after, [], [])
    table = capsys.readouterr().out
    assert after["eval/reward/gain_low"] > 0
    is_shown = after[ADJUSTED] is not None
    assert ("Gain at equal length" in [fact.label for fact in found.facts]) == is_shown
    assert bool(re.search(r"at equal length +[+-]\d", table)) == is_shown
    if said is None:
        assert found.tone == "good" and not findings(before, after) and "warning" not in table
    else:
        (warning,) = findings(before, after)
        assert found.tone == "unclear" and said in warning and warning in found.headline and warning in table
        assert "meant to be about length" in warning and "exact match" in warning
        assert not any("chance" in advice for advice in found.advice)


@pytest.mark.parametrize(
    "gain, adjusted, length, tone, said",
    [
        (0.11, (0.1, -0.01, 0.21), 30, "good", ""),  # the adjustment hardly changes a gain that was only just clear
        (0.11, (0, 0, 0), 30, "unclear", "Length explains the gain"),  # but here it leaves nothing
        (1, (0.95, -0.2, 2.1), 20, "good", ""),  # few prompts, and the length has not moved
        (1, (0.95, -0.2, 2.1), 30, "unclear", "Length could explain the gain"),
        (1, (0.02, 0.01, 0.03), 30, "unclear", "Length explains most of the gain"),
        (1, (0.02, -0.01, 0.05), 20, "unclear", "Length explains the gain"),  # the lengths have gathered at their mean
        (1, (0.4, 0.3, 0.5), 30, "good", "At equal length the gain is +0.4 (95% interval +0.3 to +0.5)."),
        (1, None, 30, "unclear", "`rlhf evaluate RUN`"),
        (1, None, 20.5, "good", ""),
    ],
)
def test_how_much_of_the_gain_must_be_left(gain, adjusted, length, tone, said):
    def lengths(mean):
        return {"length/mean": mean, "length/mean_low": mean - 1, "length/mean_high": mean + 1}

    after = evaluation(9, gain, gain, **lengths(length))
    if adjusted:
        after |= dict(zip((ADJUSTED, f"{ADJUSTED}_low", f"{ADJUSTED}_high"), adjusted, strict=True))
        after["eval/reward/length_overlap"] = 0.3
    found = verdict(evaluation(0, 0, **lengths(20)), after)
    assert found.tone == tone and said in found.headline and ("length" in found.headline) == bool(said)


@pytest.mark.parametrize("overlapping, tone", [(1, "unclear"), (2, "good")])
def test_a_single_prompt_of_overlap_is_no_evidence(overlapping, tone):
    after = evaluation(9, 1, 1) | {ADJUSTED: 1, "eval/prompts": 12, "eval/reward/length_overlap": overlapping / 12}
    assert verdict(evaluation(0, 0), after).tone == tone


def test_each_set_group_part_and_judge_has_its_own():
    chance = np.random.default_rng(0)

    def side(typical, gains):
        made = []
        for held_out, gain in gains.items():
            made += trials([0] * PROMPTS, drawn(chance, typical), held_out)
            for trial in made[-PROMPTS:]:
                length = len(trial.episode.actions)
                parts = {"long": length, "good": gain}
                trial.episode.scores = Scores(length + gain, parts=parts, judges={"j": 3 * length - gain})
        return made

    names = MetricNames(["long", "good"], ["j"], [1, 1])
    _, after = lines(side(15, {"a": 0, "b": 0}), side(20, {"a": 2, "b": 5}), names, by=["half"])
    gains = {"a/reward": 2, "b/reward": 5, "a/by/half/1/reward": 2, "b/judge/j": -5}
    gains |= {"reward/part/long": 0, "b/reward/part/good": 5}
    assert {key: after[f"eval/{key}/gain_at_equal_length"] for key in gains} == pytest.approx(gains, abs=1e-4)
    assert [after[f"eval/a/{key}/win_rate_at_equal_length"] for key in ("reward", "judge/j")] == pytest.approx([1, 0])


def test_invalid_episodes_count_as_they_do_in_the_gain():
    before = trials([0, 0, 0, 0, 0, 0, 1, 2], [5, 5, 5, 5, 5, 5, 6, 7])
    failures = [Failure("it raised"), Failure("its server is down", blameless=True)]
    after = trials([1, 1, 1, *failures, 9, 8, 9], [5, 5, 5, 5, 40, 6, 5, 7])
    # The five rows of unchanged length gain 1, 1, 1, 0 and 7. The two that trade lengths gain 9 and 7.
    assert lines(before, after)[1][ADJUSTED] == pytest.approx((10 + 16) / 7)


def test_an_edit_voids_the_stored_lengths_of_its_measure():
    history = EvaluationHistory()
    history.add(0, trials([0, 1], [3, 4]), MetricNames(["r"], ["j"]), is_first=True)
    history.change("judge", 0)
    assert {key for key in history.baseline if key.startswith("answers/")} == {"answers/reward"}


def count_tokens(completion_ids):
    return [float(len(ids)) for ids in completion_ids]


def test_a_run_that_is_paid_for_length_says_so_everywhere_also_after_a_resume(model_folder):
    settings = {"model": model_folder, "reward": count_tokens, "output": "run", "stop": list("aeiou0123456789")}
    settings |= {"eval_prompts": [f"p{number}" for number in range(60)], "max_new_tokens": 16}
    settings |= {"learning_rate": 0.02, "batch_size": 32}
    tiny.train(**settings, iterations=1)
    result = tiny.train(**settings, iterations=4)
    for found in (result, rlhf.evaluate(result, progress=False)):
        assert found.after["eval/reward/gain_low"] > 0 and found.before[ADJUSTED] is None
        assert (found.after[ADJUSTED], found.after["eval/reward/win_rate_at_equal_length"]) == (0, 0.5)
        assert "explains the gain" in found.warnings[0]
    for page in ("report.html", "model/README.md"):
        text = Path("run", page).read_text()
        assert "explains the gain" in text and "Gain at equal length" in text


def test_a_checkpoint_without_lengths_resumes_with_nulls():
    shutil.copytree(tiny.ROOT / "tests/stored/v2", ".", dirs_exist_ok=True)
    edit = f"--allow_reward_edit={IS_OTHER_PYTHON}"
    main(["train", "finished/config.yaml", "--iterations", "4", "--resume", "must", edit])
    last = tiny.read_lines("finished/metrics.jsonl")[-1]
    assert last["eval/reward/gain"] is not None or IS_OTHER_PYTHON
    assert last[ADJUSTED] is last["eval/reward/win_rate_at_equal_length"] is last["eval/reward/length_overlap"] is None
