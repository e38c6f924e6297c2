"""The dry run of `rlhf train` does each stage once on a few episodes, and writes nothing."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from rlhf.algorithms.objective import Objective
from rlhf.batch import training_batch
from rlhf.commands.memory_estimate import estimate
from rlhf.commands.model_memory import layout_for, memory_report
from rlhf.config.training import CheckSettings
from rlhf.config.tree import Config
from rlhf.data.report import report as data_report
from rlhf.episode import Episode, EpisodeId
from rlhf.errors import UsageError
from rlhf.hooks.events import CallbackSetup, EventDispatcher
from rlhf.inference.engine import Request
from rlhf.inference.vllm.engine import VllmEngine
from rlhf.metrics.console import show_notices
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.rewards.scorer import Scorer
from rlhf.rl.engine_choice import vllm_requirements
from rlhf.rl.inputs import Inputs, read_inputs
from rlhf.rl.learner import Learner
from rlhf.rl.model_checks import check_before_loading
from rlhf.rl.setup import Components, set_up
from rlhf.rollout.rollouts import SynchronousRollouts, fresh_episodes
from rlhf.rollout.runner import RolloutRunner
from rlhf.rollout.sampling import Sampled
from rlhf.runtime import memory
from rlhf.runtime.processes import Runtime
from rlhf.session import checkpoint_format
from rlhf.session.resume import refuse_another_run
from rlhf.session.samples import sample_of
from rlhf.session.saved_models import with_saved_models
from rlhf.utils.seeding import Stream

Report = dict[str, Any]

SHOWN_COMPLETIONS = 4
TIMED_DECODE_STEPS = 6
TIMED_CPU_TOKENS = 512  # enough to keep a CPU busy, whereas a GPU needs a whole micro-batch


def check_rl(config: Config, target: CheckSettings, scratch: Path) -> Report:
    """Collective: returns the report, as plain JSON values."""
    if target.no_weights:
        show_notices(True, config.progress)
        return _report_without_weights(read_inputs(with_saved_models(config, None, scratch)), target, None)
    runtime = Runtime(config)
    with runtime.failing_together(), ExitStack() as stack:
        show_notices(runtime.is_main, config.progress)
        inputs = read_inputs(with_saved_models(config, runtime, scratch))
        report = _report_without_weights(inputs, target, runtime)
        with runtime.loading():
            components = set_up(inputs, runtime)
        if components.evaluation_workers:  # the check only needs to see them start
            components.evaluation_workers.close()
        session = components.session_setup
        if session.checkpoint:
            state = checkpoint_format.load(session.checkpoint)
            refuse_another_run(session.folder, state, session.identity, session.iterations)
        report["resumes_from"] = session.checkpoint and str(session.checkpoint)

        config = components.config
        callbacks = CallbackSetup(config=config)  # the user's callbacks must not see a dry run
        rollouts = SynchronousRollouts(components.rollout_spec, callbacks, config)
        stack.callback(rollouts.close)
        rollouts.sync_weights(0)
        rollouts.hand_over_engine()
        if isinstance(engine := rollouts.spec.engine, VllmEngine):
            report["vllm"] |= {"servers": list(engine.descriptions), "log_prob_error": rollouts.log_prob_error}
        runner = RolloutRunner(rollouts.spec, EventDispatcher(callbacks, 0))
        env = inputs.env
        fresh = [
            env.reset(row % len(env), id=EpisodeId(Stream.TRAINING, 0, row), group=row)
            for row in range(SHOWN_COMPLETIONS)
        ]
        episodes = runner.run(fresh).episodes
        report["samples"] = [sample_of(episode) for episode in episodes]
        sampled = [episode for episode in episodes if any(episode.is_action)]
        if not sampled:
            raise UsageError(f"No episode could begin: {report['samples'][0]['failure']}. Fix the environment.")
        # A GPU loads each kernel at its first use, so there the first measurement is only a warm-up.
        for _ in range(1 if runtime.device.type == "cpu" else 2):
            report["seconds"] = _estimate_seconds(components, inputs, runner, sampled)
    return report


def _report_without_weights(inputs: Inputs, target: CheckSettings, runtime: Runtime | None) -> Report:
    """The part of the report that follows from the data and the models' shapes."""
    evaluation = inputs.evaluation
    layout = layout_for(evaluation.config, target, runtime)
    check_before_loading(inputs)
    env = inputs.env
    lengths = env.prompt_lengths()
    needs = estimate(evaluation.config, evaluation.source, inputs.algorithm, lengths, layout)
    first_episode = env.reset(0)
    env.open(first_episode)
    report = data_report(inputs.rows)
    if evaluation.config.uses_vllm:
        report["vllm"] = {"command": vllm_requirements(inputs, layout.dtype, layout.device).command()}
    return report | {
        "truncated": env.truncated,
        "training_prompts": len(env),
        "held_out_prompts": sum(map(len, evaluation.plan.envs.values())),
        "prompt_tokens": {"median": int(np.median(lengths)), "longest": max(lengths)},
        "rendered_prompt": env.tokenizer.decode(first_episode.tokens),
        "stop_tokens": [env.tokenizer.decode([id]) for id in sorted(env.stop_ids)],
        **memory_report(needs, layout),
    }


