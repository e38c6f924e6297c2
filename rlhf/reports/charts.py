"""This computes what each of the report's charts shows. The page's script draws them."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from math import ceil
from statistics import fmean
from typing import Any, NamedTuple

from rlhf.reports.comparability import groups
from rlhf.reports.run import StoredRun

MOST_POINTS = 400  # of a curve. Beyond that, a point is the mean of several iterations, with their range as a band
MOST_PARTS = 24
NO_CURVE = (
    "_low",
    "_high",
    "/gain",
    "/gain_at_equal_length",
    "/prompts",
    "/weight",
    "/changed_after",
)  # suffixes of a reward's metrics that get no chart
USUALLY_ZERO = ("reward/invalid", "reward/flat_groups", "policy/clip_fraction")  # hidden while they are all zero
STAGES = ("sample", "environment", "reward", "reference", "update", "evaluation")

Chart = dict[str, Any]
IndexedRuns = Mapping[int, StoredRun]  # a run's index on the page gives its colour


class Plot(NamedTuple):
    key: str  # its held-out curve is `eval/KEY`
    title: str
    hint: str = ""
    held_out_hint: str = ""  # replaces `hint` if there is a held-out curve


HEADLINE = (
    Plot("reward/mean", "Reward", held_out_hint="The band is the held-out reward's 95% interval."),
    Plot("loss", "Loss", held_out_hint="The band is the held-out loss's 95% interval."),
    Plot("accuracy", "Accuracy"),
)
HEALTH = {
    "The policy": (
        Plot("kl/mean", "KL from the starting model", "Nats a sequence. A higher kl.coef holds it lower."),
        Plot("policy/entropy", "Entropy", "Nats a token. Near 0, the policy has stopped exploring."),
        Plot("length/mean", "Length", "Tokens. Many rewards can be gamed by length alone."),
        Plot("text/repetition", "Repeated trigrams", "A rise often means that the reward is being exploited."),
        Plot("turns/mean", "Turns"),
        Plot("reward/flat_groups", "Groups with equal rewards", "They teach nothing."),
        Plot("policy/grad_norm", "Gradient norm", "Before clipping."),
        Plot("policy/clip_fraction", "Clipped actions", "Above a quarter, the steps are too large."),
        Plot("policy/ratio_error", "Sampler against learner", "Expect under 1e-4 in fp32, and 0.02 in bf16."),
        Plot("reward/invalid", "Invalid episodes"),
    ),
    "The critic": (
        Plot("critic/explained_variance", "Explained variance", "1 is perfect, and 0 no better than a constant."),
        Plot("critic/loss", "Loss", "In units of the returns' variance."),
        Plot("critic/grad_norm", "Gradient norm", "Before clipping."),
    ),
    "The optimiser": (Plot("grad_norm", "Gradient norm", "Before clipping."), Plot("learning_rate", "Learning rate")),
}


def sections(runs: Sequence[StoredRun]) -> dict[str, list[Chart]]:
    all_runs = dict(enumerate(runs))
    comparable = [{index: runs[index] for index in group} for group in groups(runs)]
    by_title = {
        "Learning": _per_group(comparable, lambda group: [*_over_time(group, HEADLINE), *_reward_against_kl(group)]),
        "Each reward and judge": _per_group(
            comparable, lambda group: _over_time(group, _reward_and_judge_plots(group.values()))
        ),
        **{title: list(_over_time(all_runs, plots)) for title, plots in HEALTH.items()},
        "Time": [*_time_by_stage(runs), *_over_time(all_runs, [Plot("time/iteration", "Seconds an iteration")])],
    }
    return {title: charts for title, charts in by_title.items() if charts}


def _per_group(comparable: Sequence[IndexedRuns], draw: Callable[[IndexedRuns], Iterable[Chart]]) -> list[Chart]:
    """Scores share a chart only with those of runs that they can be compared with."""
    charts = []
    for group in comparable:
        suffix = f": {', '.join(run.name for run in group.values())}" if len(comparable) > 1 else ""
        charts += [chart | {"title": chart["title"] + suffix} for chart in draw(group)]
    return charts


def _segments(run: StoredRun, key: str, values: Mapping[int, float]) -> Iterator[tuple[str, dict[int, float]]]:
    """Splits a curve where a resume changed how it is measured. Each segment comes with a suffix for its name."""
    breaks = run.breaks(key) if "reward/" in key or "judge/" in key else []
    for edits, points in groupby(values.items(), lambda item: bisect_left(breaks, item[0])):
        yield f", as scored up to iteration {breaks[edits]:.0f}" if edits < len(breaks) else "", dict(points)


def _reward_and_judge_plots(runs: Iterable[StoredRun]) -> list[Plot]:
    hints = {"(?:eval/)?(reward/part/(.*))": "", "eval/(judge/(.*)/mean)": "A judge, which is never trained on."}
    hints[r"(?:eval/)?(((?!eval/)[\w-]+)/reward/mean)"] = "The reward on this set."
    keys = [key for run in runs for key in run.keys() if not key.endswith(NO_CURVE)]  # noqa: SIM118
    plots = {}
    for pattern, hint in hints.items():
        for key in keys:
            if match := re.fullmatch(pattern, key, re.DOTALL):
                plots[match[1]] = Plot(match[1], match[2], hint)
    # The rewards themselves come before the other metrics that they return.
    return sorted(plots.values(), key=lambda plot: "/" in plot.title)[:MOST_PARTS]


def _over_time(runs: IndexedRuns, plots: Sequence[Plot]) -> Iterator[Chart]:
    for key, title, hint, held_out_hint in plots:
        curves: list[dict[str, Any]] = []
        for index, run in runs.items():
            for earlier, training in _segments(run, key, run.series(key)):
                curves.append({"run": index, "split": "training", "earlier": earlier, **_downsampled(training)})
            low, high = (run.series(f"eval/{key}_{end}") for end in ("low", "high"))
            for earlier, held_out in _segments(run, f"eval/{key}", run.series(f"eval/{key}")):
                curves.append(
                    {"run": index, "split": "held-out", "earlier": earlier, **_downsampled(held_out, low, high)}
                )
                hint = held_out_hint or hint
        if curves and (key not in USUALLY_ZERO or any(any(curve["y"]) for curve in curves)):
            yield {"title": title, "hint": hint, "across": "iteration", "curves": curves}


def _reward_against_kl(runs: IndexedRuns) -> Iterator[Chart]:
    curves = []
    for index, run in runs.items():
        for split, prefix in (("training", ""), ("held-out", "eval/")):
            kls = run.series(f"{prefix}kl/mean")
            rewards = run.series(f"{prefix}reward/mean")
            since = max(run.breaks(f"{prefix}reward/mean"), default=-1)
            iterations = [iteration for iteration in kls if iteration in rewards and iteration > since]
            if iterations:
                x, y = (_downsampled({at: series[at] for at in iterations})["y"] for series in (kls, rewards))
                curves.append({"run": index, "split": split, "x": x, "y": y, "scattered": split == "training"})
    if curves:
        hint = "Higher and further left is better."
        yield {"title": "Reward against KL", "hint": hint, "across": "KL, nats a sequence", "curves": curves}


def _time_by_stage(runs: Sequence[StoredRun]) -> Iterator[Chart]:
    totals = {stage: [sum(run.series(f"time/{stage}").values()) for run in runs] for stage in (*STAGES, "iteration")}
    stage_seconds = zip(*(totals[stage] for stage in STAGES[:-1]), strict=True)
    rest = [max(total - sum(parts), 0) for total, parts in zip(totals.pop("iteration"), stage_seconds, strict=True)]
    totals["other" if any(totals["update"]) else "training"] = rest
    if bars := [{"name": stage, "seconds": seconds} for stage, seconds in totals.items() if any(seconds)]:
        hint = "Of the whole run. A parallel evaluation overlaps the rest."
        yield {"title": "Time by stage", "hint": hint, "across": "seconds", "bars": bars}


def _downsampled(
    values: dict[int, float], low: Mapping[int, float] = {}, high: Mapping[int, float] = {}
) -> dict[str, list[float]]:
    iterations = list(values)
    size = ceil(len(values) / MOST_POINTS)
    bins = [iterations[start : start + size] for start in range(0, len(iterations), size)]
    curve = {"x": list(map(fmean, bins)), "y": [fmean(values[at] for at in members) for members in bins]}
    if (low and high) or size > 1:  # without an interval, the range keeps a spike in sight
        curve["low"] = [min(low.get(at, values[at]) for at in members) for members in bins]
        curve["high"] = [max(high.get(at, values[at]) for at in members) for members in bins]
    return curve
