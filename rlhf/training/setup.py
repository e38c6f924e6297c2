"""Settings → the parts of a run. The cheap checks come first, so a mistake costs no wait for the weights."""

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.config import Config, dotted
from rlhf.data.prompts import as_json_lines, hold_out, read_prompts
from rlhf.env.settings import EnvSettings
from rlhf.env.text import TextEnv
from rlhf.episode import Prompt
from rlhf.errors import UsageError
from rlhf.metrics.console import show_notices
from rlhf.policy.loading import ModelSource
from rlhf.policy.policy import Policy
from rlhf.policy.tuning import default_learning_rate
from rlhf.rewards.scorer import Scorer
from rlhf.rewards.specs import model_names, stored_spec
from rlhf.runtime.processes import Runtime
from rlhf.training.optimizer import VALUE_HEAD_RATE
from rlhf.training.resuming import checkpoint_to_resume
from rlhf.training.run_folder import RunFolder, fresh_output

log = logging.getLogger(__name__)

# Paths may differ between machines, since what they lead to is compared.
EACH_PROCESS_MAY_CHOOSE = (
    "model",
    "tokenizer",
    "eval_prompts",
    "reward",
    "cpu_threads",
    "sampler_memory_gb",
    "progress",
)


@dataclass(frozen=True)
class Inputs:
    """All that is known before any weights are loaded."""

    source: ModelSource
    env: TextEnv
    eval_env: TextEnv
    given: dict[str, list[Prompt]]  # by setting, before any are held out


@dataclass(frozen=True)
class Parts:
    config: Config  # with every default resolved
    env: TextEnv
    eval_env: TextEnv
    scorer: Scorer
    policy: Policy
    folder: RunFolder
    checkpoint: Path | None  # the one to resume from
    # What must be the same after a resume. Stored runs depend on the keys, which messages also quote.
    fingerprints: dict[str, str]
    reward_fingerprints: dict[str, str]


def read_inputs(config: Config) -> Inputs:
    given = {"prompts": read_prompts(config.prompts, config.prompt_column)}
    if config.eval_prompts is None:
        training, held_out = hold_out(given["prompts"], config.seed)
    else:
        given["eval_prompts"] = read_prompts(config.eval_prompts, config.prompt_column, "eval_prompts")
        training, held_out = given.values()

    source = ModelSource(config)
    options = {name: getattr(config, name) for name in EnvSettings.model_fields}
    options |= {"stop": [*config.stop, *source.stop_ids()], "context_length": source.context_length}
    env, eval_env = (TextEnv(source.tokenizer, prompts, **options) for prompts in (training, held_out))

    for text_env in (env, eval_env):
        text_env.check_vocabulary(source.vocabulary_size)
    if outside := [id for id in config.stop if isinstance(id, int) and not 0 <= id < source.vocabulary_size]:
        raise UsageError(f"stop has the token id {outside[0]}, which the model does not have. Remove it.")
    _point_out_idle_settings(config, env)
    return Inputs(source, env, eval_env, given)


def set_up(config: Config, runtime: Runtime, inputs: Inputs | None = None) -> Parts:
    """Collective."""
    show_notices(runtime.is_main, config.progress)
    inputs = inputs or read_inputs(config)
    env, eval_env = inputs.env, inputs.eval_env
    config = _resolved(config, inputs.source, env, runtime)
    folder = _run_folder(config, inputs.given)
    fingerprints = {"prompts": _digest(env.prompts), "held-out prompts": _digest(eval_env.prompts)}
    fingerprints["tokens, stop tokens or chat template"] = _tokenizer_digest(env)
    _require_the_same_everywhere(dotted(folder.settings) | fingerprints, runtime)
    checkpoint = runtime.on_main(lambda: checkpoint_to_resume(folder, config.resume))

    scorer = Scorer(config, env.chat, config.micro_batch_tokens, config.trust_remote_code, runtime)
    scorer.adapt_to(list(inputs.given.values()))
    policy = Policy(inputs.source, config, config.seed, config.micro_batch_tokens, runtime)
    fingerprints |= {"weights": policy.fingerprint, "weights for the critic": policy.critic_fingerprint}
    _require_the_same_everywhere(fingerprints, runtime)
    of_rewards = {f"the code or model of reward[{index}]": digest for index, digest in enumerate(scorer.fingerprints)}
    # A script's function may hold its process's rank.
    of_rewards = runtime.on_main(lambda: of_rewards | {"on_invalid_reward": config.on_invalid_reward})
    return Parts(config, env, eval_env, scorer, policy, folder, checkpoint, fingerprints, of_rewards)


