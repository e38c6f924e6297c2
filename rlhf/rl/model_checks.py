"""Checks that a new run's model suits its prompts, and can emit its stop tokens."""

from typing import Any

from rlhf.env.encoding import PromptEncoder
from rlhf.inference.wave_sampler import refuse_crossing_longrope_switch
from rlhf.models import pretrained, stop_tokens
from rlhf.models.policy import Policy
from rlhf.rl.inputs import Inputs


def check_before_loading(inputs: Inputs) -> None:
    """A model that the user has loaded is checked now, so that a refusal leaves it without an adapter."""
    source = inputs.evaluation.source
    if not source.is_new_run:
        return
    if switch := pretrained.longrope_switch(source.config):
        for env in (inputs.env, *inputs.evaluation.plan.envs.values()):
            refuse_crossing_longrope_switch(switch, env.prompt_lengths(), env.max_new_tokens)
    if not isinstance(source.given, str):
        _check_stop_tokens(source.given, inputs)


def check_after_loading(inputs: Inputs, policy: Policy) -> None:
    """Collective: check a model that was given by name, now that its weights are there."""
    source = inputs.evaluation.source
    if source.is_new_run and isinstance(source.given, str):
        with policy.for_inference():
            _check_stop_tokens(policy.model, inputs)


def _check_stop_tokens(model: Any, inputs: Inputs) -> None:
    config = inputs.evaluation.config
    tokenizer = inputs.env.tokenizer
    end = PromptEncoder(tokenizer, config).end_of_answer_id()
    wanted = [id for id in (end, *config.stop) if isinstance(id, int)]
    stop_tokens.refuse_unreachable(model, config, tokenizer, wanted, inputs.env.stop_ids)
