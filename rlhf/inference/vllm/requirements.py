"""What a run needs of a vLLM server: the command that starts one, and the check of one that is running."""

import json
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rlhf.config.tree import Config
from rlhf.errors import UsageError
from rlhf.inference.vllm.api import Description
from rlhf.models import model_utils
from rlhf.models.loading import ModelSource

HOST = "127.0.0.1"
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that --max-lora-rank takes
SHAPE_SETTINGS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")
# With any of these in its config, an adapter trains more than LoRA's two matrices.
UNSERVED_ADAPTER_SETTINGS = ("modules_to_save", "use_dora", "lora_bias", "trainable_token_indices", "layer_replication")


@dataclass(frozen=True)
class Requirements:
    source: ModelSource
    dtype: torch.dtype
    lora_rank: int  # 0 if whole weights are sent
    versions_in_use: int  # at one time
    tokens: int  # of the longest request, as far as that is known in advance
    uses_nccl: bool  # whether the learner could send weights through it
    port: int  # for the command that is shown

    @property
    def variables(self) -> dict[str, str]:
        return {"VLLM_SERVER_DEV_MODE": "1"} | ({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.lora_rank else {})

    def arguments(self, port: int) -> list[str]:
        source = self.source
        flags: dict[str, Any] = {
            "host": HOST,
            "port": port,
            "dtype": str(self.dtype).removeprefix("torch."),
            "logprobs-mode": "processed_logprobs",
            "generation-config": "vllm",
            "load-format": "safetensors",
            "max-model-len": "auto",
            "revision": source.revision,
            "trust-remote-code": source.trust,
            "tokenizer": isinstance(source.settings.tokenizer, str) and source.settings.tokenizer,
            "enable-lora": self.lora_rank > 0,
            "max-lora-rank": self.lora_rank and min(rank for rank in LORA_RANKS if rank >= self.lora_rank),
            "max-loras": self.lora_rank and self.versions_in_use,
            "weight-transfer-config": self.uses_nccl and json.dumps({"backend": "nccl"}),
        }
        words = ["serve", source.base or "MODEL"]
        for name, value in flags.items():
            if value:
                words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
        return words

    def command(self) -> str:
        """For a shell. The server listens only on its own machine, since some of its routes have no key."""
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        return shlex.join([*variables, "vllm", *self.arguments(self.port)])

    def check(self, name: str, server: Description) -> None:
        """Before any weights are sent, since those of another model could break the server."""
        config = self.source.config.get_text_config().to_dict()
        shown = _local_config(server.model)
        if differing := [key for key in SHAPE_SETTINGS if key in config and shown.get(key, config[key]) != config[key]]:
            key = differing[0]
            problem = (
                f"serves another model, {server.model!r:.200}, whose {key} is {shown[key]!r:.20}, not {config[key]}"
            )
        elif server.log_probs_mode != "processed_logprobs":
            problem = "gives raw log-probs, which ignore the temperature, without --logprobs-mode processed_logprobs"
        elif server.max_lora_rank < self.lora_rank:
            problem = f"takes no adapter of rank {self.lora_rank} while it runs"
        elif server.max_tokens < self.tokens:
            problem = f"takes {server.max_tokens} tokens (--max-model-len), and the run needs {self.tokens}"
        else:
            return
        raise UsageError(f"The server {name} {problem}. Start it with: {self.command()}")


def _local_config(model: str) -> dict[str, Any]:
    """vLLM shows only its model's name, so the shape is known only if that is a folder which this machine sees."""
    file = Path(model, "config.json")
    with suppress(OSError, ValueError, AttributeError):
        if file.is_file():
            config = json.loads(file.read_bytes())
            return config.get("text_config") or config
    return {}


def _adapted_embedding(source: ModelSource, targets: Any) -> str | None:
    if not targets or isinstance(targets, str):
        return None
    prefixes = model_utils.embedding_prefixes(source.skeleton() if isinstance(source.given, str) else source.given)
    return next((target for target in targets for prefix in prefixes if f".{prefix}".endswith(f".{target}.")), None)


def lora_rank(source: ModelSource, config: Config) -> int:
    """The largest rank of the run's adapter, or 0 without one. Refuses a policy that vLLM cannot be given."""
    adapter = source.adapter.peft_config() if source.adapter else None
    adapter = adapter or (None if isinstance(source.given, str) else model_utils.adapter_config(source.given))
    unserved = [name for name in UNSERVED_ADAPTER_SETTINGS if getattr(adapter or config.lora, name, None)]
    rank = max([adapter.r, *adapter.rank_pattern.values()]) if adapter else config.lora.rank or 0
    if config.load_in_4bit:
        cause = "load_in_4bit changes the base, and a server's would stay as it is"
    elif source.has_own_embeddings or (source.adapter and source.adapter.changes_base):
        cause = "the adapter comes with changes to its base, which a server would lack"
    elif unserved or getattr(adapter, "bias", "none") != "none":
        cause = f"vLLM serves no adapter with {unserved[0] if unserved else 'bias'}"
    elif layer := _adapted_embedding(source, (adapter or config.lora).target_modules if rank else ()):
        cause = f"its adapter is on {layer}, and vLLM's log-probs do not follow one on an embedding or output layer"
    elif rank > max(LORA_RANKS):
        cause = f"vLLM serves no adapter of a rank above {max(LORA_RANKS)}"
    else:
        return rank
    raise UsageError(f"This policy cannot be sampled with vLLM: {cause}. Change that, or set engine to 'local'.")
