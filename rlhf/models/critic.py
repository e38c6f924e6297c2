"""The critic is a value head on the policy's hidden states, or on those of a model of its own."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from rlhf.config.tree import Config
from rlhf.errors import UsageError
from rlhf.models import model_utils, pretrained
from rlhf.models.loading import ModelSource, language_model_class
from rlhf.models.network import Backbone
from rlhf.models.placement import copy_sharing_frozen
from rlhf.models.trainable_weights import refuse_ineffective_settings, set_trainable_weights
from rlhf.runtime.processes import Runtime

DECAY = 0.8  # how much of the past the running statistics keep at each iteration


@dataclass(frozen=True)
class Moments:
    count: float
    mean: Tensor  # float64, on the CPU
    variance: Tensor

    @classmethod
    def of(cls, values: Tensor) -> Self:
        """The mean and variance over the first dimension."""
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
        if self.now.count:
            parts = [replace(self.now, count=DECAY * self.now.count), *parts]
        self.now = Moments.merged(parts)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self.now))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.now = Moments(state["count"], state["mean"].clone(), state["variance"].clone())


class ValueHead(nn.Module):
    """A linear head that starts at zero, between standardised hidden states and standardised returns.

    So its learning rate, and its gradient into a shared backbone, depend on neither the model nor the scale of the
    rewards. A critic that starts from a reward model adds that model's frozen `score`, and this head learns the
    remainder.
    """

    def __init__(self, width: int, score: nn.Module | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(1))
        self.score = score
        self.hidden_states = RunningMoments()
        self.returns = RunningMoments()

    @property
    def scale(self) -> float:
        """The standard deviation of the returns."""
        return float(self.returns.now.variance.sqrt()) or 1.0

    def start(self, hidden_states: Tensor) -> Tensor:
        """[N, H] → [N]: the value before any learning."""
        if self.score is None:
            return hidden_states.new_zeros(len(hidden_states)).float()
        return self.score(hidden_states)[:, 0].float()

    def forward(self, hidden_states: Tensor) -> Tensor:
        """[N, H] → fp32 [N], in units of reward."""
        moments = self.hidden_states.now
        # The floor keeps a dimension that has hardly varied so far from exploding when training moves it.
        std = (moments.variance + 1e-5 * (moments.mean.square() + moments.variance).mean() + 1e-12).sqrt()
        mean, std = (moment.float().to(hidden_states.device) for moment in (moments.mean, std))
        standardised = ((hidden_states.float() - mean) / std).clamp(-10, 10)
        learned = (standardised * self.weight).sum(-1) / len(self.weight) ** 0.5 + self.bias
        return self.start(hidden_states) + float(self.returns.now.mean) + self.scale * learned


def load_critic(
    policy: Any, source: ModelSource, settings: Config, runtime: Runtime
) -> tuple[Backbone | None, nn.Module | None, str]:
    """Returns the critic's backbone, a reward model's score layer, and a named model's fingerprint.

    The same parts of the backbone are trained as of the policy. A shared critic has none of the three.
    """
    score = None
    fingerprint = ""
    if settings.critic.model == "shared":
        return None, score, fingerprint
    if settings.critic.model == "separate":
        model = copy_sharing_frozen(policy, runtime.sharded)
    else:
        model = _load(settings, source, runtime)
        fingerprint = model_utils.fingerprint(model)
        if hasattr(model, "score"):
            score = copy.deepcopy(model.score).float().requires_grad_(False)
        refuse_ineffective_settings(model, settings, source.is_new_run)
        set_trainable_weights(model, settings, settings.seed)
    model = model_utils.unwrapped(model)
    for name, module in list(model.named_children()):
        if module is not model.base_model:  # an output layer, which a critic never runs
            setattr(model, name, None)
    return Backbone(model), score, fingerprint


def _load(settings: Config, source: ModelSource, runtime: Runtime) -> Any:
    name = settings.critic.model
    config = pretrained.load(transformers.AutoConfig, name, "critic", source.trust)
    vocabulary = pretrained.load_tokenizer(name, "critic", source.trust).get_vocab()
    is_classifier = any(
        architecture.endswith("ForSequenceClassification") for architecture in config.architectures or []
    )
    if not source.tokenizer.get_vocab().items() <= vocabulary.items():
        raise UsageError(
            f"'{name}' cannot be the critic: it must read the policy's token ids, but has another vocabulary. "
            "Set critic.model to 'shared' or 'separate'."
        )
    auto_class = transformers.AutoModelForSequenceClassification if is_classifier else language_model_class(config)
    model = source.load_weights(auto_class, name, "critic", config, runtime.dtype, runtime.device, runtime.sharded)
    if is_classifier and (not hasattr(model, "score") or config.num_labels != 1):
        raise UsageError(
            f"'{name}' cannot be the critic: only a decoder with one score can value each token. "
            "Set critic.model to 'shared' or 'separate'."
        )
    return model
