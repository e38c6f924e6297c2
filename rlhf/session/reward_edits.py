"""Works out which rewards were edited before a resume, and which metrics that makes incomparable."""

import re
from collections.abc import Mapping, Sequence

from rlhf.metrics.changes import EPISODES, EVALUATORS, JUDGES, REWARD
from rlhf.metrics.regressions import PART


def edited(stored: Mapping[str, str | None], fingerprints: Mapping[str, str]) -> list[str]:
    """The names of the reward fingerprints that differ from a checkpoint's."""
    return [name for name, fingerprint in fingerprints.items() if stored[name] not in (None, fingerprint)]


def may_fix_a_reward(name: str) -> bool:
    """Whether a change to this fingerprint can be the remedy for a reward's failure."""
    return bool(re.search(r"reward|environment|tools|connectors", name))


def affected_metrics(name: str, rewards: Sequence[str]) -> list[str]:
    """The metrics that depend on this fingerprint, as `rlhf.metrics.changes` names them."""
    if re.search(r"algorithm|on_invalid_reward|callbacks|reducers", name):  # they score no held-out episode
        return []
    if match := re.search(r"\breward\[(\d+)\]", name):
        return [REWARD, PART + rewards[int(match[1])]]
    if "judges" in name:
        return [JUDGES]
    return [EVALUATORS] if "evaluators" in name else [EPISODES]
