"""This says which of a run's metrics may be compared, once a resume has changed how some are measured.

A line's `WHAT/changed_after` is the last iteration that was measured in the old way. Keys here have no `eval/`.
"""

import re
from collections.abc import Mapping
from typing import Any

MARK = "/changed_after"
# What can change. Besides these, each reward can by itself, as `reward/part/NAME`.
EPISODES = "episodes"
REWARD = "reward"
JUDGES = "judge"
EVALUATORS = "evaluators"
PASS_SCORE = "pass_score"

_BUILT_IN = re.compile(
    r"(?:[\w-]+/)??(?:by/.*?/(?=reward/|judge/|episodes$))?"  # a held-out set, and a group of evaluation.by
    r"(?:(?P<part>reward/part/.*?)(?:_low|_high)?|(?P<reward>reward/.*)|(?P<judge>judge/.*)|(?P<passes>pass@.*)"
    r"|(?:(?:kl|length|turns)/mean|tools/(?:calls|errors)|policy/entropy|episodes|tokens|prompts|overlap"
    r"|text/(?:truncated|empty|repetition|distinct_2|duplicates))(?:_low|_high)?)",
    re.DOTALL,
)


def changes_in(line: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Maps each thing that has changed to the last iteration before it did, from the keys with this prefix."""
    marks = (key for key in line if key.endswith(MARK) and key.startswith(prefix) and line[key] is not None)
    return {key.removeprefix(prefix).removesuffix(MARK): line[key] for key in marks}


def changed_after(key: str, changes: Mapping[str, float]) -> float:
    """The last iteration whose value of this metric cannot be compared with the current one, or -1."""
    if not changes:
        return -1
    match = _BUILT_IN.fullmatch(key)
    if match is None:  # a user's own metric, which may have been made from the reward
        causes = [EVALUATORS, REWARD]
    elif part := match["part"]:  # a reward's score, or another metric that it returned
        # A reward's name may hold slashes, so any prefix from `reward/part/NAME` on may be the reward.
        names = part.split("/")
        causes = ["/".join(names[:end]) for end in range(3, len(names) + 1)]
    elif match["reward"]:
        causes = [REWARD]
    elif match["passes"]:
        causes = [REWARD, PASS_SCORE]
    else:
        causes = [JUDGES] if match["judge"] else []
    return max(changes.get(cause, -1) for cause in [EPISODES, *causes])
