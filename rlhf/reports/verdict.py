"""This says in words whether a run has worked, and what to try if it has not."""

import math
import re
from collections.abc import Iterator
from statistics import fmean, median
from typing import Literal, NamedTuple

from rlhf.metrics.changes import changed_after, changes_in
from rlhf.metrics.length_doubt import ADVICE, AT_EQUAL_LENGTH, NEGLIGIBLE, gain_at_equal_length, length_doubt
from rlhf.metrics.regressions import (
    INVALID,
    PART,
    formatted,
    interval_text,
    is_mostly_invalid,
    number,
    regressions,
    sets_in,
    weighted_name,
    weights_in,
)
from rlhf.reports.run import Metrics, StoredRun

HARDLY_MOVED = 0.1  # nats of KL per sequence
MOST_INVALID = 0.02
MOST_FALLS = 3  # in the headline. The others go with the advice
FEWEST_ITERATIONS = 5  # before a median over the later half of them says anything
TRAINING_FACTS = {"reward/mean": "Training reward", "kl/mean": "KL, nats a sequence", "loss": "Training loss"}
# A metric, the range in which its median over the later half of the run is healthy, and what to say otherwise.
SYMPTOMS = (
    (
        "reward/flat_groups",
        (0, 0.75),
        "In {:.0%} of the later groups all rewards were equal, and those teach nothing. Unless the task is solved, "
        "give partial credit, or raise group_size or resample_rounds.",
    ),
    (
        "policy/clip_fraction",
        (0, 0.25),
        "{:.0%} of the later actions were clipped, so the steps are too large. Lower learning_rate or update_epochs.",
    ),
    (
        "critic/explained_variance",
        (-0.1, 1),
        "The critic predicts worse than a constant (explained variance {:.2f}). Lower critic.learning_rate, or set "
        "critic.warmup.",
    ),
)

ADVICE_ON_A_FALL = (
    "A total can rise while what matters gets worse. Read the samples, and give what got worse more weight, or make "
    "the other rewards depend on it."
)

Tone = Literal["good", "bad", "unclear"]


class Fact(NamedTuple):
    label: str
    value: str
    detail: str = ""


class Verdict(NamedTuple):
    tone: Tone
    headline: str
    facts: list[Fact]
    advice: list[str]


def verdict_of(run: StoredRun) -> Verdict:
    evaluations = run.evaluations()
    advice = [f"Iteration {warning['iteration']}: {warning.get('text')}" for warning in run.warnings]
    if run.damaged:
        advice.append(f"Damaged lines of the logs are left out of this report: {run.damaged}.")
    if not evaluations.keys() - {run.first}:  # the first one alone says nothing of the training
        return Verdict("unclear", _why_not_evaluated(run), _training_facts(run), [*advice, *_symptoms(run)])
    last_evaluated = max(evaluations)
    before = evaluations.get(run.first, {})
    after = evaluations[last_evaluated]
    if run.command == "train":
        tone, headline = _judge_reward(after)
        facts = _facts_of_rl(before, after)
        if run.settings.get("teacher"):
            headline += _on_the_teacher(run, before, after)
        elif run.settings.get("reference_model") and "kl/mean" in before:
            headline += f" The KL is from the reference_model, and was {number(before['kl/mean'])}."
    else:
        tone, headline = _judge_loss(before, after)
        facts = _facts_of_supervised(before, after)
    in_headline = (INVALID, "reward/mean") if "reward/gain" in after else (INVALID,)
    fallen = [fall.text for fall in regressions(before, after) if fall.keys[0] not in in_headline]
    if fallen:
        tone = "bad"
        headline = " ".join([*fallen[:MOST_FALLS], headline])
        advice = [*fallen[MOST_FALLS:], ADVICE_ON_A_FALL, *advice, *_symptoms(run)]
    elif run.command == "train":
        advice += [*_advice_on_gain(tone, evaluations, run), *_symptoms(run)]
    if last_evaluated < run.last:
        headline += f" That was at iteration {last_evaluated}."
    doubts = list(_doubts(run, after))
    if on_length := length_doubt(before, after):
        doubts.insert(0, on_length)
        advice.insert(0, ADVICE)
    elif tone == "good" and _length_has_a_share(after):
        headline += f" At equal length the gain is {gain_at_equal_length(after)}."
    return Verdict("unclear" if doubts and tone == "good" else tone, " ".join([headline, *doubts]), facts, advice)


def _on_the_teacher(run: StoredRun, before: Metrics, after: Metrics) -> str:
    text = " The KL is from the teacher"
    if "kl/mean" in before and "kl/mean" in after:
        text += f", and was {number(before['kl/mean'])}"
    has_reward = run.settings.get("reward") or run.settings.get("environment")
    return f"{text}." if has_reward else f"{text}. The reward is minus that KL per token."


def _length_has_a_share(after: Metrics) -> bool:
    return AT_EQUAL_LENGTH in after and after[AT_EQUAL_LENGTH] < (1 - NEGLIGIBLE) * after["reward/gain"]


