"""This picks the logged episodes that the report shows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import ceil
from typing import Any

from rlhf.metrics.console import transcript
from rlhf.reports.comparability import groups
from rlhf.reports.run import StoredRun, is_number
from rlhf.storage.run_files import Record

MOST_TRAINING_ITERATIONS = 30
MOST_CAUSES = 20
EXAMPLES_OF_A_CAUSE = 3

Row = dict[str, Any]  # a prompt, and its episodes side by side


def held_out_rows(runs: Sequence[StoredRun]) -> list[Row]:
    """Each logged prompt, with the untrained model's completion and that of each run's last evaluation."""
    rows: dict[object, Row] = {}
    # Comparable runs have the same untrained model, so it is shown only for the first of each group.
    group_leaders = {group[0] for group in groups(runs)}
    for index, run in enumerate(runs):
        logged = [sample for sample in run.samples if sample.get("split") == "eval" and "probability" not in sample]
        last = max((sample["iteration"] for sample in logged), default=0)
        for iteration in dict.fromkeys((run.first, last)):
            label = _held_out_label(run, iteration, len(runs) > 1)
            seen = Counter[tuple[str, str]]()  # a prompt may be sampled several times
            for sample in logged:
                if sample["iteration"] == iteration:
                    prompt = prompt_text(sample)
                    task = str(sample.get("held_out")), prompt
                    seen[task] += 1
                    episodes = rows.setdefault((task, seen[task]), {"prompt": prompt, "episodes": []})["episodes"]
                    if iteration > run.first or not episodes or index in group_leaders:
                        episodes.append(_episode(sample, label))
    return sorted(rows.values(), key=lambda row: -len(row["episodes"]))


def _held_out_label(run: StoredRun, iteration: int, names_the_run: bool) -> str:
    if iteration > run.first:
        return f"{run.name}, iteration {iteration}" if names_the_run else f"After iteration {iteration}"
    label = f"{run.name}, before" if names_the_run else "Before"
    return f"{label}, as scored then" if run.was_edited else label


def training_rows(runs: Sequence[StoredRun]) -> list[Row]:
    """Episodes from iterations spread evenly over each run, the latest first."""
    rows: dict[tuple[int, int, str], Row] = {}
    for index, run in enumerate(runs):
        logged = [sample for sample in run.samples if sample.get("split") == "train" and not sample.get("failure")]
        iterations = sorted({sample["iteration"] for sample in logged}, reverse=True)
        stride = ceil(len(iterations) / MOST_TRAINING_ITERATIONS) or 1
        chosen = set(iterations[::stride])
        for sample in logged:
            if sample["iteration"] in chosen:
                prompt = prompt_text(sample)
                row = rows.setdefault((-sample["iteration"], index, prompt), {"prompt": prompt, "episodes": []})
                row["episodes"].append(_labelled_episode(sample, run, runs))
    return [rows[key] for key in sorted(rows, key=lambda key: key[:2])]


def failures(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """The logged invalid episodes by cause, the commonest first."""
    by_cause = defaultdict(list)
    for run in runs:
        for sample in run.samples:
            if cause := sample.get("failure"):
                row = {"prompt": prompt_text(sample), "episodes": [_labelled_episode(sample, run, runs)]}
                by_cause[str(cause)].append(row)
    commonest = sorted(by_cause.items(), key=lambda item: -len(item[1]))[:MOST_CAUSES]
    return [{"cause": cause, "count": len(rows), "rows": rows[:EXAMPLES_OF_A_CAUSE]} for cause, rows in commonest]


def prompt_text(sample: Record) -> str:
    prompt = sample.get("prompt", "")
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return "\n".join(f"[{message.get('role')}] {message.get('content')}" for message in prompt)
    return str(prompt)


def _labelled_episode(sample: Record, run: StoredRun, runs: Sequence[StoredRun]) -> dict[str, Any]:
    prefix = f"{run.name}, iteration" if len(runs) > 1 else "Iteration"
    return _episode(sample, f"{prefix} {sample['iteration']}")


def _episode(sample: Record, label: str) -> dict[str, Any]:
    def items(key: str) -> list[Any]:
        return sample[key] if isinstance(sample.get(key), list) else []

    def numbers(key: str) -> list[float | None]:
        return [value if is_number(value) else None for value in items(key)]

    def scores(key: str) -> list[tuple[str, float]]:
        by_name = sample[key] if isinstance(sample.get(key), dict) else {}
        return [(name, score) for name, score in by_name.items() if is_number(score) and "/" not in name]

    parts = scores("parts")
    return {
        "label": label,
        "text": str(transcript({"completion": ""} | sample)),
        "is_scored": "reward" in sample,
        "reward": sample["reward"] if is_number(sample.get("reward")) else None,
        "scores": (parts if len(parts) > 1 or sample.get("failure") else []) + scores("judges"),
        "ending": str(sample.get("ending") or ""),
        "tokens": list(map(str, items("tokens"))),
        "kl": numbers("token_kls"),
        "advantage": numbers("token_advantages"),
    }
