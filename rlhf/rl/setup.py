"""Sets up a run from its inputs: loads the models, the rewards and the engine, and finds the checkpoint to resume."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from rlhf.config.tree import Config, dotted
from rlhf.errors import UsageError
from rlhf.evaluation.runner import EvaluationRunner
from rlhf.evaluation.workers import EvaluationWorkers
from rlhf.models.reference import InitialPolicy
from rlhf.models.trainable_policy import TrainablePolicy
from rlhf.models.trainable_weights import default_learning_rate
from rlhf.optim.optimizer import VALUE_HEAD_LR
from rlhf.rewards.scorer import Scorer
from rlhf.rewards.specs import model_names, names_a_function
from rlhf.rl.algorithm_choice import reference_storage
from rlhf.rl.engine_choice import EngineBuilder, engine_kind
from rlhf.rl.inputs import Inputs, data_fingerprints
from rlhf.rl.model_checks import check_after_loading
from rlhf.rollout.spec import RolloutSpec
from rlhf.runtime.processes import Runtime
from rlhf.runtime.trackers import tracker
from rlhf.session import first_release
from rlhf.session.branch import branch_of
from rlhf.session.fingerprints import REFERENCE, RunIdentity, tokenizer_digest
from rlhf.session.launch import launch_settings, require_same_on_all_ranks
from rlhf.session.resume import checkpoint_to_resume
from rlhf.session.run_folder import RunFolder
from rlhf.session.session import SessionSetup
from rlhf.session.stored_settings import run_folder, stored_model
from rlhf.storage.run_settings import read_settings
from rlhf.utils import specs
from rlhf.utils.code_identity import CodeFingerprint
from rlhf.utils.specs import is_url


@dataclass(frozen=True)
class Components:
    config: Config  # with every default resolved
    policy: TrainablePolicy
    rollout_spec: RolloutSpec  # for the training prompts
    evaluation_runner: EvaluationRunner
    evaluation_workers: EvaluationWorkers | None  # only the main process has them
    session_setup: SessionSetup
    starts_at_reference: bool


def set_up(inputs: Inputs, runtime: Runtime) -> Components:
    """Collective: load all that a run needs. Nothing is written yet."""
    env = inputs.env
    evaluation = inputs.evaluation
    algorithm = inputs.algorithm
    trackers = [tracker(entry) for entry in evaluation.config.report_to]
    given = evaluation.config
    config = _resolve_defaults(inputs, runtime)
    evaluation.config = algorithm.config = config
    held_out = {name: held_out_env.prompts for name, held_out_env in evaluation.plan.envs.items()}
    sets = {"prompts": inputs.rows.parts, "eval_prompts": held_out}
    folder = run_folder(config, given, sets, held_out, env.tokenizer)
    fingerprints = data_fingerprints(env.prompts, held_out)
    fingerprints["tokens, stop tokens or chat template"] = tokenizer_digest(
        env.tokenizer, env.fingerprinted_stop_ids, env.chat
    )
    require_same_on_all_ranks(dotted(folder.settings) | fingerprints | {"kind of engine": engine_kind(config)}, runtime)
    checkpoint = runtime.on_main(lambda: checkpoint_to_resume(folder, config))
    branch = None if checkpoint else runtime.on_main(lambda: branch_of(folder, config))

    evaluates_here = config.evaluation.every > 0 and not config.evaluation.worker_count
    storage = reference_storage(config, algorithm)
    workers: list[EvaluationWorkers] = []
    with ExitStack() as on_error:
        # The workers start before a user's model gets its adapter, and load their weights while this process does.
        if config.evaluation.every and not evaluates_here:
            runtime.on_main(
                lambda: workers.append(on_error.enter_context(EvaluationWorkers(evaluation, env.prompts, runtime)))
            )
        engine_builder = EngineBuilder(inputs, runtime, on_error)
        scorer, judges = evaluation.scorers(env.prompts, runtime, with_judges=evaluates_here)
        policy = TrainablePolicy(evaluation.source, config, runtime, algorithm.needs_critic)
        check_after_loading(inputs, policy)
        other = evaluation.reference and evaluation.reference.load(runtime)
        reference = other or (storage and InitialPolicy(policy.network, runtime.dtype, storage))
        engine = engine_builder.build(policy)
        fingerprints |= {"weights": policy.fingerprint, "weights for the critic": policy.critic_fingerprint}
        fingerprints[REFERENCE] = other.fingerprint if other else ""
        require_same_on_all_ranks(fingerprints, runtime)
        runtime.gather(lambda: workers[0].pool().wait_until_ready() if workers else None)
        on_error.pop_all()

    reward_fingerprints = _reward_fingerprints(inputs, scorer, folder)
    if not config.has_reward:  # the teacher then gives the scores, so a report compares only runs that share it
        reward_fingerprints[REFERENCE] = fingerprints[REFERENCE]
    # Every rank takes the main process's, since a script's function may hold its process's rank.
    reward_fingerprints = runtime.on_main(lambda: reward_fingerprints)
    runner = evaluation.runner(policy, engine, reference, scorer, judges)
    session_setup = SessionSetup(
        config,
        config.iterations,
        folder,
        checkpoint,
        branch,
        inputs.trained_hashes,
        RunIdentity(fingerprints, reward_fingerprints, sorted(env.stop_ids), sorted(env.fingerprinted_stop_ids)),
        trackers,
        runner.callbacks,
        env.connectors,
        [algorithm],
        config.stop_when,
        config.invalid_reward_patience,
    )
    spec = RolloutSpec(
        env, policy, engine, None if storage == "disk" else reference, config.seed, config.temperature, scorer
    )
    starts_at_reference = fingerprints[REFERENCE] in ("", policy.fingerprint)
    return Components(config, policy, spec, runner, workers[0] if workers else None, session_setup, starts_at_reference)


def _reward_fingerprints(inputs: Inputs, scorer: Scorer, folder: RunFolder) -> dict[str, str]:
    """Digests of all the code and models that decide what is learned or how it is scored, to notice edits by."""
    config = inputs.evaluation.config
    loaded: dict[str, Any] = {f"reward[{index}]": function for index, function in scorer.functions.items()}
    loaded |= {f"connectors[{index}]": connector for index, connector in enumerate(inputs.evaluation.hooks.connectors)}
    loaded["algorithm"] = inputs.algorithm
    named = {f"tools[{index}]": entry.spec for index, entry in enumerate(config.tools)}
    named |= {f"evaluation.judges[{index}]": entry.spec for index, entry in enumerate(config.evaluation.judges)}
    named |= {f"reducers.{name}": reducer for name, reducer in config.reducers.items()}
    if config.environment:
        named["environment"] = config.environment.spec
    for name, spec in named.items():
        if not isinstance(spec, str):
            loaded[name] = spec
        elif not is_url(spec) and names_a_function(spec):
            loaded[name] = specs.load(spec, name)

    fingerprints = {f"the code or model of reward[{n}]": digest for n, digest in enumerate(scorer.fingerprints)}
    for name, value in loaded.items():
        code = CodeFingerprint(value)
        folder.on_close.append(code.run_has_ended)
        kind = "the code or model" if name.startswith("reward[") else "the code"
        fingerprints[f"{kind} of {name}"] = code.digest
    fingerprints = first_release.with_first_release_digests(fingerprints, config, inputs.stored.continued)
    return fingerprints | {"on_invalid_reward": config.on_invalid_reward}


def _resolve_defaults(inputs: Inputs, runtime: Runtime) -> Config:
    """Fill in the settings whose defaults depend on the model, the prompts or the launch."""
    config = inputs.evaluation.config
    learning_rate = config.learning_rate or default_learning_rate(inputs.evaluation.source, config, from_rewards=True)
    resolved: dict[str, Any] = {"prompt_format": "chat" if inputs.env.chat else "text", "learning_rate": learning_rate}
    if config.missing_eos_penalty == "auto" and not _penalises_cut_off_answers(inputs):
        resolved["missing_eos_penalty"] = 0.0
    if inputs.algorithm.needs_critic:
        critic = config.critic
        default = VALUE_HEAD_LR if critic.model == "shared" else learning_rate
        resolved["critic"] = critic.model_copy(
            update={"model": critic_model(config), "learning_rate": critic.learning_rate or default}
        )
    return config.model_copy(update=resolved | launch_settings(config, runtime))


def _penalises_cut_off_answers(inputs: Inputs) -> bool:
    """Plain text has no end to reach, and a function or a classifier's label says itself what it wants."""
    config = inputs.evaluation.config
    if inputs.stored.state and read_settings(Path(cast(str, config.output))).get("missing_eos_penalty") == 0:
        return False  # a run goes on as it began
    unlabelled = [entry for entry in config.reward if entry.weight and "#" not in str(entry.spec)]
    return inputs.env.chat and bool(model_names(unlabelled))


def critic_model(config: Config) -> str:
    """`shared`, `separate`, or the name of the model that the critic starts from."""
    name = config.critic.model
    if name == "reward":
        models = model_names(config.reward)
        if len(models) != 1:
            raise UsageError(
                f"critic.model is 'reward', but the run has {len(models)} reward models. "
                "Name the model that the critic starts from, or set 'separate'."
            )
        return stored_model(models[0])
    return name if name in ("shared", "separate") else stored_model(name)
