"""Runs → the episodes that the page shows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from rlhf.metrics.console import transcript
from rlhf.report.comparability import groups
from rlhf.report.run import StoredRun, is_figure
from rlhf.storage.run_files import Record

MOST_TRAINING_ITERATIONS = 30
MOST_CAUSES, EXAMPLES_OF_A_CAUSE = 20, 3

Row = dict[str, Any]  # a prompt, and its episodes side by side


def held_out_rows(runs: Sequence[StoredRun]) -> list[Row]:
    """Each logged prompt, as the untrained model answered it, and then each run's last evaluation."""
    rows: dict[object, Row] = {}
    firsts = {group[0] for group in groups(runs)}  # the others have the same start, prompts and reward as one of these
    for place, run in enumerate(runs):
        logged = [sample for sample in run.samples if sample.get("split") == "eval"]
        last = max((sample["iteration"] for sample in logged), default=0)
        for iteration in dict.fromkeys((0, last)):
            seen = Counter[tuple[str, str]]()  # a prompt may be played several times
            for sample in (sample for sample in logged if sample["iteration"] == iteration):
                seen[task := (str(sample.get("held_out")), _prompt(sample))] += 1
                episodes = rows.setdefault((task, seen[task]), {"prompt": task[1], "episodes": []})["episodes"]
                if iteration:
                    label = f"{run.name}, iteration {iteration}" if runs[1:] else f"After iteration {iteration}"
                    episodes.append(_episode(sample, label))
                elif not episodes or place in firsts:
                    label = f"{run.name}, before" if runs[1:] else "Before"
                    episodes.append(_episode(sample, label + ", as scored then" * run.was_edited))
    return sorted(rows.values(), key=lambda row: -len(row["episodes"]))


def training_rows(runs: Sequence[StoredRun]) -> list[Row]:
    """From iterations spread evenly over each run, the latest first."""
    rows: dict[tuple[int, int, str], Row] = {}
    for place, run in enumerate(runs):
        logged = [sample for sample in run.samples if sample.get("split") == "train" and not sample.get("failure")]
        iterations = sorted({sample["iteration"] for sample in logged}, reverse=True)
        chosen = set(iterations[:: -(-len(iterations) // MOST_TRAINING_ITERATIONS) or 1])
        for sample in (sample for sample in logged if sample["iteration"] in chosen):
            key = -sample["iteration"], place, _prompt(sample)
            rows.setdefault(key, {"prompt": key[2], "episodes": []})["episodes"].append(_located(sample, run, runs))
    return [rows[key] for key in sorted(rows, key=lambda key: key[:2])]


def failures(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """The logged invalid episodes by cause, the commonest first."""
    by_cause = defaultdict(list)
    for run in runs:
        for sample in run.samples:
            if cause := sample.get("failure"):
                by_cause[str(cause)].append((run, sample))
    return [
        {
            "cause": cause,
            "count": len(found),
            "rows": [
                {"prompt": _prompt(sample), "episodes": [_located(sample, run, runs)]}
                for run, sample in found[:EXAMPLES_OF_A_CAUSE]
            ],
        }
        for cause, found in sorted(by_cause.items(), key=lambda item: -len(item[1]))[:MOST_CAUSES]
    ]


def _prompt(sample: Record) -> str:
    prompt = sample.get("prompt", "")
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return "\n".join(f"[{message.get('role')}] {message.get('content')}" for message in prompt)
    return str(prompt)


def _located(sample: Record, run: StoredRun, runs: Sequence[StoredRun]) -> dict[str, Any]:
    return _episode(sample, f"{f'{run.name}, iteration' if runs[1:] else 'Iteration'} {sample['iteration']}")


def _episode(sample: Record, label: str) -> dict[str, Any]:
    def items(key: str) -> list[Any]:
        return sample[key] if isinstance(sample.get(key), list) else []

    def figures(key: str) -> list[float | None]:
        return [value if is_figure(value) else None for value in items(key)]

    def scores(key: str) -> list[tuple[str, float]]:
        found = sample[key] if isinstance(sample.get(key), dict) else {}
        return [(name, score) for name, score in found.items() if is_figure(score) and "/" not in name]

    parts = scores("parts")
    return {
        "label": label,
        "text": str(transcript({"completion": ""} | sample)),
        "reward": sample["reward"] if is_figure(sample.get("reward")) else None,
        "scores": (parts if parts[1:] or sample.get("failure") else []) + scores("judges"),
        "ending": str(sample.get("ending") or ""),
        "tokens": list(map(str, items("tokens"))),
        "kl": figures("token_kls"),
        "advantage": figures("token_advantages"),
    }
