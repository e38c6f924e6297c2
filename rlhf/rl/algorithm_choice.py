"""Builds the algorithm that the setting `algorithm` names, and fills in the settings whose defaults it decides."""

import logging
from typing import Any

from rlhf.algorithms.algorithm import DECIDED, Algorithm, defaults_of
from rlhf.algorithms.distillation import Distill
from rlhf.algorithms.ppo_grpo_rloo import GRPO, PPO, RLOO
from rlhf.config.model import CriticSettings
from rlhf.config.tree import Config, dotted, merged
from rlhf.errors import UsageError
from rlhf.hooks.loading import make_all
from rlhf.models.reference import Storage

log = logging.getLogger(__name__)

BY_NAME: dict[str, type[Algorithm]] = {"ppo": PPO, "grpo": GRPO, "rloo": RLOO, "distill": Distill}
ONLY_FOR_REWARDS = ("kl.coef", "kl.target", "kl.horizon", "cliprange", "cliprange_high")


def build_algorithm(config: Config) -> tuple[Algorithm, Config]:
    """The algorithm, and the settings with its defaults filled in."""
    entry = config.algorithm
    settings = dotted(dict(config))
    algorithm = BY_NAME[entry]() if isinstance(entry, str) else make_all([entry], Algorithm)[0]
    name = type(algorithm).__name__
    if type(algorithm).advantages is Algorithm.advantages:
        raise UsageError(f"The algorithm {name} has no advantages. Write def advantages(self, batch).")
    _warn_of_unused_settings(algorithm, settings, config.has_reward)
    unset = {key: value for key, value in defaults_of(algorithm).items() if settings[key] is None}
    if "group_size" in unset and config.batch_size % unset["group_size"]:
        raise UsageError(
            f"batch_size ({config.batch_size}) must be a multiple of group_size, which for {name} is "
            f"{unset['group_size']} by default. Change one of them."
        )
    config = Config(**merged(settings, unset, {} if algorithm.needs_critic else {"critic": CriticSettings()}))
    if config.group_size == 1 and (isinstance(algorithm, GRPO | RLOO) or config.resample_rounds):
        raise UsageError(
            f"{'resample_rounds' if config.resample_rounds else name} compares the episodes of one prompt, but "
            "group_size is 1. Set it to 2 or more."
        )
    algorithm.config = config
    return algorithm, config


def reference_storage(config: Config, algorithm: Algorithm) -> Storage | None:
    """Where the training processes keep the reference's weights: on disk if only their evaluations need them.

    None if nothing needs them, or if another model is the reference.
    """
    if config.teacher is not None or config.reference_model is not None:
        return None
    if config.kl.coef > 0 or config.stop_when.kl is not None or algorithm.needs_reference:
        return "memory"
    return "disk" if config.evaluation.every and not config.evaluation.worker_count else None


def _warn_of_unused_settings(algorithm: Algorithm, settings: dict[str, Any], has_reward: bool) -> None:
    kind = type(algorithm)
    name = kind.__name__
    defaults = {key: field.default for key, field in Config.leaves()}
    unused = [] if algorithm.needs_critic else [key for key in settings if key.startswith("critic.")]
    if kind in BY_NAME.values():  # a user's algorithm may read any setting
        if not algorithm.needs_critic:
            unused += ["gamma", "lam"]
        if kind is not GRPO:
            unused.append("scale_rewards")
    if not has_reward:
        unused += ONLY_FOR_REWARDS
    if changed := [key for key in unused if settings[key] != defaults[key]]:
        log.warning(
            f"With {name}{'' if has_reward else ' and no reward'}, these settings have no effect: {', '.join(changed)}."
        )
    # A class attribute sets the default of a setting only if that is one of DECIDED.
    attributes = {key for key in defaults if key not in DECIDED and key.replace(".", "_") in dir(kind)}
    if ignored := sorted(key for key in attributes if getattr(algorithm, key.replace(".", "_")) != settings[key]):
        log.warning(f"These attributes of {name} change no setting. Give them as settings: {', '.join(ignored)}.")
    # A run's config.yaml holds its algorithm's defaults, which stay behind if the user edits only `algorithm`.
    decided = {key: settings[key] for key in DECIDED[1:]}
    for other in (PPO, GRPO, RLOO):  # those of Distill are GRPO's
        if decided.items() <= defaults_of(other).items() and not decided.items() <= defaults_of(algorithm).items():
            log.warning(f"{', '.join(decided)} are set as for {other.__name__}. For those of {name}, set them to null.")
