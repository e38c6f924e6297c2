"""Which of a run's metrics may be compared, once a resume has changed how some of them are measured.

A line's `WHAT/changed_after` is the last iteration that was measured in the old way. Keys here have no `eval/`.
"""

import re
from collections.abc import Mapping
from typing import Any

MARK = "/changed_after"
# What can change. Besides these, each reward can by itself, as `reward/part/NAME`.
EPISODES, REWARD, JUDGES, EVALUATORS, PASS_SCORE = "episodes", "reward", "judge", "evaluators", "pass_score"

_BUILT_IN = re.compile(
    r"(?:[\w-]+/)??(?:by/.*?/(?=reward/|judge/|episodes$))?"  # a held-out set, and a group of evaluation.by
    r"(?:(?P<part>reward/part/.*?)(?:_low|_high)?|(?P<reward>reward/.*)|(?P<judge>judge/.*)|(?P<passes>pass@.*)"
    r"|(?:(?:kl|length|turns)/mean|tools/(?:calls|errors)|policy/entropy|episodes|tokens|prompts|overlap"
    r"|text/(?:truncated|empty|repetition|distinct_2|duplicates))(?:_low|_high)?)",
    re.DOTALL,
)


def changes_in(line: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """What has changed → the last iteration before it did. Of the keys with this prefix."""
    marks = (key for key in line if key.endswith(MARK) and key.startswith(prefix) and line[key] is not None)
    return {key.removeprefix(prefix).removesuffix(MARK): line[key] for key in marks}


def changed_after(key: str, changes: Mapping[str, float]) -> float:
    """The last iteration whose value of this metric is not to be compared with today's. -1 if there is none."""
    if not changes:
        return -1
    found = _BUILT_IN.fullmatch(key)
    if found is None:  # a user's own metric, which may have been made from the reward
        causes = [EVALUATORS, REWARD]
    elif part := found["part"]:  # or another figure that this reward gave
        causes = [part[: slash.start()] for slash in re.finditer("/", part + "/")][2:]
    elif found["reward"]:
        causes = [REWARD]
    elif found["passes"]:
        causes = [REWARD, PASS_SCORE]
    else:
        causes = [JUDGES] if found["judge"] else []
    return max(changes.get(cause, -1) for cause in [EPISODES, *causes])
