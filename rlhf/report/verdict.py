"""A run → whether it worked, in words, and what to try if it did not."""

import re
from collections.abc import Iterator
from statistics import fmean
from typing import Literal, NamedTuple

from rlhf.report.run import Figures, Run

HARDLY_MOVED = 0.1  # nats of KL per sequence
FEWEST_ITERATIONS = 5  # before a mean over the later half of them says anything
# A figure, the range in which its mean over the later half of the run is healthy, and what to say otherwise.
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


def verdict_of(run: Run) -> Verdict:
    evaluations = run.evaluations()
    advice = [f"Iteration {warning['iteration']}: {warning.get('text')}" for warning in run.warnings]
    if run.damaged:
        advice.append(f"Damaged lines of the logs are left out of this report: {run.damaged}.")
    if not any(evaluations):  # iteration 0 alone says nothing of the training
        off = " Set evaluation.every to measure that." if run.state == "finished" else ""
        headline = f"No held-out evaluation of the trained model shows whether the run has worked.{off}"
        return Verdict("unclear", headline, [], [*advice, *_symptoms(run)])
    before, after = evaluations.get(0, {}), evaluations[max(evaluations)]
    tone, headline, facts = (_of_reward if run.command == "train" else _of_loss)(before, after)
    if max(evaluations) < run.last:
        headline += f" That was at iteration {max(evaluations)}."
    if after.get("overlap"):
        advice.append(
            f"{after['overlap']:.0f} held-out prompts are also trained on. Take them out of the training data."
        )
    if run.command == "train":
        advice += [*_on_the_gain(tone, evaluations), *_symptoms(run)]
    return Verdict(tone, headline, facts, advice)


def number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.0f}" if 1000 <= abs(value) < 1e9 else f"{value:{sign}.3g}"


def _interval(figures: Figures, key: str, form: str = "") -> str:
    bounds = [figures[name] for name in (f"{key}_low", f"{key}_high") if name in figures]
    words = (f"{bound:.0%}" if form == "%" else number(bound, form) for bound in bounds)
    return f"95% interval {' to '.join(words)}" if len(bounds) == 2 else ""


def _change(label: str, key: str, before: Figures, after: Figures, form: str = "") -> Fact:
    values = (f"{side[key]:.0%}" if form == "%" else number(side[key]) for side in (before, after) if key in side)
    return Fact(label, " → ".join(values), _interval(after, key, form))


def _of_reward(before: Figures, after: Figures) -> tuple[Tone, str, list[Fact]]:
    facts = [_change("Held-out reward", "reward/mean", before, after)]
    if "reward/win_rate" in after:
        facts.append(_change("Win rate", "reward/win_rate", {}, after, "%"))
    if "kl/mean" in after:
        facts.append(_change("KL, nats a sequence", "kl/mean", {}, after))
    for key in after:
        if match := re.fullmatch("judge/(.*)/mean", key):
            facts.append(_change(f"Judge: {match[1]}", key, before, after))
    facts += [_change("Length, tokens", "length/mean", before, after)] if "length/mean" in after else []
    spent = f", for a KL of {number(after['kl/mean'])} nats" if "kl/mean" in after else ""
    if not after.keys() >= {"reward/gain", "reward/gain_low", "reward/gain_high"}:
        headline = f"The held-out reward is {number(after['reward/mean'])}{spent}. Its gain has no interval."
        return "unclear", headline, facts
    gain, bounds = after["reward/gain"], _interval(after, "reward/gain", "+")
    if after["reward/gain_low"] > 0:
        return "good", f"The held-out reward rose by {number(gain)} ({bounds}){spent}.", facts
    if after["reward/gain_high"] < 0:
        return "bad", f"The held-out reward fell by {number(-gain)} ({bounds}){spent}.", facts
    return "unclear", f"The held-out reward shows no clear gain: {number(gain, '+')} ({bounds}){spent}.", facts


def _of_loss(before: Figures, after: Figures) -> tuple[Tone, str, list[Fact]]:
    facts = [_change("Held-out loss", "loss", before, after)]
    for key, label in (("accuracy", "Accuracy"), ("accuracy_shorter", "Where the shorter won")):
        facts += [_change(label, key, before, after, "%")] if key in after else []
    start, end = before.get("loss", after["loss"]), after["loss"]
    change = f"from {number(start)} to {number(end)}"
    if after.get("loss_high", start) < start:
        return "good", f"The held-out loss fell {change}.", facts
    if after.get("loss_low", start) > start:
        return "bad", f"The held-out loss rose {change}.", facts
    return "unclear", f"The held-out loss went {change}, which is within its interval.", facts


def _on_the_gain(tone: Tone, evaluations: dict[int, Figures]) -> Iterator[str]:
    last = evaluations[max(evaluations)]
    best = max(evaluations, key=lambda iteration: evaluations[iteration]["reward/mean"])
    if best and evaluations[best].get("reward/mean_low", -float("inf")) > last.get("reward/mean_high", float("inf")):
        yield (
            f"Iteration {best} was clearly better, at {number(evaluations[best]['reward/mean'])}. Take it with "
            "`rlhf export RUN --checkpoint best --output FOLDER`, and next time lower learning_rate."
        )
    elif tone != "good" and last.get("kl/mean", HARDLY_MOVED) < HARDLY_MOVED:
        yield "The policy has hardly moved. Raise learning_rate or iterations, or lower kl.coef."
    elif tone == "bad":
        yield "The policy has moved the wrong way. Lower learning_rate, and check the reward in the samples."
    elif tone == "unclear":
        yield (
            "The policy has moved, but chance could explain the gain. Hold out more prompts to see a small one. For a "
            "larger one, raise batch_size or iterations, and check that the reward tells good samples from bad."
        )


def _symptoms(run: Run) -> Iterator[str]:
    invalid, played = (sum(run.series(key).values()) for key in ("reward/invalid", "episodes"))
    if invalid > 0.02 * played > 0:
        yield f"{invalid / played:.0%} of the training episodes had no valid reward. Mend their causes in the reward."
    for key, (low, high), words in SYMPTOMS:
        values = list(run.series(key).values())
        if len(values) >= FEWEST_ITERATIONS and not low <= (late := fmean(values[len(values) // 2 :])) <= high:
            yield words.format(late)
