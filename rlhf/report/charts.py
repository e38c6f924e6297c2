"""Runs → what each chart shows. The page draws them."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

from rlhf.report.comparability import groups
from rlhf.report.run import StoredRun

MOST_POINTS = 400  # of a curve. Beyond that, a point is the mean of several iterations, with their range as a band
MOST_PARTS = 24
NO_CURVE = ("_low", "_high", "/gain", "/prompts", "/weight", "/changed_after")  # among the figures of a reward
USUALLY_ZERO = ("reward/invalid", "reward/flat_groups", "policy/clip_fraction")  # and then not shown
STAGES = ("sample", "reward", "reference", "update", "evaluation")

Chart = dict[str, Any]
Placed = Mapping[int, StoredRun]  # by their place on the page, which gives their colour


class Figure(NamedTuple):
    key: str  # its held-out curve is `eval/KEY`
    title: str
    hint: str = ""
    held_out_hint: str = ""  # in its place, if there is a held-out curve


HEADLINE = (
    Figure("reward/mean", "Reward", held_out_hint="The band is the held-out reward's 95% interval."),
    Figure("loss", "Loss", held_out_hint="The band is the held-out loss's 95% interval."),
    Figure("accuracy", "Accuracy"),
)
HEALTH = {
    "The policy": (
        Figure("kl/mean", "KL from the starting model", "Nats a sequence. A higher kl.coef holds it lower."),
        Figure("policy/entropy", "Entropy", "Nats a token. Near 0, the policy has stopped exploring."),
        Figure("length/mean", "Length", "Tokens. Many rewards can be gamed by length alone."),
        Figure("text/repetition", "Repeated trigrams", "A rise often means that the reward is being exploited."),
        Figure("turns/mean", "Turns"),
        Figure("reward/flat_groups", "Groups with equal rewards", "They teach nothing."),
        Figure("policy/grad_norm", "Gradient norm", "Before clipping."),
        Figure("policy/clip_fraction", "Clipped actions", "Above a quarter, the steps are too large."),
        Figure("policy/ratio_error", "Sampler against learner", "Expect under 1e-4 in fp32, and 0.02 in bf16."),
        Figure("reward/invalid", "Invalid episodes"),
    ),
    "The critic": (
        Figure("critic/explained_variance", "Explained variance", "1 is perfect, and 0 no better than a constant."),
        Figure("critic/loss", "Loss", "In units of the returns' variance."),
        Figure("critic/grad_norm", "Gradient norm", "Before clipping."),
    ),
    "The optimiser": (Figure("grad_norm", "Gradient norm", "Before clipping."), Figure("learning_rate", "Rate")),
}


def sections(runs: Sequence[StoredRun]) -> dict[str, list[Chart]]:
    every = dict(enumerate(runs))
    alike = [{place: runs[place] for place in group} for group in groups(runs)]
    found = {
        "Learning": _apart(alike, lambda own: [*_over_time(own, HEADLINE), *_reward_against_kl(own)]),
        "Each reward and judge": _apart(alike, lambda own: _over_time(own, _parts(own.values()))),
        **{title: list(_over_time(every, figures)) for title, figures in HEALTH.items()},
        "Time": [*_time_by_stage(runs), *_over_time(every, [Figure("time/iteration", "Seconds an iteration")])],
    }
    return {title: charts for title, charts in found.items() if charts}


def _apart(alike: Sequence[Placed], draw: Callable[[Placed], Iterable[Chart]]) -> list[Chart]:
    """Scores share a chart only with those of runs that they can be compared with."""
    charts = []
    for own in alike:
        whose = f": {', '.join(run.name for run in own.values())}" if alike[1:] else ""
        charts += [chart | {"title": chart["title"] + whose} for chart in draw(own)]
    return charts


def _stretches(run: StoredRun, key: str, values: Mapping[int, float]) -> Iterator[tuple[str, dict[int, float]]]:
    """The parts of a curve between the edits to its measure, each with what to add to its name."""
    breaks = run.breaks(key) if "reward/" in key or "judge/" in key else []
    for edits, own in groupby(values.items(), lambda item: bisect_left(breaks, item[0])):
        yield f", as scored up to iteration {breaks[edits]:.0f}" if edits < len(breaks) else "", dict(own)


def _parts(runs: Iterable[StoredRun]) -> list[Figure]:
    patterns = {"(?:eval/)?(reward/part/(.*))": "", "eval/(judge/(.*)/mean)": "A judge, which is never trained on."}
    keys = [key for run in runs for key in run.keys() if not key.endswith(NO_CURVE)]  # noqa: SIM118
    matches = ((re.fullmatch(pattern, key, re.DOTALL), hint) for pattern, hint in patterns.items() for key in keys)
    found = dict.fromkeys(Figure(match[1], match[2], hint) for match, hint in matches if match)
    return sorted(found, key=lambda figure: "/" in figure.title)[:MOST_PARTS]  # a reward's other figures come last


def _over_time(runs: Placed, figures: Sequence[Figure]) -> Iterator[Chart]:
    for key, title, hint, held_out_hint in figures:
        curves: list[dict[str, Any]] = []
        for place, run in runs.items():
            for earlier, training in _stretches(run, key, run.series(key)):
                curves.append({"run": place, "split": "training", "earlier": earlier, **_thinned(training)})
            low, high = (run.series(f"eval/{key}_{end}") for end in ("low", "high"))
            for earlier, held_out in _stretches(run, f"eval/{key}", run.series(f"eval/{key}")):
                curves.append({"run": place, "split": "held-out", "earlier": earlier, **_thinned(held_out, low, high)})
                hint = held_out_hint or hint
        if curves and (key not in USUALLY_ZERO or any(any(curve["y"]) for curve in curves)):
            yield {"title": title, "hint": hint, "across": "iteration", "curves": curves}


def _reward_against_kl(runs: Placed) -> Iterator[Chart]:
    curves = []
    for place, run in runs.items():
        for split, prefix in (("training", ""), ("held-out", "eval/")):
            kls, rewards = run.series(f"{prefix}kl/mean"), run.series(f"{prefix}reward/mean")
            since = max(run.breaks(f"{prefix}reward/mean"), default=-1)
            if both := [iteration for iteration in kls if iteration in rewards and iteration > since]:
                x, y = (_thinned({iteration: own[iteration] for iteration in both})["y"] for own in (kls, rewards))
                curves.append({"run": place, "split": split, "x": x, "y": y, "scattered": split == "training"})
    if curves:
        hint = "Higher and further left is better."
        yield {"title": "Reward against KL", "hint": hint, "across": "KL, nats a sequence", "curves": curves}


def _time_by_stage(runs: Sequence[StoredRun]) -> Iterator[Chart]:
    totals = {stage: [sum(run.series(f"time/{stage}").values()) for run in runs] for stage in (*STAGES, "iteration")}
    within = zip(*(totals[stage] for stage in STAGES[:-1]), strict=True)
    rest = [max(whole - sum(parts), 0) for whole, parts in zip(totals.pop("iteration"), within, strict=True)]
    totals["other" if any(totals["update"]) else "training"] = rest
    if bars := [{"name": stage, "seconds": seconds} for stage, seconds in totals.items() if any(seconds)]:
        hint = "Of the whole run. A parallel evaluation overlaps the rest."
        yield {"title": "Time by stage", "hint": hint, "across": "seconds", "bars": bars}


def _thinned(
    values: dict[int, float], low: Mapping[int, float] = {}, high: Mapping[int, float] = {}
) -> dict[str, list[float]]:
    iterations, size = list(values), -(-len(values) // MOST_POINTS)
    stretches = [iterations[start : start + size] for start in range(0, len(iterations), size)]
    curve = {"x": [fmean(own) for own in stretches], "y": [fmean(map(values.__getitem__, own)) for own in stretches]}
    if (low and high) or size > 1:  # without an interval, the range keeps a spike in sight
        curve["low"] = [min(low.get(at, values[at]) for at in own) for own in stretches]
        curve["high"] = [max(high.get(at, values[at]) for at in own) for own in stretches]
    return curve
