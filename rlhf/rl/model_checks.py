"""What a run with a reward asks of its model, given its prompts and its stop tokens."""

from typing import Any

from rlhf.env.encoding import PromptEncoder
from rlhf.inference.sampler import refuse_crossing
from rlhf.models import pretrained, stop_tokens
from rlhf.rl.inputs import Inputs
from rlhf.rl.setup import RunSetup


def check_before_loading(inputs: Inputs) -> None:
    """A model that the user has loaded is checked now, so that a refusal leaves it without an adapter."""
    source = inputs.stage.source
    if not source.is_new_run:
        return
    if switch := pretrained.longrope_switch(source.config):
        for env in (inputs.env, *inputs.stage.plan.envs.values()):
            refuse_crossing(switch, env.prompt_lengths(), env.max_new_tokens)
    if not isinstance(source.given, str):
        _check_stop_tokens(source.given, inputs)


def check_after_loading(parts: RunSetup) -> None:
    """Collective."""
    source = parts.inputs.stage.source
    if source.is_new_run and isinstance(source.given, str):
        with parts.policy.for_inference():
            _check_stop_tokens(parts.policy.model, parts.inputs)


def _check_stop_tokens(model: Any, inputs: Inputs) -> None:
    config, tokenizer = inputs.stage.config, inputs.stage.source.tokenizer
    end = PromptEncoder(tokenizer, config).end_of_answer_id()
    wanted = [id for id in (end, *config.stop) if isinstance(id, int)]
    stop_tokens.refuse_unreachable(model, config, tokenizer, wanted, inputs.env.stop_ids)