def _why_not_evaluated(run: StoredRun) -> str:
    if any(run.series("eval/reward/invalid").get(iteration) for iteration in run.lines if iteration > run.first):
        return "No held-out episode of the trained model has had a valid reward."
    every = run.settings.get("evaluation.every", 1)
    if not every and every is not None:
        return "No held-out evaluation shows whether the run has worked. Set evaluation.every to measure that."
    return f"No held-out evaluation has followed the training up to iteration {run.last}."


def _training_facts(run: StoredRun) -> list[Fact]:
    facts = []
    for key, label in TRAINING_FACTS.items():
        since = max(run.breaks(key), default=0) if key == "reward/mean" else 0
        if values := [value for iteration, value in run.series(key).items() if iteration > since]:
            count = math.ceil(len(values) / 10)
            change = f"{number(fmean(values[:count]))} → {number(fmean(values[-count:]))}"
            span = "in the first and last tenth of the iterations"
            if since:
                span += f" after {since:.0f}"
            facts.append(Fact(label, change, span))
    return facts


def _doubts(run: StoredRun, after: Metrics) -> Iterator[str]:
    """Yields whatever makes a gain worth less than it looks."""
    if overlap := after.get("overlap"):
        yield f"But {overlap:.0f} held-out prompts are also trained on."
    for key, gain in after.items():
        judge = re.fullmatch("judge/(.*)/gain", key)
        if judge and after.get(f"{key}_high", 0) < 0:
            yield f"But the judge '{judge[1]}' fell by {number(-gain)}."
    for name, weight in weights_in(after).items():
        gain, low, high = (after.get(f"{PART}{name}/gain{end}", 0) for end in ("", "_low", "_high"))
        if gain * (weight or 1) < 0 and low <= 0 <= high and abs(gain) > (high - low) / 4 > 0:
            yield f"The reward '{name}' may have got worse: {number(gain, '+')}, which chance could explain."
    if invalid := run.series("eval/reward/invalid"):
        last = max(invalid)
        episodes = run.series("eval/episodes").get(last, 0)
        if invalid[last] > MOST_INVALID * episodes:
            yield f"At iteration {last}, {invalid[last]:.0f} of {episodes:.0f} held-out episodes had no valid reward."


def _fact(label: str, key: str, before: Metrics, after: Metrics, form: str = "") -> Fact:
    values = (formatted(side[key], form) for side in (before, after) if key in side)
    bounds = interval_text(after, key, form)
    return Fact(label, " → ".join(values), f"{bounds} after training" if bounds and key in before else bounds)


def _reward_facts(before: Metrics, after: Metrics) -> Iterator[Fact]:
    """Each reward's change over all the held-out sets, and then on each set."""
    weights = weights_in(after)
    for held_out in ["", *sets_in(after)]:
        prefix, where = (f"{held_out}/", f" on {held_out}") if held_out else ("", "")
        if held_out:
            yield _fact_with_gain(f"Held-out reward{where}", f"{prefix}reward/mean", before, after)
        for name, weight in weights.items():
            label = f"Reward: {weighted_name(name, weight)}{where}"
            fact = _fact_with_gain(label, prefix + PART + name, before, after)
            prompts = after.get(f"{prefix}{PART}{name}/prompts", 0)
            if 0 < prompts < after.get(f"{prefix}prompts", 0):
                fact = fact._replace(detail=f"{fact.detail}, on {prompts:,.0f} of the prompts")
            yield fact


def _fact_with_gain(label: str, key: str, before: Metrics, after: Metrics) -> Fact:
    if key not in after:
        return Fact(label, "no score")
    fact = _fact(label, key, before, after)
    gain = f"{key.removesuffix('/mean')}/gain"
    if gain not in after:
        return fact
    details = (f"gain {number(after[gain], '+')}", interval_text(after, gain, "+"))
    return fact._replace(detail=", ".join(filter(None, details)) + _at_equal_length(gain, after))


def _at_equal_length(gain: str, after: Metrics) -> str:
    """The end of a fact's detail. It is empty where length makes no difference."""
    key = f"{gain}_at_equal_length"
    if key not in after or math.isclose(after[key], after[gain], rel_tol=0.01):
        return ""
    return ", ".join(filter(None, (f"; at equal length {number(after[key], '+')}", interval_text(after, key, "+"))))


def _facts_of_rl(before: Metrics, after: Metrics) -> list[Fact]:
    facts = [_fact("Held-out reward", "reward/mean", before, after)]
    if AT_EQUAL_LENGTH in after:
        facts.append(_fact("Gain at equal length", AT_EQUAL_LENGTH, {}, after, "+"))
    facts += _reward_facts(before, after)
    if "reward/win_rate" in after:
        facts.append(_fact("Win rate against the start", "reward/win_rate", {}, after, "%"))
    if "reward/win_rate_at_equal_length" in after:
        facts.append(_fact("Win rate at equal length", "reward/win_rate_at_equal_length", {}, after, "%"))
    if "kl/mean" in after:
        facts.append(_fact("KL, nats a sequence", "kl/mean", {}, after))
    for key in after:
        if match := re.fullmatch("judge/(.*)/mean", key):
            facts.append(_fact_with_gain(f"Judge: {match[1]}", key, before, after))
    if "length/mean" in after:
        facts.append(_fact("Length, tokens", "length/mean", before, after))
    if before.get("text/truncated") or after.get("text/truncated"):
        facts.append(_fact("Cut off", "text/truncated", before, after, "%"))
    return facts


