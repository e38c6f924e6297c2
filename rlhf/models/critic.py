"""The value function: a head on the policy's features, or on those of a model of its own."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from rlhf.config.model import PolicySettings
from rlhf.errors import UsageError
from rlhf.models import model_utils, pretrained
from rlhf.models.loading import ModelSource, language_model_class, load_model
from rlhf.models.network import Backbone
from rlhf.models.trainable_weights import refuse_idle_settings, set_trainable_weights
from rlhf.runtime import sharding
from rlhf.runtime.processes import Runtime

DECAY = 0.8  # how much of the past the running statistics keep at each iteration


@dataclass(frozen=True)
class Moments:
    count: float
    mean: Tensor  # float64, on the CPU
    variance: Tensor

    @classmethod
    def of(cls, values: Tensor) -> Self:
        """Over the first dimension."""
        variance, mean = torch.var_mean(values.float(), dim=0, correction=0)
        return cls(len(values), mean.cpu().double(), variance.cpu().double())

    @classmethod
    def merged(cls, parts: Sequence["Moments"]) -> Self:
        count = sum(part.count for part in parts)
        mean = torch.stack([part.count / count * part.mean for part in parts]).sum(0)
        squares = [part.count / count * (part.variance + (part.mean - mean).square()) for part in parts]
        return cls(count, mean, torch.stack(squares).sum(0))


class RunningMoments:
    def __init__(self) -> None:
        self.now = Moments(0, torch.zeros((), dtype=torch.float64), torch.ones((), dtype=torch.float64))

    def add(self, parts: Sequence[Moments]) -> None:
        past = [Moments(DECAY * self.now.count, self.now.mean, self.now.variance)] if self.now.count else []
        self.now = Moments.merged([*past, *parts])

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self.now))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.now = Moments(state["count"], state["mean"].clone(), state["variance"].clone())


class ValueHead(nn.Module):
    """A linear head that starts at zero, between standardised features and standardised returns.

    So its rate, and its pull on a shared trunk, depend on neither the model nor the scale of the rewards. A critic
    that starts from a reward model adds that model's frozen `score`, and this head learns the remainder.
    """

    def __init__(self, width: int, score: nn.Module | None) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(1))
        self.score = score
        self.hidden_states, self.returns = RunningMoments(), RunningMoments()

    @property
    def scale(self) -> float:
        """The standard deviation of the returns."""
        return float(self.returns.now.variance.sqrt()) or 1.0

    def start(self, hidden_states: Tensor) -> Tensor:
        """[N, H] → [N]: the value before any learning."""
        return (
            hidden_states.new_zeros(len(hidden_states)).float()
            if self.score is None
            else self.score(hidden_states)[:, 0].float()
        )

    def forward(self, hidden_states: Tensor) -> Tensor:
        """[N, H] → fp32 [N], in units of reward."""
        seen = self.hidden_states.now
        # The floor keeps a feature that has hardly varied so far from exploding when training moves it.
        spread = (seen.variance + 1e-5 * (seen.mean.square() + seen.variance).mean() + 1e-12).sqrt()
        mean, spread = (moment.float().to(hidden_states.device) for moment in (seen.mean, spread))
        standard = ((hidden_states.float() - mean) / spread).clamp(-10, 10)
        learned = (standard * self.weight).sum(-1) / len(self.weight) ** 0.5 + self.bias
        return self.start(hidden_states) + float(self.returns.now.mean) + self.scale * learned


def load_critic(
    policy: Any, source: ModelSource, settings: PolicySettings, seed: int, runtime: Runtime
) -> tuple[Backbone | None, nn.Module | None, str]:
    """The critic's own trunk, tuned as the policy is. A reward model's score layer. A named model's fingerprint."""
    if settings.critic.model == "shared":
        return None, None, ""
    if settings.critic.model == "separate":
        model, score, fingerprint = _copy_of(policy, runtime.sharded), None, ""
    else:
        model = _load(settings, source, runtime)
        fingerprint = model_utils.fingerprint(model)
        score = copy.deepcopy(model.score).float().requires_grad_(False) if hasattr(model, "score") else None
        refuse_idle_settings(model, settings, source.is_new_run)
        set_trainable_weights(model, settings, seed)
    trunk = Backbone(model)
    for child, module in list(trunk.model.named_children()):
        if module is not trunk.model.base_model:  # an output layer, which a critic never runs
            setattr(trunk.model, child, None)
    return trunk, score, fingerprint


def _copy_of(policy: Any, sharded: bool) -> Any:
    """Frozen weights are the policy's own. Sharding copies each weight that it splits, so those start as views."""
    reused: dict[int, Any] = {}
    for weight in policy.parameters():
        if sharded and sharding.can_shard(weight):
            reused[id(weight)] = nn.Parameter(weight.data, weight.requires_grad)
        elif not weight.requires_grad:
            reused[id(weight)] = weight
    return copy.deepcopy(policy, reused)


def _load(settings: PolicySettings, source: ModelSource, runtime: Runtime) -> Any:
    name, trust_remote_code = settings.critic.model, settings.trust_remote_code
    config = pretrained.load(transformers.AutoConfig, name, "critic", trust_remote_code)
    vocabulary = pretrained.load_tokenizer(name, "critic", trust_remote_code).get_vocab()
    scores = any(architecture.endswith("ForSequenceClassification") for architecture in config.architectures or [])
    if not source.tokenizer.get_vocab().items() <= vocabulary.items():
        raise UsageError(
            f"'{name}' cannot be the critic: it must read the policy's token ids, but has another vocabulary. "
            "Set critic.model to 'shared' or 'separate'."
        )
    auto_class = transformers.AutoModelForSequenceClassification if scores else language_model_class(config)
    placing = runtime.dtype, runtime.device, runtime.sharded
    model = load_model(auto_class, name, "critic", config, settings, *placing, allow_unused=not source.is_new_run)
    if scores and (not hasattr(model, "score") or config.num_labels != 1):
        raise UsageError(
            f"'{name}' cannot be the critic: only a decoder with one score can value each token. "
            "Set critic.model to 'shared' or 'separate'."
        )
    return model
