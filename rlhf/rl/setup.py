"""Settings and inputs → the parts of a run."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.algorithms.algorithm import Algorithm
from rlhf.config.training import FolderSettings
from rlhf.config.tree import Config, dotted
from rlhf.env.text import TextEnv
from rlhf.errors import UsageError
from rlhf.evaluation.runner import EvaluationRunner
from rlhf.evaluation.worker_process import EvaluationWorkers
from rlhf.metrics.console import show_notices
from rlhf.models.loading import ModelSource
from rlhf.models.reference import Keeping
from rlhf.models.trainable_policy import TrainablePolicy
from rlhf.models.trainable_weights import default_learning_rate
from rlhf.optim.optimizer import VALUE_HEAD_LR
from rlhf.rewards.scorer import Scorer
from rlhf.rewards.specs import is_url, model_names, names_a_function
from rlhf.rl.algorithm_choice import trains_with_reference
from rlhf.rl.inputs import Inputs, data_fingerprints, read_inputs
from rlhf.rollout.runner import RolloutSpec
from rlhf.runtime.processes import Runtime
from rlhf.runtime.trackers import Tracker, tracker
from rlhf.session import first_release
from rlhf.session.resume import checkpoint_to_resume
from rlhf.session.run_folder import RunFolder, fresh_output
from rlhf.session.stored_settings import run_folder, stored_model
from rlhf.utils import specs
from rlhf.utils.code_identity import UsersCode

# Paths may differ between machines, since what they lead to is compared.
EACH_PROCESS_MAY_CHOOSE = (
    "model",
    "tokenizer",
    "chat_template",
    "eval_prompts",
    "eval_data",
    "eval_preferences",
    "reward",
    "environment",
    "tools",
    "cpu_threads",
    "sampler_memory_gb",
    "progress",
    "report_to",
)


@dataclass(frozen=True)
class RunSetup:
    config: Config  # with every default resolved
    inputs: Inputs
    policy: TrainablePolicy
    game: RolloutSpec  # of the training
    player: EvaluationRunner  # of the held-out sets
    crew: EvaluationWorkers | None  # the evaluation workers, on the main process
    trackers: list[Tracker]
    folder: RunFolder
    checkpoint: Path | None  # the one to resume from
    # What must be the same after a resume. Stored runs depend on the keys, which messages also quote.
    fingerprints: dict[str, str]
    reward_fingerprints: dict[str, str]


def set_up(config: Config, runtime: Runtime, inputs: Inputs | None = None) -> RunSetup:
    """Collective."""
    show_notices(runtime.is_main, config.progress)
    inputs = inputs or read_inputs(config)
    env, stage, trackers = inputs.env, inputs.stage, [tracker(entry) for entry in config.report_to]
    algorithm = inputs.algorithm
    config = stage.config = algorithm.config = _resolved(stage.config, stage.source, env, algorithm, runtime)
    sets = {f"eval_prompts.{name}".rstrip("."): own.prompts for name, own in stage.plan.envs.items()}
    held_out = {name: own.prompts for name, own in stage.plan.envs.items()}
    folder = run_folder(config, {"prompts": inputs.rows} | sets, held_out, env.tokenizer)
    fingerprints = data_fingerprints(env.prompts, held_out)
    of_tokenizer = tokenizer_digest(env.tokenizer, env.fingerprinted_stop_ids, env.chat)
    fingerprints["tokens, stop tokens or chat template"] = of_tokenizer
    require_the_same_everywhere(dotted(folder.settings) | fingerprints, runtime)
    checkpoint = runtime.on_main(lambda: checkpoint_to_resume(folder, config))

    evaluates, has_workers = config.evaluation.every > 0, config.evaluation.worker_count > 0
    crews: list[EvaluationWorkers] = []
    with ExitStack() as on_error:
        if evaluates and has_workers:  # before the model is changed, and so that they load while we do
            runtime.on_main(lambda: crews.append(on_error.enter_context(EvaluationWorkers(inputs, runtime))))
        scorer, judges = stage.scorers(env.prompts, runtime, with_judges=evaluates and not has_workers)
        needs = (algorithm.needs_critic, reference_keeping(config, algorithm))
        policy = TrainablePolicy(stage.source, config, config.seed, config.micro_batch_tokens, runtime, *needs)
        fingerprints |= {"weights": policy.fingerprint, "weights for the critic": policy.critic_fingerprint}
        require_the_same_everywhere(fingerprints, runtime)
        runtime.gather(lambda: crews[0].workers().wait_until_ready() if crews else None)
        on_error.pop_all()
    code = users_code(config, inputs, scorer)
    folder.on_close += [own.run_has_ended for own in code.values()]
    of_rewards = {f"the code or model of reward[{index}]": digest for index, digest in enumerate(scorer.fingerprints)}
    for name, own in code.items():
        of_rewards[f"the code {'or model ' * name.startswith('reward[')}of {name}"] = own.digest
    of_rewards = first_release.with_its_digests(of_rewards, config, inputs.stored.state)
    # A script's function may hold its process's rank.
    of_rewards = runtime.on_main(lambda: of_rewards | {"on_invalid_reward": config.on_invalid_reward})
    game = RolloutSpec(
        env, policy, config.seed, config.temperature, scorer, None, trains_with_reference(config, algorithm)
    )
    player, crew = stage.player(policy, scorer, judges), crews[0] if crews else None
    return RunSetup(config, inputs, policy, game, player, crew, trackers, folder, checkpoint, fingerprints, of_rewards)


def reference_keeping(config: Config, algorithm: Algorithm) -> Keeping:
    if trains_with_reference(config, algorithm):
        return "memory"
    return "disk" if config.evaluation.every and not config.evaluation.worker_count else "nowhere"


def users_code(config: Config, inputs: Inputs, scorer: Scorer) -> dict[str, UsersCode]:
    """By setting: all that decides what is learned, or how it is scored."""
    hooks = inputs.stage.hooks
    loaded: dict[str, Any] = {f"reward[{index}]": function for index, function in scorer.functions.items()}
    loaded |= {f"connectors[{index}]": connector for index, connector in enumerate(hooks.connectors)}
    loaded["algorithm"] = inputs.algorithm
    named = {f"tools[{index}]": entry.spec for index, entry in enumerate(config.tools)}
    named |= {f"evaluation.judges[{index}]": entry.spec for index, entry in enumerate(config.evaluation.judges)}
    named |= {f"reducers.{name}": reducer for name, reducer in config.reducers.items()}
    named |= {"environment": config.environment.spec} if config.environment else {}
    for name, spec in named.items():
        if not isinstance(spec, str):
            loaded[name] = spec
        elif not is_url(spec) and names_a_function(spec):
            loaded[name] = specs.load(spec, name)
    return {name: UsersCode(value) for name, value in loaded.items()}


def require_the_same_everywhere(values: dict[str, Any], runtime: Runtime) -> None:
    compared = {name: value for name, value in values.items() if name not in EACH_PROCESS_MAY_CHOOSE}
    first, *others = runtime.gather(lambda: compared)
    for rank, other in enumerate(others, 1):
        if name := next((name for name in first if other[name] != first[name]), None):
            raise UsageError(
                f"Processes 0 and {rank} differ in their {name}: {first[name]!r:.80} and {other[name]!r:.80}. "
                "Give every process the same settings, and seed whatever makes the data or the model."
            )


def _resolved(config: Config, source: ModelSource, env: TextEnv, algorithm: Algorithm, runtime: Runtime) -> Config:
    rate = config.learning_rate or default_learning_rate(source, config, from_rewards=True)
    critic_rate = config.critic.learning_rate or (VALUE_HEAD_LR if config.critic.model == "shared" else rate)
    critic = config.critic.model_copy(update={"model": critic_model(config), "learning_rate": critic_rate})
    resolved: dict[str, Any] = {"prompt_format": "chat" if env.chat else "text", "learning_rate": rate}
    resolved |= {"critic": critic} if algorithm.needs_critic else {}
    return config.model_copy(update=resolved | of_this_launch(config, runtime))


def of_this_launch(settings: FolderSettings, runtime: Runtime) -> dict[str, Any]:
    """Collective: the settings that are left to the machine, resolved."""
    output = str(Path(settings.output or runtime.on_main(fresh_output)).resolve())
    return {"output": output, "device": runtime.device.type, "precision": runtime.precision}


def critic_model(config: Config) -> str:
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


def tokenizer_digest(tokenizer: Any, stop_ids: Iterable[int], chat: bool) -> str:
    """Of the template and not of what it renders, which may hold today's date."""
    parts = [tokenizer.get_vocab(), sorted(stop_ids), chat and tokenizer.chat_template]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
