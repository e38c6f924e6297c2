"""From an iteration's scored episodes to a batch with values and advantages, and to its line of the log."""

from dataclasses import replace
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from rlhf.algorithms.advantages import rewards_to_go
from rlhf.algorithms.objective import Objective
from rlhf.batch import Batch, padded, training_batch
from rlhf.data.prompts import Prompts
from rlhf.metrics.summary import mean, prefixed, summarise
from rlhf.models.critic import Moments, ValueHead
from rlhf.models.trainable_policy import TrainablePolicy
from rlhf.rewards.shaping import by_group, is_flat
from rlhf.rollout.rollouts import Experience
from rlhf.runtime import memory
from rlhf.session.run_logger import Record
from rlhf.session.samples import samples_of
from rlhf.session.session import RunSession


def build_batch(experience: Experience, policy: TrainablePolicy, objective: Objective, kl_coef: float) -> Batch | None:
    """Collective: add the KL penalty, the critic's values and the advantages. None if no episode is fit to train on."""
    if not experience.trained:
        return None
    runtime = policy.runtime
    head = policy.module.value_head
    batch = objective.penalised(training_batch(*zip(*experience.trained, strict=True)), kl_coef)
    if head is not None:
        batch = _with_values(batch, experience, policy, head, objective.config.gamma)

    def advantages() -> Batch | None:
        result = objective.with_advantages(batch)
        return result if runtime.is_main else None  # all take the first's, as a user's algorithm may be random

    # The critic's statistics have changed by now, so only without one can the run still be saved as it was.
    on_each_process = runtime.attempt if head is None else runtime.gather
    return cast(Batch, on_each_process(advantages)[0])


def _with_values(batch: Batch, experience: Experience, policy: TrainablePolicy, head: ValueHead, gamma: float) -> Batch:
    """Each process values the episodes that it sampled.

    The head's statistics take in this batch first, so that even the first values are on the rewards' scale.
    """
    runtime = policy.runtime
    critic = policy.module.critic
    of_policy = experience.rollout.hidden_states
    local = {row: item.episode for row, item in enumerate(experience.trained) if item.episode.id in of_policy}
    rows = list(local)

    @memory.advice("reference")
    def moments() -> list[tuple[Moments, Moments]]:
        if not local:
            return []
        flat = torch.cat(hidden_states)
        returns = rewards_to_go(batch.rewards[rows], batch.mask[rows], gamma)[batch.mask[rows]]
        return [(Moments.of(flat), Moments.of(returns - head.start(flat).cpu()))]

    def values() -> list[tuple[int, list[float]]]:
        flat = head(torch.cat(hidden_states)).cpu() if local else torch.zeros(0)
        by_row = flat.split(list(map(len, hidden_states)))
        return list(zip(rows, map(Tensor.tolist, by_row), strict=False))

    with memory.advice("reference"), policy.for_critic():
        if critic is None:
            hidden_states = [of_policy[episode.id] for episode in local.values()]
        else:
            hidden_states = policy.hidden_states(list(local.values()), critic)
        state_moments, return_moments = zip(*chain(*runtime.attempt(moments)), strict=True)
        head.hidden_states.add(state_moments)
        head.returns.add(return_moments)
        return replace(batch, values=padded(row for _, row in sorted(chain(*runtime.gather(values)))))


def record_experience(
    session: RunSession,
    experience: Experience,
    batch: Batch | None,
    objective: Objective,
    reward_names: list[str],
    prompts: Prompts,
) -> None:
    """Log the iteration's episodes, and show them to the health monitor, the stopping rules and the callbacks' logs."""
    episodes = experience.rollout.episodes
    trained = experience.trained
    metrics = summarise(episodes, reward_names)
    session.callbacks.merge(experience.rollout.callback_outputs, evaluating=False)
    session.health.observe_episodes(episodes)
    session.health.observe_text(metrics)
    session.health.observe_groups(by_group(trained), not objective.algorithm.needs_critic)
    sampled_tokens = int(metrics["tokens"] or 0)
    metrics["total_tokens"] = session.early_stopping.count_tokens(sampled_tokens)
    places = experience.rollout.decode_places
    seconds = experience.metrics["time/sample"]
    metrics["sampler/tokens_per_second"] = sampled_tokens / seconds if seconds else None
    metrics["sampler/occupancy"] = sampled_tokens / places if places else None
    metrics["reward/trained"] = mean(sum(item.rewards) for item in trained)
    if objective.config.group_size != 1:
        metrics["reward/flat_groups"] = mean(map(is_flat, by_group(experience.rewarded)))
    for name in filter(None, prompts.parts):
        own = [episode for episode in episodes if prompts.set_of(episode.prompt_index) == name]
        metrics |= prefixed(name, summarise(own, reward_names))
    rows = batch.advantages.tolist() if batch else []
    advantages = {item.episode.id: row for item, row in zip(trained, rows, strict=True)}
    samples = samples_of(episodes, "train", session.setup.callbacks.tokenizer, advantages=advantages)
    session.record(Record(metrics | experience.metrics, samples))
