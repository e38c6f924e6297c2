"""What a run with a reward asks of its model, given its prompts and its stop tokens."""

from rlhf import pretrained
from rlhf.env.encoding import PromptEncoder
from rlhf.policy import stop_tokens
from rlhf.policy.sampler import refuse_crossing
from rlhf.training.inputs import Inputs
from rlhf.training.setup import Parts


def check_lengths(inputs: Inputs) -> None:
    """Before the weights load."""
    stage = inputs.stage
    if (switch := pretrained.longrope_switch(stage.source.config)) and stage.source.is_new_run:
        for env in (inputs.env, *stage.plan.envs.values()):
            refuse_crossing(switch, env.prompt_lengths(), env.max_new_tokens)


def check_stop_tokens(parts: Parts) -> None:
    """Collective."""
    config, policy, env = parts.config, parts.policy, parts.game.env
    if not parts.inputs.stage.source.is_new_run:
        return
    end = PromptEncoder(policy.tokenizer, config).end_of_answer_id()
    wanted = [id for id in (end, *config.stop) if isinstance(id, int) and id < policy.network.vocabulary_size]
    with policy.acting():
        stop_tokens.refuse_unreachable(policy.network, policy.tokenizer, wanted, env.stop_ids)
