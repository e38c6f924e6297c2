"""The setting `algorithm` → the algorithm, and the settings that it decides."""

import logging
from typing import Any

from rlhf.algorithms.algorithm import DECIDED, Algorithm, defaults_of
from rlhf.algorithms.ppo_grpo_rloo import BY_NAME, GRPO, RLOO
from rlhf.config.model import CriticSettings
from rlhf.config.tree import Config, dotted, merged
from rlhf.errors import UsageError
from rlhf.hooks.loading import make_all
from rlhf.models.reference import Storage

log = logging.getLogger(__name__)


def chosen(config: Config) -> tuple[Algorithm, Config]:
    """The algorithm, and the settings with its defaults filled in."""
    entry, flat = config.algorithm, dotted(dict(config))
    algorithm = BY_NAME[entry]() if isinstance(entry, str) else make_all([entry], Algorithm)[0]
    name = type(algorithm).__name__
    if type(algorithm).advantages is Algorithm.advantages:
        raise UsageError(f"The algorithm {name} has no advantages. Write def advantages(self, batch).")
    _point_out_idle_settings(algorithm, flat)
    unset = {key: value for key, value in defaults_of(algorithm).items() if flat[key] is None}
    if "group_size" in unset and config.batch_size % unset["group_size"]:
        raise UsageError(
            f"batch_size ({config.batch_size}) must be a multiple of group_size, which for {name} is "
            f"{unset['group_size']} by default. Change one of them."
        )
    config = Config(**merged(flat, unset, {} if algorithm.needs_critic else {"critic": CriticSettings()}))
    if config.group_size == 1 and (isinstance(algorithm, GRPO | RLOO) or config.resample_rounds):
        raise UsageError(
            f"{'resample_rounds' if config.resample_rounds else name} compares the episodes of one prompt, but "
            "group_size is 1. Set it to 2 or more."
        )
    algorithm.config = config
    return algorithm, config


def trains_with_reference(config: Config, algorithm: Algorithm) -> bool:
    return config.kl.coef > 0 or config.stop_when.kl is not None or algorithm.needs_reference


def reference_storage(config: Config, algorithm: Algorithm) -> Storage | None:
    """Where the training processes keep the reference's weights, if they need them."""
    if trains_with_reference(config, algorithm):
        return "memory"
    return "disk" if config.evaluation.every and not config.evaluation.worker_count else None


def _point_out_idle_settings(algorithm: Algorithm, flat: dict[str, Any]) -> None:
    name, defaults = type(algorithm).__name__, {key: field.default for key, field in Config.leaves()}
    idle = [] if algorithm.needs_critic else [key for key in flat if key.startswith("critic.")]
    if type(algorithm) in BY_NAME.values():  # a user's own may read any setting
        idle += ([] if algorithm.needs_critic else ["gamma", "lam"]) + ["scale_rewards"] * (name != "GRPO")
    if changed := [key for key in idle if flat[key] != defaults[key]]:
        log.warning(f"With {name}, these settings have no effect: {', '.join(changed)}.")
    stated = {key for key in defaults if key not in DECIDED and key.replace(".", "_") in dir(type(algorithm))}
    if ignored := sorted(key for key in stated if getattr(algorithm, key.replace(".", "_")) != flat[key]):
        log.warning(f"These attributes of {name} change no setting. Give them as settings: {', '.join(ignored)}.")
    # A run's config.yaml holds them resolved.
    given = {key: flat[key] for key in DECIDED[1:]}
    for other in BY_NAME.values():
        if given.items() <= defaults_of(other).items() and not given.items() <= defaults_of(algorithm).items():
            log.warning(f"{', '.join(given)} are set as for {other.__name__}. For those of {name}, set them to null.")
