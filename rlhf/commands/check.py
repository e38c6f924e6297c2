"""`rlhf check`: everything that a run does, once and in small, with nothing written."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from rlhf.algorithms.objective import Objective
from rlhf.batch import Batch
from rlhf.commands.memory_estimate import Layout, estimate
from rlhf.config.training import CheckSettings
from rlhf.config.tree import Config
from rlhf.data.report import report as data_report
from rlhf.episode import Episode, EpisodeId
from rlhf.errors import UsageError
from rlhf.hooks.events import CallbackSetup, EventDispatcher
from rlhf.inference.engine import Request
from rlhf.metrics.console import show_notices
from rlhf.metrics.stopwatch import Stopwatch
from rlhf.rewards.scorer import Scorer
from rlhf.rl.inputs import Inputs, read_inputs
from rlhf.rl.learner import Learner
from rlhf.rl.model_checks import check_before_loading
from rlhf.rl.setup import Components, set_up
from rlhf.rollout.rollouts import SynchronousRollouts, fresh_episodes
from rlhf.rollout.runner import RolloutRunner
from rlhf.rollout.sampling import Sampled
from rlhf.runtime import hardware, memory
from rlhf.runtime.processes import Runtime
from rlhf.session.resume import refuse_another_run
from rlhf.session.samples import sample_of
from rlhf.storage import checkpoint_format
from rlhf.utils.seeding import Stream

Report = dict[str, Any]

SHOWN = 4  # completions
TIMED_STEPS = 6  # of the sampler
TIMED_CPU_TOKENS = 512  # enough to keep a CPU busy. A GPU needs a whole micro-batch.


def check(config: Config, target: CheckSettings) -> Report:
    """Collective. The report is plain JSON values."""
    if target.no_weights:
        show_notices(True, config.progress)
        inputs = read_inputs(config)
        return _on_paper(inputs, _layout(config, target, None))
    runtime = Runtime(config)
    with runtime.failing_together():
        show_notices(runtime.is_main, config.progress)
        inputs = read_inputs(config)
        report = _on_paper(inputs, _layout(config, target, runtime))
        with runtime.loading():
            parts = set_up(inputs, runtime)
        if parts.evaluation_workers:  # they have shown that they can start
            parts.evaluation_workers.close()
        session = parts.session_setup
        if session.checkpoint:
            state = checkpoint_format.load(session.checkpoint)
            refuse_another_run(session.folder, state, session.identity, session.iterations)
        fresh = [
            inputs.env.reset(row % len(inputs.env), id=EpisodeId(Stream.TRAINING, 0, row), group=row)
            for row in range(SHOWN)
        ]
        rollouts = SynchronousRollouts(parts.rollout_spec, CallbackSetup(config=config), parts.config)
        rollouts.update_weights(0)
        played = _runner(parts).run(fresh)
        report["samples"] = [sample_of(episode) for episode in played.episodes]
        report["resumes_from"] = session.checkpoint and str(session.checkpoint)
        if not (sampled := [episode for episode in played.episodes if any(episode.is_action)]):
            raise UsageError(f"No episode could begin: {report['samples'][0]['failure']}. Mend the environment.")
        if runtime.device.type != "cpu":  # a GPU loads each kernel at its first use
            _seconds(parts, inputs, sampled)
        report["seconds"] = _seconds(parts, inputs, sampled)
        rollouts.close()
    return report


def _runner(parts: Components) -> RolloutRunner:
    """No callback is told of its episodes."""
    return RolloutRunner(parts.rollout_spec, EventDispatcher(CallbackSetup(config=parts.config), 0))


def _layout(config: Config, target: CheckSettings, runtime: Runtime | None) -> Layout:
    """What this launch has, except where `target` asks about other hardware."""
    imagined = runtime is None and config.device == "cuda" and not torch.cuda.is_available()
    device = torch.device("cuda" if imagined else hardware.choose_device_type(config.device))
    if imagined:
        precision, capacity = config.precision.replace("auto", "bf16"), 80 * memory.GB
    else:
        precision, capacity = hardware.choose_precision(config.precision, device), memory.capacity(device)
    return Layout(
        device.type,
        int(target.device_gb * memory.GB) if target.device_gb else capacity,
        hardware.DTYPES[precision],
        target.processes or (runtime.world_size if runtime else 1),
        target.sharded or bool(runtime and runtime.sharded),
    )


def _on_paper(inputs: Inputs, layout: Layout) -> Report:
    check_before_loading(inputs)
    env = inputs.env
    lengths = env.prompt_lengths()
    needs = estimate(inputs.evaluation.config, inputs.evaluation.source, inputs.algorithm, lengths, layout)
    env.open(first := env.reset(0))
    return data_report(inputs.rows) | {
        "truncated": env.truncated,
        "training_prompts": len(env),
        "held_out_prompts": sum(map(len, inputs.evaluation.plan.envs.values())),
        "prompt_tokens": {"median": int(np.median(lengths)), "longest": max(lengths)},
        "rendered_prompt": env.tokenizer.decode(first.tokens),
        "stop_tokens": [env.tokenizer.decode([id]) for id in sorted(env.stop_ids)],
        "layout": asdict(layout) | {"dtype": str(layout.dtype).removeprefix("torch.")},
        "memory": asdict(needs) | {"peak": needs.peak, "fits": needs.fits(layout)},
    }


def _seconds(parts: Components, inputs: Inputs, sampled: list[Episode]) -> dict[str, float]:
    """Each stage is timed on a slice of an iteration, and scaled to all of it."""
    config, policy, runtime = parts.config, parts.policy, parts.policy.runtime
    batch = fresh_episodes(inputs.env, 1, config)
    new_tokens = [sum(episode.is_action) for episode in sampled]
    after_the_prompt = np.mean([len(episode.tokens) - episode.action_positions[0] for episode in sampled])
    tokens = (np.mean([len(episode.tokens) for episode in batch]) + after_the_prompt) * len(batch)
    budget = min(policy.micro_batch_tokens, TIMED_CPU_TOKENS if runtime.device.type == "cpu" else 2**62)
    copies = max(int(min(budget * runtime.world_size, tokens) // sum(len(episode.tokens) for episode in sampled)), 1)
    limits = policy.network.vocabulary_size, inputs.evaluation.source.context_length
    some = [_grafted(*pair, *limits) for pair in zip(batch, sampled * copies, strict=False)]
    scale = tokens / sum(len(episode.tokens) for episode in some)
    share = partial(runtime.local_share, cost=lambda episode: len(episode.tokens), group=lambda episode: episode.group)
    own: Sequence[Episode] = share(some)
    contexts = [episode.tokens for episode in share(batch)]
    stopwatch, steps = Stopwatch(), min(TIMED_STEPS, config.max_new_tokens)

    engine = parts.rollout_spec.engine

    def sample(count: int) -> None:
        for id, prompt in enumerate(contexts):
            engine.submit(Request(id, prompt, count, temperature=0))
        unfinished = len(contexts)
        while unfinished:
            unfinished -= len(engine.step())

    with engine.awake(), memory.advice("sample"):
        for name, count in (("first", 1), ("several", steps)):
            with stopwatch.time(name):
                runtime.gather(partial(sample, count))
    runner = _runner(parts)
    runner.score(cast(Scorer, parts.rollout_spec.scorer), own)
    width = policy.network.output_layer.weight.shape[-1]
    counts = [sum(episode.is_action) for episode in own]
    runner.add_token_stats(
        own, [Sampled([0.0] * n, set(), [torch.zeros(n, width, device=runtime.device)]) for n in counts]
    )
    learner = Learner(policy, Objective(inputs.algorithm), config)
    bare = Batch.of(some)
    bare = replace(bare, truncated=torch.zeros_like(bare.truncated), values=torch.zeros_like(bare.values))
    trained = learner.objective.with_advantages(bare)
    with learner.optimizer.fresh_gradients():
        with stopwatch.time("backward"):
            learner.backward(trained, list(range(len(some))), 0, True)
        with stopwatch.time("step"), memory.advice("update"):
            learner.optimizer.step(0.0)

    timed = {
        key.removeprefix("time/"): seconds for key, seconds in (stopwatch.metrics | runner.stopwatch.metrics).items()
    }
    step = max(timed["several"] - timed["first"], 0) / max(steps - 1, 1)
    # Rows that end leave the batch, but the longest one sets the number of steps.
    sampling = timed["first"] + step * ((np.mean(new_tokens) + max(new_tokens)) / 2 - 1)
    playing = sampling + scale * (timed["reward"] + timed["reference"])
    iteration = playing + config.update_epochs * (scale * timed["backward"] + config.minibatches * timed["step"])
    evaluations = 1 + -(-config.iterations // config.evaluation.every) if config.evaluation.every else 0
    training = config.iterations * iteration
    evaluating = evaluations * _evaluation_seconds(parts, playing / config.batch_size, iteration, np.mean(new_tokens))
    run = max(training, evaluating) if config.evaluation.parallel else training + evaluating
    return {"iteration": float(iteration), "run": float(run)}


def _evaluation_seconds(parts: Components, per_episode: float, per_iteration: float, episode_tokens: Any) -> float:
    """Without judges and evaluators, and as if workers were as fast as the training processes."""
    settings, envs = parts.config.evaluation, parts.evaluation_runner.specs
    if settings.duration == "auto":
        return per_iteration
    if settings.duration is None:
        return per_episode * settings.samples * sum(len(spec.env) for spec in envs.values())
    return per_episode * len(envs) * settings.duration / (episode_tokens if settings.unit == "tokens" else 1)


def _grafted(fresh: Episode, played: Episode, vocabulary: int, context: int | None) -> Episode:
    """One's prompt with the other's completion, begun by a token of its own: mere copies would be read only once."""
    start = played.action_positions[0]
    tokens = [*fresh.tokens, fresh.id.number % vocabulary, *played.tokens[start + 1 :]]
    is_action = [False] * len(fresh.tokens) + played.is_action[start:]
    cut = max(len(tokens) - (context or len(tokens)), 0)
    return replace(played, id=fresh.id, group=fresh.group, tokens=tokens[cut:], is_action=is_action[cut:])
