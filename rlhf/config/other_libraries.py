"""What other libraries' settings are called here, or why there is none. docs/migrating.md has the conversions."""

from collections.abc import Collection
from typing import NamedTuple

SAMPLING = (
    "Training samples from the whole of softmax(logits / temperature), since the loss is of that distribution, and a "
    "cut would bias it."
)
PER_DEVICE = "It counts over all processes, and micro_batch_tokens alone decides how many run at once."


class Advice(NamedTuple):
    setting: str | None  # its equivalent, if the command has one
    remark: str = ""


def _table(*rows: tuple[str, ...]) -> dict[str, list[Advice]]:
    """A row has the names, the setting, and perhaps a remark. A name's first row that suits the command counts."""
    table: dict[str, list[Advice]] = {}
    for names, setting, *remark in rows:
        for name in names.split():
            table.setdefault(name, []).append(Advice(setting or None, *remark))
    return table


ADVICE = _table(
    # Models and data
    ("model_name_or_path sft_model_path pretrain actor.model_name_or_path model.path", "model"),
    ("model_revision", "revision"),
    ("processing_class", "tokenizer"),
    ("ref_model", "reference_model"),
    ("teacher_model teacher_model_name_or_path", "teacher"),
    ("reward_funcs reward_model reward_model_path reward_pretrain reward.model_name_or_path", "reward"),
    ("remote_rm_url reward.remote_url custom_reward_function", "reward"),
    ("reward_weights", "reward", "Each of its entries has a weight, also as the flag --reward.NAME.weight."),
    ("value_model critic_pretrain critic.model_name_or_path critic.model.path", "critic.model"),
    ("train_dataset dataset_name prompt_data data.prompt_dataset data.train_files", "prompts"),
    ("train_dataset dataset_name", "data"),
    ("train_dataset dataset_name", "preferences"),
    ("eval_dataset data.val_files", "eval_prompts"),
    ("eval_dataset", "eval_data"),
    ("eval_dataset", "eval_preferences"),
    ("prompt_data_probs", "prompts", "It takes named sets, each with a weight."),
    ("input_key data.input_key", "prompt_column"),
    ("apply_chat_template", "prompt_format"),
    ("env env_config", "environment", "It takes {spec, kwargs}."),
    ("use_peft peft_config lora_r", "lora.rank"),
    # Length of the run, and batches
    ("max_steps trainer.total_training_steps", "iterations", "Each has minibatches × update_epochs optimiser steps."),
    ("max_steps", "epochs", "It may be a fraction: the steps × batch_size ÷ the rows."),
    ("num_train_epochs", "epochs"),
    (
        "num_train_epochs num_episodes train.num_episodes",
        "iterations",
        "An epoch is prompts × group_size ÷ batch_size.",
    ),
    ("total_episodes", "iterations", "Divide by batch_size."),
    ("per_device_train_batch_size generation_batch_size", "batch_size", PER_DEVICE),
    ("gradient_accumulation_steps", "batch_size", PER_DEVICE),
    ("per_device_eval_batch_size", "micro_batch_tokens"),
    ("rollout_batch_size rollout.batch_size data.train_batch_size", "batch_size", "It counts episodes, not prompts."),
    ("train_batch_size_per_learner", "batch_size", "It counts episodes over all processes, not timesteps."),
    ("num_mini_batches steps_per_generation", "minibatches"),
    ("train_batch_size train.batch_size actor.ppo_mini_batch_size minibatch_size", "minibatches", "It is a count."),
    ("num_ppo_epochs num_iterations max_epochs train.max_epochs actor.ppo_epochs num_epochs", "update_epochs"),
    ("num_generations n_samples_per_prompt rollout.n_samples_per_prompt rollout.n", "group_size"),
    # Sampling
    ("max_completion_length response_length generate_max_len rollout.max_new_tokens", "max_new_tokens"),
    ("data.max_response_length", "max_new_tokens"),
    ("max_prompt_length data.max_prompt_length", "max_prompt_tokens"),
    ("max_seq_length", "max_length"),
    ("stop_token stop_token_id", "stop"),
    ("top_p", "evaluation.top_p", f"It acts only in evaluations. {SAMPLING}"),
    ("top_k", "evaluation.top_k", f"It acts only in evaluations. {SAMPLING}"),
    ("min_p repetition_penalty generation_kwargs", "", SAMPLING),
    ("do_sample", "evaluation.greedy", "Training always samples."),
    ("use_vllm vllm_mode vllm_server_base_url vllm_server_host vllm_server_port", "engine"),
    ("async_train", "max_staleness"),
    ("num_env_runners", "", "Each training process samples for itself."),
    # The loss
    ("advantage_estimator algo.advantage.estimator algorithm.adv_estimator", "algorithm"),
    ("beta kl_coef init_kl_coef algo.kl.init_coef algorithm.kl_ctrl.kl_coef actor.kl_loss_coef", "kl.coef"),
    ("use_kl_loss algo.kl.use_loss algorithm.use_kl_in_reward actor.use_kl_loss", "kl.placement"),
    ("kl_coeff kl_target", "kl.early_stop", "It holds the policy near the one that sampled, which kl.coef does not."),
    (
        "kl_estimator use_bias_correction_kl",
        "kl.placement",
        "The estimator follows from it, and has the KL's gradient.",
    ),
    ("epsilon actor.clip_ratio_low clip_param", "cliprange"),
    ("eps_clip_low_high actor.eps_clip_low_high", "cliprange", "The upper end is cliprange_high."),
    ("epsilon_high actor.clip_ratio_high", "cliprange_high"),
    ("cliprange_value", "critic.cliprange", "It is in standard deviations of the returns."),
    ("vf_clip_param", "", "The value loss is standardised, so it needs no cap."),
    ("vf_loss_coeff", "critic.vf_coef"),
    ("loss_type actor.loss_agg_mode", "loss_aggregation"),
    ("normalize_advantages", "whiten_advantages"),
    (
        "whiten_rewards",
        "whiten_advantages",
        "To normalise the rewards themselves, add rlhf.MeanStdFilter to connectors.",
    ),
    ("algorithm.norm_adv_by_std_in_grpo", "scale_rewards"),
    ("reward_clip_range reward.clip_range", "connectors", "Add rlhf.ClipReward."),
    ("lambd algo.advantage.lambd lambda_", "lam"),
    ("actor.entropy_coeff entropy_coeff", "entropy_coef"),
    ("use_adaptive_entropy", "entropy_coef", "It is constant."),
    (
        "delta dual_clip actor.clip_ratio_c top_entropy_quantile",
        "algorithm",
        "That loss needs an algorithm of your own.",
    ),
    ("algorithm.rollout_correction", "", "Each token's loss is always weighted by min(π_old / μ, 2)."),
    ("sync_ref_model enable_ema", "", "The reference is fixed. To move it, start a new run from this one's model."),
    ("disable_dropout lora_dropout", "", "Dropout is always off, since it would make the log-probs random."),
    # The optimiser and the hardware
    ("lr actor_learning_rate actor.adam.lr actor.optim.lr", "learning_rate"),
    ("critic_learning_rate critic.adam.lr critic.optim.lr", "critic.learning_rate"),
    ("freezing_actor_steps critic.freezing_steps trainer.critic_warmup", "critic.warmup"),
    ("warmup_steps warmup_ratio", "warmup_iterations"),
    ("warmup_steps", "warmup_ratio", "It is a share of the run."),
    ("grad_clip", "max_grad_norm"),
    (
        "optim adam_betas adam_beta1 adam_beta2 adam_epsilon",
        "",
        "The optimiser is AdamW, with torch's betas and epsilon.",
    ),
    ("bf16 fp16 dtype torch_dtype", "precision"),
    ("use_cpu", "device"),
    ("deepspeed fsdp", "", "The launch decides on sharding: use accelerate_configs/fsdp2.yaml."),
    # Evaluation, logs and output
    ("output_dir", "output"),
    ("resume_from_checkpoint", "output", "The same output resumes. branch_from starts a new run from a checkpoint."),
    ("eval_steps eval_strategy trainer.test_freq evaluation_interval", "evaluation.every"),
    ("save_steps save_strategy trainer.save_freq", "checkpoint.every"),
    ("save_total_limit", "checkpoint.keep"),
    ("logging_steps", "", "Every iteration is logged."),
    ("remove_unused_columns", "", "Every column is kept, and a reward gets those that it names."),
    ("hub_model_id", "push_to_hub", "It takes the repository's name."),
    ("hub_token", "", "A run never stores a secret. Set the variable HF_TOKEN, or use `hf auth login`."),
    ("evaluation_duration", "evaluation.duration"),
    ("evaluation_duration_unit", "evaluation.unit"),
    ("evaluation_parallel_to_training", "evaluation.parallel"),
    ("evaluation_num_env_runners", "evaluation.workers"),
    ("custom_evaluation_function", "evaluation.evaluators"),
)


def advice_on(name: str, known: Collection[str]) -> str:
    """What to use in place of another library's setting, as sentences that follow a space. Empty for any other name."""
    for setting, remark in ADVICE.get(name.removeprefix("actor_rollout_ref."), ()):
        if setting is None or setting in known:
            return "".join(f" {part}" for part in (setting and f"Did you mean '{setting}'?", remark) if part)
    return ""
