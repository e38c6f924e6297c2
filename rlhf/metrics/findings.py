"""This lists what a comparison of two evaluations warns of, for a result that is read without its table."""

from rlhf.metrics.length_doubt import length_doubt
from rlhf.metrics.regressions import Line, regressions, without_prefix


def findings(before: Line, after: Line) -> list[str]:
    """The keys have the prefix `eval/`."""
    before = without_prefix(before)
    after = without_prefix(after)
    texts = [fall.text for fall in regressions(before, after)]
    doubt = length_doubt(before, after)
    return [*texts, doubt] if doubt else texts
