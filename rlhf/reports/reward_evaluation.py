"""This writes the report of `rlhf evaluate` on a reward model: its metrics, and its worst mistakes."""

from collections.abc import Iterator, Sequence

from rlhf.errors import counted
from rlhf.metrics.summary import Metrics
from rlhf.reports import html, mistakes
from rlhf.reports.verdict import Fact
from rlhf.storage.run_files import Record

FACTS = {
    "accuracy": ("Accuracy", ".0%"),
    "accuracy_longer": ("Where the longer won", ".0%"),
    "accuracy_shorter": ("Where the shorter won", ".0%"),
    "longer_by_label": ("Longer wins, by the labels", ".0%"),
    "longer_by_model": ("Longer wins, by the model", ".0%"),
    "thumbs_up": ("Thumbs up", ".0%"),
    "loss": ("Loss", ".3f"),
    "calibration_error": ("Calibration error", ".3f"),
    "overlap": ("Rows with a trained prompt", ","),
}


def headline(accuracy: float | None, passed: bool | None) -> str:
    start = {None: "", True: "The model passes. ", False: "The model fails. "}[passed]
    return start + (
        "No row has a winner." if accuracy is None else f"The model agrees with {accuracy:.0%} of the labels."
    )


def page(
    model: str, data: str, verdict: str, metrics: Metrics, warnings: Sequence[str], rows: Sequence[Record]
) -> bytes:
    return html.render(
        "reward_evaluation.html",
        title=model,
        about=f"{data} · {counted(len(rows), 'row')}",
        headline=verdict,
        facts=list(_facts(metrics)),
        warnings=warnings,
        mistakes=mistakes.laid_out(rows),
    )


def _facts(metrics: Metrics) -> Iterator[Fact]:
    for key, (label, form) in FACTS.items():
        value, low, high = (metrics.get(f"eval/{key}{end}") for end in ("", "_low", "_high"))
        if value is not None:
            yield Fact(
                label, format(value, form), "" if None in (low, high) else f"95% interval {low:{form}} to {high:{form}}"
            )