def _judge_reward(after: Metrics) -> tuple[Tone, str]:
    has_several_prompts = after.get("prompts", 0) > 1
    scope = f" on {after['prompts']:,.0f} prompts" if has_several_prompts else ""
    if "kl/mean" in after:
        scope += f", for a KL of {number(after['kl/mean'])} nats"
    level = f"The held-out reward is {number(after['reward/mean'])}{scope}."
    if is_mostly_invalid(after):
        return "bad", "Most held-out episodes have no valid reward, so the run has no gain to show."
    if changed_after("reward/mean", changes_in(after)) >= 0:
        return "unclear", f"{level} How it is scored was changed on a resume, so the run has no gain to show."
    if not after.keys() >= {"reward/gain", "reward/gain_low", "reward/gain_high"}:
        if after.get("reward/gain", 0) < 0 and has_several_prompts:
            return "bad", f"The held-out reward fell by {number(-after['reward/gain'])}{scope}."
        return "unclear", f"{level} Its gain has no interval."
    gain = after["reward/gain"]
    bounds = interval_text(after, "reward/gain", "+")
    if after["reward/gain_low"] > 0:
        return "good", f"The held-out reward rose by {number(gain)} ({bounds}){scope}."
    if after["reward/gain_high"] < 0:
        return "bad", f"The held-out reward fell by {number(-gain)} ({bounds}){scope}."
    return "unclear", f"The held-out reward shows no clear gain: {number(gain, '+')} ({bounds}){scope}."


def _facts_of_supervised(before: Metrics, after: Metrics) -> list[Fact]:
    facts = [_fact("Held-out loss", "loss", before, after)]
    for key, label in (("accuracy", "Accuracy"), ("accuracy_shorter", "Where the shorter won")):
        if key in after:
            facts.append(_fact(label, key, before, after, "%"))
    for name in (key.removesuffix("/loss") for key in after if key.endswith("/loss") and f"{key}_low" in after):
        facts.append(_fact(f"Held-out loss on {name}", f"{name}/loss", before, after))
        if f"{name}/accuracy" in after:
            facts.append(_fact(f"Accuracy on {name}", f"{name}/accuracy", before, after, "%"))
    return facts


def _judge_loss(before: Metrics, after: Metrics) -> tuple[Tone, str]:
    if "loss" not in before or not after.keys() >= {"loss_low", "loss_high"}:
        return "unclear", f"The held-out loss is {number(after['loss'])}. Its change has no interval."
    start = before["loss"]
    change = f"from {number(start)} to {number(after['loss'])}"
    if after["loss_high"] < start:
        return "good", f"The held-out loss fell {change}."
    if after["loss_low"] > start:
        return "bad", f"The held-out loss rose {change}."
    return "unclear", f"The held-out loss went {change}, which is within its interval."


def _advice_on_gain(tone: Tone, evaluations: dict[int, Metrics], run: StoredRun) -> Iterator[str]:
    last = evaluations[max(evaluations)]
    # An evaluation with invalid episodes has a mean of only the valid ones, and one under an earlier reward has none.
    rewards = {
        iteration: metrics["reward/mean"]
        for iteration, metrics in evaluations.items()
        if "reward/mean" in metrics and not metrics.get("reward/invalid")
    }
    best = max(rewards, key=rewards.__getitem__, default=0)
    if best > run.first and evaluations[best].get("reward/mean_low", -math.inf) > last.get(
        "reward/mean_high", math.inf
    ):
        advice = f"Iteration {best} was clearly better, at {number(rewards[best])}. Lower learning_rate."
        if run.settings.get("checkpoint.every"):
            advice += " `rlhf export RUN --checkpoint best --output FOLDER` takes it."
        yield advice
    elif tone != "good" and last.get("kl/mean", HARDLY_MOVED) < HARDLY_MOVED:
        yield "The policy has hardly moved. Raise learning_rate or iterations, or lower kl.coef."
    elif tone == "bad" and last.get("reward/gain", 0) < 0:
        yield "The policy has moved the wrong way. Lower learning_rate, and check the reward in the samples."
    elif tone == "unclear" and "reward/gain_low" in last:
        yield (
            "The policy has moved, but chance could explain the gain. To see a small one, give more eval_prompts. "
            "For a larger one, raise batch_size or iterations, and check that the reward tells good samples from bad."
        )


def _symptoms(run: StoredRun) -> Iterator[str]:
    invalid, episodes = (sum(run.series(key).values()) for key in ("reward/invalid", "episodes"))
    if invalid > MOST_INVALID * episodes > 0:
        yield f"{invalid / episodes:.0%} of the training episodes had no valid reward. Fix their causes in the reward."
    for key, (low, high), message in SYMPTOMS:
        values = list(run.series(key).values())
        if len(values) >= FEWEST_ITERATIONS:
            late_median = median(values[len(values) // 2 :])
            if not low <= late_median <= high:
                yield message.format(late_median)