def _estimate_seconds(
    components: Components, inputs: Inputs, runner: RolloutRunner, sampled: list[Episode]
) -> dict[str, float]:
    """Collective: time each stage on a slice of an iteration, and scale that to an iteration and to the run."""
    config = components.config
    policy = components.policy
    runtime = policy.runtime
    stopwatch = runner.stopwatch = Stopwatch()
    full_batch = fresh_episodes(inputs.env, 1, config)
    after_prompt = np.mean([len(episode.tokens) - episode.action_positions[0] for episode in sampled])
    batch_tokens = _count_tokens(full_batch) + after_prompt * len(full_batch)

    budget = min(policy.micro_batch.tokens, TIMED_CPU_TOKENS if runtime.device.type == "cpu" else 2**62)
    copies = max(int(min(budget * runtime.world_size, batch_tokens) // _count_tokens(sampled)), 1)
    episodes = [
        _with_completion(fresh, finished, inputs.evaluation.source.context_length, policy.network.vocabulary_size)
        for fresh, finished in zip(full_batch, sampled * copies, strict=False)
    ]
    local_shard = partial(
        runtime.local_share, cost=lambda episode: len(episode.tokens), group=lambda episode: episode.group
    )
    local_episodes: Sequence[Episode] = local_shard(episodes)
    local_prompts = local_shard(full_batch)
    engine = runner.spec.engine

    def sample(max_tokens: int) -> None:
        for id, episode in enumerate(local_prompts):
            engine.submit(Request(id, episode.tokens, max_tokens, temperature=0))
        unfinished = len(local_prompts)
        while unfinished:
            unfinished -= len(engine.step())

    steps = min(TIMED_DECODE_STEPS, config.max_new_tokens)
    with engine.awake(), memory.advice("sample"):
        for stage, max_tokens in (("prefill", 1), ("prefill_and_decode", steps)):
            with stopwatch.time(stage):
                runtime.gather(partial(sample, max_tokens))
    runner.score(cast(Scorer, runner.spec.scorer), local_episodes)
    width = policy.network.output_layer.weight.shape[-1]
    counts = (len(episode.actions) for episode in local_episodes)
    placeholders = [Sampled([0.0] * n, set(), [torch.zeros(n, width, device=runtime.device)]) for n in counts]
    runner.add_token_stats(local_episodes, placeholders)

    learner = Learner(policy, Objective(inputs.algorithm), config)
    # Each process has scored only its own episodes, and the update needs all of them.
    batch = training_batch(list(chain(*runtime.gather(lambda: local_episodes))))
    batch = replace(batch, truncated=torch.zeros_like(batch.truncated), values=torch.zeros_like(batch.values))
    batch = learner.objective.with_advantages(batch)
    with learner.optimizer.fresh_gradients():
        with stopwatch.time("backward"):
            learner.backward(batch, list(range(len(batch))), 0, True)
        with stopwatch.time("step"), memory.advice("update"):
            learner.optimizer.step(0.0)

    seconds = stopwatch.metrics
    scale = batch_tokens / _count_tokens(episodes)
    lengths = [len(episode.actions) for episode in sampled]
    mean_length = np.mean(lengths)
    decode_step = max(seconds["time/prefill_and_decode"] - seconds["time/prefill"], 0) / max(steps - 1, 1)
    # Sequences that end leave the batch, but the longest one sets the number of steps.
    sampling = seconds["time/prefill"] + decode_step * ((mean_length + max(lengths)) / 2 - 1)
    rollout = sampling + scale * (seconds["time/reward"] + seconds["time/reference"])
    epoch = scale * seconds["time/backward"] + config.minibatches * seconds["time/step"]
    iteration = rollout + config.update_epochs * epoch
    if config.max_staleness:
        ahead = sampling + scale * seconds["time/reward"]
        iteration = max(ahead, iteration - ahead)

    # This leaves out judges and evaluators, and takes workers to be as fast as the training processes.
    settings = config.evaluation
    envs = inputs.evaluation.plan.envs.values()
    per_episode = rollout / config.batch_size
    if settings.duration == "auto":
        evaluation = iteration
    elif settings.duration is None:
        evaluation = per_episode * settings.samples * sum(map(len, envs))
    else:
        evaluation = per_episode * len(envs) * settings.duration / (mean_length if settings.unit == "tokens" else 1)
    evaluating = evaluation * (1 + np.ceil(config.iterations / settings.every)) if settings.every else 0
    training = config.iterations * iteration
    run = max(training, evaluating) if settings.parallel else training + evaluating
    return {"iteration": float(iteration), "run": float(run)}


def _count_tokens(episodes: Sequence[Episode]) -> int:
    return sum(len(episode.tokens) for episode in episodes)


def _with_completion(fresh: Episode, finished: Episode, context_length: int | None, vocabulary_size: int) -> Episode:
    """The prompt of `fresh` with the completion of `finished`.

    Each gets a different first token, because the model reads a prefix that episodes share only once.
    """
    start = finished.action_positions[0]
    tokens = [*fresh.tokens, fresh.id.number % vocabulary_size, *finished.tokens[start + 1 :]]
    is_action = [False] * len(fresh.tokens) + finished.is_action[start:]
    kept = context_length or len(tokens)
    return replace(finished, id=fresh.id, group=fresh.group, tokens=tokens[-kept:], is_action=is_action[-kept:])