def _require_the_same_everywhere(values: dict[str, Any], runtime: Runtime) -> None:
    compared = {name: value for name, value in values.items() if name not in EACH_PROCESS_MAY_CHOOSE}
    first, *others = runtime.gather(lambda: compared)
    for rank, other in enumerate(others, 1):
        if name := next((name for name in first if other[name] != first[name]), None):
            raise UsageError(
                f"Processes 0 and {rank} differ in their {name}: {first[name]!r:.80} and {other[name]!r:.80}. "
                "Give every process the same settings, and seed whatever makes the data or the model."
            )


def _point_out_idle_settings(config: Config, env: TextEnv) -> None:
    if config.chat_template_kwargs and not env.chat:
        log.warning("chat_template_kwargs has no effect, since the prompts do not go through a chat template.")
    if config.kl.early_stop and config.update_epochs * config.minibatches == 1:
        log.warning("kl.early_stop has no effect with one step in an iteration. Raise update_epochs or minibatches.")
    if config.warmup_iterations >= config.iterations - config.critic.warmup:
        log.warning("warmup_iterations is as long as the run, so the rate never reaches learning_rate.")


def _resolved(config: Config, source: ModelSource, env: TextEnv, runtime: Runtime) -> Config:
    rate = config.learning_rate or default_learning_rate(source, config)
    critic_rate = config.critic.learning_rate or (VALUE_HEAD_RATE if config.critic.model == "shared" else rate)
    critic = config.critic.model_copy(update={"model": critic_model(config), "learning_rate": critic_rate})
    return config.model_copy(
        update={
            "output": str(Path(config.output or runtime.on_main(fresh_output)).resolve()),
            "prompt_format": "chat" if env.chat else "text",
            "device": runtime.device.type,
            "precision": runtime.precision,
            "learning_rate": rate,
            "critic": critic,
        }
    )


def critic_model(config: Config) -> str:
    name = config.critic.model
    if name == "reward":
        models = model_names(config.reward)
        if len(models) != 1:
            raise UsageError(
                f"critic.model is 'reward', but the run has {len(models)} reward models. "
                "Name the model that the critic starts from, or set 'separate'."
            )
        return _stored_model(models[0])
    return name if name in ("shared", "separate") else _stored_model(name)


def _stored_model(model: Any) -> Any:
    if isinstance(model, str):
        return str(Path(model).resolve()) if Path(model).is_dir() else model
    return model if model is None else f"<{type(model).__name__} {getattr(model, 'name_or_path', '')}".strip() + ">"


def _run_folder(config: Config, given: dict[str, list[Prompt]]) -> RunFolder:
    """Paths are stored whole, and data from memory as a file, so that config.yaml repeats the run from anywhere."""
    assert config.output is not None
    stored = {name: _stored_model(getattr(config, name)) for name in ("model", "tokenizer")}
    stored["reward"] = [dict(entry) | {"spec": stored_spec(entry.spec)} for entry in config.reward]
    files = {}
    for name, prompts in given.items():
        if isinstance(source := getattr(config, name), str):
            stored[name] = str(Path(source).resolve())
        else:
            stored[name] = str(Path(config.output, f"{name}.jsonl"))
            files[f"{name}.jsonl"] = "".join(as_json_lines(prompts, config.prompt_column))
    dumped = config.model_dump(exclude=set(stored))
    settings = {name: stored[name] if name in stored else dumped[name] for name in Config.model_fields}
    plain = json.loads(json.dumps(settings, default=lambda value: f"<{type(value).__name__}>"))
    return RunFolder(Path(config.output), plain, files)


def _tokenizer_digest(env: TextEnv) -> str:
    """Of the template and not of what it renders, which may hold today's date."""
    parts = [env.tokenizer.get_vocab(), sorted(env.stop_ids), env.chat and env.tokenizer.chat_template]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _digest(prompts: list[Prompt]) -> str:
    digest = hashlib.sha256()
    for line in as_json_lines(prompts, None):
        digest.update(line.encode())
    return digest.hexdigest()[:16]
